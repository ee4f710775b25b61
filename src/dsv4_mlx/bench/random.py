"""Full-size models with random weights, made on the device: real in cost, noise as text."""

from __future__ import annotations

import re

import mlx.core as mx
import numpy as np

from ..backend import Backend, open_backend
from ..checkpoint import memory
from ..checkpoint.build import activation_dtype
from ..checkpoint.dense_bits import format_for, rounds
from ..checkpoint.engram import engram_of
from ..checkpoint.slots import Slot, slots_of
from ..config import Config
from ..config.presets import PRESETS
from ..errors import Error
from ..formats.blocks import BLOCK_FORMATS, GGUF_FORMATS
from ..formats.draw import Draw
from ..formats.matrix import Affine, Dense, Matrix, Microscaled, Nvfp4, WeightFormat, random_matrix
from ..models import Model
from ..models.registry import make_model
from ..models.v41.ngrams import NGrams, Plane
from ..progress import byte_bar

# What mlx-community's packs have in common: all but the routed experts.
_MLX_TRUNK: dict[str, WeightFormat] = {
    r"fn$": Dense(mx.float32),
    r"\.gate$|^vision|^aligner": Dense(mx.bfloat16),
    r"": Affine(4, 64, mx.bfloat16),
}
# The first pattern that a matrix's path matches gives its format.
LAYOUTS: dict[str, dict[str, WeightFormat]] = {
    "q2": {
        r"\.experts\.w2": BLOCK_FORMATS["Q2_K"],
        r"\.experts\.": BLOCK_FORMATS["IQ2_XXS"],
        r"embed|compressor|indexer|gate|fn$|^vision|^aligner": Dense(mx.float16),
        r"": BLOCK_FORMATS["Q8_0"],
    },
    "release": {
        r"\.experts\.": Microscaled(4),
        r"fn$": Dense(mx.float32),
        r"embed|head|compressor|weights_proj|gate|\.wk$|^vision|^aligner": Dense(mx.bfloat16),
        r"": Microscaled(8),
    },
    "mlx-4bit": {r"\.experts\.": Microscaled(4), **_MLX_TRUNK},
    "mlx-2bit": {
        # Its gate projections have shorter groups, in all but Flash's last layer.
        r"(?<!\.42)\.ffn\.experts\.w1": Affine(2, 32, mx.bfloat16),
        r"\.experts\.": Affine(2, 64, mx.bfloat16),
        **_MLX_TRUNK,
    },
}
EXPERT_FORMATS = GGUF_FORMATS | {"NVFP4_SCALED": Nvfp4(scaled=True)}

_TABLE_ROWS = 1 << 16
_SLAB = 32
"""Experts drawn at a time. Drawing takes several times the memory of what it draws."""


def random_model(
    variant: str | Config,
    layout: str = "q2",
    *,
    experts: str | None = None,
    share_experts: bool = False,
    dense_bits: int | None = None,
    dtype: mx.Dtype | str | None = None,
    backend: str | Backend = "auto",
    lazy: bool = False,
) -> Model:
    """A preset or any config, in the weight formats of one of `LAYOUTS`.

    Those are ds4's `q2` GGUF, DeepSeek's `release`, and mlx-community's `mlx-4bit` and `mlx-2bit`.
    `experts`, one of `EXPERT_FORMATS`, takes the place of the layout's routed experts.
    `dense_bits` gives the formats that it would in `load`.
    With `share_experts` every layer has the same routed experts: a token reads as many bytes, and
    the model is a fraction of the size. With `lazy` nothing is evaluated.
    """
    config = variant if isinstance(variant, Config) else PRESETS.get(variant)
    if config is None or layout not in LAYOUTS:
        raise Error(
            f"There is no random model {variant!r} in layout {layout!r}. "
            f"Choose {' or '.join(PRESETS)}, in {' or '.join(LAYOUTS)}."
        )
    backend = backend if isinstance(backend, Backend) else open_backend(backend)
    model = make_model(config, dtype=activation_dtype(dtype), backend=backend)
    model.ngrams = random_ngrams(config)
    formats = LAYOUTS[layout]
    if experts is not None:
        formats = {r"\.experts\.w\d": EXPERT_FORMATS[experts]} | formats
    slots = slots_of(model)
    fill_randomly(
        model, slots, formats, share_experts=share_experts, dense_bits=dense_bits, lazy=lazy
    )
    return model


