"""What one op adds to another's launch, when a kernel does the work of both.

A kernel has that work under `#ifdef`, for one of the macros in `defines`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx


class Joined(NamedTuple):
    inputs: Mapping[str, mx.array] = {}
    outputs: Mapping[str, tuple[Sequence[int], mx.Dtype]] = {}
    template: Mapping[str, int | bool | mx.Dtype] = {}
    defines: Mapping[str, str | float] = {}


ALONE = Joined()
