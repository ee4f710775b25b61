"""A vision tower or a drafter that cannot be read costs a warning, and not the whole model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import mlx.nn as nn

from ..config import Config
from ..config.v41 import Config41
from ..errors import Error
from ..models.drafter import draft_plan
from ..models.registry import read_config, variant_for
from ..models.v41.vision import add_tower
from .matching import Groups, has_dspark, has_mtp, match
from .names import VISION
from .slots import slots_of


def readable_config(values: Mapping[str, Any], label: str) -> Config:
    """The config, without its vision tower if that is the only part that cannot be read."""
    try:
        return read_config(values)
    except Error as error:
        if values.get("vision_config"):
            return readable_config({**values, "vision_config": None}, label)
        raise Error(f"{label}: {error}") from None


def drop_unreadable(config: Config, groups: Groups) -> tuple[Config, tuple[str, ...]]:
    """Remove such extras from `groups`. Gives the config of what is left, and what to warn of."""
    notes = []
    tower = {path: held for path, held in groups.items() if path.startswith(VISION)}
    if fault := _tower_fault(config, tower, groups) if tower else None:
        notes.append(f"Loading for text only. {fault}")
    if fault or not tower:
        # Text-only conversions keep the whole config, and the routers' biases for images.
        config = text_only(config, groups)
    # Vision-Exp has a bias even in the layers that route by token id, where it has no effect.
    for layer in range(min(config.num_hash_layers, config.num_hidden_layers)):
        groups.pop(f"layers.{layer}.ffn.gate.bias", None)
    head = {path: held for path, held in groups.items() if path.startswith("mtp.")}
    # DSpark is checked when something drafts, since it is not read until then.
    if head and not has_dspark(head) and (fault := _mtp_fault(config, head)):
        notes.append(f"Loading without its drafter. {fault}")
        _remove(groups, head.__contains__)
    return config, tuple(notes)


def text_only(config: Config, groups: Groups) -> Config:
    """Remove all that only images need from `groups` and from the config."""
    _remove(groups, lambda path: path.startswith(VISION) or path.endswith(".gate.bias_vl"))
    return replace(config, vision=None) if isinstance(config, Config41) else config


def _tower_fault(config: Config, tower: Groups, groups: Groups) -> str | None:
    if not isinstance(config, Config41):
        return "The vision tower of V4 Vision-Exp is not supported; V4.1's is."
    if config.vision is None:
        return "Its config has no vision_config that this version can read."
    for layer in range(config.num_hidden_layers):
        if (bias := f"layers.{layer}.ffn.gate.bias_vl") not in groups:
            return f"It has a vision tower, but not {bias}."
    add_tower(holder := nn.Module(), config)
    return _misfit("vision tower", holder, tower, config)


def _mtp_fault(config: Config, head: Groups) -> str | None:
    if not has_mtp(head) or (kind := variant_for(config).mtp) is None:
        return f"{min(head)} is part of neither an MTP head nor a DSpark drafter that we know."
    layers, holder = config.num_hidden_layers, nn.Module()
    plan = config.plan(layers) if len(config.compress_ratios) > layers else draft_plan(config)
    holder.mtp = [kind(config, plan)]
    return _misfit("MTP head", holder, head, config)


def _misfit(what: str, holder: nn.Module, groups: Groups, config: Config) -> str | None:
    try:
        match(groups, slots_of(holder), config)
    except Error as error:
        return f"Its {what} cannot be read: {error}"
    return None


def _remove(groups: Groups, unwanted: Callable[[str], bool]) -> None:
    for path in list(filter(unwanted, groups)):
        del groups[path]
