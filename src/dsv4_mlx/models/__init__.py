"""Whole models."""

from ..config import Config
from ..config.v41 import Config41
from .v4.model import Model
from .v41.model import Model41

__all__ = ["Model", "Model41", "model_class"]


def model_class(config: Config) -> type[Model]:
    return Model41 if isinstance(config, Config41) else Model
