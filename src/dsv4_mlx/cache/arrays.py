"""A whole cache as the arrays and metadata of a safetensors file, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import mlx.core as mx

from ..errors import Error
from . import serialize
from .layer import LayerCache
from .listing import Cache
from .sequence import check_snapshots, histories_of

_FORMAT = "dsv4-mlx cache"


def to_arrays(cache: Sequence[LayerCache]) -> tuple[dict[str, mx.array], dict[str, str]]:
    """The arrays and the metadata of a safetensors file that holds the cache."""
    histories_of(cache)
    arrays = {
        f"{layer}.{name}": array
        for layer, entry in enumerate(cache)
        for name, array in entry.state.items()
    }
    return arrays, {"format": _FORMAT, "version": str(serialize.VERSION), "layers": str(len(cache))}


def from_arrays(arrays: Mapping[str, mx.array], metadata: Mapping[str, str]) -> list[LayerCache]:
    """The cache that `to_arrays` was given. Other keys in `metadata` are ignored."""
    if metadata.get("format") != _FORMAT:
        raise Error(
            "These arrays are not a cache from dsv4_mlx.cache.to_arrays. "
            "For a file that mlx-lm saved, use its load_prompt_cache."
        )
    serialize.check_version(metadata.get("version"))
    states: dict[str, dict[str, mx.array]] = {}
    for key, array in arrays.items():
        layer, _, name = key.partition(".")
        states.setdefault(layer, {})[name] = array
    layers = [str(layer) for layer in range(len(states))]
    if not layers or set(layers) != set(states) or metadata.get("layers") != str(len(layers)):
        raise serialize.damaged("it does not hold the layers that it says it does")
    cache = Cache(LayerCache.from_state(states[layer]) for layer in layers)
    if any(entry.offsets != cache[0].offsets for entry in cache):
        raise serialize.damaged("its layers stand at different positions")
    if cache[0].offset and not cache[0].histories:
        raise serialize.damaged("it lacks its token ids")
    check_snapshots(cache)
    return cache
