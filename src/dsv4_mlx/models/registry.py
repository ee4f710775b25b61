"""The model variants. A new one is a folder beside this file, and a row of `VARIANTS`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..config import Config, refusal
from ..config.v41 import Config41
from .base import Model
from .dspark import DSpark
from .v4.model import DeepseekV4
from .v4.mtp import MTP
from .v41.dspark import DSpark41
from .v41.model import DeepseekV41


class Variant(NamedTuple):
    name: str
    config: type[Config]
    model: type[Model]
    mtp: type[MTP] | None
    """The draft head that loads with the model, if its checkpoints can have one."""
    dspark: type[DSpark]
    shards: bool
    """Whether it can be split over several machines."""
    reads_files: bool
    """Whether it reads its checkpoint's files while it runs."""


VARIANTS = {
    variant.config.model_type: variant
    for variant in (
        Variant("V4", Config, DeepseekV4, MTP, DSpark, shards=True, reads_files=False),
        Variant("V4.1", Config41, DeepseekV41, None, DSpark41, shards=False, reads_files=True),
    )
}


def read_config(values: Mapping[str, Any]) -> Config:
    """The config of whichever variant the contents of a config.json describe."""
    named = values.get("model_type", Config.model_type)
    if not isinstance(named, str) or named not in VARIANTS:
        known = " and ".join(map(repr, VARIANTS))
        raise refusal("model_type", named, f"only {known} are supported")
    return VARIANTS[named].config.from_dict(values)


def variant_for(config: Config) -> Variant:
    return VARIANTS[config.model_type]


def make_model(config: Config, *, mtp: bool = False, **options: Any) -> Model:
    """A model with placeholder weights."""
    model = variant_for(config).model(config, **options)
    if mtp:
        add_mtp(model)
    return model


def add_mtp(model: Model) -> None:
    """Give a model its multi-token-prediction head, if its variant has one."""
    config, layers = model.config, model.config.num_hidden_layers
    if len(config.compress_ratios) == layers:
        # Some converters cut `compress_ratios` to the main layers. A draft layer's is always 0.
        config = model.config = replace(config, compress_ratios=(*config.compress_ratios, 0))
    if kind := variant_for(config).mtp:
        model.mtp = [kind(config, config.plan(layers))]
