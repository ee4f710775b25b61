"""Our models as mlx-lm looks for them: a module `mlx_lm.models.<model_type>` for each variant."""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import mlx.core as mx
import mlx_lm.models.cache
from mlx.utils import tree_flatten
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..backend import open_backend
from ..cache import LayerCache
from ..checkpoint import build, drafters
from ..checkpoint.checkpoint import Checkpoint, config_from, open_checkpoint
from ..checkpoint.extras import drop_unreadable
from ..checkpoint.folder import Folder
from ..checkpoint.matching import Groups, group, has_mtp
from ..checkpoint.tensors import Tensor, from_arrays
from ..config import Config
from ..errors import Error
from ..formats.matrix import TYPE_NAMES
from ..models import registry
from ..text import releases, template
from . import distributed, prefill, training

TOKENIZER_DEFAULTS = template.tokenizer_defaults(releases.PREVIEW)


def register() -> None:
    """Make `mlx_lm.load`, and the tools built on it, construct this package's models."""
    for name, module in _MODULES.items():
        sys.modules[module.__name__] = module
        setattr(mlx_lm.models, name, module)
    # `load_prompt_cache` looks a saved entry's class up there, by name.
    mlx_lm.models.cache.LayerCache = LayerCache
    template.install()
    training.install()
    prefill.install()
    mlx_lm.utils._load_tokenizer = _load_tokenizer


def _load_tokenizer(
    model_path: Path, settings: dict[str, Any] | None = None, **options: Any
) -> TokenizerWrapper:
    """mlx-lm's own function, except that our models get the chat format of their release.

    mlx-lm would prefer a Jinja template in the checkpoint. Those that conversions add are
    approximations, mostly without tools. One that the caller passes is still used.
    """
    if options.get("defaults") is TOKENIZER_DEFAULTS:
        release = releases.detect(mlx_lm.utils.load_config(model_path), str(model_path.absolute()))
        options["defaults"] = template.tokenizer_defaults(release)
        if not (settings and settings.get("chat_template")):
            settings = options["defaults"] | (settings or {})
    return mlx_lm.tokenizer_utils.load(model_path, settings, **options)


class ModelArgs(NamedTuple):
    config: Config
    checkpoint: Checkpoint | None
    """For a variant that reads its files as it runs."""

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> ModelArgs:
        config = config_from(values, "config.json")
        # `sanitize` builds every quantised module from the tensors' own shapes. mlx-lm reads this
        # same dict afterwards, and would try to quantise again each module that it lists.
        if isinstance(listed := values.get("quantization"), dict):
            values["quantization"] = {k: v for k, v in listed.items() if not isinstance(v, dict)}
        if not (variant := registry.variant_for(config)).reads_files:
            return cls(config, None)
        checkpoint = open_checkpoint(Folder(_folder_being_loaded(variant.name)))
        return cls(checkpoint.config, checkpoint)


def _folder_being_loaded(name: str) -> Path:
    """mlx-lm hands a model only its files' contents, so this looks into its `load_model`."""
    path = inspect.stack(0)[2].frame.f_locals.get("model_path")
    if not isinstance(path, Path):
        raise Error(f"{name} needs its checkpoint's folder for Engram. Use dsv4_mlx.load.")
    return path


class MlxLmInterface:
    """What mlx-lm's loader and tools ask of a model, beyond calling it. It is mixed into ours."""

    def __init__(self: Any, args: ModelArgs) -> None:
        kind, dtype = registry.variant_for(args.config).model, build.activation_dtype(None)
        kind.__init__(self, args.config, dtype=dtype, backend=open_backend())
        self.args, self.model_type, self._paths = args.config, args.config.model_type, None
        if (checkpoint := args.checkpoint) is not None:
            build.attach_tables(self, checkpoint)
            self.load_drafter = drafters.unloaded(checkpoint)
            self._paths = frozenset(checkpoint.groups)
            _warn(checkpoint.notes)

    def sanitize(self: Any, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        """Take on the modules that `weights` need, and return those under our own names."""
        groups = _groups_of(weights)
        if self._paths is not None:
            groups = {path: held for path, held in groups.items() if path in self._paths}
        else:
            _warn(drop_unreadable(self.config, groups)[1])
        if has_mtp(groups):
            registry.add_mtp(self)
        read = from_arrays(weights)
        for entry in distributed.match_present(self, groups):
            entry.slot.fill(entry.read(read, build.require_now))
        return dict(tree_flatten(self.parameters()))

    def shard(self: Any, group: mx.distributed.Group | None = None) -> None:
        distributed.shard(self, group or mx.distributed.init())

    @property
    def model(self: Any) -> distributed.Trunk:
        return distributed.Trunk(self)

    @property
    def cast_predicate(self) -> Callable[[str], bool]:
        """Which parameters `mlx_lm.convert` may cast: only the weights of matrices."""
        return lambda path: path.endswith(".weight") and not path.endswith("norm.weight")


def _warn(notes: tuple[str, ...]) -> None:
    for note in notes:
        warnings.warn(note, RuntimeWarning, stacklevel=1)


def _groups_of(weights: dict[str, mx.array]) -> Groups:
    for name, array in weights.items():
        if array.dtype not in TYPE_NAMES:
            raise Error(f"{name} has type {array.dtype}. Convert it to float32 or bfloat16.")
    return group(
        Tensor(name, TYPE_NAMES[array.dtype], array.shape, array.nbytes)
        for name, array in weights.items()
    )


def _module_for(model_type: str, variant: registry.Variant) -> ModuleType:
    module = ModuleType(f"mlx_lm.models.{model_type}")
    model = type("Model", (MlxLmInterface, variant.model), {"__module__": module.__name__})
    vars(module).update(Model=model, ModelArgs=ModelArgs, TOKENIZER_DEFAULTS=TOKENIZER_DEFAULTS)
    return module


_MODULES = {name: _module_for(name, variant) for name, variant in registry.VARIANTS.items()}
