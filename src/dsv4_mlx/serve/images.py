"""Images, which a request must hold itself: no URL is fetched and no path is read."""

from __future__ import annotations

import base64
import re
import uuid
from collections.abc import Mapping
from typing import Any

import deepseek_recipe as recipe

from .refusal import Refusal

TYPES = ("image", "image_url", "input_image")

# deepseek-recipe marks an image's place in the text. A random mark cannot be forged by a message.
_MARK = f"<{uuid.uuid4().hex}>"
_AROUND_MARK = re.compile(f"(?:\n\n)?({_MARK})(?:\n\n(?!{_MARK}))?")
SPECIAL_TOKENS = recipe.SpecialTokens(image=_MARK)

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")


def check(part: Mapping[str, Any], where: str) -> None:
    """Refuse an unusable image. deepseek-recipe would silently replace it with a note."""
    source = part.get("source") or part.get("image_url")
    given = source if isinstance(source, dict) else {"url": source}
    if given.get("type") != "base64" and not _DATA_URL.match(str(given.get("url"))):
        raise Refusal(
            f"{where} does not hold its image, and this server reads no URLs or files. "
            "Send the image's bytes, in base64 (as a data URL for OpenAI's APIs)."
        )
    if "low" in (given.get("detail"), part.get("detail")):
        raise Refusal(f"{where} asks for low detail, which is not supported. Send a small image.")


def content_of(message: recipe.Message) -> str | list[dict[str, Any]]:
    """The message's content as the chat format takes it."""
    if not message.image_sources:
        return message.content
    sources = iter(message.image_sources)
    return [
        {"type": "image", "image": _decode(next(sources))} if n % 2 else {"type": "text", "text": t}
        for n, t in enumerate(_AROUND_MARK.split(message.content))
        if t
    ]


def _decode(source: recipe.ImageSource) -> bytes:
    text = "".join((source.data_url or "").partition(",")[2].split())
    try:
        data = source.data or base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        data = b""
    if not data:
        raise Refusal(f"The image at {source.path} is empty or not base64. Encode it again.")
    return data
