"""Finds pointers and references that lack an address space (specification, chapter 4).

To clang, `thread` memory is just memory, so its syntax tree cannot tell. This reads the text.
"""

import re
from collections.abc import Iterator

_SPACES = {"device", "constant", "threadgroup", "thread"}
_BUILT_IN = re.compile(
    r"void|auto|unsigned|size_t|u?int\d+_t|b?float16_t"
    r"|(bool|u?char|u?short|u?int|u?long|half|b?float)[234]?|simdgroup_[a-z]+8x8"
)
_TYPE_NAME = re.compile(
    r"\b(?:typename|class|struct|using)\s+(\w+)\b(?!\s*::)|\btypedef\b[^;]*?(\w+)\s*;"
)
_VALUE_NAME = re.compile(r"\b(?:u?int|u?short|bool|float|size_t|auto)\s+(\w+)\s*[=,;>)]")
_TEMPLATE_ARGUMENTS = r"<(?:[^<>;{}]|<[^<>;{}]*>)*>"
# A lookahead, so that a match does not hide another inside its template arguments.
_INDIRECTION = re.compile(
    rf"\b(?=(\w+)\s*({_TEMPLATE_ARGUMENTS})?((?:\s*\b(?:const|volatile|{'|'.join(_SPACES)})\b)*)"
    r"\s*(?:[*&]|\(\s*[*&]\s*\w*\s*\)\s*\[))"
)


def bare_pointers(code: str) -> Iterator[int]:
    """The line of each, in `code` whose macros are expanded.

    A type name before * or & cannot be arithmetic, so knowing the type names is enough.
    """
    declared = {first or second for first, second in _TYPE_NAME.findall(code)}
    declared -= set(_VALUE_NAME.findall(code))
    for match in _INDIRECTION.finditer(code):
        name, arguments, after = match.groups()
        library_template = arguments and name in ("vec", "simdgroup_matrix")
        if name in declared or library_template or (_BUILT_IN.fullmatch(name) and not arguments):
            start = code.rfind("\n", 0, max(code.rfind("\n", 0, match.start()), 0)) + 1
            before = re.search(
                rf"(?:[\w\s]|(?:{_TEMPLATE_ARGUMENTS})?::)*\Z", code[start : match.start()]
            )[0]
            if not _SPACES & set(re.findall(r"\w+", f"{before} {after}")):
                yield code.count("\n", 0, match.start()) + 1
