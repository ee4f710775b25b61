"""Reads the files in `kernels/` and turns Metal text into CUDA text."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

_BODY_MARK = "// ---- kernel body ----\n"
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_COMMENT = re.compile(r"[ \t]*//.*")
_THREADGROUP_ARRAY = re.compile(r"\bthreadgroup (\w+ \w+\[)")
_ADDRESS_SPACE = re.compile(r"\b(?:device|constant|threadgroup|thread) ")


def _folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    installed = package / "_kernels"
    return installed if installed.is_dir() else package.parents[1] / "kernels"


def _read(path: str, seen: set[str]) -> str:
    """A file with its includes pasted in, each once: MLX compiles from a single string."""
    if path in seen:
        return ""
    seen.add(path)
    text = (_folder() / path).read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda match: _read(match[1], seen), text)


@cache
def prelude(platform: str) -> str:
    return _read(f"include/{platform}.h", set())


@cache
def kernel(name: str) -> tuple[str, str]:
    """The header and the body of `kernels/NAME.metal`.

    Comments go, because MLX adds an argument for any attribute name that it finds in the body.
    """
    header, body = _read(f"{name}.metal", set()).split(_BODY_MARK)
    return _COMMENT.sub("", header), _COMMENT.sub("", body)


def to_cuda(text: str) -> str:
    """Drop Metal's address spaces. Macros cannot: CUDA's own headers use the same words."""
    return _ADDRESS_SPACE.sub("", _THREADGROUP_ARRAY.sub(r"__shared__ __align__(16) \1", text))
