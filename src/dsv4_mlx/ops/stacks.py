"""Binds a stack of experts to a kernel without MLX counting all of it.

MLX ends a command buffer once its launches have bound 40 to 50 million elements, and one stack of
Flash's has over 130 million. A slice shares its stack's buffer but counts only its own elements,
so a kernel is given the first expert and indexes past it.

Slicing at every token would cost the host more than it saves. It is therefore done only while a
decode step is traced: the slices become constants of that graph, and are dropped with it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import mlx.core as mx

from ..formats.matrix import Matrix

_CONSTANT = ContextVar("stacks_are_constants", default=False)


@contextmanager
def as_constants() -> Iterator[None]:
    """Surrounds the tracing of a graph that has the weights as constants, not as inputs."""
    token = _CONSTANT.set(True)
    try:
        yield
    finally:
        _CONSTANT.reset(token)


def for_binding(stacks: Sequence[Matrix]) -> Sequence[Matrix]:
    """What to pass to a kernel that reads any expert of `stacks`."""
    if not _CONSTANT.get():
        return stacks
    firsts = [Matrix(stack.format, tuple(map(first_expert, stack.planes))) for stack in stacks]
    # A graph would replay a slice that is still lazy.
    mx.eval([first.planes for first in firsts])
    return firsts


def first_expert(plane: mx.array) -> mx.array:
    """`[1, elements]`, followed in memory by the other experts."""
    # A view as a wider type copies exactly those arrays that are not row-contiguous.
    # `mx.contiguous` would also copy one whose buffer merely has room to spare.
    return plane.flatten(1).view(mx.uint64)[:1].view(plane.dtype)
