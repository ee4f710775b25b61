"""Reads the files in `kernels/` and turns Metal text into CUDA text."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile

_BODY_MARK = "// ---- kernel body ----\n"
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_COMMENT = re.compile(r"[ \t]*//.*")
_INDENT = re.compile(r"^ +| +(?=\\$)", re.MULTILINE)
_PARAGRAPH = re.compile(r"\n\n+(?=\S)")
_DEFINED = re.compile(
    r"^(?:struct (\w+)|typedef .* (\w+);|#define (\w+)|METAL_FUNC [^(]*?(\w+)\()", re.MULTILINE
)
_IFDEF = re.compile(r"^#ifdef (\w+)\n(.*?)(?:^#else\n(.*?))?^#endif\n", re.MULTILINE | re.DOTALL)
_THREADGROUP_ARRAY = re.compile(r"\bthreadgroup (\w+ \w+\[)")
_ADDRESS_SPACE = re.compile(r"\b(?:device|constant|threadgroup|thread) ")


def folder() -> Path:
    """Where the kernel sources are: inside the package, or beside `src` in a checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "_kernels"
    return installed if installed.is_dir() else package.parents[1] / "kernels"


def cache_folder() -> Path:
    """For files that only save time, and can be deleted."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home).resolve() / "dsv4-mlx"


@cache
def digest() -> str:
    """Of the kernels, and of the Python that fills in and launches them."""
    package = Path(__file__).parents[1]
    files = [path for path in folder().rglob("*") if path.is_file()]
    files += [
        path for part in ("backend", "formats", "ops") for path in package.glob(f"{part}/*.py")
    ]
    return sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()


def write_whole(path: Path, text: str) -> None:
    """Replace a file at one stroke, so that another process never reads half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile("w", dir=path.parent, delete=False, encoding="utf-8") as file:
        file.write(text)
    os.replace(file.name, path)


def _read(path: str, seen: set[str]) -> str:
    """A file with its includes pasted in, each once: MLX compiles from a single string."""
    if path in seen:
        return ""
    seen.add(path)
    text = (folder() / path).read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda match: _read(match[1], seen), text)


@cache
def prelude(platform: str) -> str:
    return _COMMENT.sub("", _read(f"include/{platform}.h", set()))


@cache
def kernel(name: str) -> tuple[str, str]:
    """The header and the body of `kernels/NAME.metal`.

    Comments go, because MLX adds an argument for any attribute name that it finds in the body.
    """
    header, body = _read(f"{name}.metal", set()).split(_BODY_MARK)
    return _COMMENT.sub("", header), squeeze(_COMMENT.sub("", body))


def specialised(body: str, macros: Collection[str]) -> str:
    """`body` with each `#ifdef` resolved, so that what it leaves out is not `needed` either."""
    return _IFDEF.sub(lambda match: match[2] if match[1] in macros else match[3] or "", body)


def needed(header: str, body: str) -> str:
    """`header` without the definitions that `body` does not reach.

    MLX hashes a kernel's whole source at every launch, so each kilobyte slows decode. A definition
    is a paragraph that starts in the first column.
    """
    paragraphs = _PARAGRAPH.split(header)
    defines = [{"".join(names) for names in _DEFINED.findall(text)} for text in paragraphs]
    kept = {n for n, names in enumerate(defines) if not names}
    while True:
        words = set(re.findall(r"\w+", body + "\n".join(paragraphs[n] for n in kept)))
        reached = kept | {n for n, names in enumerate(defines) if names & words}
        if reached == kept:
            return squeeze("\n".join(paragraphs[n] for n in sorted(kept)) + "\n")
        kept = reached


def squeeze(text: str) -> str:
    """`text` without indentation and blank lines."""
    return re.sub(r"\n\n+", "\n", _INDENT.sub("", text))


def to_cuda(text: str) -> str:
    """Drop Metal's address spaces. Macros cannot: CUDA's own headers use the same words."""
    return _ADDRESS_SPACE.sub("", _THREADGROUP_ARRAY.sub(r"__shared__ __align__(16) \1", text))


def by_reference(text: str) -> str:
    """An `#include` of a file that holds `text`, which spares MLX hashing it at every launch.

    Only CUDA's compiler reads files. Without a cache folder to write to, this is `text` itself.
    """
    try:
        path = cache_folder() / "cuda" / f"{sha256(text.encode()).hexdigest()[:24]}.h"
        write_whole(path, text)
    except OSError:
        return text
    # MLX passes the shapes that the text it is given names.
    shapes = " ".join(sorted(set(re.findall(r"\w+_shape", text))))
    return f'#include "{path}"\n// {shapes}\n'
