"""An mlx-lm adapter folder, applied to a model from any source."""

from __future__ import annotations

import os
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import load_adapters

from ..errors import Error
from ..models import Model
from .folder import Folder
from .shards import read_header

_CONFIG, _WEIGHTS = "adapter_config.json", "adapters.safetensors"

AdapterPath = str | os.PathLike[str] | None


def find(adapter_path: AdapterPath, *, rounded: bool = False) -> Folder | None:
    """Checks the folder's files, so that a fault in them shows before the model is read."""
    if adapter_path is None:
        return None
    advice = "Give the folder that `dsv4 mlx-lm lora --adapter-path` wrote."
    if not isinstance(adapter_path, str | os.PathLike) or not os.fspath(adapter_path):
        raise Error(f"adapter_path is {adapter_path!r:.60}. {advice}")
    folder = Folder(Path(os.path.expanduser(adapter_path)).absolute())
    if absent := [name for name in (_CONFIG, _WEIGHTS) if folder.size(name) is None]:
        raise Error(f"{folder} is no adapter: there is no {' or '.join(absent)} in it. {advice}")
    settings = folder.json(_CONFIG)
    full = settings.get("fine_tune_type") == "full"
    if full and rounded:
        raise Error(
            f"{folder} holds a full fine-tune, whose weights would replace those that dense_bits "
            "rounds. Leave dense_bits out, or load the folder that `dsv4 mlx-lm fuse` writes."
        )
    needed = () if full else ("num_layers", "lora_parameters")
    if absent := [key for key in needed if key not in settings]:
        raise Error(f"{folder.label(_CONFIG)} lacks {' and '.join(absent)}. {advice}")
    read_header(folder, _WEIGHTS)
    return folder


def changes_routed_experts(adapter: Folder) -> bool:
    return any(".ffn.experts." in tensor.name for tensor in read_header(adapter, _WEIGHTS))


def attach(model: Model, adapter: Folder | None) -> Model:
    """A lazy model gets its adapter with its weights, since reading them replaces its modules."""
    if adapter is None:
        return model
    if (read_weights := model.pending) is None:
        _apply(model, adapter)
    else:

        def finish() -> None:
            read_weights()
            _apply(model, adapter)

        model.pending = finish
    return model


def _apply(model: Model, adapter: Folder) -> None:
    try:
        load_adapters(model, str(adapter.path))
    # mlx-lm does not check the types of the settings that it reads.
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        reason = " ".join(line.strip() for line in str(error).splitlines()[:3])
        raise Error(
            f"The adapter in {adapter} does not fit this model: {reason}. "
            "Use the model that it was trained on, in any layout."
        ) from None
    # New modules start in training mode, where dropout is on.
    model.eval()
    mx.eval([array for name, array in tree_flatten(model.parameters()) if "lora_" in name])
