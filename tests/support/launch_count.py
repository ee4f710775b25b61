"""Counts the launches that MLX's own primitives add to a graph whose kernels are stand-ins.

The count is an upper bound for a step under `mx.compile`: it merges repeated work as that does, but
takes no credit for fusing elementwise primitives.
"""

from collections import Counter

import mlx.core as mx
import numpy as np
from numpy.lib.stride_tricks import as_strided

from dsv4_mlx.bench.launch_log import stand_in

# These give their input's buffer another shape, other strides or another type, and launch nothing.
# Each is applied here to a NumPy array without data, to see whether the result is contiguous.
VIEWS = {
    "Broadcast": lambda x, shape, _: np.broadcast_to(x, shape),
    "ExpandDims": lambda x, shape, _: x.reshape(shape),
    "Squeeze": lambda x, shape, _: x.reshape(shape),
    "Transpose": lambda x, _, arguments: x.transpose(arguments[0]),
    "Slice": lambda x, _, arguments: x[tuple(map(slice, *arguments))],
    "Split": lambda x, shape, _: x[tuple(map(slice, shape))],
    "StopGradient": lambda x, *_: x,
}
# These are views of a contiguous input. Of any other they are counted as a copy.
VIEWS_IF_CONTIGUOUS = {"Reshape", "Flatten", "Unflatten", "View"}


def as_on_a_gpu(monkeypatch):
    """Replace the two MLX calls whose graphs here are not the ones that a GPU would run."""

    def copy_if_strided(x):
        # MLX cannot export `contiguous`. A kernel's stand-in is counted in the same way.
        return mx.depends(stand_in(x.shape, x.dtype), [x])

    def dequantize_at_once(*planes, **options):
        # It is one kernel on a GPU, and dozens of primitives on the CPU.
        out = dequantize(*planes, **options)
        return mx.abs(mx.depends(stand_in(out.shape, out.dtype), list(planes)))

    dequantize = mx.dequantize
    monkeypatch.setattr(mx, "contiguous", copy_if_strided)
    monkeypatch.setattr(mx, "dequantize", dequantize_at_once)


def contiguous(shape):
    strides = np.cumprod([1, *shape[:0:-1]])[::-1][: len(shape)]
    return as_strided(np.zeros(1, np.uint8), shape, strides)


def mlx_launches(result):
    """By primitive, for the graph of `result`. Its weights and cache must be `stand_in` arrays."""
    nodes, arrays, stand_ins, counts = [], {}, set(), Counter()
    mx.export_function(nodes.append, lambda _: result, mx.array(0))
    for node in (node for node in nodes if node["type"] == "primitive"):
        name = node["name"]
        inputs = [arrays.get(key, contiguous(shape)) for key, shape, _ in node["inputs"]]
        outputs = {key: shape for key, shape, _ in node["outputs"]}
        if name == "AsStrided":
            stand_ins |= set(outputs)
        elif name == "Depends":
            # It only orders work. But where it stands for a kernel, MLX first copies each input
            # that is not contiguous.
            if node["inputs"][0][0] in stand_ins:
                counts["copy"] += sum(not x.flags.c_contiguous for x in inputs)
            arrays |= dict(zip(outputs, inputs, strict=False))
        elif name in VIEWS:
            for key, shape in outputs.items():
                arrays[key] = VIEWS[name](inputs[0], shape, node["arguments"])
        elif name in VIEWS_IF_CONTIGUOUS:
            counts[name] += not inputs[0].flags.c_contiguous
        elif name == "Concatenate":
            counts[name] += len(inputs)
        elif all(0 not in shape for shape in outputs.values()):
            # Any other primitive is a launch, unless its result is empty.
            counts[name] += 1
    return +counts
