"""Drafters that are not loaded with the model: a checkpoint's DSpark, and ds4's separate GGUFs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import mlx.nn as nn
from mlx.utils import tree_flatten

from ..config import Config
from ..errors import Error
from ..models import Model
from ..models.drafter import Drafter, draft_plan
from ..models.dspark import DSpark, Settings
from ..models.registry import variant_for
from ..models.v4.mtp import MTP
from . import build, memory
from .checkpoint import Checkpoint
from .folder import parts_of
from .gguf_file import Header, read_header
from .matching import group, has_mtp, match
from .slots import slots_of
from .sources import Location, fetch, locate

_ARCHITECTURES = ("deepseek4_mtp_support", "deepseek4-dspark")
_CONTEXT = 32768
"""A drafter is loaded only if it leaves room for a cache of this many tokens."""
_MAX_BLOCK = 16
_MAX_RANK = 1 << 14


class Unloaded:
    """A checkpoint's DSpark. It takes 11 GB, so it is read only once something drafts."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        groups = {path: held for path, held in checkpoint.groups.items() if path[:4] == "mtp."}
        self._checkpoint = replace(checkpoint, tensors=[], groups=groups)
        self._loaded: Drafter | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Unloaded:
        return self

    def __call__(self, model: Model) -> Drafter:
        if self._loaded is None:
            self._loaded = _load(model, self._checkpoint)
        return self._loaded


def unloaded(checkpoint: Checkpoint) -> Unloaded | None:
    return Unloaded(checkpoint) if "mtp.0.main_proj" in checkpoint.groups else None


def own(model: Model) -> Drafter | None:
    """The head that came with the model."""
    if model.mtp:
        return model.mtp[0]
    return model.load_drafter(model) if model.load_drafter else None


def find_gguf(source: str | os.PathLike[str]) -> tuple[Location, list[Header]]:
    """A drafter's file, or `hub/id:file`. Nothing is downloaded: it may be the main model's."""
    folder, name = location = locate(source)
    if name is None:
        raise Error(f"{folder} holds no drafter. Give the path of a drafter's .gguf file.")
    headers = [read_header(folder, part) for part in parts_of(name)]
    if (found := headers[0].metadata.get("general.architecture")) not in _ARCHITECTURES:
        raise Error(
            f"{headers[0].label} has architecture {found!r:.60}, not "
            f"{' or '.join(_ARCHITECTURES)}. Give one of ds4's drafter files for DeepSeek V4."
        )
    return location, headers


def from_gguf(model: Model, source: str | os.PathLike[str]) -> Drafter:
    location, headers = find_gguf(source)
    metadata = headers[0].metadata
    tensors = [tensor for header in headers for tensor in header.tensors()]
    settings = {k.removeprefix("deepseek4.").replace(".", "_"): v for k, v in metadata.items()}
    local, name = fetch(location)
    return _load(model, Checkpoint(local, name, settings, model.config, tensors, group(tensors)))


def _load(model: Model, checkpoint: Checkpoint) -> Drafter:
    config, groups = model.config, checkpoint.groups
    try:
        if has_mtp(groups):
            holder = nn.Module()
            holder.mtp = [drafter := MTP(config, draft_plan(config))]
        else:
            stages = len({path.split(".")[1] for path in groups if path[:4] == "mtp."})
            holder = drafter = _dspark(checkpoint.metadata, config, stages or 1)
        entries = match(groups, slots_of(holder), config)
    except Error as error:
        raise Error(f"The drafter in {checkpoint} does not fit this model. {error}") from None
    # By identity, since a model's layers may share tensors.
    held = {id(array): array.nbytes for _, array in tree_flatten(model.parameters())}
    weights = sum(held.values()) + sum(map(memory.entry_bytes, entries))
    memory.require_room("The model with its drafter", weights, memory.cache_bytes(model, _CONTEXT))
    build.fill(holder, entries, checkpoint)
    return drafter


def _dspark(metadata: Mapping[str, Any], config: Config, stages: int) -> DSpark:
    kind = variant_for(config).dspark
    metadata = {**metadata, **(metadata.get("text_config") or {})}
    return kind(config, _settings(metadata, config, first=kind.reads_below), stages)


def _settings(metadata: Mapping[str, Any], config: Config, first: int) -> Settings:
    def refusal(key: str, wanted: str) -> Error:
        found = metadata.get(f"dspark_{key}")
        return Error(
            f"Its DSpark {key} is {found!r:.60}, not {wanted}. Use the drafter made for this model."
        )

    def number(key: str, least: int, most: int) -> int:
        value = metadata.get(f"dspark_{key}")
        if type(value) is not int or not least <= value <= most:
            raise refusal(key, f"a number from {least} to {most}")
        return value

    layers, count = metadata.get("dspark_target_layer_ids"), config.num_hidden_layers
    if not (
        isinstance(layers, list)
        and all(type(layer) is int and first <= layer < count for layer in layers)
        and 0 < len(layers) == len(set(layers))
    ):
        raise refusal("target_layer_ids", f"a list of different layers from {first} to {count - 1}")
    return Settings(
        number("block_size", 1, _MAX_BLOCK),
        number("noise_token_id", 0, config.vocab_size - 1),
        number("markov_rank", 1, _MAX_RANK),
        # DeepSeek's code collects the layers' outputs as it passes them.
        tuple(sorted(layers)),
    )
