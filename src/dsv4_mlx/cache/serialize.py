"""The stored format of one cache entry, which is its `state`. docs/cache.md describes it.

Files outlive the code that wrote them: any change here needs a new `VERSION`.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..config import ALL_RATIOS
from ..errors import Error
from ..formats.rows import (
    BareFp4Keys,
    Fp4Keys,
    Fp4Rows,
    Fp8Rows,
    PlainRows,
    RowFormat,
    WholeFp8Rows,
)
from ..ops.cursor import RING_SLACK
from . import rings
from .history import History
from .images import Image
from .layout import Layout, Ring, SharedLayout
from .tokens import Tokens

VERSION = 1

_FORMATS: dict[str, Any] = {
    "plain": PlainRows,
    "fp8": Fp8Rows,
    "fp4": Fp4Keys,
    "whole_fp8": WholeFp8Rows,
    "fp4_rows": Fp4Rows,
    "bare_fp4": BareFp4Keys,
}
_DTYPES = {"float32": mx.float32, "bfloat16": mx.bfloat16}
_MAX_SIDE = 1 << 14
"""Bounds a window and a row's width, so that a damaged header cannot ask for all of memory."""
_MAX_POSITION = (1 << 31) - 1


class Contents(NamedTuple):
    layout: Layout
    offsets: list[int]
    arrays: dict[str, mx.array]
    histories: tuple[History, ...]


def damaged(problem: str) -> Error:
    return Error(f"This saved cache is damaged: {problem}. Delete it and read the prompt again.")


def check_version(version: object) -> None:
    if str(version) != str(VERSION):
        raise Error(
            f"This saved cache has format version {version!s:.40}, and this release of dsv4-mlx "
            f"reads only version {VERSION}. Upgrade, or delete it and read the prompt again."
        )


