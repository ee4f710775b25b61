"""Chat Completions, Responses and Messages requests as prompts.

deepseek-recipe parses the three formats. Rendering and sampling options are handled here, since it
knows only one release's reasoning efforts, and applies the sampling limits of DeepSeek's service.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import deepseek_recipe as recipe

from ..text import chat
from ..text.releases import DSML, END_THINK, V41
from . import fields, images
from .calls import SPECIAL_TOKENS
from .prompts import require_fit, stops_of, work_for
from .refusal import Refusal
from .settings import IMAGE_TOKENS, Settings
from .worker import Budget, Chat, Work

_ALIAS = "loaded"
_READ_BY_RECIPE = ("messages", "system", "input", "instructions", "tools", "tool_choice", "stream")


@dataclass(frozen=True)
class Api:
    rules: fields.Rule
    request: Any
    response: Any
    id_prefix: str


CHAT = Api(fields.CHAT, recipe.ChatCompletionRequest, recipe.ChatCompletionResponse, "chatcmpl-")
RESPONSES = Api(fields.RESPONSES, recipe.ResponsesRequest, recipe.ResponsesResponse, "resp_")
MESSAGES = Api(fields.MESSAGES, recipe.MessagesRequest, recipe.MessagesResponse, "msg_")


@dataclass(frozen=True)
class Prepared:
    work: Work
    generator: Any
    """deepseek-recipe's writer of this API's events."""
    parsing: recipe.ParsingOptions
    opened: list[str]
    """The start of a forced tool call, prefilled in the prompt and fed to the parser too."""
    single_call: bool


def prepare(
    api: Api, body: dict[str, Any], reply_id: str, tokenizer: Any, settings: Settings
) -> Prepared:
    api.rules(body, "")
    thinking, effort = _thinking(api, body, settings)
    version = recipe.ModelVersion.DeepseekV4Pro
    version = recipe.ModelVersion.DeepseekV41Flash if settings.release is V41 else version
    options = recipe.ConversionOptions(default_thinking_mode=thinking)
    options = options.with_model_alias(_ALIAS, version).with_special_tokens(images.SPECIAL_TOKENS)
    try:
        request, generator = _convert(api, body, options, reply_id, settings.name)
    except recipe.ConversionError as error:
        raise Refusal(json.loads(error.body)["error"]["message"][:1000]) from None
    except ValueError as error:
        raise Refusal(str(error)[:1000]) from None

    conversation = request.conversation
    messages, tools = conversation.messages, conversation.tools
    forced = conversation.tool_choice == "required"
    continued = _continues(api, messages, forced)
    opened = chat.markup(f"\n\n<{settings.release.calls}>\n") if forced else []
    if forced and len(tools) == 1:
        opened += [*chat.markup(f"<{settings.release.invoke}"), f' name="{tools[0].name}">\n']
    form = {
        "release": settings.release.name,
        "tools": [_tool(tool) for tool in tools if not tool.defer_loading],
        "enable_thinking": thinking,
        "reasoning_effort": effort,
        "continue_final_message": continued,
    }
    whole = Chat([_message(m) for m in messages], form, chat.encode_pieces(tokenizer, opened))
    prompt, size = _encode(whole, tokenizer, settings.context)

    stage = _stage(messages[-1] if continued else None) if thinking else None
    budget = None
    if (
        stage
        and stage.starts_in_reasoning()
        and (most := _nested(body, "thinking", "budget_tokens"))
    ):
        budget = Budget(most, *tokenizer.convert_tokens_to_ids([END_THINK, DSML]))
    parsing = recipe.ParsingOptions(
        parse_tool_calls=request.parsing_options.parse_tool_calls,
        thinking_initial_stage=stage,
        stop_sequences=stops_of(body),
        special_tokens=SPECIAL_TOKENS,
    )
    single = body.get("parallel_tool_calls") is False or bool(
        _nested(body, "tool_choice", "disable_parallel_tool_use")
    )
    work = work_for(prompt, size, body, settings, budget)
    return Prepared(work, generator, parsing, opened, single)


def _encode(whole: Chat, tokenizer: Any, context: int) -> tuple[list[int] | Chat, int]:
    pieces = chat.pieces(whole.messages, **whole.options)
    require_fit(tokenizer, pieces, context)
    encoded = chat.encode_pieces(tokenizer, pieces)
    ids = encoded + whole.reply_start
    return whole if encoded.images else ids, len(ids) + len(encoded.images) * (IMAGE_TOKENS - 1)


def _nested(body: Mapping[str, Any], name: str, member: str) -> Any:
    return body[name].get(member) if isinstance(body.get(name), dict) else None


def _thinking(api: Api, body: Mapping[str, Any], settings: Settings) -> tuple[bool, Any]:
    extra = body.get("chat_template_kwargs", {})
    efforts = (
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
    )
    asked = next((switch for switch in switches if switch is not None), None)
    choice = _nested(body, "tool_choice", "type") or body.get("tool_choice")
    if choice in ("required", "any", "tool", "function", "custom"):
        if asked:
            raise Refusal("A forced tool call leaves no room to think. Turn thinking off for it.")
        asked = False
    effort = settings.effort if effort in (None, "none") else effort
    return settings.thinking if asked is None else asked, effort


def _convert(
    api: Api, body: Mapping[str, Any], options: Any, reply_id: str, name: str
) -> tuple[Any, Any]:
    given = {key: body[key] for key in _READ_BY_RECIPE if key in body} | {"model": _ALIAS}
    if api is CHAT:
        if isinstance(given.get("messages"), list):
            given["messages"] = [_with_aliases(message) for message in given["messages"]]
        if usage := body.get("stream") and _nested(body, "stream_options", "include_usage"):
            given["stream_options"] = {"include_usage": usage}
    if api is RESPONSES:
        given |= {k: body[k] for k in ("max_output_tokens", "temperature", "top_p") if k in body}
        return _convert_responses(given, options, reply_id, name)
    converted = api.request(json.dumps(given)).convert(options)
    return converted, api.request.chunk_generator(converted, reply_id, name)


def _convert_responses(
    given: dict[str, Any], options: Any, reply_id: str, name: str
) -> tuple[Any, Any]:
    echo = recipe.ResponsesRequest(json.dumps(given | {"input": ""})).echo()
    # The sampling fields were only for the response to echo. `convert` would hold them to the
    # limits of DeepSeek's service, so it does not get them.
    request = recipe.ResponsesRequest(
        json.dumps({key: given[key] for key in (*_READ_BY_RECIPE, "model") if key in given})
    )
    namespaces = request.namespace_tool_map(options)
    converted = request.convert(options)
    generator = recipe.ResponsesRequest.chunk_generator(converted, reply_id, name)
    return converted, generator.with_namespace_tool_map(namespaces).with_echo(echo)


def _with_aliases(message: Any) -> Any:
    """Accept OpenAI's `developer` role, and the `reasoning` field of mlx-lm and vLLM."""
    if not isinstance(message, dict):
        return message
    message = dict(message)
    if message.get("role") == "developer":
        message["role"] = "system"
    if reasoning := message.pop("reasoning", None):
        message["reasoning_content"] = message.get("reasoning_content") or reasoning
    return message


def _continues(api: Api, messages: list[recipe.Message], forced: bool) -> bool:
    if not messages or messages[-1].role != "assistant":
        return False
    if forced or not (api is MESSAGES or messages[-1].prefix):
        raise Refusal("The last message is the assistant's. End with a user's or a tool's.")
    return True


def _stage(continued: recipe.Message | None) -> recipe.ThinkingInitialStage:
    if continued is None:
        return recipe.ThinkingInitialStage.ReasoningStart
    if continued.content:
        return recipe.ThinkingInitialStage.ContentContinuation
    return recipe.ThinkingInitialStage.ReasoningContinuation


def _message(message: recipe.Message) -> dict[str, Any]:
    tools = message.tools if isinstance(message, recipe.SystemMessage) else None
    return {
        "role": message.role,
        "content": images.content_of(message),
        "reasoning_content": message.reasoning_content,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [
            {"id": call.id, "name": call.name, "arguments": call.arguments}
            for call in message.tool_calls or ()
        ],
        "tools": [_tool(tool) for tool in tools or ()],
    }


def _tool(tool: recipe.ToolDefinition) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description or "", "parameters": tool.parameters}
