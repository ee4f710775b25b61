"""Messages in OpenAI's shape, checked and merged into the turns that a prompt has."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import Error
from .releases import IMAGE, TASKS, Release

_ROLES = ("system", "developer", "user", "assistant", "tool", "latest_reminder")
INTERRUPTED = "The call was interrupted, and has no result."


class Control(str):
    """A real control (special) token, as opposed to a user's text that spells one."""


class Placeholder(Control):
    """The one token that stands for `image` until the model's image processor expands it."""

    image: Any


class Sampled(str):
    """A reply as the very tokens that the model wrote, which are those in its cache."""

    ids: Sequence[int]
    thinking: bool
    """Whether they start with reasoning."""


@dataclass
class Call:
    name: str
    arguments: dict[str, Any]
    id: str = ""
    result: Turn | None = None


@dataclass
class Turn:
    role: str
    content: list[str]
    """Plain strings and `Placeholder`s."""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    """One line of JSON each."""
    response_format: str = ""
    """The schema that replies must fit, as JSON."""
    task: str | None = None
    """A key of `releases.TASKS`."""
    call_id: str = ""
    """Of the call that a tool's result answers."""
    sampled: Sampled | None = None


def to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(f"A tool or a call cannot be written as JSON: {error}.") from None


def read_turns(messages: Any, tools: Any, release: Release) -> list[Turn]:
    system_anywhere = release.system_token
    if not _listed(messages, "messages"):
        raise Error('There are no messages. Give one, as in [{"role": "user", "content": "Hi"}].')
    turns: list[Turn] = []
    given = [_turn(message, f"messages[{n}]", release) for n, message in enumerate(messages)]
    for turn in _results_after_calls(_joined_replies(given)):
        if turn.role == "tool":
            turn = Turn("user", ["<tool_result>", *turn.content, "</tool_result>"])
        last = turns[-1] if turns else None
        # V4 has no token for a later system message, so it becomes user text. Moving it to the
        # front would invalidate the prefix cache.
        if turn.role == "system" and last and last.role != "system" and not system_anywhere:
            turn.role = "user"
        merges = turn.role == "user" or (turn.role == "system" and not system_anywhere)
        if last and merges and last.role == turn.role and last.task is None:
            last.content += ["\n\n", *turn.content] if turn.content or not turn.tools else []
            last.tools += turn.tools
            last.response_format = turn.response_format or last.response_format
            last.task = turn.task
        else:
            turns.append(turn)
    if schemas := _schemas(tools, "tools"):
        if turns[0].role != "system":
            turns.insert(0, Turn("system", []))
        turns[0].tools += schemas
    return turns


def _joined_replies(turns: list[Turn]) -> list[Turn]:
    """Some clients send a reply's words and its calls as messages of their own."""
    joined: list[Turn] = []
    for turn in turns:
        last = joined[-1] if joined else None
        if last and last.role == turn.role == "assistant" and last.task is None:
            gap = ["\n\n"] if any(last.content) and any(turn.content) else []
            last.content += gap + turn.content
            last.reasoning = "\n\n".join(filter(None, (last.reasoning, turn.reasoning)))
            last.calls += turn.calls
            last.task = turn.task
        else:
            joined.append(turn)
    return joined


def _results_after_calls(turns: list[Turn]) -> Iterator[Turn]:
    """The prompt has no ids, so only their order pairs results with calls.

    Each result moves up to its call, ahead of any message that came between. One whose id is
    unknown answers the latest reply's first open call, or else stays where it is.
    """
    by_id: dict[str, list[Call]] = {}
    latest: list[Call] = []
    rest: list[Turn] = []
    for turn in turns:
        if turn.role == "assistant":
            latest = turn.calls[::-1]
            by_id |= {call.id: [] for call in latest}
            for call in latest:
                by_id[call.id].append(call)
        elif turn.role == "tool":
            candidates = by_id.get(turn.call_id, latest) if turn.call_id else latest
            while candidates and candidates[-1].result is not None:
                candidates.pop()
            if candidates:
                candidates[-1].result = turn
                continue
        rest.append(turn)
    for turn in rest:
        yield turn
        if turn is not turns[-1]:
            yield from (call.result or Turn("tool", [INTERRUPTED]) for call in turn.calls)


def _turn(message: Any, where: str, release: Release) -> Turn:
    role, task = _mapping(message, where).get("role"), message.get("task")
    if role not in _ROLES:
        raise Error(f"{where} has the role {role!r:.40}. Use {', '.join(_ROLES)}.")
    if task not in (None, *TASKS):
        raise Error(f"{where} has the task {task!r:.40}. Use {', '.join(TASKS)}.")
    content = _content(message.get("content"), f"{where}.content", images=role != "assistant")
    if not release.images and any(isinstance(piece, Placeholder) for piece in content):
        raise Error(f"{where} has an image, and {release.name} reads only text. Use V4.1.")
    if role == "tool":
        return Turn(role, content, call_id=str(message.get("tool_call_id") or ""))
    turn = Turn(role, content, tools=_schemas(message.get("tools"), f"{where}.tools"), task=task)
    if schema := message.get("response_format"):
        turn.response_format = to_json(schema)
    if role == "assistant":
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        turn.reasoning = "".join(_content(reasoning, f"{where}.reasoning_content", images=False))
        where = f"{where}.tool_calls"
        turn.calls = [_call(call, where) for call in _listed(message.get("tool_calls"), where)]
        if isinstance(sampled := message.get("sampled"), Sampled):
            turn.sampled = sampled
    return turn


def _content(content: Any, where: str, images: bool) -> list[str]:
    if isinstance(content, str):
        return [content]
    pieces: list[str] = []
    for n, part in enumerate(_listed(content, where, "a string or a list of parts")):
        kind = _mapping(part, where).get("type")
        if kind == "text" and isinstance(part.get("text"), str):
            pieces += "\n\n", part["text"]
        elif kind == "image" and images and part.get("image") is not None:
            placeholder = Placeholder(IMAGE)
            placeholder.image = part["image"]
            pieces += "\n\n", placeholder
        else:
            other = ' or {"type": "image", "image": its bytes or a PIL image}' if images else ""
            raise Error(
                f"{where}[{n}] is a part of type {kind!r:.40} that cannot be read here. "
                f'Give {{"type": "text", "text": a string}}{other}.'
            )
    return pieces[1:]


def _function(entry: Any, where: str) -> Mapping[str, Any]:
    function = _mapping(_mapping(entry, where).get("function", entry), where)
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise Error(f"An entry of {where} has no name. Give each function one.")
    return function


def _schemas(tools: Any, where: str) -> list[str]:
    return [to_json(dict(_function(tool, where))) for tool in _listed(tools, where)]


def _call(entry: Any, where: str) -> Call:
    function = _function(entry, where)
    given = arguments = function.get("arguments") or {}
    if isinstance(given, str):
        try:
            arguments = json.loads(given)
        except (ValueError, RecursionError):
            arguments = None
    # Clients send a broken call back with its error, so that the model can try again.
    arguments = arguments if isinstance(arguments, Mapping) else {"arguments": given}
    return Call(function["name"], dict(arguments), str(entry.get("id") or ""))


def _listed(value: Any, where: str, expected: str = "a list") -> Sequence[Any]:
    if value is not None and not isinstance(value, list | tuple):
        raise Error(f"{where} must be {expected}, not {type(value).__name__}.")
    return value or ()


def _mapping(value: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise Error(f"{where} holds {value!r:.40} where a dict is needed.")
    return value
