"""Lints and compiles kernels, and caches them on disk."""

import functools
import hashlib
import importlib.metadata
import json
import os
import tempfile
from pathlib import Path

from .clang import COMMON, CXX, METAL, zig
from .generate import Signature
from .instrument import instrument
from .lint import lint
from .translate import translate

_HERE = Path(__file__).parent
_CHECKS = "array-bounds,integer-divide-by-zero,shift-exponent,signed-integer-overflow,return"
_TO_IR = [
    # As on Metal, half arithmetic rounds at every step.
    "-fexcess-precision=16",
    # Uninitialised floats become NaN.
    "-ftrivial-auto-var-init=pattern",
    *(f"-fsanitize={_CHECKS}", f"-fsanitize-trap={_CHECKS}", "-fno-sanitize-merge"),
    # instrument.py needs line numbers, the source's own accesses and no aliases of functions.
    *("-gline-tables-only", "-Xclang", "-disable-llvm-passes"),
    *("-Xclang", "-mno-constructor-aliases", "-S", "-emit-llvm"),
]


def build(source: str, signature: Signature) -> tuple[Path, list[tuple[str, int]]]:
    """Returns the shared library, and the name and bytes of each threadgroup variable."""
    library = _cache() / f"{hashlib.sha256(source.encode()).hexdigest()[:32]}.so"
    variables = library.with_suffix(".json")
    if not (library.exists() and variables.exists()):
        lint(source)
        text, names = translate(source, signature)
        ir = zig("clang", *COMMON, *CXX, *METAL, *_TO_IR, "-", "-o", "-", stdin=text)
        ir, sizes = instrument(ir, source, len(signature.buffers))
        # Renames are atomic, so parallel test processes never load half a file.
        with tempfile.TemporaryDirectory(dir=_cache()) as folder:
            code, linked, listing = (Path(folder, name) for name in ("k.o", "k.so", "k.json"))
            zig("clang", *COMMON, "-w", "-x", "ir", "-c", "-", "-o", code, stdin=ir)
            zig("ld.lld", "-shared", "-S", "-z", "now", code, _scheduler(), "-o", linked)
            listing.write_text(json.dumps([(n, sizes.get(i, 0)) for i, n in enumerate(names)]))
            listing.replace(variables)
            linked.replace(library)
    return library, json.loads(variables.read_text())


@functools.cache
def _cache() -> Path:
    """A folder for this version of the emulator and of the compiler."""
    digest = hashlib.sha256(importlib.metadata.version("ziglang").encode())
    for pattern in ("*.py", "lint/*.*", "include/*", "runtime/*"):
        for path in sorted(_HERE.glob(pattern)):
            digest.update(path.read_bytes())
    parent = Path(os.environ.get("XDG_CACHE_HOME") or tempfile.gettempdir())
    root = parent / f"dsv4-emulator-{os.getuid()}"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if root.stat().st_uid != os.getuid():
        raise PermissionError(f"{root} holds code to be run, but belongs to another user")
    folder = root / digest.hexdigest()[:16]
    folder.mkdir(exist_ok=True)
    return folder


def _scheduler() -> Path:
    path = _cache() / "scheduler.o"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=_cache()) as folder:
            code = Path(folder, path.name)
            zig("clang", *COMMON, *CXX, "-c", _HERE / "runtime/scheduler.cpp", "-o", code)
            code.replace(path)
    return path
