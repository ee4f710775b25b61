"""What a source uses, going by clang's syntax tree: its constructs and its calls to the library.

The tree holds every template as it is written, and also each instance that the kernel makes. It
is read from clang's text dump, which is a twelfth the size of the same in JSON.
"""

import re
from collections.abc import Iterator

from ..clang import COMMON, CXX, METAL, zig
from ..generate import read_signature
from ..translate import FILE_NAME, translate
from .tokens import Use

_NAMESPACE = "emu_linted"
_DUMP = ["-fsyntax-only", "-Xclang", "-ast-dump", "-Xclang", f"-ast-dump-filter={_NAMESPACE}"]
_NODE = re.compile(r"(?m)^([| `]*-)(?:array_filler: )?(\S+) ?(.*)")
# What follows a declaration's source range and position.
_DECLARATION = re.compile(r".*?> (?:\S+:\d+|<invalid sloc>) ?(.*)")
_NAME = re.compile(
    r"(?:.* index \d+ (?:\.\.\. )?|[\w ]*?\b(?:struct|class|union) |[\w ]*?)(\w+)"
    r"(?: '| definition| \w+_\w+$| nested|$)"
)
_OWN = re.compile(r"-(?:\w+Decl|Function|CXXMethod) (0x\w+)")
# The emulator's macros use clang's built-ins. The tokens show if the source itself does.
_REFERENCE = re.compile(r" Function (0x\w+) '(?!__builtin)(\w+)'")
_POSITION = re.compile(r"([^\s<,']+):(\d+):\d+")
_CONSTANT = re.compile(r"\bconstant\b|address_space\(2\)")
# `&v.x` and `&v[i]`. Here a vector is a struct; on Metal its components have no address.
_COMPONENT_ADDRESS = re.compile(
    r"prefix '&'.*\n(?:.*-ParenExpr .*\n)*(?:.*-MemberExpr .*\n.*Components|.*-CXXOperatorCallExpr)"
)
_FUNCTIONS = {"FunctionDecl", "CXXMethodDecl"}
_RECORDS = {"CXXRecordDecl", "ClassTemplateSpecializationDecl"}
_RECORDS |= {"ClassTemplatePartialSpecializationDecl"}
# These, with all that is under them, repeat what other nodes say or are not in the text.
_BOOKKEEPING = {"DefinitionData", "TemplateArgument", "value:", "<<<NULL>>>", "original"}
_BOOKKEEPING |= {"Function", "CXXMethod", "CXXRecord", "ClassTemplateSpecialization"}
_BOOKKEEPING |= {"NestedNameSpecifier", "AlwaysInlineAttr", "LoopHintAttr", "FullComment"}
# Clang wraps these around what is written.
_WRAPPERS = {"ImplicitCastExpr", "ConstantExpr", "ExprWithCleanups", "MaterializeTemporaryExpr"}
_WRAPPERS |= {"ImplicitValueInitExpr", "SubstNonTypeTemplateParmExpr", "ParenListExpr"}
_DECLARATORS = {
    "pointer to a function or an array": re.compile(r"\(\*"),
    "reference to a function": re.compile(r"\(&\)\("),
    "rvalue reference": re.compile(r"&&"),
    "pointer or reference to a pointer": re.compile(r"\*[\w ]*[*&]"),
    "pointer to a member": re.compile(r"::\*"),
}


class Tree:
    def __init__(self, source: str):
        text, _ = translate(source, read_signature(source), _NAMESPACE)
        self._dump = zig("clang", *COMMON, *CXX, *METAL, *_DUMP, "-", stdin=text)
        self._own = set(_OWN.findall(self._dump))
        self.declared: set[str] = set()
        """Every name that the source declares, in any scope."""
        self.uses: dict[Use, int] = {}
        """Where in the dump each use first appears."""
        self._walk()
        if match := _COMPONENT_ADDRESS.search(self._dump):
            start = self._dump.rfind("\n", 0, match.start()) + 1
            self.uses["nodes", "address of a vector's component"] = start

    def line_of(self, use: Use) -> int:
        """The dump names a file or a line only when it changes, so this reads from the start."""
        start = self.uses[use]
        end = self._dump.find("\n", start)
        file, line = "", 0
        for match in _POSITION.finditer(self._dump, 0, end):
            file = file if match[1] == "line" else match[1]
            if file == FILE_NAME:
                line = int(match[2])
                if match.start() > start:
                    break
        return line

    def _walk(self) -> None:
        parents: list[str] = []
        skip_below = None
        for match in _NODE.finditer(self._dump):
            indent, kind, rest = match.groups()
            depth = len(indent) // 2 - 1
            if skip_below is not None and depth > skip_below:
                continue
            skip_below = None
            parents[depth:] = [kind]
            if kind in _WRAPPERS:
                continue
            if kind in _BOOKKEEPING or kind.endswith("Type"):
                skip_below = depth
                continue
            if kind.endswith("Decl"):
                rest = _DECLARATION.match(rest)[1]
                if rest.startswith("implicit "):
                    skip_below = depth
                    continue
                if name := _NAME.match(rest):
                    self.declared.add(name[1])
                # translate.py's stand-in for a threadgroup variable has a call of its own.
                if kind == "VarDecl" and "emu_type_" in rest:
                    self.uses.setdefault(("nodes", "threadgroup variable"), match.start())
                    skip_below = depth
                    continue
                for node in _declaration(kind, rest, parents[:-1]):
                    self.uses.setdefault(("nodes", node), match.start())
            else:
                for use in self._statement(kind, rest, parents):
                    self.uses.setdefault(use, match.start())

    def _statement(self, kind: str, rest: str, parents: list[str]) -> Iterator[Use]:
        if kind in ("public", "private", "protected", "virtual"):
            kind = "derived class"
        elif kind == "StringLiteral" and "StaticAssertDecl" in parents:
            return
        elif kind.endswith("CastExpr") and (how := re.search(r"<(\w*Pointer\w*)>$", rest)):
            kind = f"{how[1]} cast"
        elif kind == "DeclRefExpr":
            # The tokens miss a library's name if the source declares the same one somewhere.
            target = _REFERENCE.search(rest)
            if target and target[1] not in self._own:
                yield "library", target[2]
        yield "nodes", kind
        if "FieldDecl" in parents:
            yield "nodes", "bit-field or default member initialiser"


def _declaration(kind: str, rest: str, parents: list[str]) -> Iterator[str]:
    """Clang's kind of node, or a finer one where Metal may tell apart what clang does not."""
    before, _, after = rest.partition("'")
    type_, flags = after.partition("'")[0], after.rpartition("'")[2].split()
    local = not _FUNCTIONS.isdisjoint(parents)
    if kind == "VarDecl" and local:
        yield "static local variable" if "static" in flags else "local variable"
    elif kind == "VarDecl":
        space = "constant" if _CONSTANT.search(after) else "non-constant"
        yield f"{space} variable outside a function"
    elif kind == "CXXMethodDecl":
        yield "static member function" if "static" in flags else "non-static member function"
    elif kind in _RECORDS and "union" in before.split():
        yield "union"
    elif kind == "ParmVarDecl" and "cinit" in flags:
        yield "default argument"
    elif local and (kind in _RECORDS or kind in _FUNCTIONS):
        yield f"local {kind}"
    else:
        yield kind
    if kind not in _FUNCTIONS:
        type_ = re.sub(r"\[.*\]|<.*>", "", type_)  # These hold arithmetic.
        yield from (name for name, pattern in _DECLARATORS.items() if pattern.search(type_))
