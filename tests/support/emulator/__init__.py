"""A strict CPU emulator for Metal kernels, for Linux on x86-64.

`metal_kernel` stands in for `mx.fast.metal_kernel`. It takes the source that MLX generates
(generate.py), checks what clang cannot (lint.py), turns it into C++ (translate.py), adds a check
to every memory access (instrument.py), compiles it (build.py) and runs each thread as a fibre
(launch.py, runtime/). Whatever would fail or be undefined on a Mac raises `Fault`.

`sources` lists the generated source of every variant used so far. `seed` restarts the sequence
of thread orders, which otherwise differs from one launch to the next.

Some valid Metal does not compile here:

- swizzles of several components, atomics, and `simdgroup_load` and `simdgroup_store`;
- copying a whole struct of the kernel's own to or from device or threadgroup memory;
- `c ? x[i] : T(0)` for a vector or bfloat `x` outside thread memory. Write `T(x[i])`.

Some mistakes go unseen: a pointer that leaves a thread's own array, a barrier with the wrong
`mem_flags`, and `thread T*` deduced from another address space. Races show only as wrong results.
"""

import platform
import sys

from .faults import Fault
from .kernel import metal_kernel, sources
from .launch import seed

SUPPORTED = sys.platform == "linux" and platform.machine() == "x86_64"

__all__ = ["SUPPORTED", "Fault", "metal_kernel", "seed", "sources"]
