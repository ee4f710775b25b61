"""What the agent needs from its user interface."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from .tools import Action


class User(Protocol):
    def check(self) -> None:
        """Raise `Interrupted` if the user wants the work to stop."""

    def prefill(self) -> AbstractContextManager[Callable[[int, int], None]]:
        """A `progress` for `Session.stream`, which also checks."""

    def idle(self) -> AbstractContextManager[None]:
        """A block in which the model has nothing to do."""

    def stream(self, text: str, reasoning: bool) -> None:
        """Show a part of a reply."""

    def writing_call(self, tokens: int) -> None:
        """The reply has gone on for this many tokens with nothing to show, as it does in a call."""

    def end_reply(self) -> None: ...

    def allows(self, action: Action) -> bool:
        """Show an action, and say whether it may run."""

    def show_result(self, action: Action | None, result: str) -> None:
        """`action` is None for a call that failed."""

    def note(self, text: str) -> None: ...
