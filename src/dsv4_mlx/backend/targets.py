"""Builds and launches a kernel, on Metal or on CUDA."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import mlx.core as mx

from . import sources
from .saved_tuning import table_in_force
from .tuning import Tuning

SIMD = 32
"""Lanes in a SIMD group, and in a warp."""
THREADGROUP_BYTES = 32 << 10
"""The most threadgroup memory that Metal gives a kernel."""


@dataclass(eq=False)
class Target:
    """Builds and launches kernels on one kind of GPU."""

    platform: Literal["metal", "cuda"]
    tuning: Tuning
    lazy: bool = True
    """Whether a launch only adds to the graph, as `mx.compile` requires."""
    builder: Callable[..., Any] | None = None
    """Stands in for `mx.fast.metal_kernel` or `mx.fast.cuda_kernel`."""
    remembers: bool = False
    """Whether the variants that pass their check are recorded on disk, for later processes."""
    launched: set[Any] = field(default_factory=set, repr=False)
    """The op variants whose kernels this process is known to have compiled."""
    verdicts: dict[Any, str | None] = field(default_factory=dict, repr=False)
    """For each op variant checked so far, why it cannot run here, or None if it can."""
    _built: dict[Any, Callable[..., list[mx.array]]] = field(default_factory=dict, repr=False)

    @property
    def threadgroup_bytes(self) -> int:
        """The most threadgroup memory that a kernel may declare."""
        return THREADGROUP_BYTES if self.platform == "metal" else 48 << 10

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
        body = sources.specialised(body, dict(macros))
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


@cache
def _target(platform: Literal["metal", "cuda"], tuning: Tuning) -> Target:
    return Target(platform, tuning, remembers=True)


def available() -> Target | None:
    """The target for MLX's default device; None on the CPU."""
    if mx.default_device().type != mx.gpu:
        return None
    platform: Literal["metal", "cuda"] = "metal" if mx.metal.is_available() else "cuda"
    return _target(platform, table_in_force(platform))
