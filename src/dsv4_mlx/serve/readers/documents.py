"""The text of a file that came in a request."""

from __future__ import annotations

import hashlib
import io
import threading

MAX_PAGES = 100
MAX_CHARACTERS = 1_000_000
_KEPT = 32

_texts: dict[bytes, str] = {}
"""Of the latest PDFs, by their digest. An agent sends each again with every request."""
_lock = threading.Lock()


def text_of(data: bytes) -> str:
    """Of a PDF or a UTF-8 file. It is empty for any other, and for a scan or a damaged PDF."""
    if b"%PDF-" not in data[:1024]:
        try:
            return data.decode("utf-8-sig")
        except UnicodeDecodeError:
            return ""
    key = hashlib.sha256(data).digest()
    with _lock:
        text = _texts.pop(key, None)
        text = _texts[key] = _pdf_text(data) if text is None else text
        if len(_texts) > _KEPT:
            del _texts[next(iter(_texts))]
    return text


def _pdf_text(data: bytes) -> str:
    texts: list[str] = []
    try:
        import pypdf

        pages = pypdf.PdfReader(io.BytesIO(data)).pages
        for page in pages:
            if len(texts) == MAX_PAGES or sum(map(len, texts)) > MAX_CHARACTERS:
                break
            texts.append(page.extract_text())
        whole = len(texts) == len(pages)
    # For a damaged file pypdf raises many built-in errors besides its own.
    except Exception:
        whole = False
    text = "\n\n".join(texts).strip()
    if text and (not whole or len(text) > MAX_CHARACTERS):
        return f"{text[:MAX_CHARACTERS]}\n\n[The rest of the document is left out.]"
    return text
