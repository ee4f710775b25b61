"""Named points in the forward pass, at which a value can be observed or edited.

A layer calls `x = step.hook("attn.output", x)`. The step holds the hooks that were attached to the
model when the call began, so a pass never sees them change.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx


class Hook:
    """One open `with` block. A name is a layer's number and a kind, such as `attn.output`."""

    salt = ""
    """A digest of what it does to activations, or empty if it only observes.

    A cache remembers the salt that each token was read under, and is reused only under the same.
    """

    def wants(self, layer: int, kind: str) -> bool:
        return False

    def __call__(self, layer: int, kind: str, value: mx.array) -> mx.array:
        """The value that the pass goes on with. An observer's result is ignored."""
        return value

    def begin(self, step: Any, histories: Any) -> None:
        """For observers: a pass over this `Step` starts, after tokens with these histories."""

    def end(self) -> None:
        """For observers: that pass has been through every layer."""


@dataclass(frozen=True)
class Hooks:
    """The hooks on a model. Attaching or detaching one makes a new set."""

    editors: tuple[Hook, ...] = ()
    observers: tuple[Hook, ...] = ()
    """They need every layer to see every token just once, in a pass that is not compiled."""

    @cached_property
    def salt(self) -> str:
        """Of all the editors together. Saved caches hold it, so its formula cannot change."""
        salts = "".join(hook.salt for hook in self.editors)
        return salts and hashlib.sha256(salts.encode()).hexdigest()[:32]

    def plus(self, hook: Hook) -> Hooks:
        if hook.salt:
            return Hooks((*self.editors, hook), self.observers)
        return Hooks(self.editors, (*self.observers, hook))

    def minus(self, hook: Hook) -> Hooks:
        return Hooks(
            tuple(other for other in self.editors if other is not hook),
            tuple(other for other in self.observers if other is not hook),
        )

    def unobserved(self) -> Hooks:
        """For passes that no caller asked for, such as recomputing after a trim."""
        return Hooks(self.editors)

    def wants(self, layer: int, kind: str) -> bool:
        return any(hook.wants(layer, kind) for hook in (*self.editors, *self.observers))

    def apply(self, layer: int, kind: str, value: mx.array) -> mx.array:
        # Editors go first however the blocks nest, so observers see what the model goes on with.
        for hook in self.editors:
            if hook.wants(layer, kind):
                value = hook(layer, kind, value)
        for hook in self.observers:
            if hook.wants(layer, kind):
                hook(layer, kind, value)
        return value
