"""The two kinds of GPU, and all that differs between them outside the preludes."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import mlx.core as mx

from . import sources

SIMD = 32
"""Lanes in a SIMD group, and in a warp."""


@dataclass(frozen=True)
class Tiles:
    """Tile sizes for bfloat16. Kernels halve the larger ones for float32."""

    attention_heads: int
    """Heads that share one pass over the rows at prefill."""
    matmul_tokens: int
    """Tokens that share one decoding of the weights."""
    tiled_from: int
    """From this many tokens on, a matrix-vector product runs on matrix tiles."""
    whole_mixes: int
    """Up to this many tokens, a Hyper-Connection is one launch."""


@dataclass(eq=False)
class Target:
    """Builds and launches kernels on one kind of GPU."""

    platform: Literal["metal", "cuda"]
    tiles: Tiles
    tuned_matmuls: bool
    """Whether MLX's own matmuls are preferred for the weight formats that they support."""
    lazy: bool = True
    """Whether a launch only adds to the graph, as `mx.compile` requires."""
    builder: Callable[..., Any] | None = None
    """Stands in for `mx.fast.metal_kernel` or `mx.fast.cuda_kernel`."""
    verdicts: dict[Any, str | None] = field(default_factory=dict, repr=False)
    """For each op variant checked so far, why it cannot run here, or None if it can."""
    _built: dict[Any, Callable[..., list[mx.array]]] = field(default_factory=dict, repr=False)

    def launch(
        self,
        name: str,
        inputs: Mapping[str, mx.array],
        outputs: Mapping[str, tuple[Sequence[int], mx.Dtype]],
        *,
        groups: tuple[int, int, int],
        simds: int,
        template: Mapping[str, int | bool | mx.Dtype],
        defines: Mapping[str, str | float] | None = None,
        resident: int = 1,
    ) -> list[mx.array]:
        """Run `kernels/NAME.metal` in `groups` threadgroups of `simds` SIMD groups each.

        `defines` become macros, for what a template argument cannot hold: floats and type names.
        `resident` asks the compiler to leave registers for that many threadgroups on a core.
        """
        macros = tuple((defines or {}).items())
        types = (*(x.dtype for x in inputs.values()), *(dtype for _, dtype in outputs.values()))
        key = (name, tuple(inputs), tuple(outputs), types, macros, simds, resident)
        if key not in self._built:
            self._built[key] = self._build(*key)
        return self._built[key](
            inputs=list(inputs.values()),
            template=[*template.items(), ("SIMDS", simds)],
            grid=(groups[0] * simds * SIMD, groups[1], groups[2]),
            threadgroup=(simds * SIMD, 1, 1),
            output_shapes=[shape for shape, _ in outputs.values()],
            output_dtypes=[dtype for _, dtype in outputs.values()],
        )

    def _build(
        self,
        name: str,
        inputs: tuple[str, ...],
        outputs: tuple[str, ...],
        types: tuple[mx.Dtype, ...],
        macros: tuple[tuple[str, str | float], ...],
        simds: int,
        resident: int,
    ) -> Callable[..., list[mx.array]]:
        header, body = sources.kernel(name)
        # In the body, since that is where MLX looks for the `_shape` arguments that they may name.
        for macro, value in macros:
            text = value if isinstance(value, str) else f"{float(value)!r}f"
            body = f"#define {macro} {text}\n{body}"
        header = sources.needed(sources.prelude(self.platform) + header, body)
        if self.platform == "cuda":
            header, body = sources.to_cuda(header), sources.to_cuda(body)
            # MLX writes the signature, so launch bounds have to ride on its `__global__`.
            header += "#undef __global__\n#define __global__ __attribute__((global)) "
            header += f"__launch_bounds__({simds * SIMD}, {resident})\n"
            header, body = sources.by_reference(header), sources.by_reference(body)
        build = self.builder or getattr(mx.fast, f"{self.platform}_kernel")
        # MLX tells kernels apart by name. The name that it makes leaves out the macros and, on
        # CUDA, the types of the arguments.
        unique = f"dsv4_{name}_{zlib.crc32(f'{header}{body}{types}'.encode()):08x}"
        kernel: Callable[..., list[mx.array]] = build(
            name=unique,
            input_names=list(inputs),
            output_names=list(outputs),
            source=body,
            header=header,
        )
        return kernel


# Apple's tiles run on the ordinary ALUs, so filling one of their eight columns wastes the rest.
# Its cores are smaller too, so two of them are not given a whole Hyper-Connection.
METAL = Target("metal", Tiles(16, 32, tiled_from=2, whole_mixes=0), tuned_matmuls=True)
CUDA = Target("cuda", Tiles(32, 64, tiled_from=1, whole_mixes=8), tuned_matmuls=False)


def available() -> Target | None:
    """The target for MLX's default device; None on the CPU."""
    if mx.default_device().type != mx.gpu:
        return None
    return METAL if mx.metal.is_available() else CUDA
