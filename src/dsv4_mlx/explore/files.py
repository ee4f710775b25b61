"""What the files of traces and of steering directions share. Both are versioned safetensors."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from ..errors import Error


def write_tensors(file: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Replace the file in one step, so that a failure leaves the old one whole."""
    partial = file.parent / f".{file.name}.{os.getpid()}.partial"
    try:
        try:
            partial.write_bytes(save(tensors, metadata))
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"Cannot write {file}: {error.strerror}. Choose another path.") from None


def is_format(file: Path, metadata: Mapping[str, str], key: str, version: str, what: str) -> bool:
    """Whether the metadata has the `key` of one of our formats. Another version of it raises."""
    if metadata.get(key, version) != version:
        raise Error(
            f"{file} has version {metadata[key]!r:.20} of the {what} format, and this dsv4-mlx "
            f"reads version {version}. Upgrade dsv4-mlx."
        )
    return key in metadata
