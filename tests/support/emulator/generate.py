"""Gets the source that MLX would hand to the Metal compiler, and reads its signature."""

import os
import re
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from .faults import Fault

# Taken at import, as tests replace the attribute with the emulator.
real_metal_kernel = mx.fast.metal_kernel


@dataclass(frozen=True)
class Signature:
    function: str  # with its template arguments
    buffers: list[tuple[str, str]]  # (type, name)
    attributes: list[str]


@contextmanager
def _stdout_to(path):
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with open(path, "wb") as file:
            os.dup2(file.fileno(), 1)
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def generate(kernel, inputs, **arguments) -> str:
    """Without Metal, MLX builds a kernel's source only while exporting, and only prints it."""

    def trace(unused):
        stand_ins = [mx.zeros(x.shape, x.dtype) for x in inputs]
        kernel(inputs=stand_ins, verbose=True, **arguments)
        return unused

    with tempfile.TemporaryDirectory() as folder:
        printed = Path(folder, "stdout")
        with _stdout_to(printed):
            mx.export_function(str(Path(folder, "unused.mlxfn")), trace, mx.array(0))
        text = printed.read_text()
    return text[text.index("```\n") + 4 : text.rindex("\n```")]


def read_signature(source: str) -> Signature:
    name, parameters = re.search(
        r"\[\[kernel\]\] void (custom_kernel_.*)\(\n((?:  .*\]\],?\n)*.*)", source
    ).groups()
    if not re.fullmatch(r"\w+", name, re.ASCII):
        raise Fault(f"illegal function name {name!r}: it holds the name and the template values")
    instance = re.search(r"^template \[\[host_name.* decltype\((.*?)\) ", source, re.MULTILINE)
    return Signature(
        function=instance[1] if instance else name,
        buffers=re.findall(r"  (.+) (\S+) \[\[buffer\(", parameters),
        attributes=re.findall(r" \[\[(\w+)\]\]", parameters),
    )
