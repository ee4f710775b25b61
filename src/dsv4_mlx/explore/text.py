"""Token ids as text that is safe to show."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..errors import Error

_MAX_CHARACTER_BYTES = 4
_BLANKS = {"\n": "↵", "\t": "→"}


def token_texts(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """The text of each token in a run. A character that spans tokens goes to the last of them."""
    if not callable(getattr(tokenizer, "decode", None)):
        raise Error(
            f"This needs the model's tokenizer, not {tokenizer!r:.60}. "
            "Pass the one from model, tokenizer = dsv4_mlx.load(...)."
        )
    texts, held = [], []
    for number, token in enumerate(ids, 1):
        held.append(int(token))
        text = tokenizer.decode(held)
        if text.endswith("\ufffd") and len(held) < _MAX_CHARACTER_BYTES and number < len(ids):
            text = ""
        else:
            held = []
        texts.append(text)
    return [_visible(text) for text in texts]


def tokens_text(count: int) -> str:
    return f"{count:,} token{'' if count == 1 else 's'}"


def escaped(character: str) -> str:
    return character.encode("unicode_escape").decode()


def _visible(text: str) -> str:
    # Control and direction characters would otherwise hide, or reorder their neighbours.
    return "".join(c if c.isprintable() else _BLANKS.get(c) or escaped(c) for c in text)
