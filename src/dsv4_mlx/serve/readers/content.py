"""Text, images and documents. A request must hold them itself: no URL or path is read."""

from __future__ import annotations

import base64
import functools
import logging
import re
from collections.abc import Iterable
from typing import Any

from . import documents
from .node import Node

log = logging.getLogger("dsv4_mlx.serve")

Part = dict[str, Any]
"""As the chat format takes it: `text` with its text, or `image` with its bytes."""

_TEXTS = ("text", "input_text", "output_text", "reasoning_text")
_IMAGES = ("image", "image_url", "input_image")
_DOCUMENTS = ("document", "file", "input_file", "search_result")
PART_TYPES = (*_TEXTS, "refusal", *_IMAGES, *_DOCUMENTS)
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")


@functools.cache
def log_once(message: str) -> None:
    """For what is accepted but cannot be honoured. An agent would repeat it with each request."""
    log.warning("%s This is logged only once.", message)


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def read_parts(nodes: Iterable[Node], images: bool = False) -> list[Part]:
    """`images` says whether the model can be shown one here. If not, a note takes its place."""
    parts: list[Part] = []
    for node in nodes:
        kind = node.one_of("type", *PART_TYPES)
        if kind in _IMAGES:
            parts.append(_image(node, images))
        elif kind in _DOCUMENTS:
            parts += _document(node.child("file") if kind == "file" else node, images)
        else:
            parts.append(text_part(node.need("refusal" if kind == "refusal" else "text")))
    return parts


def _image(node: Node, shown: bool) -> Part:
    name = "source" if node.value.get("source") else "image_url"
    given = node.value.get(name)
    source = Node({"url": given}) if isinstance(given, str) else node.child(name)
    if source.hint("type") == "base64":
        text = source.need("data")
    elif start := _DATA_URL.match(url := source.get("url", str, "")):
        text = url[start.end() :]
    else:
        node.refuse(
            "",
            "does not hold its image, and this server reads no URLs or files. "
            "Send the image's bytes, in base64 (as a data URL for OpenAI's APIs)",
        )
    if "low" in (source.hint("detail"), node.hint("detail")):
        node.refuse("", "asks for low detail, which is not supported. Send a small image")
    if not shown:
        log_once("An image was replaced by a note: only V4.1 reads them, and not in its own turns.")
        return text_part("[An image is left out here, since the model cannot see it.]")
    if not (data := _decoded(text)):
        node.refuse("", "is an image that is empty or not base64. Encode it again")
    return {"type": "image", "image": data}


def _document(node: Node, images: bool) -> list[Part]:
    heading = [node.get(name) for name in ("title", "filename", "context")]
    holder = node if node.get("type") == "search_result" else node.child("source")
    if holder.value.get("content"):
        body = read_parts(holder.parts("content"), images)
    else:
        text = holder.get("data") or node.get("file_data", str, "")
        if holder.get("type") != "text":
            text = documents.text_of(_decoded(_DATA_URL.sub("", text, count=1)))
        if not text.strip():
            log_once("A document was replaced by a note, since no text could be read from it.")
            text = "[A document is left out here, since no text could be read from it.]"
        body = [text_part(text)]
    return [*map(text_part, filter(None, heading)), *body]


def _decoded(text: str) -> bytes:
    text = "".join(text.split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        return b""
