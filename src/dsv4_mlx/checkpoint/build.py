"""Builds a `Model` from an opened checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ..cache import LayerCache, Step
from ..config import Config
from ..errors import Error
from ..models import Model, Model41, model_class
from ..progress import byte_bar
from .checkpoint import Checkpoint
from .engram import open_ngrams
from .matching import Entry, has_mtp, match
from .slots import slots_of
from .tensors import Reader, from_arrays, from_disk

_LARGE = 64 << 20


class LazyModel(Model):
    """What `lazy=True` gives. Whatever needs the tensors' values happens at its first call."""

    pending: Callable[[], None] | None = None

    def read(
        self, tokens: mx.array, cache: list[LayerCache] | None = None
    ) -> tuple[mx.array, mx.array]:
        self._finish()
        return super().read(tokens, cache)

    def catch_up(self, cache: list[LayerCache]) -> mx.array | None:
        self._finish()
        return super().catch_up(cache)

    def forward(self, step: Step, cache: list[LayerCache]) -> tuple[mx.array, mx.array]:
        self._finish()
        return super().forward(step, cache)

    def _finish(self) -> None:
        if self.pending is not None:
            self.pending()
            self.pending = None


class LazyModel41(LazyModel, Model41):
    pass


def activation_dtype(dtype: mx.Dtype | str | None) -> mx.Dtype:
    if dtype is None:
        return mx.bfloat16 if mx.default_device().type == mx.gpu else mx.float32
    name = str(dtype).removeprefix("mlx.core.")
    if name not in ("bfloat16", "float32"):
        why = ": this model's activations can overflow it" if name == "float16" else ""
        raise Error(f"dtype {name} is not supported{why}. Use bfloat16 or float32.")
    return mx.bfloat16 if name == "bfloat16" else mx.float32


def with_draft_ratio(config: Config) -> Config:
    """Some converters cut `compress_ratios` to the trunk. A draft layer's is always 0."""
    if len(config.compress_ratios) > config.num_hidden_layers:
        return config
    return replace(config, compress_ratios=(*config.compress_ratios, 0))


def skeleton(
    checkpoint: Checkpoint, lazy: bool = False, **options: Any
) -> tuple[Model, list[Entry]]:
    """A model of placeholders and what is to fill it, with every name, type and shape checked."""
    mtp = has_mtp(checkpoint.groups)
    config = with_draft_ratio(checkpoint.config) if mtp else checkpoint.config
    kind = model_class(config)
    if lazy:
        kind = LazyModel41 if kind is Model41 else LazyModel
    model = kind(config, mtp=mtp, **options)
    try:
        return model, match(checkpoint.groups, slots_of(model), config)
    except Error as error:
        raise Error(f"{checkpoint}: {error}") from None


def attach_tables(model: Model, checkpoint: Checkpoint) -> None:
    """Give a V4.1 model its Engram tables. The files must be on this machine."""
    folder, config = checkpoint.folder, checkpoint.config
    model.ngrams = open_ngrams(folder, checkpoint.metadata, config, checkpoint.tables)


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
            matrix = entry.read(read, require_now)
            mx.eval(matrix.planes)
            entry.slot.fill(matrix)
            if size >= _LARGE:
                mx.clear_cache()
            bar.update(size)
    mx.clear_cache()
    model.eval()


def fill_lazily(model: Model, entries: list[Entry], checkpoint: Checkpoint) -> None:
    """Give a `LazyModel` its final modules without reading a weight."""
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
