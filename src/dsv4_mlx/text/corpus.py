"""Reads text files, and cuts text into windows of token ids for calibration and evaluation."""

from __future__ import annotations

import io
import json
from pathlib import Path
from typing import Any

from ..errors import Error

_CHARACTERS_PER_TOKEN = 64
"""Far more than any text averages. It spares tokenizing all of a huge file to use its start."""


def decode_text(data: bytes, label: str) -> str:
    """The same text whichever line ends and byte order mark it was saved with."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise Error(f"{label} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_text(path: Path) -> str:
    """A file that has text to score or to calibrate on."""
    try:
        text = decode_text(path.expanduser().read_bytes(), str(path))
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Give a plain text file.") from None
    if "\0" in text:
        raise Error(f"{path} holds zero bytes, so it is not plain text. Save it as UTF-8.")
    if not text.strip():
        raise Error(f"{path} is empty. Give a file with some text in it.")
    return text


def windows(tokenizer: Any, text: str, context: int, limit: int | None) -> list[list[int]]:
    """The first `limit` tokens, in windows of at most `context` that each start with BOS."""
    if tokenizer.bos_token_id is None:
        raise Error("The tokenizer has no BOS token. Use the one that came with the model.")
    text = text if limit is None else text[: limit * _CHARACTERS_PER_TOKEN]
    ids = tokenizer.encode(text, add_special_tokens=False)[:limit]
    starts = range(0, len(ids), context - 1)
    return [[tokenizer.bos_token_id, *ids[start : start + context - 1]] for start in starts]
