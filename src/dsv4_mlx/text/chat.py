"""Renders a conversation in DeepSeek's chat format.

A prompt is built as pieces, each a control token or plain text, and only the former can become a
control id. So nothing that a user or a tool writes can inject a special token.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from tokenizers import Tokenizer

from ..errors import Error
from . import releases
from .encoding import encode_text
from .messages import Call, Control, Placeholder, Sampled, Turn, read_turns, to_json
from .releases import ASSISTANT, BOS, DSML, END_THINK, EOS, REMINDER, SYSTEM, TASKS, THINK, USER

Messages = Sequence[Mapping[str, Any]]
OPTIONS = (
    "release",
    "tools",
    "enable_thinking",
    "reasoning_effort",
    "drop_thinking",
    "add_generation_prompt",
    "continue_final_message",
)
_CONTROL_TOKENS = re.compile(f"({DSML}|{THINK}|{END_THINK})")


class Encoded(list[int]):
    """A prompt's ids, among which each image is one placeholder token."""

    images: Sequence[Any] = ()
    """As the messages gave them, in the order of their placeholders."""


def encode_chat(
    tokenizer: Any, messages: Messages, *, _reply_start: Sequence[int] = (), **options: Any
) -> Encoded:
    """The prompt's ids. Takes the options of `pieces`; the release defaults to the tokenizer's.

    `_reply_start` is appended. The server prefills a reply with it, as for a forced tool call.
    """
    if unknown := options.keys() - set(OPTIONS):
        raise Error(
            f"{min(unknown)} is not an option of generation or of the chat format, whose options "
            f"are {', '.join(OPTIONS)}. Check its spelling."
        )
    options["release"] = options.get("release") or release_of(tokenizer).name
    ids = encode_pieces(tokenizer, pieces(messages, **options))
    ids.extend(_reply_start)
    return ids


def render_chat(messages: Messages, **options: Any) -> str:
    """The prompt as text, for reading. Encoding it would turn typed `<think>` into the token."""
    return "".join(pieces(messages, **options))


def release_of(tokenizer: Any) -> releases.Release:
    """The tokenizer's chat format. Both `load` and `mlx_lm.load` leave it on the tool parser."""
    return getattr(getattr(tokenizer, "tool_parser", None), "release", releases.PREVIEW)


def pieces(
    messages: Messages,
    *,
    release: str,
    tools: Sequence[Mapping[str, Any]] | None = None,
    enable_thinking: bool = True,
    reasoning_effort: str | int | None = None,
    drop_thinking: bool = True,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
) -> list[str]:
    """The prompt, as `Control` tokens and plain strings.

    Args:
        messages: In OpenAI's shape, with an assistant's reasoning under `reasoning_content`.
            For V4.1, a part of a message's content may be `{"type": "image", "image": ...}`.
        release: `v4-preview`, `v4-0731` or `v4.1`.
        tools: Function schemas, in OpenAI's shape.
        enable_thinking: Whether the reply starts with reasoning.
        reasoning_effort: `low`, `high` or `max`; for V4.1 also 1 to 100.
        drop_thinking: Leave out the reasoning of earlier turns. With tools it is always kept.
        add_generation_prompt: Open the assistant's turn, unless the last message is its own.
        continue_final_message: Leave the last message open.
    """
    form = releases.named(release)
    effort = form.effort_text(reasoning_effort)
    turns = read_turns(messages, tools, form)
    add_generation_prompt = add_generation_prompt and not continue_final_message
    asked = [n for n, turn in enumerate(turns) if _is_query(turn, n)]
    keep_all = not drop_thinking or any(turn.tools for turn in turns)
    kept_from = asked[-1] if asked and not keep_all else 0

    out: list[str] = [Control(BOS)]
    effort = effort if enable_thinking else ""
    if form.system_token and (effort or turns[0].role == "system"):
        out.append(Control(SYSTEM))
    out.append(effort)
    for n, turn in enumerate(turns):
        thinks = enable_thinking and n >= kept_from
        if turn.role == "assistant":
            is_open = continue_final_message and n == len(turns) - 1
            after_task = n > 0 and turns[n - 1].task is not None
            out += _assistant_turn(form, turn, thinks, after_task, is_open)
        else:
            out += _input_turn(form, turn, first=n == 0)
        if turn.task and (n == len(turns) - 1 or turns[n + 1].role == "assistant"):
            out += _generation_prompt(enable_thinking) if turn.task == "action" else []
            out.append(Control(TASKS[turn.task]))
    if add_generation_prompt and turns[-1].role != "assistant" and not turns[-1].task:
        out += _generation_prompt(enable_thinking)
    return out


