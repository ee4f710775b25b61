"""Puts a hook on a model for the length of a `with` block."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any, Generic, TypeVar

import mlx.nn as nn

from ..errors import Error
from ..hooks import Hook
from ..models import Model

T = TypeVar("T")


def layers_of(model: Model) -> dict[int, nn.Module]:
    """By number. One rank of a pipeline holds only some."""
    if not isinstance(model, Model):
        raise Error(
            f"This needs a model from dsv4_mlx.load, not a {type(model).__name__}. "
            "Note that load returns a pair: model, tokenizer = dsv4_mlx.load(...)."
        )
    return dict(enumerate(model.layers, model.first_layer))


class _ReleaseLock:
    """A block's `__exit__`, which is that of its lock.

    Ctrl-C can interrupt a Python function before its first line, and the hook would then stay on.
    Releasing a lock is one call into C, which cannot be interrupted.
    """

    def __get__(self, block: Block[Any] | None, owner: type) -> Callable[..., None]:
        if block is None:  # `contextlib.ExitStack` looks it up on the class.
            return lambda block, *error: block.__exit__(*error)
        return block._held.__exit__


class Block(ContextDecorator, Generic[T]):
    """A `with` block that puts a new hook on the model each time it is entered, and yields `value`.

    Blocks can close in any order, as those inside generators do.
    """

    def __init__(self, model: Model, make_hook: Callable[[], Hook], value: T) -> None:
        self._attached, self._make_hook, self._value = model.attached, make_hook, value
        self._held = threading.Lock()

    def __enter__(self) -> T:
        if self._held.locked():
            raise Error("This block is already open. To apply it twice, make a second one.")
        self._attached.snapshot()  # Drops the hook of any earlier use of this block.
        hook = self._make_hook()
        try:
            self._held.acquire()
            self._attached.blocks[hook] = self._held
            return self._value
        except BaseException:
            self._attached.blocks.pop(hook, None)
            self._held = threading.Lock()
            raise

    __exit__ = _ReleaseLock()
