"""Refuses whatever has no precedent in Metal.

We lack Apple's compiler, and clang accepts much that it refuses. So a kernel's source is broken
into uses, by its tokens (tokens.py) and by clang's syntax tree (tree.py), and each use must be
listed in precedents.toml.
"""

import functools
import tomllib
from pathlib import Path

from ..faults import Fault, quote
from .address_spaces import bare_pointers
from .tokens import directives, expand, token_uses
from .tree import Tree

TABLE = Path(__file__).with_name("precedents.toml")
KINDS = ("nodes", "words", "symbols", "library", "attributes", "directives")
# To clang these are ordinary names (specification 1.5.4, 4 and 5.1).
_RESERVED = {"kernel", "vertex", "fragment", "main"}
_RESERVED |= {"threadgroup_imageblock", "ray_data", "object_data", "coherent"}


@functools.cache
def precedents() -> list[dict]:
    return tomllib.loads(TABLE.read_text(encoding="utf-8"))["allow"]


@functools.cache
def _allowed() -> set[tuple[str, str]]:
    uses = {(kind, use) for entry in precedents() for kind in KINDS for use in entry.get(kind, ())}
    names = [use for kind, use in uses if kind == "library"]
    # To the tokens, the library's names are words. In the tree, they have no namespace.
    uses |= {("words", name) for name in names}
    return uses | {("library", name.rpartition("::")[2]) for name in names}


def lint(source: str) -> None:
    """Raises `Fault` unless all that a generated source uses has a precedent."""
    # These come first, so that clang is never asked to include a file that is not listed.
    _check(directives(source), source)
    code, tree = expand(source), Tree(source)
    unlisted = {use for use in tree.uses if use not in _allowed()}
    found = [(tree.line_of(use), use) for use in unlisted]
    _check([*found, *token_uses(code, tree.declared - _RESERVED)], source)
    for line in bare_pointers(code):
        raise Fault(f"a pointer or reference needs an address space\n{quote(source, line)}")


def _check(uses, source: str) -> None:
    allowed, first_lines = _allowed(), {}
    for line, use in uses:
        if use not in allowed:
            first_lines.setdefault(use, line)
    if first_lines:
        problems = [
            f"no precedent in Metal for `{text}` ({kind})\n{quote(source, line)}"
            for (kind, text), line in sorted(first_lines.items(), key=lambda item: item[::-1])
        ]
        advice = f"Write it another way, or list it with its precedent in {TABLE}."
        raise Fault("\n".join([*problems, advice]))
