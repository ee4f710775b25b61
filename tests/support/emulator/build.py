"""Compiles kernels with the clang in the ziglang package, and caches them on disk."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import tempfile
from pathlib import Path

from .faults import Fault
from .generate import Signature
from .instrument import instrument
from .lint import lint
from .translate import FILE_NAME, translate

_HERE = Path(__file__).parent
_COMMON = [
    *("-target", "x86_64-linux-gnu", "-march=x86-64-v3", "-O2", "-fPIC", "-fvisibility=hidden"),
    *("-fno-stack-protector", "-fno-asynchronous-unwind-tables", "-fno-color-diagnostics"),
]
_CXX = [
    *("-x", "c++", "-std=c++23", "-nostdinc", "-fno-exceptions", "-fno-rtti"),
    *("-fno-strict-aliasing", "-fwrapv", "-fno-math-errno"),
]
_CHECKS = "array-bounds,integer-divide-by-zero,shift-exponent,return"
_METAL = [
    *("-isystem", str(_HERE / "include"), "-Wno-unknown-attributes", "-ferror-limit=5"),
    # Only C++23 lets our headers overload members by address space. Kernels are held to C++14.
    *(f"-Werror=pre-c++{year}-compat-pedantic" for year in (17, 20, 23)),
    *("-Werror=c++26-extensions", "-Werror=vla"),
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
        ir = _zig("clang", *_COMMON, *_CXX, *_METAL, "-", "-o", "-", stdin=text)
        ir, sizes = instrument(ir, source, len(signature.buffers))
        # Renames are atomic, so parallel test processes never load half a file.
        with tempfile.TemporaryDirectory(dir=_cache()) as folder:
            code, linked, listing = (Path(folder, name) for name in ("k.o", "k.so", "k.json"))
            _zig("clang", *_COMMON, "-w", "-x", "ir", "-c", "-", "-o", code, stdin=ir)
            _zig("ld.lld", "-shared", "-S", "-z", "now", code, _scheduler(), "-o", linked)
            listing.write_text(json.dumps([(n, sizes.get(i, 0)) for i, n in enumerate(names)]))
            listing.replace(variables)
            linked.replace(library)
    return library, json.loads(variables.read_text())


def _zig(*arguments, stdin: str = "") -> str:
    """Calls the bundled tools directly: `python -m ziglang c++` adds a cache and a libc."""
    zig = Path(importlib.util.find_spec("ziglang").origin).with_name("zig")
    done = subprocess.run(
        [zig, *arguments], input=stdin, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise Fault(f"{FILE_NAME} does not compile:\n{done.stderr[:6000]}")
    return done.stdout


@functools.cache
def _cache() -> Path:
    """A folder for this version of the emulator and of the compiler."""
    digest = hashlib.sha256(importlib.metadata.version("ziglang").encode())
    for pattern in ("*.py", "include/*", "runtime/*"):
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
            _zig("clang", *_COMMON, *_CXX, "-c", _HERE / "runtime/scheduler.cpp", "-o", code)
            code.replace(path)
    return path
