"""Functions on a whole cache: the list that `model.make_cache()` returns."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from numbers import Integral

import mlx.core as mx

from ..errors import Error
from ..ops.cursor import RING_SLACK
from . import serialize, snapshots
from .history import History
from .images import Image
from .layer import LayerCache
from .listing import Cache

_FORMAT = "dsv4-mlx cache"


def trim(cache: Sequence[LayerCache], n: int) -> int:
    """Forget the last `n` tokens, and return how many that was.

    It is exact for any `n`. Whatever must be recomputed is left to the model's next call.
    """
    n = _count(n)
    histories_of(cache)
    trimmed = cache[0].trim(n)
    histories_of(cache)
    return trimmed


def recomputed_by_trim(cache: Sequence[LayerCache], n: int) -> int:
    """How many tokens the model's next call would read again after `trim(cache, n)`."""
    targets = [(h, max(h.length - _count(n), 0)) for h in histories_of(cache)]
    lag = sum(entry.layout.lag for entry in cache)
    reach = lag and lag + 1 + RING_SLACK
    return sum(at - h.last_snapshot(at - reach) for h, at in targets if at < h.floor)


def rewind(cache: Sequence[LayerCache], keep: int) -> int:
    """Trim to the last position, at or before `keep`, that needs no recomputing, and return it.

    The caller then feeds the tokens from there on, in whatever chunks suit it. V4.1's snapshots do
    not hold its decoder's windows, so the next call still reads that decoder's tail again.
    """
    history = _only(cache)
    position = history.start_for(min(_count(keep), history.length))
    trim(cache, history.length - position)
    return position


def fork(cache: Sequence[LayerCache]) -> list[LayerCache]:
    """An independent copy. It shares every array until one of the two reads another token."""
    return Cache(copy.copy(entry) for entry in cache)


def tokens_of(cache: Sequence[LayerCache]) -> list[int]:
    """The token ids that the cache stands for."""
    return _only(cache).tokens.read().tolist()


def attach_image(cache: Sequence[LayerCache], image: Image) -> None:
    """Say which image a span of tokens stands for, before the model reads them."""
    history = _only(cache)
    if image.start < history.length:
        raise Error(
            f"The cache has read {history.length} tokens, so an image cannot start at "
            f"{image.start}. Attach it before its tokens are read, or trim the cache first."
        )
    if not cache[0].offsets:
        for entry in cache:
            entry.reserve(1, 0)
    others = [other for other in history.images if other.start != image.start]
    images = tuple(sorted([*others, image], key=lambda each: each.start))
    cache[0].histories = (history._replace(images=images),)


def images_of(cache: Sequence[LayerCache]) -> tuple[Image, ...]:
    """The images that were attached, in order of position. A trim drops those that it passes."""
    return _only(cache).images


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


def check_snapshots(cache: Sequence[LayerCache]) -> None:
    """An entry that is read alone cannot tell whether its snapshots fit the other layers."""
    size = snapshots.nbytes([entry.layout for entry in cache])
    if any(held.size != size for h in cache[0].histories for held in h.snapshots.values()):
        raise serialize.damaged("a snapshot does not fit its layers")


def histories_of(cache: Sequence[LayerCache]) -> tuple[History, ...]:
    """The history of each batch row, with every entry brought in line with them.

    A trim takes effect when the first entry has it, so one that is interrupted is finished here.
    """
    if not cache or not all(isinstance(entry, LayerCache) for entry in cache):
        raise Error("This is not a cache of this package's models. Start from model.make_cache().")
    first = cache[0]
    if not first.histories:
        first.histories = tuple(map(History.blank, first.offsets))
    offsets = [history.length for history in first.histories]
    for entry in cache:
        if entry.offsets == offsets:
            continue
        if not any(offsets) and not entry.offset and not (offsets and entry.offsets):
            continue  # Only some entries had been given their batch size.
        if len(entry.offsets) != len(offsets) or any(map(int.__lt__, entry.offsets, offsets)):
            raise Error(
                "The layers of this cache stand at different positions. Trim, filter and merge "
                "every entry of the list alike, or start from model.make_cache()."
            )
        entry.offsets = offsets
    return first.histories


def commit(cache: Sequence[LayerCache], updated: Sequence[LayerCache]) -> None:
    """Make every entry its updated self, even if Ctrl-C arrives on the way."""
    try:
        for entry, other in zip(cache, updated, strict=True):
            entry.become(other)
    except BaseException:
        for entry, other in zip(cache, updated, strict=True):
            entry.become(other)
        raise


def _only(cache: Sequence[LayerCache]) -> History:
    histories = histories_of(cache) or (History(),)
    if len(histories) > 1:
        raise Error(
            f"This needs one sequence, and the cache holds {len(histories)}. "
            "Take one out with [entry.extract(row) for entry in cache]."
        )
    return histories[0]


def _count(value: int) -> int:
    if not isinstance(value, Integral) or value < 0:
        raise Error(f"A count of tokens must be an integer, 0 or more, not {value!r}.")
    return int(value)
