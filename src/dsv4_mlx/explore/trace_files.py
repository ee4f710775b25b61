"""Saved traces, as safetensors.

    each recorded name   float32 or int32 [batch, tokens or rows, ...]
    tokens, positions    int32 [batch, tokens]
    prefix.ROW.INDEX     int32: the ids before that token of the trace, where they are not simply
                         the tokens that precede it in the trace

The metadata holds the format's version, the names in order, and the model's config as JSON.
"""

from __future__ import annotations

import json
import os
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from ..config import Config
from ..engine.disk_cache import path_of
from ..errors import Error
from ..models.registry import read_config
from .catalog import KINDS, names_in, split
from .files import is_format, write_tensors

_VERSION_KEY, _VERSION = "dsv4_mlx.trace", "1"


class Stored(NamedTuple):
    config: Config
    values: dict[str, np.ndarray]
    tokens: np.ndarray
    positions: np.ndarray
    prefixes: dict[tuple[int, int], np.ndarray]


def write(path: str | os.PathLike[str], trace: Stored) -> None:
    tensors = trace.values | {"tokens": trace.tokens, "positions": trace.positions}
    tensors |= {f"prefix.{row}.{index}": ids for (row, index), ids in trace.prefixes.items()}
    metadata = {
        _VERSION_KEY: _VERSION,
        "names": json.dumps(list(trace.values)),
        "config": json.dumps(trace.config.to_dict()),
    }
    write_tensors(path_of(path), tensors, metadata)


def read(path: str | os.PathLike[str]) -> Stored:
    file = path_of(path)
    try:
        file.open("rb").close()  # The errors of safetensors do not give the system's reason.
        with safe_open(file, "numpy") as stored:
            metadata = stored.metadata() or {}
            if not is_format(file, metadata, _VERSION_KEY, _VERSION, "trace"):
                raise ValueError("it holds other tensors")
        return _parse(metadata, load_file(file))
    except OSError as error:
        raise Error(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise Error(
            f"{file} is not a whole trace: {reason}. Write it again with trace.save(path)."
        ) from None


def _parse(metadata: dict[str, str], tensors: dict[str, np.ndarray]) -> Stored:
    config = read_config(json.loads(metadata["config"]))
    tokens, positions = tensors["tokens"], tensors["positions"]
    if tokens.ndim != 2 or tokens.shape != positions.shape:
        raise ValueError("its tokens and positions do not match")
    if wrong := [name for name, each in tensors.items() if each.dtype not in ("float32", "int32")]:
        raise ValueError(f"{wrong[0]!r:.60} is neither float32 nor int32")
    values = {name: tensors[name] for name in json.loads(metadata["names"])}
    known = set(names_in(dict(enumerate(config.plans))))
    for name, value in values.items():
        if name not in known:
            raise ValueError(f"its model has no {name!r:.60}")
        kind = KINDS[split(name)[1]]
        leading = 1 if kind.by_row else 2
        if value.ndim != kind.ndim or value.shape[:leading] != tokens.shape[:leading]:
            raise ValueError(f"the shape of {name} does not fit its tokens")
    prefixes = {}
    for name, ids in tensors.items():
        if name.startswith("prefix."):
            _, row, index = name.split(".")
            prefixes[int(row), int(index)] = ids.ravel()
    return Stored(config, values, tokens, positions, prefixes)
