"""Drafters that are not loaded with the model: a checkpoint's DSpark, and those published apart."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import mlx.nn as nn
from mlx.utils import tree_flatten

from ..config import Config
from ..config.v41 import Config41
from ..errors import Error
from ..models import Model
from ..models.drafter import Drafter, draft_plan
from ..models.dspark import DSpark, Settings
from ..models.registry import variant_for
from ..models.v4.mtp import MTP
from . import build, memory, shards
from .checkpoint import DRAFTER_TYPES, Checkpoint
from .extras import text_only
from .folder import parts_of
from .gguf_file import read_header
from .gguf_model import DS4_DRAFTERS
from .matching import group, has_dspark, has_mtp, match
from .slots import slots_of
from .sources import Location, download, locate
from .tensors import Tensor

_CONTEXT = 32768
"""A drafter is loaded only if it leaves room for a cache of this many tokens."""
_EXPERT_KEYS = ("dspark_n_routed_experts", "dspark_num_experts_per_tok")
_MAX_BLOCK = 16
_MAX_RANK = 1 << 14


class Unloaded:
    """A drafter takes up to 11 GB, so it is read only once something drafts."""

    def __init__(self, load: Callable[[Model], Drafter]) -> None:
        self._load = load
        self._loaded: Drafter | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Unloaded:
        return self

    def __call__(self, model: Model) -> Drafter:
        if self._loaded is None:
            self._loaded = self._load(model)
        return self._loaded


def unloaded(checkpoint: Checkpoint) -> Unloaded | None:
    """The checkpoint's own DSpark, or else the drafter that the catalogue names for it."""
    if has_dspark(checkpoint.groups):
        groups = {path: held for path, held in checkpoint.groups.items() if path[:4] == "mtp."}
        return Unloaded(partial(_load, checkpoint=replace(checkpoint, tensors=[], groups=groups)))
    source = checkpoint.folder.drafter
    return Unloaded(partial(from_source, source=source)) if source else None


def own(model: Model) -> Drafter | None:
    """The head that came with the model."""
    if model.mtp:
        return model.mtp[0]
    return model.load_drafter(model) if model.load_drafter else None


class Found(NamedTuple):
    location: Location
    settings: dict[str, Any]
    """Named as in config.json."""
    tensors: list[Tensor]


def find(source: str | os.PathLike[str]) -> Found:
    """A drafter's GGUF file or MLX folder. Nothing is downloaded: it may be the main model's."""
    folder, name = location = locate(source)
    if name is None:
        settings = folder.optional_json("config.json")
        if settings.get("model_type") not in DRAFTER_TYPES:
            raise Error(
                f"{folder} holds no drafter. Give a drafter's .gguf file, or a folder whose "
                f"model_type is {' or '.join(DRAFTER_TYPES)}."
            )
        return Found(location, settings, shards.list_tensors(folder))
    headers = [read_header(folder, part) for part in parts_of(name)]
    metadata = headers[0].metadata
    if (found := metadata.get("general.architecture")) not in DS4_DRAFTERS:
        raise Error(
            f"{headers[0].label} has architecture {found!r:.60}, not "
            f"{' or '.join(DS4_DRAFTERS)}. Give one of ds4's drafter files."
        )
    settings = {k.removeprefix("deepseek4.").replace(".", "_"): v for k, v in metadata.items()}
    return Found(location, settings, [tensor for header in headers for tensor in header.tensors()])


def from_source(model: Model, source: str | os.PathLike[str]) -> Drafter:
    location, settings, tensors = find(source)
    return _load(model, Checkpoint(*location, settings, model.config, tensors, group(tensors)))


def _load(model: Model, checkpoint: Checkpoint) -> Drafter:
    groups = dict(checkpoint.groups)
    # A drafter reads no image, so its routers need no bias for them.
    config = text_only(model.config, groups)
    try:
        if has_mtp(groups):
            holder = nn.Module()
            holder.mtp = [drafter := MTP(config, draft_plan(config))]
        else:
            stages = len({path.split(".")[1] for path in groups if path[:4] == "mtp."})
            holder = drafter = _dspark(checkpoint.metadata, config, stages or 1)
            if not any(".confidence_head." in path for path in groups):
                del holder.mtp[-1]["confidence_head"]
        entries = match(groups, slots_of(holder), config)
    except Error as error:
        raise Error(f"The drafter in {checkpoint} does not fit this model. {error}") from None
    # By identity, since a model's layers may share tensors.
    held = {id(array): array.nbytes for _, array in tree_flatten(model.parameters())}
    weights, instead = sum(map(memory.entry_bytes, entries)), "Generate without drafts."
    if model.streaming:
        model.streaming.make_room(weights)
        weights += model.streaming.nbytes
        instead = "Generate without drafts, or keep fewer experts with expert_cache_gb."
    weights, cache = weights + sum(held.values()), memory.cache_bytes(model, _CONTEXT)
    memory.require_room("The model with its drafter", weights, cache, instead)
    # Only now, so that a drafter that does not fit is not downloaded.
    local = download(Location(checkpoint.folder, checkpoint.gguf)).folder
    build.fill(holder, entries, replace(checkpoint, folder=local))
    return drafter


def _dspark(metadata: Mapping[str, Any], config: Config, stages: int) -> DSpark:
    kind = variant_for(config).dspark
    metadata = {**metadata, **(metadata.get("text_config") or {})}
    if isinstance(config, Config41):
        # A model from llama.cpp has no keys for a drafter, so these are taken from the drafter.
        own = {key: metadata[key] for key in _EXPERT_KEYS if type(metadata.get(key)) is int}
        config = replace(config, **own)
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
