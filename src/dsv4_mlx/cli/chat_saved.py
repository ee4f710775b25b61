"""A conversation on disk: a folder with its messages and its KV cache."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Error
from ..text.chat import render_chat

VERSION = 1
MESSAGES, CACHE = "conversation.json", "cache.safetensors"
_KEPT = ("enable_thinking", "reasoning_effort")


class Saved(NamedTuple):
    messages: list[dict[str, Any]]
    options: dict[str, Any]
    """Whether to think, and the effort. The chat format is that of whichever model is loaded."""


def read(folder: Path) -> Saved:
    try:
        saved = json.loads((folder / MESSAGES).read_bytes())
        if not isinstance(saved, dict) or not {"version", "messages", "options"} <= saved.keys():
            raise ValueError(f"{MESSAGES} has no version, messages or options")
        if saved["version"] != VERSION:
            raise ValueError(f"it has version {saved['version']!r:.20}, which needs a newer dsv4")
        options = {name: value for name, value in dict(saved["options"]).items() if name in _KEPT}
        # Rendered only to validate it. V4.1's format accepts all that the others do.
        render_chat(saved["messages"], release="v4.1", **options)
    except (OSError, ValueError, TypeError, RecursionError, Error) as error:
        cause = str(error).rstrip(".")
        raise Error(f"Cannot resume {folder}: {cause}. Give a folder that /save wrote.") from None
    return Saved(saved["messages"], options)


def write(folder: Path, messages: list[dict[str, Any]], options: dict[str, Any]) -> None:
    """Save the messages. Only an earlier state of the same conversation is ever overwritten."""
    saved = {"version": VERSION, "options": {n: options[n] for n in _KEPT}, "messages": messages}
    text = json.dumps(saved, ensure_ascii=False, indent=1) + "\n"
    try:
        if any((folder / name).exists() for name in (MESSAGES, CACHE)):
            _require_earlier(folder, messages)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        partial = folder / f"{MESSAGES}.partial"
        partial.write_bytes(text.encode(errors="backslashreplace"))
        partial.replace(folder / MESSAGES)
    except (OSError, ValueError) as error:
        raise Error(f"Cannot write to {folder}: {error}. Choose another folder.") from None


def _require_earlier(folder: Path, messages: list[dict[str, Any]]) -> None:
    try:
        there = read(folder).messages
    except Error:
        there = []
    if not there or there != messages[: len(there)]:
        raise Error(f"{folder} holds another conversation. Choose another folder, or remove it.")
