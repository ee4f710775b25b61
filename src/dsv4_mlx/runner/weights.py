"""Notices when a model's weights change, without reading any of them."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

import mlx.core as mx

from ..formats.identity import same_arrays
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
