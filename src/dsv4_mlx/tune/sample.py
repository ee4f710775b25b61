"""A few layers of a model, with its shapes and formats but random weights, for timing."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import mlx.core as mx

from ..backend import Backend
from ..bench.random import fill_randomly, random_ngrams
from ..checkpoint.matching import Entry
from ..checkpoint.names import VISION
from ..checkpoint.slots import Slot, slots_of
from ..config import Config
from ..formats.matrix import Dense, WeightFormat
from ..layers.linear import matrix_of
from ..models import Model
from ..models.registry import make_model

_FEWEST_ROWS = 128


class Sample(NamedTuple):
    model: Model
    """The first layer of each kind, and the same share of the vocabulary."""
    share: float
    """Of the whole model's layers."""
    vocabulary: int
    bytes_per_token: float
    """Of its weight matrices, how much a decode step reads."""
    flops_per_token: float
    """Of the products with those matrices."""
    labels: list[str]
    """Of their formats."""


def formats_of(entries: list[Entry]) -> dict[str, WeightFormat]:
    """A checkpoint's commonest format for each of a layer's matrices, as a row of `LAYOUTS`."""
    counts: dict[str, Counter[WeightFormat]] = defaultdict(Counter)
    for entry in entries:
        pattern = re.sub(r"^layers\\\.\d+", r"layers\\.\\d+", re.escape(entry.slot.path))
        counts[f"^{pattern}$"][entry.outline().format] += 1
    return {pattern: count.most_common(1)[0][0] for pattern, count in counts.items()}


def sample_of(
    config: Config,
    formats: Mapping[str, WeightFormat],
    dtype: mx.Dtype,
    backend: Backend,
    dense_bits: int | None = None,
) -> Sample:
    """Its layers share one set of routed experts, so that it takes a few gigabytes."""
    model = make_model(config, dtype=dtype, backend=backend)
    model.ngrams, model.early_exit = random_ngrams(config), "off"
    # A layer that reads another's rows or top-k still comes after one that makes them.
    firsts = {config.plans.index(plan) for plan in config.plans}
    model.layers = [model.layers[number] for number in sorted(firsts)]
    share = len(firsts) / config.num_hidden_layers
    rows = min(
        math.ceil(share * config.vocab_size / _FEWEST_ROWS) * _FEWEST_ROWS, config.vocab_size
    )
    slots = [
        slot._replace(shape=(rows, config.hidden_size)) if slot.path in ("embed", "head") else slot
        for slot in slots_of(model)
        if not slot.path.startswith(VISION)
    ]
    formats = {"^embed$": Dense(mx.bfloat16), **formats}
    fill_randomly(model, slots, formats, share_experts=True, dense_bits=dense_bits)
    costs = [_cost(slot, config) for slot in slots if slot.kind and slot.path != "embed"]
    nbytes, flops, labels = zip(*costs, strict=True)
    return Sample(model, share, rows, sum(nbytes), sum(flops), sorted(set(labels)))


def _cost(slot: Slot, config: Config) -> tuple[float, float, str]:
    """The bytes, the operations and the format of one token's product with a filled slot."""
    matrix = matrix_of(slot.owner[slot.key])
    assert matrix is not None
    used = config.num_experts_per_tok / slot.shape[0] if slot.routed else 1
    nbytes = sum(plane.nbytes for plane in matrix.planes)
    return used * nbytes, used * 2 * math.prod(slot.shape), matrix.format.label
