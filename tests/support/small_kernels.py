"""Runs a few lines of Metal in the emulator."""

import emulator
import mlx.core as mx
import pytest

PREAMBLE = "const uint i = thread_position_in_grid.x, lane = thread_index_in_simdgroup;\n"
needs_emulator = pytest.mark.skipif(
    not emulator.SUPPORTED, reason="the emulator needs x86-64 Linux"
)


def run(body, x=None, *, header="", threads=64, group=64, size=None, dtype=mx.float32, **call):
    """Runs a kernel with one input `x` and one output `out` of type T."""
    kernel = emulator.metal_kernel("test", ["x"], ["out"], PREAMBLE + body, header + "\n")
    (out,) = kernel(
        inputs=[mx.arange(64, dtype=mx.float32) if x is None else x],
        template=[("T", dtype), *call.pop("template", [])],
        grid=(threads, 1, 1),
        threadgroup=(group, 1, 1),
        output_shapes=[(size or threads,)],
        output_dtypes=[dtype],
        **call,
    )
    return out


def rejects(message, body, *args, **kwargs):
    with pytest.raises(emulator.Fault, match=message):
        run(body, *args, **kwargs)
