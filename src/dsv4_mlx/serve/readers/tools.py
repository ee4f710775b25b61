"""The tools that a request declares, and which of them the model may call."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...text.releases import Release
from ..refusal import Refusal
from .content import log_once
from .node import Node

_NAME = re.compile(r'[^\s"<>]{1,256}')
CUSTOM_INPUT = "input"
"""A custom tool takes free text, which the model writes as this one parameter."""
TOOL_SEARCH = "tool_search"


@dataclass(frozen=True)
class Tool:
    name: str
    """As the model knows it, with its namespace."""
    own_name: str
    namespace: str | None = None
    kind: str = "function"
    """Or `custom`, or `tool_search`. The model sees all of them as functions."""
    description: str = ""
    parameters: Any = None
    examples: Any = None
    strict: bool = False
    deferred: bool = False
    """It enters the prompt only where a search loads it."""

    @property
    def schema(self) -> dict[str, Any]:
        """As the prompt shows it."""
        shown = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return shown | ({"input_examples": self.examples} if self.examples else {})


def _fields(node: Node) -> Node:
    """Chat Completions nests them under the type's name, and the other APIs do not."""
    kind = node.get("type", str, "function")
    nested = Node(node.hint(kind, dict, {}))
    is_flat = kind not in node.value or (node.hint("name") and not nested.hint("name"))
    return node if is_flat else node.child(kind)


def _name(node: Node) -> str:
    if not _NAME.fullmatch(name := node.need("name")):
        node.refuse("name", 'must have 1 to 256 characters, and no white space, <, > or "')
    return name


def _parameters(node: Node, kind: str) -> dict[str, Any]:
    if kind != "custom":
        for name in ("parameters", "input_schema"):
            if (schema := node.hint(name, dict)) is not None:
                return schema
        return node.get("parameters", dict, {})
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    given = Node(node.hint("format", dict, {}))
    grammar = Node(given.hint("grammar", dict, given.value))
    if definition := grammar.hint("definition"):
        text["description"] += f" It must fit this {grammar.hint('syntax')} grammar:\n{definition}"
    return {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}


class Toolbox:
    """Reads `tools` and `tool_choice`. `can_search` says that a deferred tool can be loaded."""

    def __init__(self, body: Node, release: Release, can_search: bool = False) -> None:
        self._namespace_mark = release.namespace_mark
        nodes = body.children("tools")
        self._full_names: dict[tuple[str, str], str] = {}
        self._taken = {node.hint("name") for node in nodes if node.get("type") != "namespace"}
        self.declared: dict[str, Tool] = {}
        for tool in self.read(nodes):
            if self.declared.setdefault(tool.name, tool) is not tool and not tool.namespace:
                raise Refusal(f"Two tools are named {tool.name:.80}. Give each its own name.")
        self._required, self._allowed = self._choice(body)
        tools = self.offered
        if can_search or any(tool.kind == TOOL_SEARCH for tool in tools):
            tools = [tool for tool in tools if not tool.deferred] or tools
        self.first = tools
        """Those at the head of the prompt."""
        self._shown = {tool.name for tool in tools}

    @property
    def offered(self) -> list[Tool]:
        return [tool for tool in self.declared.values() if self.allows(tool.name)]

    @property
    def forced(self) -> bool:
        return self._required and bool(self.offered)

    def allows(self, name: str) -> bool:
        return self._allowed is None or name in self._allowed

    def full_name(self, name: str, namespace: str | None) -> str:
        """As the model knows the tool. It gets a number if another tool has that name already."""
        if not namespace:
            return name
        if (namespace, name) not in self._full_names:
            full = f"{namespace}{self._namespace_mark}{name}"
            while full in self._taken:
                full += f"_{len(self._taken)}"
            self._taken.add(full)
            self._full_names[namespace, name] = full
        return self._full_names[namespace, name]

    def read(self, nodes: Iterable[Node], namespace: Node | None = None) -> list[Tool]:
        """In any API's shape."""
        tools: list[Tool] = []
        for node in nodes:
            kind = node.get("type", str, "function")
            is_own_search = kind == TOOL_SEARCH and node.get("execution") == "client"
            if kind == "namespace":
                tools += self.read(node.children("tools"), node)
            elif kind in ("function", "custom") or is_own_search:
                tools.append(self._tool(_fields(node), kind, namespace))
            else:
                node.refuse(
                    "",
                    f"is the hosted tool {kind!r:.40}, and this server runs no tools. "
                    "Turn it off in the client",
                )
        return tools

    def load(self, tools: Iterable[Tool]) -> list[Tool]:
        """Those of the tools that a search found which the prompt has not yet shown."""
        new = []
        for tool in tools:
            self.declared.setdefault(tool.name, tool)
            if self.allows(tool.name) and tool.name not in self._shown:
                self._shown.add(tool.name)
                new.append(tool)
        return new

    def check_choice(self) -> None:
        """Call it once the history is read, since a search there may have loaded the tool."""
        if self._required and not self.declared:
            log_once("tool_choice forces a call, but there are no tools, so the model answers.")
        elif self.declared and (unknown := (self._allowed or set()) - self.declared.keys()):
            raise Refusal(f"tool_choice names {min(unknown):.80}, which is not in tools. Add it.")

    def _tool(self, node: Node, kind: str, namespace: Node | None) -> Tool:
        if kind == "custom" and node.hint("input_schema", dict) is not None:
            kind = "function"  # Anthropic's name for an ordinary tool.
        name = TOOL_SEARCH if kind == TOOL_SEARCH else _name(node)
        group = _name(namespace) if namespace else None
        descriptions = (one.hint("description") for one in (namespace, node) if one)
        return Tool(
            self.full_name(name, group),
            name,
            group,
            kind,
            "\n".join(filter(None, descriptions)),
            _parameters(node, kind),
            node.hint("input_examples", list),
            node.hint("strict", bool, False),
            node.hint("defer_loading", bool, False),
        )

    def _choice(self, body: Node) -> tuple[bool, set[str] | None]:
        """Whether a call is required, and the names that are allowed, if not all are."""
        if not isinstance(body.value.get("tool_choice"), dict):
            mode = body.one_of("tool_choice", "auto", "none", "required", default="auto")
            return mode == "required", set() if mode == "none" else None
        choice = body.child("tool_choice")
        if choice.get("type", str, "").startswith("web_search"):
            log_once("tool_choice asks for a web search, which this server does not run.")
            return False, None
        named = ("tool", "function", "custom")
        mode = choice.one_of("type", "auto", "none", "any", "required", "allowed_tools", *named)
        if mode in named:
            return True, {self._chosen(choice)}
        if mode == "allowed_tools":
            choice = _fields(choice)
            required = choice.one_of("mode", "auto", "required", default="auto") == "required"
            return required, set(map(self._chosen, choice.children("tools")))
        return mode in ("any", "required"), set() if mode == "none" else None

    def _chosen(self, node: Node) -> str:
        if node.get("type") == TOOL_SEARCH:
            return TOOL_SEARCH
        name = _fields(node).need("name")
        full = self.full_name(name, node.hint("namespace"))
        return name if name in self.declared and full not in self.declared else full
