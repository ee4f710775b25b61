"""Finds stop strings in text that arrives in pieces."""

from __future__ import annotations

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = list(stops)
        self._held = ""
        """Text that is not sent yet, since it may be the start of a stop string."""
        self.found: str | None = None

    def feed(self, text: str, last: bool = False) -> str:
        """The text that is now certain to come before any stop string. `last` holds none back."""
        if self.found:
            return ""
        text = self._held + text
        if found := [(text.find(stop), len(stop), stop) for stop in self._stops if stop in text]:
            at, _, self.found = min(found)
            return text[:at]
        safe = min((_start_of(stop, text) for stop in self._stops if not last), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _start_of(stop: str, text: str) -> int:
    """The first place from which `text` could grow into `stop`."""
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
