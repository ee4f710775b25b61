"""Tokenizes long text in blocks, since in one call it takes hundreds of bytes a character."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tokenizers import Tokenizer

BLOCK = 1 << 15
"""Characters."""
_LONGEST_RUN = 1 << 17
"""Text that goes on for this long with no boundary is cut anyway. No character is lost."""
# A pre-token starts at each of these, and no control token holds one. The second is for base64.
_BOUNDARY = re.compile(r'(?<=[^\W_])[ \n,.;"\uff0c\u3002\u3001]|(?<=[A-Za-z])[0-9][A-Za-z]')


def encode_text(backend: Tokenizer, text: str) -> list[int]:
    return [token for ids in encode_blocks(backend, text) for token in ids]


def encode_blocks(backend: Tokenizer, text: str) -> Iterator[list[int]]:
    """The text's ids, a block at a time. It is cut only where no token could span the cut."""
    start = 0
    while start < len(text):
        limit = start + BLOCK + _LONGEST_RUN
        boundary = _BOUNDARY.search(text, start + BLOCK, limit)
        end = boundary.start() if boundary else limit
        # Unlike `encode`, the batch form releases the GIL, so a model's thread keeps running.
        yield backend.encode_batch_fast([text[start:end]], add_special_tokens=False)[0].ids
        start = end
