"""Named points in the forward pass, at which a value can be observed or edited.

A layer calls `x = step.hook("attn.output", x)`. The step holds the hooks that were attached to the
model when the call began, so a pass never sees them change.
"""

from __future__ import annotations

import hashlib
from _thread import LockType
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx

BEFORE_LAYERS = -1
"""The layer number of the embedding."""
TRANSIENT = "transient-"
"""Starts a salt that no later `with` block will have, so its caches are not worth storing."""


class Hook:
    """One open `with` block. A name is a layer's number and a kind, such as `attn.output`."""

    salt = ""
    """A digest of what it does to activations, or empty if it only observes.

    A cache remembers the salt that each token was read under, and is reused only under the same.
    """
    pure = True
    """Whether an editor's result depends only on its arguments and its salt.

    A pure one is traced into compiled steps, and may run late or twice for a token. Any other is
    called in every pass, while the model's call lasts, and its salt means nothing after its block.
    """

    def wants(self, layer: int, kind: str) -> bool:
        return False

    def __call__(self, step: Any, kind: str, value: mx.array) -> mx.array:
        """The value that this `Step` goes on with. An observer's result is ignored."""
        return value

    def begin(self, step: Any, histories: Any) -> None:
        """For observers: a pass over this `Step` starts, after tokens with these histories."""

    def end(self) -> None:
        """For observers: that pass has been through every layer."""


@dataclass(frozen=True)
class Hooks:
    """The hooks that were on a model at one moment."""

    editors: tuple[Hook, ...] = ()
    observers: tuple[Hook, ...] = ()

    @cached_property
    def salt(self) -> str:
        """Of all the editors together. Saved caches hold it, so its formula cannot change."""
        salts = "".join(hook.salt for hook in self.editors)
        digest = salts and hashlib.sha256(salts.encode()).hexdigest()[:32]
        return digest if all(hook.pure for hook in self.editors) else TRANSIENT + digest

    @property
    def eager(self) -> bool:
        """Whether every layer must see every token just once, in a pass that is not compiled."""
        return bool(self.observers) or not all(hook.pure for hook in self.editors)

    def plus(self, hook: Hook) -> Hooks:
        if hook.salt:
            return Hooks((*self.editors, hook), self.observers)
        return Hooks(self.editors, (*self.observers, hook))

    def unobserved(self) -> Hooks:
        """For passes that no caller asked for, such as recomputing after a trim."""
        return Hooks(self.editors)

    def wants(self, layer: int, kind: str) -> bool:
        return any(hook.wants(layer, kind) for hook in (*self.editors, *self.observers))

    def edits(self, layer: int, kind: str) -> bool:
        return any(hook.wants(layer, kind) for hook in self.editors)

    def apply(self, step: Any, kind: str, value: mx.array) -> mx.array:
        # Editors go first however the blocks nest, so observers see what the model goes on with.
        for hook in self.editors:
            if hook.wants(step.layer, kind):
                value = hook(step, kind, value)
        for hook in self.observers:
            if hook.wants(step.layer, kind):
                hook(step, kind, value)
        return value


class Attached:
    """The hooks that are on a model now."""

    def __init__(self) -> None:
        self.permanent = Hooks()
        self.blocks: dict[Hook, LockType] = {}
        """In the order of entering. A hook counts only while its block holds that lock."""

    def snapshot(self) -> Hooks:
        hooks = self.permanent
        for hook, held in list(self.blocks.items()):
            if held.locked():
                hooks = hooks.plus(hook)
            else:
                self.blocks.pop(hook, None)
        return hooks

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a model is in none of the original's blocks."""
        return {"permanent": self.permanent, "blocks": {}}
