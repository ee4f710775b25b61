"""OpenAI's Chat Completions."""

from __future__ import annotations

from ...text.releases import Release
from .content import log_once
from .conversation import Conversation
from .node import Node
from .tools import CUSTOM_INPUT, Toolbox

_ROLES = ("system", "developer", "user", "assistant", "tool", "latest_reminder")


def read(body: Node, release: Release) -> Conversation:
    conversation = Conversation(release, Toolbox(body, release))
    for message in body.children("messages"):
        role = message.one_of("role", *_ROLES)
        for name in ("function_call", "audio"):
            if message.value.get(name) is not None:
                message.refuse(name, "is not supported: it would not reach the model. Remove it")
        if role != "tool" and message.value.get("name"):
            log_once("A message's name is left out: the prompt has no place for it.")
        conversation.set_effort(message.value.get("reasoning_effort"))
        if role == "assistant":
            _read_reply(message, conversation)
        elif role == "tool":
            call_id = message.get("tool_call_id")
            conversation.add(role, message.parts("content"), tool_call_id=call_id)
        elif message.value.get("content") is None:
            message.refuse("content", "is missing. It must be a string or a list of parts")
        else:
            conversation.add("system" if role == "developer" else role, message.parts("content"))
    return conversation


def _read_reply(message: Node, conversation: Conversation) -> None:
    # mlx-lm and vLLM call it `reasoning`.
    name = "reasoning_content" if message.value.get("reasoning_content") else "reasoning"
    conversation.add_reasoning(message.get(name) if message.value.get(name) else "")
    conversation.add_words(message.parts("content"))
    conversation.continued = message.get("prefix", bool, False)
    for call in message.children("tool_calls"):
        if call.get("type") == "custom":
            called = call.child("custom")
            arguments = {CUSTOM_INPUT: called.get("input", str, "")}
        else:
            called = call.child("function")
            arguments = called.value.get("arguments", {})
        conversation.add_call(call.get("id", str, ""), called.need("name"), arguments)
