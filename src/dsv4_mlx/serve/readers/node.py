"""Reads a request's JSON, and names the place of whatever has the wrong type."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from ..refusal import Refusal

_NOUNS = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}


@dataclass(frozen=True)
class Node:
    """An object in a request. A member that is null counts as absent."""

    value: Mapping[str, Any]
    where: str = ""

    def get(self, name: str, kind: type = str, default: Any = None) -> Any:
        if (member := self.value.get(name)) is None:
            return default
        if not isinstance(member, kind):
            self.refuse(name, f"must be {_NOUNS[kind]}")
        return member

    def hint(self, name: str, kind: type = str, default: Any = None) -> Any:
        """A member that the request can do without, so that one of another type is passed over."""
        return member if isinstance(member := self.value.get(name), kind) else default

    def need(self, name: str, kind: type = str) -> Any:
        if (member := self.get(name, kind)) is None:
            self.refuse(name, f"is missing. It must be {_NOUNS[kind]}")
        return member

    def one_of(self, name: str, *allowed: str, default: str | None = None) -> str:
        if (member := self.get(name, str, default)) not in allowed:
            self.refuse(
                name, f"is {member!r:.40}, which is not supported. Use {', '.join(allowed)}"
            )
        return member

    def child(self, name: str) -> Node:
        return Node(self.get(name, dict, {}), self._place(name))

    def children(self, name: str) -> list[Node]:
        members = self.get(name, list, [])
        for n, member in enumerate(members):
            if not isinstance(member, dict):
                self.refuse(f"{name}[{n}]", "must be an object")
        return [Node(member, self._place(f"{name}[{n}]")) for n, member in enumerate(members)]

    def parts(self, name: str) -> list[Node]:
        """Content, for which a string is short for one part of text."""
        if isinstance(text := self.value.get(name), str):
            return [Node({"type": "text", "text": text}, self._place(name))]
        return self.children(name)

    def refuse(self, name: str, fault: str) -> NoReturn:
        raise Refusal(f"{self._place(name)} {fault}.")

    def _place(self, name: str) -> str:
        return f"{self.where}.{name}".strip(".")
