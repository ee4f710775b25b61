"""OpenAI's Responses, in which a reply's reasoning, words and calls are separate items."""

from __future__ import annotations

from typing import Any

from ...text.releases import Release
from .content import PART_TYPES, log_once, text_part
from .conversation import Conversation
from .node import Node
from .tools import CUSTOM_INPUT, TOOL_SEARCH, Toolbox

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_OTHERS = ("message", "reasoning", "tool_search_output", "additional_tools")


def read(body: Node, release: Release) -> Conversation:
    conversation = Conversation(release, Toolbox(body, release))
    if body.get("instructions"):
        conversation.add("system", body.parts("instructions"))
    if isinstance(body.value.get("input"), str):
        conversation.add("user", body.parts("input"))
    else:
        for item in body.children("input"):
            _read_item(item, conversation)
    return conversation


def _read_item(item: Node, conversation: Conversation) -> None:
    if item.get("type") in PART_TYPES:
        return log_once("A part of content that stands outside any message is left out.")
    kind = item.one_of("type", *_OTHERS, *_CALLS, *_RESULTS, default="message")
    call_id = item.hint("call_id", str, "")
    conversation.continued = item.hint("status") == "incomplete" or kind == "reasoning"
    if kind == "message":
        role = item.one_of("role", "system", "developer", "user", "assistant")
        if role == "assistant":
            conversation.add_words(item.parts("content"))
        else:
            conversation.add("user" if role == "user" else "system", item.parts("content"))
    elif kind == "reasoning":
        # A summary is another model's, since ours are empty.
        conversation.add_reasoning(
            "\n".join(p.hint("text", str, "") for p in item.parts("content"))
        )
    elif kind in _CALLS:
        name = TOOL_SEARCH if kind == "tool_search_call" else item.need("name")
        arguments: Any = item.value.get("arguments")
        if kind == "custom_tool_call":
            arguments = {CUSTOM_INPUT: item.get("input", str, "")}
        name = conversation.tools.full_name(name, item.hint("namespace"))
        conversation.add_call(call_id, name, arguments)
    elif kind in _RESULTS:
        conversation.add("tool", item.parts("output"), tool_call_id=call_id)
    else:
        tools = conversation.tools.read(item.children("tools"))
        if kind == "tool_search_output":
            names = "\n".join(tool.name for tool in tools) or "No tools were found."
            conversation.add("tool", [Node(text_part(names))], tool_call_id=call_id)
        conversation.load(tools)
