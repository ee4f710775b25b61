"""A digest of everything about a model that decides what its cache holds."""

from __future__ import annotations

import copy
import io
import math
import weakref
from dataclasses import astuple, fields
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
import xxhash

from ..formats.identity import same_arrays
from ..models import Model

_WHOLE = 1 << 16
"""Tensors of up to this many bytes are hashed as they are."""
_ROW = 1 << 14
"""Larger ones are summed on the device, as a table with rows of this many bytes."""
_BATCH = 1 << 30

# Saved sessions are filed under digests of these very strings. They are written out here so that
# renaming a config class or one of its fields cannot orphan anybody's files.
_DTYPES = {mx.float32: "mlx.core.float32", mx.bfloat16: "mlx.core.bfloat16"}
_SECTIONS = {
    "rope_scaling": (
        "Yarn(factor={}, original_max_position_embeddings={}, beta_fast={}, beta_slow={})"
    ),
    "engram": (
        "EngramConfig(layer_ids={}, num_embeddings={}, max_ngram_size={}, vocab_size={}, "
        "n_heads={}, head_dim={}, compressed_vocab_size={}, pad_token_id={})"
    ),
    "vision": (
        "VisionConfig(num_hidden_layers={}, hidden_size={}, num_attention_heads={}, "
        "intermediate_size={}, patch_size={}, rope_theta={}, downsample_ratio={}, "
        "max_image_tokens={}, min_pixels={}, max_wh_ratio={})"
    ),
}


class Fingerprint:
    """Follows a model whose modules, weights or settings may change between calls."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._settings = ""
        self._arrays: dict[str, weakref.ref[mx.array]] = {}
        self._handles: dict[str, mx.array] = {}
        """What each array held, to tell an edit in place. Each goes when its array does."""
        self._digests: dict[str, bytes] = {}

    def changed(self) -> bool:
        """Whether the model differs from when this was last asked. It reads no weight."""
        settings, arrays = _describe(self._model)
        same = {name for name, ref in self._arrays.items() if ref() is arrays.get(name, ref)}
        if not same_arrays([self._handles[name] for name in same], [arrays[name] for name in same]):
            same = set()
        if settings == self._settings and len(same) == len(arrays) == len(self._arrays):
            return False
        self._settings = settings
        self._handles = {name: copy.copy(array) for name, array in arrays.items()}
        self._arrays = {
            name: weakref.ref(array, partial(self._handles.pop, name))
            for name, array in arrays.items()
        }
        self._digests = {name: digest for name, digest in self._digests.items() if name in same}
        return True

    def digest(self) -> str:
        """Of the model as `changed` last saw it. Each tensor is read the first time only."""
        waiting: dict[str, tuple[str, list[mx.array]]] = {}
        size = 0
        missing = [name for name in self._arrays if name not in self._digests]
        for name in missing:
            # A tensor that is gone gives a digest that no model has.
            array = mx.zeros(0) if (held := self._arrays[name]()) is None else held
            waiting[name] = f"{name} {array.dtype} {array.shape}", _summary(array)
            size += array.nbytes
            if size >= _BATCH or name == missing[-1]:
                data = _on_host([part for _, parts in waiting.values() for part in parts])
                for key, (label, parts) in waiting.items():
                    own = data.read(sum(part.nbytes for part in parts))
                    self._digests[key] = xxhash.xxh3_128_digest(label.encode() + own)
                waiting, size = {}, 0
        tensors = b"".join(self._digests[name] for name in sorted(self._digests))
        return xxhash.xxh3_128_hexdigest(self._settings.encode() + tensors)


def _summary(array: mx.array) -> list[mx.array]:
    """Any changed word changes two of these sums, and words that trade places at least one."""
    row = math.gcd(array.nbytes, _ROW)
    if not array.size:
        return []
    if array.nbytes <= _WHOLE or row < 8:
        return [array.flatten()]
    words = array.reshape(-1, row // array.itemsize).view(mx.uint32)
    # Sums wrap, so they can miss one change to every word, such as a flipped sign.
    return [words.sum(axis=0), words.sum(axis=1), words[0]]


def _on_host(parts: list[mx.array]) -> io.BytesIO:
    """Their bytes, from one copy: CUDA moves whatever the host reads into slower memory."""
    joined = mx.concatenate([mx.zeros(0, mx.uint8), *(part.view(mx.uint8) for part in parts)])
    return io.BytesIO(np.asarray(joined).tobytes())


def _describe(model: Model) -> tuple[str, dict[str, mx.array]]:
    """The settings and the tensors of the main model. A drafter changes nothing in the cache."""
    # Without the defaults, so that a release that adds a config key orphans nobody's files.
    config = [
        (field.name, _Spelled(_spell(field.name, value)))
        for field in sorted(fields(model.config), key=lambda field: field.name)
        if (value := getattr(model.config, field.name)) != field.default
    ]
    dtype = _Spelled(_DTYPES[model.dtype])
    settings: list[Any] = [config, dtype, model.round_trips]
    settings += model.cache_settings()
    settings += [model.streaming.digest] if model.streaming else []
    arrays: dict[str, mx.array] = {}
    for path, module in sorted(model.named_modules(), key=lambda pair: pair[0]):
        if path.partition(".")[0] == "mtp":
            continue
        arrays |= {f"{path}.{k}": v for k, v in module.items() if isinstance(v, mx.array)}
        # Such as a LoRA adapter's scale, or how a matrix is quantised.
        for key in ("scale", "bits", "group_size", "mode"):
            if isinstance(value := vars(module).get(key), int | float | str):
                settings.append((path, key, value))
    return repr(settings), arrays


class _Spelled(str):
    """Text that `repr` leaves as it is."""

    def __repr__(self) -> str:
        return str(self)


def _spell(key: str, value: Any) -> str:
    return _SECTIONS[key].format(*astuple(value)) if key in _SECTIONS else repr(value)
