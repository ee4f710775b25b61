"""Runs the clang in the ziglang package."""

import importlib.util
import subprocess
from pathlib import Path

from .faults import Fault
from .translate import FILE_NAME

COMMON = [
    *("-target", "x86_64-linux-gnu", "-march=x86-64-v3", "-O2", "-fPIC", "-fvisibility=hidden"),
    *("-fno-stack-protector", "-fno-asynchronous-unwind-tables", "-fno-color-diagnostics"),
]
CXX = [
    *("-x", "c++", "-std=c++23", "-nostdinc", "-fno-exceptions", "-fno-rtti"),
    *("-fno-strict-aliasing", "-fno-math-errno"),
]
METAL = [
    *("-isystem", str(Path(__file__).with_name("include"))),
    *("-Wno-unknown-attributes", "-ferror-limit=5"),
    # Only C++23 lets our headers overload members by address space. Kernels are held to C++14.
    *(f"-Werror=pre-c++{year}-compat-pedantic" for year in (17, 20, 23)),
    *("-Werror=c++26-extensions", "-Werror=vla", "-Werror=c99-extensions"),
    "-Werror=zero-length-array",
]


def zig(*arguments, stdin: str = "") -> str:
    """Calls the bundled tools directly: `python -m ziglang c++` adds a cache and a libc."""
    program = Path(importlib.util.find_spec("ziglang").origin).with_name("zig")
    done = subprocess.run(
        [program, *arguments], input=stdin, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise Fault(f"{FILE_NAME} does not compile:\n{done.stderr[:6000]}")
    return done.stdout
