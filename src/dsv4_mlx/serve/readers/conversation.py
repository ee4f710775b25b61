"""What a request of any API comes to: messages for the chat format, and tools."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...errors import Error
from ...text.arguments import from_json
from ...text.releases import Release
from .content import Part, log_once, read_parts, text_part
from .node import Node
from .tools import Tool, Toolbox

CUT_ARGUMENTS = "{"
"""What is sent for a call that was cut short. It is not JSON, so that no client can run it."""


class Conversation:
    def __init__(self, release: Release, tools: Toolbox) -> None:
        self.release, self.tools = release, tools
        self.messages: list[dict[str, Any]] = []
        self.continued = False
        """If the last message is the assistant's, the model is to go on with it."""
        self.effort: Any = None
        """The latest reasoning effort that a message has set."""

    def add(self, role: str, content: Iterable[Node], **more: Any) -> None:
        """A message that is not the assistant's."""
        parts = read_parts(content, self.release.images)
        if role == "system" and not any(part.get("text", True) for part in parts):
            return
        self.messages.append({"role": role, "content": parts, **more})

    def add_words(self, content: Iterable[Node]) -> None:
        self._reply()["content"] += _not_empty(read_parts(content))

    def add_reasoning(self, text: str) -> None:
        self._reply()["reasoning_content"] += _not_empty([text_part(text)])

    def add_call(self, call_id: str, name: str, arguments: Any) -> None:
        """`arguments` are an object, or its JSON. Broken JSON is kept, for the model to see."""
        if isinstance(arguments, str) and isinstance(parsed := from_json(arguments), dict):
            arguments = parsed
        arguments = {} if arguments in (None, "", CUT_ARGUMENTS) else arguments
        self._reply()["tool_calls"].append({"id": call_id, "name": name, "arguments": arguments})

    def set_effort(self, effort: Any) -> None:
        if effort is None:
            return
        try:
            self.release.effort_text(None if effort == "none" else effort)
            self.effort = effort
        except Error:
            log_once("A message's reasoning effort is passed over: the model has no such effort.")

    def load(self, tools: Iterable[Tool]) -> None:
        """Tools go where they were loaded. At the prompt's head they would void its whole cache."""
        if schemas := [tool.schema for tool in self.tools.load(tools)]:
            self.messages.append({"role": "system", "content": [], "tools": schemas})

    def _reply(self) -> dict[str, Any]:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            empty: dict[str, Any] = {"content": [], "reasoning_content": [], "tool_calls": []}
            self.messages.append({"role": "assistant", **empty})
        return self.messages[-1]


def _not_empty(parts: list[Part]) -> list[Part]:
    return [part for part in parts if part["text"]]
