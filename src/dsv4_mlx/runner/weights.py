"""Notices when a model's weights change, without reading any of them."""

from __future__ import annotations

import copy
import io
from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

import mlx.core as mx

from .protocol import Runnable


class WeightWatch:
    """Compares a model with how it was when this was made."""

    def __init__(self, model: Runnable) -> None:
        # The views are live: they show later changes to their modules. The model's own is left
        # out, since the model holds this object and a cycle would keep its weights alive.
        self._views: list[Iterable[Any]] = [m.values() for m in model.modules() if m is not model]
        self._members = self._members_of(model)
        self._weights = [member for member in self._members if isinstance(member, mx.array)]
        self._handles = [copy.copy(weight) for weight in self._weights]

    def replaced(self, model: Runnable) -> bool:
        """Whether a module or an array was assigned. It is quick enough for every token."""
        members = self._members_of(model)
        return len(members) != len(self._members) or not all(map(is_, members, self._members))

    def edited(self) -> bool:
        """Whether an array was changed in place. It takes a few milliseconds."""
        return not same_arrays(self._handles, self._weights)

    def _members_of(self, model: Runnable) -> list[Any]:
        return list(chain(model.values(), model.layers, *self._views))


def same_arrays(handles: list[mx.array], arrays: list[mx.array]) -> bool:
    """Whether `arrays` still hold what they held when `copy.copy` took `handles` of them.

    `weight *= 2` keeps the Python object and points it at a new node of MLX's graph. The only
    place where MLX shows a node's identity is the exported graph, so this counts the nodes there.
    """
    return _nodes(handles) == _nodes(handles + arrays)


def _nodes(arrays: list[mx.array]) -> int:
    graph = io.StringIO()
    mx.export_to_dot(graph, mx.depends(mx.array(0), arrays))
    return graph.getvalue().count("{")
