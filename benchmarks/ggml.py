"""llama.cpp's quantisers, for comparison. `micromamba install llama.cpp` has libggml-base."""

from __future__ import annotations

import ctypes
from pathlib import Path

import gguf
import mlx.core as mx
import numpy as np

from dsv4_mlx.convert.blocks import Quantizer


def quantizer(library: Path, name: str) -> Quantizer:
    """As `QUANTIZERS[name]`, by `ggml_quantize_chunk`."""
    kind, chunk = gguf.GGMLQuantizationType[name], ctypes.CDLL(str(library)).ggml_quantize_chunk
    chunk.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    size, nbytes = gguf.GGML_QUANT_SIZES[kind]

    def quantize(values: mx.array, importance: mx.array) -> mx.array:
        x, weights = (np.ascontiguousarray(a, np.float32) for a in (values, importance))
        out = np.empty((x.size // size, nbytes), np.uint8)
        chunk(kind, x.ctypes.data, out.ctypes.data, 0, *x.shape, weights.ctypes.data)
        return mx.array(out)

    return quantize


def widened(name: str, blocks: mx.array, shape: tuple[int, ...]) -> mx.array:
    """The blocks' values, as the `gguf` package reads them."""
    values = gguf.dequantize(np.array(blocks), gguf.GGMLQuantizationType[name])
    return mx.array(values.reshape(shape))
