"""Our model as mlx-lm looks for it. `register` makes this `mlx_lm.models.deepseek_v4`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx_lm.models.cache
from mlx.utils import tree_flatten

from .. import models
from ..backend import open_backend
from ..cache import LayerCache
from ..checkpoint import build
from ..checkpoint.checkpoint import config_from
from ..checkpoint.matching import Groups, group, has_mtp
from ..checkpoint.tensors import Tensor, from_arrays
from ..config import Config
from ..config.v41 import Config41
from ..errors import Error
from ..formats.matrix import TYPE_NAMES
from ..models.v4.mtp import MTP
from ..text import releases, template
from . import distributed

MODEL_TYPE = "deepseek_v4"
TOKENIZER_DEFAULTS = template.tokenizer_defaults(releases.PREVIEW)


def register() -> None:
    """Make `mlx_lm.load`, and the tools built on it, construct this package's models."""
    from . import registration_v41

    modules = {MODEL_TYPE: sys.modules[__name__], Config41.model_type: registration_v41}
    for name, module in modules.items():
        sys.modules[f"mlx_lm.models.{name}"] = module
        setattr(mlx_lm.models, name, module)
    # `load_prompt_cache` looks a saved entry's class up there, by name.
    mlx_lm.models.cache.LayerCache = LayerCache
    template.install()


class ModelArgs:
    @staticmethod
    def from_dict(values: dict[str, Any]) -> Config:
        config = config_from(values, "config.json")
        # mlx-lm reads these just after it builds the model, and has no other way to be told.
        TOKENIZER_DEFAULTS.update(template.tokenizer_defaults(releases.detect(values)))
        # `sanitize` builds every quantised module from the tensors' own shapes. mlx-lm reads this
        # same dict afterwards, and would try to quantise again each module that it lists.
        if isinstance(listed := values.get("quantization"), dict):
            values["quantization"] = {k: v for k, v in listed.items() if not isinstance(v, dict)}
        return config


class Model(models.Model):
    def __init__(self, args: Config) -> None:
        super().__init__(args, dtype=build.activation_dtype(None), backend=open_backend())
        self.args, self.model_type = args, args.model_type

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        """Take on the modules that `weights` need, and return those under our own names."""
        groups = self.groups_of(weights)
        if has_mtp(groups):
            config = self.config = build.with_draft_ratio(self.config)
            self.mtp = [MTP(config, config.plan(config.num_hidden_layers))]
        read = from_arrays(weights)
        for entry in distributed.match_present(self, groups):
            entry.slot.fill(entry.read(read, build.require_now))
        return dict(tree_flatten(self.parameters()))

    def groups_of(self, weights: dict[str, mx.array]) -> Groups:
        for name, array in weights.items():
            if array.dtype not in TYPE_NAMES:
                raise Error(f"{name} has type {array.dtype}. Convert it to float32 or bfloat16.")
        return group(
            Tensor(name, TYPE_NAMES[array.dtype], array.shape, array.nbytes)
            for name, array in weights.items()
        )

    def shard(self, group: mx.distributed.Group | None = None) -> None:
        distributed.shard(self, group or mx.distributed.init())

    @property
    def model(self) -> distributed.Trunk:
        return distributed.Trunk(self)

    @property
    def cast_predicate(self) -> Callable[[str], bool]:
        """Which parameters `mlx_lm.convert` may cast: only the weights of matrices."""
        return lambda path: path.endswith(".weight") and not path.endswith("norm.weight")
