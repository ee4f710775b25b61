"""Turns generated Metal into C++ with an entry point, keeping its line numbers."""

import re

from .generate import Signature

FILE_NAME = "kernel.metal"
# MLX's explicit instantiation of a kernel that is a template.
INSTANTIATION = re.compile(r"(?m)^template \[\[host_name.*")

# Clang refuses an automatic variable in another address space.
_THREADGROUP_VARIABLE = re.compile(
    r"\bthreadgroup[ \t]+([\w:]+(?:<[^;\n]*>)?)[ \t]+(\w+)((?:\[[^;\n]*\])?)[ \t]*;"
)
# On Metal, 1.0 is a float and 1.0h a half.
_FLOAT_LITERAL = re.compile(
    r"(?<![\w.])((?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)?|\d+e[-+]?\d+|0x[\da-f.]+p[-+]?\d+)(h?)(?![\w.])",
    re.IGNORECASE,
)


def translate(source: str, signature: Signature, namespace: str = "") -> tuple[str, list[str]]:
    """Returns the C++ and the names of the threadgroup variables, by index.

    With a `namespace`, the kernel's own text goes inside it.
    """
    source = _FLOAT_LITERAL.sub(lambda match: match[1] + ("f16" if match[2] else "f"), source)
    start = source.index("[[kernel]] void custom_kernel_")
    names = []

    def declare(match):
        element, name, extents = match.groups()
        index, alias = len(names), f"emu_type_{len(names)}"
        names.append(name)
        address = f"emu_threadgroup({index}, sizeof({alias}))"
        return (
            f"typedef {element} {alias}{extents}; "
            f"threadgroup {alias}& {name} = *(threadgroup {alias}*){address};"
        )

    body = INSTANTIATION.sub("", source[start:])
    body = _THREADGROUP_VARIABLE.sub(declare, body)
    arguments = [_buffer(type_, i) for i, (type_, _) in enumerate(signature.buffers)]
    arguments += [f"emu::attribute::{name}()" for name in signature.attributes]
    opening, closing = (f"inline namespace {namespace} {{", "}") if namespace else ("", "")
    text = (
        '#include <mlx_utils.h>\n#include "../runtime/arguments.h"\n'
        f'{opening}\n#line 1 "{FILE_NAME}"\n{source[:start]}{body}\n#line 1 "entry"\n{closing}\n'
        f'extern "C" void emu_kernel() {{ {signature.function}({", ".join(arguments)}); }}\n'
    )
    return text, names


def _buffer(type_: str, index: int) -> str:
    dereference = "*" if type_.endswith("&") else ""
    return f"{dereference}({type_[:-1]}*)emu::buffer({index})"
