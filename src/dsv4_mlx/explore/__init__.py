"""Look inside a model, edit it and steer it. The figures are in `dsv4_mlx.plot`."""

from .attribution import Attribution, logit_attribution
from .backward import gradients
from .catalog import names
from .directions import find_directions, load_directions, save_directions
from .editing import edit
from .lens import logit_lens
from .patching import Sweep, patching_sweep
from .recording import record, record_prompts
from .steering import steer
from .trace import Trace

__all__ = [
    "Attribution",
    "Sweep",
    "Trace",
    "edit",
    "find_directions",
    "gradients",
    "load_directions",
    "logit_attribution",
    "logit_lens",
    "names",
    "patching_sweep",
    "record",
    "record_prompts",
    "save_directions",
    "steer",
]
