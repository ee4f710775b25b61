"""Look inside a model and steer it. The figures are in `dsv4_mlx.plot`."""

from .catalog import names
from .directions import find_directions, load_directions, save_directions
from .recording import record
from .steering import steer
from .trace import Trace

__all__ = [
    "Trace",
    "find_directions",
    "load_directions",
    "names",
    "record",
    "save_directions",
    "steer",
]
