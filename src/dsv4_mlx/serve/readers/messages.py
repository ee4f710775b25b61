"""Anthropic's Messages."""

from __future__ import annotations

from itertools import groupby

from ...text.releases import Release
from .content import log_once, text_part
from .conversation import Conversation
from .node import Node
from .tools import Tool, Toolbox

_BILLING = "x-anthropic-billing-header:"
"""Claude Code opens its system text with this block, which changes from request to request."""


def read(body: Node, release: Release) -> Conversation:
    conversation = Conversation(release, Toolbox(body, release, can_search=True))
    conversation.continued = True
    system = body.parts("system")
    if isinstance(body.value.get("system"), list):
        system = [part for part in system if not part.get("text", str, "").startswith(_BILLING)]
    conversation.add("system", system)
    for message in body.children("messages"):
        role = message.one_of("role", "user", "assistant", "system")
        conversation.set_effort(message.hint("output_config", dict, {}).get("effort"))
        if role != "system" and message.value.get("content") is None:
            message.refuse("content", "is missing. It must be a string or a list of blocks")
        if message.value.get("clear_at") == "next_user_message":
            log_once("A system message stays despite its clear_at, which keeps the cache valid.")
        reader = {"user": _read_user, "assistant": _read_reply, "system": _read_system}[role]
        reader(message.parts("content"), conversation)
    return conversation


def _read_reply(blocks: list[Node], conversation: Conversation) -> None:
    for block in blocks:
        kind = block.get("type")
        if kind == "thinking":
            conversation.add_reasoning(block.need("thinking"))
        elif kind == "tool_use":
            conversation.add_call(block.need("id"), block.need("name"), block.value.get("input"))
        elif kind != "redacted_thinking":
            conversation.add_words([block])


def _read_user(blocks: list[Node], conversation: Conversation) -> None:
    found: list[Tool] = []
    for are_results, group in groupby(blocks, lambda block: block.get("type") == "tool_result"):
        if not are_results:
            conversation.add("user", _named(list(group), conversation, found))
            continue
        for result in group:
            content = _named(result.parts("content"), conversation, found)
            conversation.add("tool", content, tool_call_id=result.need("tool_use_id"))
    conversation.load(found)


def _named(blocks: list[Node], conversation: Conversation, found: list[Tool]) -> list[Node]:
    """With each reference to a tool as the tool's name. The tools are added to `found`."""
    declared, named = conversation.tools.declared, []
    for block in blocks:
        if block.get("type") == "tool_reference":
            name = block.need("tool_name")
            found += [declared[name]] if name in declared else []
            block = Node(text_part(name))
        named.append(block)
    return named


def _read_system(blocks: list[Node], conversation: Conversation) -> None:
    declared = conversation.tools.declared
    added = [block.child("tool") for block in blocks if block.get("type") == "tool_addition"]
    texts = [block for block in blocks if block.get("type") != "tool_addition"]
    if texts := [block for block in texts if block.value.get("text") != ""]:
        is_later = bool(conversation.messages) and conversation.messages[-1]["role"] != "system"
        if is_later and not conversation.release.system_token:
            # For V4 it becomes user text, so it is marked as Claude Code marks its own.
            text = "\n\n".join(block.need("text") for block in texts)
            texts = [Node(text_part(f"<system-reminder>\n{text}\n</system-reminder>"))]
            conversation.add("user", texts)
        else:
            conversation.add("system", texts)
    tools: list[Tool] = []
    for tool in added:
        if tool.one_of("type", "tool_reference", "tool_definition") == "tool_definition":
            tools += conversation.tools.read([tool.child("definition")])
        elif (name := tool.need("name")) in declared:
            tools.append(declared[name])
    conversation.load(tools)