def encode_pieces(tokenizer: Any, prompt: Sequence[str]) -> Encoded:
    full = tokenizer.backend_tokenizer
    # The same BPE model, shared and not copied, but with no added tokens to match in the text.
    plain = Tokenizer(full.model)
    plain.normalizer, plain.pre_tokenizer = full.normalizer, full.pre_tokenizer
    ids = Encoded()
    ids.images = [piece.image for piece in prompt if isinstance(piece, Placeholder)]
    for is_tokens, group in groupby(prompt, lambda piece: isinstance(piece, Control | Sampled)):
        if is_tokens:
            for piece in group:
                ids += piece.ids if isinstance(piece, Sampled) else [_control_id(full, piece)]
        elif text := "".join(group):
            ids += encode_text(plain, _well_formed(text))
    return ids


def markup(text: str) -> list[str]:
    """Split the format's own text into plain strings and `Control`s. Never pass a user's text."""
    return [Control(part) if n % 2 else part for n, part in enumerate(_CONTROL_TOKENS.split(text))]


def _control_id(backend: Tokenizer, token: str) -> int:
    number = backend.token_to_id(token)
    if number is None:
        raise Error(
            f"The tokenizer has no {token} token, which this prompt needs. "
            "Use the chat format of the model's own release."
        )
    return number


def _well_formed(text: str) -> str:
    """Clients that cut text by UTF-16 units leave half a surrogate pair, which has no UTF-8."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _is_query(turn: Turn, index: int) -> bool:
    return turn.role in ("user", "developer") or (turn.role == "system" and index > 0)


def _generation_prompt(thinks: bool) -> list[str]:
    return [Control(ASSISTANT), Control(THINK if thinks else END_THINK)]


def _input_turn(form: releases.Release, turn: Turn, first: bool) -> Iterator[str]:
    if turn.role != "system":
        yield Control(REMINDER if turn.role == "latest_reminder" else USER)
    elif not first:
        yield Control(SYSTEM) if form.system_token else "\n\n"
    yield from turn.content
    if turn.tools:
        yield from markup(f"\n\n{form.before_tools}")
        yield "\n".join(turn.tools) + releases.AFTER_TOOLS
    if turn.response_format:
        yield f"\n\n{releases.BEFORE_SCHEMA}{turn.response_format}"


def _assistant_turn(
    form: releases.Release, turn: Turn, thinks: bool, after_task: bool, is_open: bool
) -> Iterator[str]:
    if turn.sampled is not None and turn.sampled.thinking == thinks and not (after_task or is_open):
        yield from (*_generation_prompt(thinks), turn.sampled, Control(EOS))
        return
    text = "".join(turn.content)
    if not after_task:
        yield from _generation_prompt(thinks)
        if thinks:
            yield turn.reasoning
            if text or turn.calls or not is_open:
                yield Control(END_THINK)
    yield text
    if turn.calls:
        yield from markup(f"\n\n<{form.calls}>\n")
        for call in turn.calls:
            yield from _tool_call(form, call)
        yield from markup(f"</{form.calls}>")
    if not is_open:
        yield Control(EOS)


def _tool_call(form: releases.Release, call: Call) -> Iterator[str]:
    yield from markup(f"<{form.invoke}")
    yield f' name="{call.name}">' + ("" if call.arguments else "\n")
    for name, value in call.arguments.items():
        yield from markup(f"\n<{form.parameter}")
        is_text = isinstance(value, str)
        yield f' name="{name}" string="{to_json(is_text)}">{value if is_text else to_json(value)}'
        yield from markup(f"</{form.parameter}>")
    yield from markup(f"\n</{form.invoke}>\n")
