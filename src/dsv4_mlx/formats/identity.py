"""Tells whether arrays were changed in place, without reading them."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence

import mlx.core as mx

_INPUT = re.compile(r'^"(\w+)" ->', re.MULTILINE)


def same_arrays(handles: Sequence[mx.array], arrays: Sequence[mx.array]) -> bool:
    """Whether `arrays` still hold what they held when `copy.copy` took `handles` of them.

    `weight *= 2` keeps the Python object and points it at another node of MLX's graph. The only
    place where MLX shows a node's identity is the exported graph, which ends with the inputs of
    its last op.
    """
    graph, count = io.StringIO(), len(arrays)
    mx.export_to_dot(graph, mx.depends(mx.array(0), [*handles, *arrays]))
    nodes = _INPUT.findall(graph.getvalue())
    return not count or nodes[-2 * count : -count] == nodes[-count:]
