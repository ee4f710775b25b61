"""A strict CPU emulator for Metal kernels, for Linux on x86-64.

`metal_kernel` stands in for `mx.fast.metal_kernel`. It takes the source that MLX generates
(generate.py), refuses all in it that has no precedent in Metal (lint/), turns it into C++
(translate.py), adds a check to every memory access (instrument.py), compiles it (build.py) and
runs each thread as a fibre (launch.py, runtime/). What it finds that would fail or be undefined on
a Mac raises `Fault`. docs/kernels.md lists the checks, and says how to allow a new construct.

`sources` lists the generated source of every variant used so far. `seed` restarts the sequence
of thread orders, which otherwise differs from one launch to the next.

Some valid Metal does not compile here, even once the lint allows it:

- swizzles of several components, atomics, and `simdgroup_load` and `simdgroup_store`;
- copying a whole struct of the kernel's own to or from device or threadgroup memory;
- `c ? x[i] : T(0)` for a vector or bfloat `x` outside thread memory. Write `T(x[i])`.

Some mistakes go unseen, or show only as wrong results:

- a pointer that leaves a thread's own array, and `thread T*` deduced from another address space;
- a reference to a vector's component;
- two threads that write the same byte with no barrier between them;
- a read that happens to run before the write that it races with, if both are in one SIMD group
  or are in different threadgroups. Another order of threads raises the `Fault`.
"""

import platform
import sys

from .faults import Fault
from .kernel import metal_kernel, sources
from .launch import seed

SUPPORTED = sys.platform == "linux" and platform.machine() == "x86_64"

__all__ = ["SUPPORTED", "Fault", "metal_kernel", "seed", "sources"]
