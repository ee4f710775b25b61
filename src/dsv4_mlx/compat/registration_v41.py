"""V4.1 as mlx-lm looks for it. `register` makes this `mlx_lm.models.deepseek_v41`."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..checkpoint import build, drafters
from ..checkpoint.checkpoint import Checkpoint, open_checkpoint
from ..checkpoint.folder import Folder
from ..checkpoint.matching import Groups
from ..errors import Error
from ..models import Model41
from . import registration

TOKENIZER_DEFAULTS = registration.TOKENIZER_DEFAULTS


class ModelArgs:
    @staticmethod
    def from_dict(values: dict[str, Any]) -> Checkpoint:
        registration.ModelArgs.from_dict(values)
        # Engram needs the files themselves, and mlx-lm hands a model only their contents.
        frame = inspect.currentframe()
        path = frame and frame.f_back and frame.f_back.f_locals.get("model_path")
        if not isinstance(path, Path):
            raise Error("V4.1 needs its checkpoint's folder for Engram. Use dsv4_mlx.load.")
        return open_checkpoint(Folder(path))


class Model(registration.Model, Model41):
    def __init__(self, args: Checkpoint) -> None:
        super().__init__(args.config)
        build.attach_tables(self, args)
        self.load_drafter = drafters.unloaded(args)
        self._paths = frozenset(args.groups)

    def groups_of(self, weights: dict[str, mx.array]) -> Groups:
        return {p: held for p, held in super().groups_of(weights).items() if p in self._paths}