def write(contents: Contents) -> dict[str, mx.array]:
    layout, offsets, arrays, histories = contents
    header = {
        "version": VERSION,
        "window": layout.window,
        "ratio": layout.ratio,
        "rows": _describe(layout.rows),
        "keys": layout.keys and _describe(layout.keys),
        "eps": layout.eps,
        "offsets": offsets,
        "histories": [_describe_history(history) for history in histories],
    }
    if isinstance(layout, SharedLayout):
        header["shared"] = {"pooled": _describe(layout.pooled), "decoder": layout.decoder}
    state = {"header": mx.array(_encoded(json.dumps(header)))}
    for name, array in arrays.items():
        if ring := layout.rings.get(name):
            state[name] = rings.cut(array, offsets, _live(ring, offsets))
        else:
            state[name] = array[:, : max(offsets) // layout.ratio]
    for row, history in enumerate(histories):
        state[f"tokens_{row}"] = mx.array(history.tokens.read())
        state |= {f"snapshot_{row}_{at}": held for at, held in history.snapshots.items()}
        state |= {f"image_{row}_{i.start}": mx.array(i.pixels.ravel()) for i in history.images}
    return state


@lru_cache(16)
def _encoded(text: str) -> mx.array:
    """Layers of one kind share it: on CUDA an array from the host is slow to make and free."""
    return mx.array(np.frombuffer(text.encode(), np.uint8))


def _describe_history(history: History) -> dict[str, Any]:
    # Deferred work is not saved, so the rings must then be recomputed, as after a long trim.
    floor = history.length + 1 if history.deferred else history.floor
    outline = {
        "floor": floor,
        "snapshots": list(history.snapshots),
        "alterations": history.salts,
    }
    images = [[image.start, image.span, *image.pixels.shape[:2]] for image in history.images]
    return outline | {"images": images} if images else outline


def read(state: Mapping[str, mx.array]) -> Contents:
    """The contents of `state`, checked and evaluated, so that its file is no longer needed."""
    try:
        contents = _read(dict(state))
        mx.eval(contents.arrays, [dict(history.snapshots) for history in contents.histories])
    except KeyError as error:
        raise damaged(f"{error!s:.80} is missing or unknown") from error
    except (TypeError, ValueError, RuntimeError) as error:
        raise damaged(f"{error!s:.200}") from error
    return contents


def _read(state: dict[str, mx.array]) -> Contents:
    header = json.loads(np.array(_pop(state, "header", None, mx.uint8)).tobytes())
    check_version(header["version"])
    if header["ratio"] not in ALL_RATIOS or (header["keys"] and not header["ratio"]):
        raise ValueError("its ratio is not one that a model has")
    sizes = (
        _number(header["window"], 1, _MAX_SIDE),
        _number(header["ratio"], 0, max(ALL_RATIOS)),
        _format(*header["rows"]),
        _format(*header["keys"]) if header["keys"] else None,
        float(header["eps"]),
    )
    layout = Layout(*sizes)
    if shared := header.get("shared"):
        layout = SharedLayout(*sizes, _format(*shared["pooled"]), bool(shared["decoder"]))
    offsets = [_number(at, 0, _MAX_POSITION) for at in header["offsets"]]
    arrays, batch = {}, len(offsets)
    if offsets:
        for name, rows in layout.buffers.items():
            length, dtype = rows.stored
            arrays[name] = _pop(state, name, (batch, max(offsets) // layout.ratio, length), dtype)
        for name, ring in layout.rings.items():
            live = _pop(state, name, (batch, _live(ring, offsets), *ring.shape), ring.dtype)
            arrays[name] = rings.paste(live, offsets, ring.slots)
    if len(header["histories"]) not in (0, batch):
        raise ValueError("it has the tokens of only some of its sequences")
    histories = tuple(
        _history(state, row, offsets[row], described)
        for row, described in enumerate(header["histories"])
    )
    if state:
        raise KeyError(min(state))
    return Contents(layout, offsets, arrays, histories)


def _history(state: dict[str, mx.array], row: int, length: int, described: Any) -> History:
    tokens = np.array(_pop(state, f"tokens_{row}", (length,), mx.int32))
    if tokens.min(initial=0) < 0:
        raise ValueError("a token id is negative")
    floor = _number(described["floor"], max(length - RING_SLACK, 0), _MAX_POSITION)
    snapshots = {
        _number(at, 1, length): _pop(state, f"snapshot_{row}_{at}", None, mx.uint8)
        for at in described["snapshots"]
    }
    if any(at % max(ALL_RATIOS) for at in snapshots):
        raise ValueError("a snapshot lies inside a group")
    changes = tuple((_number(at, 0, length), str(text)) for at, text in described["alterations"])
    if changes[:1] != History().salts:
        raise ValueError("its record of steering has no start")
    images = tuple(_image(state, row, *sizes) for sizes in described.get("images", ()))
    return History(length, floor, Tokens(tokens), snapshots, changes, images)


def _image(state: dict[str, mx.array], row: int, start: int, span: int, *sides: int) -> Image:
    height, width = (_number(side, 1, _MAX_SIDE * 4) for side in sides)
    pixels = _pop(state, f"image_{row}_{_number(start, 0, _MAX_POSITION)}", None, mx.uint8)
    return Image(start, _number(span, 1, _MAX_SIDE), np.array(pixels).reshape(height, width, 3))


def _live(ring: Ring, offsets: list[int]) -> int:
    """How many of a ring's latest entries the next token, or a short trim, can need."""
    return max(min(at, RING_SLACK + ring.needed(at - RING_SLACK)) for at in offsets)


def _describe(rows: RowFormat) -> tuple[str, int, str]:
    kind = next(name for name, kind in _FORMATS.items() if type(rows) is kind)
    return kind, rows.width, str(rows.dtype).removeprefix("mlx.core.")


def _format(kind: str, width: int, dtype: str) -> RowFormat:
    return _FORMATS[kind](_number(width, 64, _MAX_SIDE), _DTYPES[dtype])


def _number(value: object, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"its header has {value!r:.40} for a number from {low} to {high}")
    return value


def _pop(
    state: dict[str, mx.array], name: str, shape: tuple[int, ...] | None, dtype: mx.Dtype
) -> mx.array:
    """Take out the array `name`. A shape of None stands for a vector of any length."""
    array = state.pop(name)
    if not isinstance(array, mx.array):
        raise TypeError(f"{name} is not an array")
    shape = shape or (array.size,)
    if array.shape != shape or array.dtype != dtype:
        raise ValueError(f"{name} is {array.dtype} {list(array.shape)}, not {dtype} {list(shape)}")
    return array
