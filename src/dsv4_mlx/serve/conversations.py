"""Chat Completions, Responses and Messages requests as prompts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..text import chat
from ..text.arguments import schemas_of
from ..text.messages import INTERRUPTED
from ..text.releases import Release
from . import fields
from .formats import grammar_for, read_format
from .own_replies import OwnReplies
from .prompts import require_fit, work_for
from .readers.chat import read as read_chat
from .readers.conversation import Conversation
from .readers.messages import read as read_messages
from .readers.node import Node
from .readers.responses import read as read_responses
from .readers.tools import Toolbox
from .refusal import Refusal
from .settings import IMAGE_TOKENS, Settings
from .work import Chat, Work
from .writers.base import Writer
from .writers.chat import ChatWriter
from .writers.messages import MessagesWriter
from .writers.responses import ResponsesWriter


@dataclass(frozen=True)
class Api:
    rules: fields.Rule
    read: Callable[[Node, Release], Conversation]
    writer: type[Writer]


CHAT = Api(fields.CHAT, read_chat, ChatWriter)
RESPONSES = Api(fields.RESPONSES, read_responses, ResponsesWriter)
MESSAGES = Api(fields.MESSAGES, read_messages, MessagesWriter)


@dataclass(frozen=True)
class Prepared:
    api: Api
    body: dict[str, Any]
    work: Work
    tools: Toolbox
    thinking: bool
    continued: bool
    opened: list[str]
    """The start of a forced tool call, prefilled in the prompt and fed to the parser too."""
    single_call: bool


def prepare(
    api: Api, body: dict[str, Any], tokenizer: Any, settings: Settings, own_replies: OwnReplies
) -> Prepared:
    api.rules(body, "")
    release = settings.release
    conversation = api.read(Node(body), release)
    messages, tools = conversation.messages, conversation.tools
    tools.check_choice()
    thinking, effort = _thinking(api, body, conversation, settings)
    schemas = schemas_of([tool.schema for tool in tools.declared.values()])
    for message in messages:
        if message.get("tool_calls"):
            own_replies.restore(message, schemas)
    if messages and messages[-1].get("tool_calls"):
        # As when a client sends back a reply that was cut short.
        messages.append({"role": "tool", "content": INTERRUPTED})
    continued = _continues(conversation)
    single = body.get("parallel_tool_calls") is False or bool(
        _nested(body, "tool_choice", "disable_parallel_tool_use")
    )
    answer = read_format(Node(body))
    if answer and continued and messages[-1]["content"]:
        raise Refusal("A JSON format cannot go on from the assistant's text. Remove one of them.")
    if answer:
        _show_schema(messages, answer.shown)
    grammar = grammar_for(tokenizer, release, tools, answer, thinking=thinking, single=single)

    opened = chat.markup(f"\n\n<{release.calls}>\n") if tools.forced and not grammar else []
    if opened and len(tools.offered) == 1:
        opened += [*chat.markup(f"<{release.invoke}"), f' name="{tools.offered[0].name}">\n']
    form = {
        "release": release.name,
        "tools": [tool.schema for tool in tools.first],
        "enable_thinking": thinking,
        "reasoning_effort": effort,
        "continue_final_message": continued,
    }
    whole = Chat(messages, form, chat.encode_pieces(tokenizer, opened))
    prompt, size = _encode(whole, tokenizer, settings.context)

    work = replace(
        work_for(prompt, size, body, tokenizer, settings),
        logprobs=_logprobs(body),
        grammar=grammar,
        in_reasoning=thinking and not (continued and messages[-1]["content"]),
        budget=_nested(body, "thinking", "budget_tokens"),
    )
    return Prepared(api, body, work, tools, thinking, continued, opened, single)


def _show_schema(messages: list[dict[str, Any]], schema: Any) -> None:
    if messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": []})
    for message in messages[:1]:
        message["response_format"] = schema


def _logprobs(body: Mapping[str, Any]) -> int | None:
    top = int(body.get("top_logprobs", 0))
    asked = top or body.get("logprobs") or fields.LOGPROBS_INCLUDED in body.get("include", ())
    return top if asked else None


def _encode(whole: Chat, tokenizer: Any, context: int) -> tuple[list[int] | Chat, int]:
    pieces = chat.pieces(whole.messages, **whole.options)
    require_fit(tokenizer, pieces, context)
    encoded = chat.encode_pieces(tokenizer, pieces)
    ids = encoded + whole.reply_start
    return whole if encoded.images else ids, len(ids) + len(encoded.images) * (IMAGE_TOKENS - 1)


def _nested(body: Mapping[str, Any], name: str, member: str) -> Any:
    return body[name].get(member) if isinstance(body.get(name), dict) else None


def _thinking(
    api: Api, body: Mapping[str, Any], conversation: Conversation, settings: Settings
) -> tuple[bool, Any]:
    extra = body.get("chat_template_kwargs", {})
    efforts = (
        None if conversation.tools.forced else conversation.effort,
        body.get("reasoning_effort"),
        extra.get("reasoning_effort"),
        _nested(body, "reasoning", "effort"),
        _nested(body, "output_config", "effort"),
    )
    effort = next((effort for effort in efforts if effort is not None), None)
    kind = _nested(body, "thinking", "type")
    switches = (
        False if effort == "none" else None,
        kind and kind != "disabled",
        extra.get("enable_thinking"),
        extra.get("thinking"),
        # Anthropic's models think only when asked, and its clients count on that.
        False if api is MESSAGES else None,
        True if effort is not None else None,
        # A client that forces a call mostly wants data extracted, and soon.
        False if conversation.tools.forced else None,
    )
    asked = next((switch for switch in switches if switch is not None), None)
    effort = settings.effort if effort in (None, "none") else effort
    return settings.thinking if asked is None else asked, effort


def _continues(conversation: Conversation) -> bool:
    if not conversation.messages or conversation.messages[-1]["role"] != "assistant":
        return False
    if conversation.tools.forced or not conversation.continued:
        raise Refusal("The last message is the assistant's. End with a user's or a tool's.")
    return True
