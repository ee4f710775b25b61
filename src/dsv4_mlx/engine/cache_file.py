"""A cached sequence as one safetensors file. docs/sessions.md describes the format.

Files outlive the code that wrote them: any change here needs a new `VERSION`. In the file, the
prompt's checkpoint is called `bookmark`, recent hidden states `trail`, and the salts `alterations`.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import mlx.core as mx
import xxhash
from safetensors import SafetensorError, safe_open

from .. import cache as caches
from ..cache import LayerCache
from ..cache.serialize import damaged
from ..errors import Error
from .sequence import CachedSequence, PrefixKey, PromptCheckpoint, RecentHidden

VERSION = "1"
PARTIAL = ".partial"
"""Ends the name of a file that is still being written."""

_BLANK = "0" * 32
_CHECKSUM = re.compile(rb'"checksum": ?"([0-9a-f]{32})"')
_MAX_HEADER = 1 << 24
_BLOCK = 1 << 20


def write(path: Path, sequence: CachedSequence, fingerprint: str) -> None:
    place(path, lambda file: dump(file, sequence, fingerprint))


def dump(file: BinaryIO, sequence: CachedSequence, fingerprint: str) -> None:
    """All of the file but its checksum."""
    arrays, metadata = caches.to_arrays(sequence.cache)
    prefix_key, mark = sequence.prefix_key(), sequence.checkpoint
    arrays["session.tokens"] = mx.array(prefix_key.tokens)
    recents = {"trail": sequence.recent.cut_to(sequence.length)}
    if mark:
        recents["bookmark.trail"] = mark.recent.cut_to(mark.length)
        for layer, rings in enumerate(mark.rings):
            arrays |= {f"session.bookmark.{layer}.{name}": ring for name, ring in rings.items()}
    arrays |= {f"session.{name}": t.since(t.start) for name, t in recents.items() if t.parts}
    metadata |= {
        "session": VERSION,
        "fingerprint": fingerprint,
        "spans": json.dumps(prefix_key.spans),
        "alterations": json.dumps(prefix_key.salts),
        "bookmark": json.dumps(mark and [mark.floor, mark.length]),
        "checksum": _BLANK,
    }
    mx.save_safetensors(file, arrays, metadata)


def place(path: Path, fill: Callable[[BinaryIO], object]) -> None:
    """Replace `path` in one step with a `dump`, in a file that only its owner can read."""
    handle, partial = tempfile.mkstemp(PARTIAL, f".{path.name}.", path.parent)
    try:
        with open(handle, "w+b") as file:
            fill(file)
            at, _, checksum = _checksums(file)
            file.seek(at)
            file.write(checksum)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def peek(path: Path) -> tuple[PrefixKey, str]:
    """The prefix key and the fingerprint that a file claims. Only `read` checks them."""
    with _parsing(), safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        _check_version(metadata)
        spans = [(int(first), int(last)) for first, last in json.loads(metadata["spans"])]
        (first, *changes) = ((int(at), str(d)) for at, d in json.loads(metadata["alterations"]))
        tokens = file.get_tensor("session.tokens").ravel()
        return PrefixKey(tokens, spans, (first, *changes)), metadata["fingerprint"]


def read(path: Path, fingerprint: str) -> CachedSequence:
    """The sequence in a file, if it is whole and the model of `fingerprint` made it."""
    # One handle throughout, so that what is loaded is what was checked.
    with open(path, "rb") as file, _parsing():
        _, claimed, checksum = _checksums(file)
        if claimed != checksum:
            raise damaged("it is cut short or its bytes have changed")
        file.seek(0)
        loaded = mx.load(file, format="safetensors", return_metadata=True)
        assert isinstance(loaded, tuple)
        arrays, metadata = loaded
        _check_version(metadata)
        if metadata["fingerprint"] != fingerprint:
            raise foreign()
        ours = {name: arrays.pop(name) for name in list(arrays) if name.startswith("session.")}
        mx.eval(ours)
        cache = caches.from_arrays(arrays, metadata)
        mark = json.loads(metadata["bookmark"])
        recent = _recent_hidden(ours.get("session.trail"), cache[0].offset)
        return CachedSequence(cache, (), recent, mark and _checkpoint(ours, cache, *mark))


def foreign() -> Error:
    return Error(
        "This saved cache was made with other weights, adapters or config, or another setting of "
        "dtype, round_trips, dense_bits, early_exit or expert streaming. "
        "Load the model as it was then, or read the prompt again."
    )


def _checkpoint(
    arrays: Mapping[str, mx.array], cache: list[LayerCache], floor: int, length: int
) -> PromptCheckpoint:
    if not 0 <= floor <= length <= cache[0].offset:
        raise ValueError("its prompt's checkpoint lies outside it")
    rings = []
    for layer, entry in enumerate(cache):
        rings.append({n: arrays[f"session.bookmark.{layer}.{n}"] for n in entry.layout.rings})
        for name, ring in rings[-1].items():
            if (ring.shape, ring.dtype) != (entry.arrays[name].shape, entry.arrays[name].dtype):
                raise ValueError("its prompt's checkpoint does not fit its layers")
    return PromptCheckpoint(
        floor, length, rings, _recent_hidden(arrays.get("session.bookmark.trail"), length)
    )


def _recent_hidden(hidden: mx.array | None, end: int) -> RecentHidden:
    return RecentHidden(end, () if hidden is None else ((hidden, hidden.shape[1]),))


def _check_version(metadata: Mapping[str, str]) -> None:
    if "session" not in metadata:
        raise _not_ours()
    if metadata["session"] != VERSION:
        raise Error(
            f"This saved session has format version {metadata['session']:.40}, and this release of "
            f"dsv4-mlx reads only version {VERSION}. Upgrade, or read the prompt again."
        )


def _not_ours() -> Error:
    return Error(
        "This is not a file that a Session saved, or its start is damaged. "
        "For a file that mlx-lm saved, use its load_prompt_cache."
    )


def _checksums(file: BinaryIO) -> tuple[int, bytes, bytes]:
    """Where the checksum stands, what it is, and what it should be."""
    file.seek(0)
    size = file.read(8)
    header = size + file.read(min(int.from_bytes(size, "little"), _MAX_HEADER))
    if not (found := _CHECKSUM.search(header)):
        raise _not_ours()
    digest = xxhash.xxh3_128(header[: found.start(1)] + _BLANK.encode() + header[found.end(1) :])
    while block := file.read(_BLOCK):
        digest.update(block)
    return found.start(1), found[1], digest.hexdigest().encode()


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise damaged(f"{error!s:.200}") from None
