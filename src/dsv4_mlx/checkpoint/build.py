"""Builds a `Model` from an opened checkpoint."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ..errors import Error
from ..models import Model
from ..models.registry import make_model
from ..progress import byte_bar
from .checkpoint import Checkpoint
from .dense_bits import format_for, rounds
from .engram import open_ngrams
from .matching import Entry, has_mtp, match
from .memory import entry_bytes
from .slots import slots_of
from .tensors import Reader, from_arrays, from_disk

_LARGE = 64 << 20


def activation_dtype(dtype: mx.Dtype | str | None) -> mx.Dtype:
    if dtype is None:
        return mx.bfloat16 if mx.default_device().type == mx.gpu else mx.float32
    name = str(dtype).removeprefix("mlx.core.")
    if name not in ("bfloat16", "float32"):
        why = ": this model's activations can overflow it" if name == "float16" else ""
        raise Error(f"dtype {name} is not supported{why}. Use bfloat16 or float32.")
    return mx.bfloat16 if name == "bfloat16" else mx.float32


def skeleton(
    checkpoint: Checkpoint, *, dense_bits: int | None = None, **options: Any
) -> tuple[Model, list[Entry]]:
    """A model of placeholders and what is to fill it, with every name, type and shape checked."""
    model = make_model(checkpoint.config, mtp=has_mtp(checkpoint.groups), **options)
    try:
        entries = match(checkpoint.groups, slots_of(model), model.config)
    except Error as error:
        raise Error(f"{checkpoint}: {error}") from None
    # Only now: if the config is wrong for the whole model, its extras are not the news.
    for note in checkpoint.notes:
        warnings.warn(f"{checkpoint}: {note}", RuntimeWarning, stacklevel=1)
    if dense_bits is not None:
        entries = [_with_rounding(entry, dense_bits, model.dtype) for entry in entries]
        if not any(entry.rounding for entry in entries):
            warnings.warn(
                f"dense_bits={dense_bits} changes nothing: {checkpoint} already stores its "
                "attention and shared experts in about that many bits, or fewer.",
                RuntimeWarning,
                stacklevel=1,
            )
    return model, entries


def _with_rounding(entry: Entry, bits: int, dtype: mx.Dtype) -> Entry:
    if not rounds(entry.slot):
        return entry
    return replace(entry, rounding=format_for(entry.slot, entry_bytes(entry), bits, dtype))


def attach_tables(model: Model, checkpoint: Checkpoint, *, check: bool = False) -> None:
    """Give a model the Engram tables of its checkpoint, if it has any, from local files.

    With `check`, a tokenizer that does not suit them is refused now, and not at the first call.
    """
    folder, config = checkpoint.folder, checkpoint.config
    if ngrams := open_ngrams(folder, checkpoint.metadata, config, checkpoint.tables):
        model.use_tables(ngrams)
        if check:
            _ = ngrams.classes


def require_now(condition: mx.array, message: str) -> None:
    if not condition.item():
        raise Error(message)


def fill(model: Model, entries: list[Entry], checkpoint: Checkpoint) -> None:
    """Read every weight, one at a time."""
    read = from_disk(checkpoint.folder.path)
    sized = [(sum(tensor.nbytes for tensor in entry.stored.tensors), entry) for entry in entries]
    # Largest first: the room that repacking needs is then room that later weights will take.
    sized.sort(key=lambda pair: -pair[0])
    with byte_bar("Loading", sum(size for size, _ in sized)) as bar:
        for size, entry in sized:
            mx.eval(entry.slot.fill(entry.read(read, require_now)).planes)
            if size >= _LARGE:
                mx.clear_cache()
            bar.update(size)
    mx.clear_cache()
    model.eval()


def fill_lazily(model: Model, entries: list[Entry], checkpoint: Checkpoint) -> None:
    """Give a model its final modules, and leave reading the weights to its first call."""
    if checkpoint.gguf is not None:
        # MLX can defer reads only from its own formats, so these planes are stand-ins.
        for entry in entries:
            entry.slot.fill(entry.outline())
        model.pending = lambda: fill(model, entries, checkpoint)
    else:
        read, conditions = lazy_reader(checkpoint), []
        for entry in entries:
            entry.slot.fill(entry.read(read, lambda *condition: conditions.append(condition)))

        def finish() -> None:
            for condition in conditions:
                require_now(*condition)
            for _, module in model.named_modules():
                mx.eval([value for value in module.values() if isinstance(value, mx.array)])

        model.pending = finish
    model.eval()


def lazy_reader(checkpoint: Checkpoint) -> Reader:
    arrays: dict[str, mx.array] = {}
    for name in {tensor.file for tensor in checkpoint.tensors}:
        loaded = mx.load(str(checkpoint.folder.path / name), format="safetensors")
        assert isinstance(loaded, dict)
        arrays |= loaded
    return from_arrays(arrays)