def fill_randomly(
    model: Model,
    slots: list[Slot],
    formats: dict[str, WeightFormat],
    *,
    share_experts: bool,
    dense_bits: int | None,
    lazy: bool = False,
) -> None:
    """Draw the weights of `slots`. `formats` is like a row of `LAYOUTS`."""
    config, draw = model.config, Draw()
    slabs: dict[str, list[Matrix]] = {}
    matrices: dict[str, Matrix] = {}
    for slot in slots:
        key = f"{slot.key} {slot.shape}" if share_experts and slot.routed else slot.path
        if key not in matrices:
            slabs[key] = _draw(slot, config, formats, draw)
            if dense_bits and rounds(slot):
                stored = sum(plane.nbytes for plane in slabs[key][0].planes)
                if format := format_for(slot, stored, dense_bits, model.dtype):
                    slabs[key] = [random_matrix(format, draw, *slot.shape)]
            planes = zip(*(slab.planes for slab in slabs[key]), strict=True)
            joined = tuple(mx.concatenate(list(plane)) for plane in planes)
            matrices[key] = Matrix(slabs[key][0].format, joined)
        matrices[key] = slot.fill(matrices[key])
    if not lazy:
        sizes = {key: sum(plane.nbytes for plane in m.planes) for key, m in matrices.items()}
        instead = "With --share-experts, all its layers use one set of experts."
        memory.require_room("This random model", sum(sizes.values()), 0, instead)
        with byte_bar("Drawing weights", sum(sizes.values())) as bar:
            for key in sorted(sizes, key=lambda key: -sizes[key]):
                for slab in slabs.pop(key):
                    mx.eval(slab.planes)
                mx.eval(matrices[key].planes)
                bar.update(sizes[key])
        mx.clear_cache()
    model.eval()


def random_ngrams(config: Config) -> NGrams | None:
    """Small tables in memory, so a timing leaves out the disk. Row numbers wrap around."""
    if (engram := engram_of(config)) is None:
        return None
    random, tables = np.random.default_rng(0), []
    for _ in engram.layer_ids:
        # FP8 codes of either sign below 2, and scales of 1.
        rows = random.integers(0, 256, (_TABLE_ROWS, engram.row_bytes), np.uint8) & 0xBF
        rows[:, engram.head_dim :] = 127
        tables.append([Plane(rows)])
    classes = [token % engram.compressed_vocab_size for token in range(config.vocab_size)]
    return NGrams(engram, lambda: classes, tables)


def _draw(slot: Slot, config: Config, formats: dict[str, WeightFormat], draw: Draw) -> list[Matrix]:
    """The slot's values, in pieces along the first axis."""
    count, *rest = slot.shape
    if slot.key == "tid2eid":
        # Evenly spaced from a random start, so that a token's experts all differ.
        experts, used = config.n_routed_experts, config.num_experts_per_tok
        array = (
            draw.integers(0, experts, count, 1) + mx.arange(used) * (experts // used)
        ) % experts
    elif slot.path.endswith("norm") or slot.key == "scale":
        array = draw.gains(count)
    elif not rest or slot.key in ("ape", "q_weight", "k_weight"):
        # A larger router bias would send every token to the same few experts.
        array = draw.normal(*slot.shape, std=0.01 if slot.key == "bias" else 0.5)
    else:
        format = next(format for path, format in formats.items() if re.search(path, slot.path))
        if slot.path != "embed":
            step = _SLAB if slot.routed else count
            sizes = [min(step, count - start) for start in range(0, count, step)]
            return [random_matrix(format, draw, size, *rest) for size in sizes]
        # Rows as large as the layers' outputs keep tokens apart, and so spread the routing.
        if isinstance(format, Affine):
            codes, *levels = format.random(draw, *slot.shape)
            return [Matrix(format, (codes, *(plane * rest[0] ** 0.5 for plane in levels)))]
        assert isinstance(format, Dense)
        array = draw.normal(*slot.shape, dtype=format.dtype)
    return [Matrix(Dense(array.dtype), (array,))]
