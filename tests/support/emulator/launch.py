"""Loads one compiled variant of a kernel and runs it."""

import array
import ctypes
import functools
import itertools
import mmap
import threading

import numpy as np

from .build import build
from .faults import Fault, Report, describe
from .generate import read_signature
from .memory import MAX_REGIONS, Region, address_of, array_region, region_start

MAX_BUFFERS = 31
MAX_THREADGROUP_BYTES = 32768
# Metal's cap depends on the compiled kernel; 640 has been seen on M1 and M2.
MAX_THREADS = 512
# Not a power of two, so that the tops of the stacks fall in different cache sets.
_STACK_BYTES = 256 * 1024 + 9 * 64

# The stacks are shared, and each library keeps its state in globals.
_lock = threading.Lock()
_seeds = itertools.count()


def seed(value: int) -> None:
    """Restarts the sequence of thread orders."""
    global _seeds
    _seeds = itertools.count(value << 32)


@functools.cache
def _stacks() -> tuple[mmap.mmap, int]:
    memory = mmap.mmap(-1, MAX_THREADS * _STACK_BYTES, flags=mmap.MAP_PRIVATE)
    return memory, address_of(memory)


class Variant:
    def __init__(self, source: str):
        self.source = source
        signature = read_signature(source)
        self.buffer_names = [name for _, name in signature.buffers]
        count = len(self.buffer_names)
        if count > MAX_BUFFERS:
            raise Fault(f"{count} buffers, counting shapes and strides; the limit is {MAX_BUFFERS}")

        library, variables = build(source, signature)
        total = sum(-(-size // 16) * 16 for _, size in variables)
        if total > MAX_THREADGROUP_BYTES:
            raise Fault(
                f"{total} bytes of threadgroup memory; the limit is {MAX_THREADGROUP_BYTES}"
            )
        if count + len(variables) > MAX_REGIONS:
            raise Fault(f"the emulator takes {MAX_REGIONS} buffers and threadgroup arrays in all")

        self._names = self.buffer_names + [name for name, _ in variables]
        self._storage = [bytearray(size) for _, size in variables]
        self._threadgroup = [
            Region(region_start(index), len(memory), address_of(memory))
            for index, memory in enumerate(self._storage, count)
        ]
        self._launch = ctypes.CDLL(str(library)).emu_launch
        self._launch.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_bool, ctypes.c_void_p)

    def run(self, inputs, outputs, grid, threadgroup, initialised: bool) -> None:
        """Takes evaluated, contiguous arrays, and writes into the outputs."""
        regions = [array_region(i, x) for i, x in enumerate(inputs + outputs)] + self._threadgroup
        counts = (len(inputs), len(inputs) + len(outputs), len(regions))
        stamps = np.zeros(2 * sum(region.size for region in regions[len(inputs) :]), np.uint32)
        report = Report()
        with _lock:
            # `Launch` in runtime/scheduler.cpp.
            header = (*grid, *threadgroup, next(_seeds), _stacks()[1], _STACK_BYTES, *counts)
            launch = array.array("Q", itertools.chain(header, *regions))
            failed = self._launch(
                launch.buffer_info()[0], stamps.ctypes.data, initialised, ctypes.addressof(report)
            )
        if failed:
            raise Fault(describe(report, self.source, self._names, regions, counts[1]))
