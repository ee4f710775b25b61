"""Metal's rules that a C++ compiler does not know."""

import re

from .faults import Fault, quote

_SPACES = {"device", "constant", "threadgroup", "thread"}
_BUILT_IN = re.compile(
    r"void|auto|unsigned|size_t|u?int\d+_t|b?float16_t"
    r"|(bool|u?char|u?short|u?int|u?long|half|b?float)[234]?|simdgroup_[a-z]+8x8"
)
_NOT_CODE = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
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
_UNSUPPORTED = {
    r"\bdouble\b": "Metal has no double",
    r"\blong\s+long\b": "Metal has no long long",
    r"(?<!\[\[)\b(?:kernel|vertex|fragment)\b": "kernel, vertex and fragment are Metal keywords",
    r"\b(?:goto|new|virtual|thread_local)\b": "Metal lacks this C++ keyword",
    r"(?:[=(,]|\breturn)\s*\[[&=\w, ]*\]\s*[({]": "Metal 3.1 has no lambdas",
}


def without_comments(source: str) -> str:
    """Blanks comments and strings, keeping every offset."""
    return _NOT_CODE.sub(lambda match: re.sub(r".", " ", match[0]), source)


def lint(source: str) -> None:
    code = without_comments(source)
    for check in (_unsupported, _bare_pointers, _bare_constants):
        for offset, problem in check(code):
            line = code.count("\n", 0, offset) + 1
            raise Fault(f"{problem}\n{quote(source, line)}")


def _unsupported(code):
    for pattern, problem in _UNSUPPORTED.items():
        for match in re.finditer(pattern, code):
            yield match.start(), problem


def _qualifiers(code):
    """The address spaces, and the macros and aliases that name one."""
    space = rf"\b(?:{'|'.join(_SPACES)})\b"
    macros = re.findall(rf"#\s*define\s+(\w+)[^\n]*{space}", code)
    return _SPACES | {"MTL_CONST", *macros}


def _bare_pointers(code):
    """A type name before * or & cannot be arithmetic, so knowing the type names is enough."""
    declared = {first or second for first, second in _TYPE_NAME.findall(code)}
    declared -= set(_VALUE_NAME.findall(code))
    qualifiers = _qualifiers(code)
    for match in _INDIRECTION.finditer(code):
        name, arguments, after = match.groups()
        library_template = arguments and name in ("vec", "simdgroup_matrix")
        if name in declared or library_template or (_BUILT_IN.fullmatch(name) and not arguments):
            start = code.rfind("\n", 0, max(code.rfind("\n", 0, match.start()), 0)) + 1
            before = re.search(
                rf"(?:[\w\s]|(?:{_TEMPLATE_ARGUMENTS})?::)*\Z", code[start : match.start()]
            )[0]
            if not qualifiers & set(re.findall(r"\w+", f"{before} {after}")):
                yield match.start(), "a pointer or reference needs an address space"


def _bare_constants(code):
    """Outside functions, a variable must be in the constant address space."""
    qualifiers = _qualifiers(code)
    code = re.sub(r"(?m)^\s*#(?:.*\\\n)*.*", lambda match: re.sub(r".", " ", match[0]), code)
    depth = 0  # of braces, counted from the outermost function body or initialiser
    for match in re.finditer(r"([^;{}]*)([;{}]|\Z)", code):
        statement, end = match.groups()
        declaration = re.match(r"[^=(]*\b(?:constexpr|const)\b[^=(]*=", statement)
        if declaration and not depth:
            words = set(re.findall(r"\w+", declaration[0]))
            if words & {"constexpr", "static"} and not words & (qualifiers | {"operator"}):
                yield (
                    match.start() + declaration.end(),
                    "a variable outside a function must be declared constant",
                )
        if end == "{":
            head = re.sub(rf"template\s*{_TEMPLATE_ARGUMENTS}", "", statement)
            depth += bool(depth or not re.search(r"\b(?:namespace|struct|class)\b", head))
        elif end == "}" and depth:
            depth -= 1
