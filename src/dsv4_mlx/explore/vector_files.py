"""Files of steering directions, float32 `[layers, hidden]`.

Ours are safetensors, with the tensor `directions` and the format's version in the metadata.
Those of ds4, a C engine for these models, are the bare values: little-endian, with no header.
"""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from ..engine.disk_cache import path_of
from ..errors import Error
from .files import is_format, write_tensors

_VERSION_KEY, _VERSION = "dsv4_mlx.directions", "1"
_TENSOR = "directions"
_REMAKE = "Write the file with dsv4_mlx.explore.save_directions, or with ds4's tools."
_ADVICE = {
    ".f32": "Use a file that was made for this model.",
    ".json": "ds4 keeps the vectors in the .f32 file beside it.",
    ".npy": "Convert it with numpy.load and dsv4_mlx.explore.save_directions.",
}


def write(path: str | os.PathLike[str], units: np.ndarray) -> None:
    """Replace the file in one step."""
    file = path_of(path)
    if file.suffix.lower() == ".f32":
        raise Error(
            f"ds4 would take {path} for one of its own files. Name it *.safetensors, or write one "
            "for ds4 with numpy.array(directions).tofile(path)."
        )
    write_tensors(file, {_TENSOR: units}, {_VERSION_KEY: _VERSION})


def read(path: str | os.PathLike[str], shape: tuple[int, int]) -> np.ndarray:
    """A file of either kind, whatever its name, for a model of that shape."""
    file = path_of(path)
    try:
        with file.open("rb") as stream:
            size, ds4_size = file.stat().st_size, 4 * shape[0] * shape[1]
            data = stream.read(ds4_size) if size == ds4_size else None
    except OSError as error:
        raise Error(
            f"Cannot read the steering file {path}: {error.strerror}. Check the path."
        ) from None
    try:
        vectors = _read_ours(file, shape)
    except SafetensorError:
        if data is None:
            raise Error(
                f"{path} is not a steering file for this model: it is not a whole safetensors "
                f"file, and it has {size:,} bytes where one of ds4's would have {ds4_size:,} "
                f"({shape[0]} layers of {shape[1]} float32 values). "
                + _ADVICE.get(file.suffix.lower(), _REMAKE)
            ) from None
        vectors = np.frombuffer(data, "<f4").reshape(shape)
    # With no header to check, this is what tells a ds4 file from other bytes. It also keeps us in
    # agreement with ds4, which does not normalise what it reads.
    with np.errstate(invalid="ignore"):
        lengths = np.linalg.norm(vectors.astype(np.float64), axis=1)
    if (wrong := np.flatnonzero((lengths != 0) & ~(abs(lengths - 1) < 1e-2))).size:
        raise Error(
            f"In {path}, the vector of layer {wrong[0]} has length {lengths[wrong[0]]:.3g}, not 1 "
            f"or 0. {_REMAKE}"
        )
    return vectors


def _read_ours(file: Path, shape: tuple[int, int]) -> np.ndarray:
    with safe_open(file, "numpy") as stored:
        ours = is_format(file, stored.metadata() or {}, _VERSION_KEY, _VERSION, "steering")
        if not ours or _TENSOR not in stored.keys():  # noqa: SIM118
            raise Error(f"{file} holds tensors, but no steering directions. {_REMAKE}")
        held = stored.get_slice(_TENSOR)
        if (held.get_dtype(), tuple(held.get_shape())) != ("F32", shape):
            raise Error(
                f"{file} holds {held.get_dtype()} directions of shape {held.get_shape()}, but this "
                f"model needs F32 of shape {list(shape)}. {_ADVICE['.f32']}"
            )
        return stored.get_tensor(_TENSOR)
