"""What a source uses, going by its tokens: keywords, names, symbols, attributes and directives."""

import re
from collections.abc import Iterator

from ..clang import zig
from ..translate import FILE_NAME, INSTANTIATION

Use = tuple[str, str]
"""A key of an entry in precedents.toml, and one of the items under it."""

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DIRECTIVE = re.compile(r"[ \t]*(?:#|%:)[ \t]*(\w*)(.*)")
_INCLUDE = re.compile(r"(?m)^[ \t]*#[ \t]*include.*")
_LINE_MARKER = re.compile(r'# (\d+) "(.*)"')
_TOKEN = re.compile(
    r"""(?P<pragma>\#pragma[^\n;]*;)
    | \[\s*\[(?P<attribute>.*?)\]\s*\]
    | (?P<string>"(?:\\.|[^"\\])*")
    | (?P<number>\.?\d(?:[eEpP][-+]|[\w.'])*)
    | (?P<word>long\s+long\b|[\w$]+(?:\s*::\s*(?:template\s+)?\w+)*)
    | (?P<symbol>\.\.\.|->\*?|\.\*|::|\+\+|--|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=?|\S)
    """,
    re.VERBOSE,
)
_NUMBER = re.compile(
    r"(?:(?P<float>(?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)?|\d+e[-+]?\d+)|0x[\da-f]+|\d+)(?P<suffix>.*)"
)


def directives(source: str) -> Iterator[tuple[int, Use]]:
    """Each preprocessor directive but the pragmas, which macros can also make, with its line."""
    code = _COMMENT.sub(lambda match: re.sub(r".", " ", match[0]), source)
    continued = False
    for line, text in enumerate(code.split("\n"), 1):
        match = None if continued else _DIRECTIVE.match(text)
        if match and match[1] != "pragma":
            file = f" {match[2].strip()}" if match[1] == "include" else ""
            yield line, ("directives", f"#{match[1]}{file}")
        continued = text.endswith("\\")


def expand(source: str, *flags: str) -> str:
    """`source` with its own macros expanded, line for line. A pragma becomes `#pragma ...;`.

    The library's macros stay as they are, to be looked up as its other names are.
    """
    text = f'#line 1 "{FILE_NAME}"\n' + _INCLUDE.sub("", INSTANTIATION.sub("", source))
    expanded = zig("clang", "-E", "-undef", "-nostdinc", *flags, "-x", "c++", "-", stdin=text)
    lines, number = [""] * (source.count("\n") + 1), 1
    for part in expanded.split("\n"):
        if marker := _LINE_MARKER.match(part):
            number = int(marker[1])
            continue
        if part.strip():
            end = ";" if part.lstrip().startswith("#pragma") else " "
            lines[min(number, len(lines)) - 1] += part + end
        number += 1
    return "\n".join(lines)


def token_uses(code: str, declared: set[str]) -> Iterator[tuple[int, Use]]:
    """Each token of expanded `code`, with its line, but for the names that it declares itself."""
    seen = set()
    for match in _TOKEN.finditer(code):
        if match[0] not in seen:
            seen.add(match[0])
            line = code.count("\n", 0, match.start()) + 1
            for use in _uses(match.lastgroup, match[match.lastgroup], declared):
                yield line, use


def _uses(kind: str, text: str, declared: set[str]) -> list[Use]:
    if kind == "pragma":
        return [("directives", re.sub(r"\(\w*\d\)", "(N)", " ".join(text[:-1].split())))]
    if kind == "attribute":
        return [("attributes", re.sub(r"\(\d+\)", "(N)", text.strip()))]
    if kind == "string":
        return [("symbols", "string literal")]
    if kind == "number":
        return [("symbols", _number(text))]
    if kind == "symbol":
        return [("symbols", text)]
    parts = re.findall(r"[\w$]+", text)
    if parts[0] in declared:
        return [("words", part) for part in parts if part not in declared]
    # MLX opens the namespace, so a name means the same with `metal::` and without.
    return [("words", re.sub(r"\s*::\s*", "::", " ".join(text.split())).removeprefix("metal::"))]


def _number(text: str) -> str:
    """Such as `integer literal u`. A form that is not known counts as a long suffix."""
    match = _NUMBER.match(text.lower())
    return f"{'float' if match['float'] else 'integer'} literal {match['suffix']}".strip()
