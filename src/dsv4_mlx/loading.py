"""`load` and `load_model`."""

from __future__ import annotations

from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .backend import open_backend
from .checkpoint import adapters, build, drafters, memory
from .checkpoint.checkpoint import Checkpoint, open_checkpoint
from .checkpoint.dense_bits import checked
from .checkpoint.folder import Folder
from .checkpoint.sources import Source, fetch, locate
from .compat.registration import register
from .errors import Error
from .models import Model
from .streaming import model as streaming
from .streaming.budget import Budget, check_size
from .text import releases
from .text import tokenizer as tokenizers


def load(
    source: Source = None,
    *,
    dtype: mx.Dtype | str | None = None,
    backend: str = "auto",
    round_trips: bool = True,
    lazy: bool = False,
    revision: str | None = None,
    expert_cache_gb: float | None = None,
    dense_bits: int | None = None,
    adapter_path: adapters.AdapterPath = None,
) -> tuple[Model, TokenizerWrapper]:
    """Load a model and its tokenizer, ready for `mlx_lm.generate`.

    Args:
        source: A short name from `dsv4 models`, a folder, a .gguf file, a hub id, or `hub/id:file`
            with a GGUF's name or a pattern for it. Without one, the small demo model.
        dtype: Of activations: bfloat16 (the default on a GPU) or float32 (on the CPU).
        backend: `auto`, `metal`, `cuda` or `reference`. A named backend runs or raises.
        round_trips: False turns off the FP8 and FP4 rounding of cache rows and indexer queries.
        lazy: Check every name, type and shape, but read no weight until the first call.
        revision: A branch, tag or commit on the hub.
        expert_cache_gb: Stream the routed experts from disk, and keep this much of them in memory.
            By default they are streamed only if they do not fit, keeping as much as does.
        dense_bits: 4, 5 or 6 rounds the attention and shared-expert matrices to that many bits,
            so that a token reads fewer bytes. It changes the logits.
        adapter_path: A folder that mlx-lm's `lora` wrote.
    """
    options = _model_options(dtype, backend, round_trips, dense_bits)
    adapter = adapters.find(adapter_path, rounded=dense_bits is not None)
    checkpoint = _open(source, revision, lazy, expert_cache_gb, options)
    # Before the weights, so that a fault in it does not cost minutes.
    tokenizer = tokenizer_of(checkpoint)
    return _build(checkpoint, lazy, expert_cache_gb, adapter, options), tokenizer


def load_model(
    source: Source = None,
    *,
    dtype: mx.Dtype | str | None = None,
    backend: str = "auto",
    round_trips: bool = True,
    lazy: bool = False,
    revision: str | None = None,
    expert_cache_gb: float | None = None,
    dense_bits: int | None = None,
    adapter_path: adapters.AdapterPath = None,
) -> Model:
    """As `load`, but the model alone: the checkpoint needs no tokenizer."""
    options = _model_options(dtype, backend, round_trips, dense_bits)
    adapter = adapters.find(adapter_path, rounded=dense_bits is not None)
    checkpoint = _open(source, revision, lazy, expert_cache_gb, options)
    return _build(checkpoint, lazy, expert_cache_gb, adapter, options)


def tokenizer_of(checkpoint: Checkpoint) -> TokenizerWrapper:
    folder = checkpoint.folder
    if checkpoint.gguf is not None:
        return tokenizers.from_gguf(checkpoint.metadata, str(checkpoint))
    if folder.size("tokenizer.json") is None:
        raise Error(
            f"{folder.label('tokenizer.json')} is missing. Copy it from the model's repository, "
            "or use dsv4_mlx.load_model, which needs no tokenizer."
        )
    generation = checkpoint.metadata | folder.optional_json("generation_config.json")
    return tokenizers.from_json(
        folder.json("tokenizer.json"),
        folder.optional_json("tokenizer_config.json"),
        generation.get("eos_token_id"),
        folder.label("tokenizer.json"),
        releases.detect(checkpoint.metadata, str(checkpoint)),
    )


def _model_options(
    dtype: mx.Dtype | str | None, backend: str, round_trips: bool, dense_bits: int | None
) -> dict[str, Any]:
    """The keywords of `build.skeleton`, checked before anything is opened."""
    return {
        "dtype": build.activation_dtype(dtype),
        "backend": open_backend(backend),
        "round_trips": round_trips,
        "dense_bits": checked(dense_bits),
    }


def _open(
    source: Source,
    revision: str | None,
    lazy: bool,
    expert_cache_gb: float | None,
    options: dict[str, Any],
) -> Checkpoint:
    check_size(expert_cache_gb)
    register()
    location = locate(source, revision)

    def approve(download: int) -> None:
        # Files can hold more than is loaded, so only their headers can justify a refusal.
        if expert_cache_gb is not None or (not lazy and download > memory.capacity().nbytes):
            remote = open_checkpoint(*location)
            Budget(str(remote), *build.skeleton(remote, **options)).slots(expert_cache_gb)

    return open_checkpoint(*fetch(location, approve))


def _build(
    checkpoint: Checkpoint,
    lazy: bool,
    expert_cache_gb: float | None,
    adapter: Folder | None,
    options: dict[str, Any],
) -> Model:
    model, entries = build.skeleton(checkpoint, **options)
    budget, automatic = Budget(str(checkpoint), model, entries), expert_cache_gb is None
    # A lazy model of any size can be looked at.
    unchecked = lazy and automatic and not budget.needs.runs(memory.capacity().nbytes)
    fill = partial(build.fill, model, entries, checkpoint)
    if slots := None if unchecked else budget.slots(expert_cache_gb):
        streaming.check_adapter(adapter)
        fill = partial(streaming.fill, model, entries, checkpoint, budget, slots, automatic)
    # A wrong tokenizer should show before minutes of reading.
    build.attach_tables(model, checkpoint, check=not lazy)
    if lazy:
        build.fill_lazily(model, entries, checkpoint)
        model.pending = fill if slots else model.pending
    else:
        fill()
    model.load_drafter = drafters.unloaded(checkpoint)
    return adapters.attach(model, adapter)
