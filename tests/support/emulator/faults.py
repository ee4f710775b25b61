"""The emulator's one exception, and the wording of faults found at run time."""

import ctypes
from enum import IntEnum

from .memory import Region, region_index


class Fault(RuntimeError):
    """A kernel did something that fails, or is undefined, on a GPU."""


class Kind(IntEnum):
    """`Kind` in runtime/abi.h."""

    READ = 1
    WRITE = 2
    TRAP = 3
    LANES_DIVERGE = 4
    GROUPS_DIVERGE = 5
    UNWRITTEN = 6
    PARTIAL_MATRIX = 7
    UNFENCED_READ = 8
    EARLY_WRITE = 9
    FOREIGN_READ = 10
    TOO_LONG = 11


class Report(ctypes.Structure):
    """`Report` in runtime/scheduler.cpp."""

    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("kind", "site", "address", "size", "alignment")),
        *((name, ctypes.c_uint64) for name in ("other_site", "thread", "other_thread")),
        ("group", ctypes.c_uint64 * 3),
    )


_OP_SHIFT = 24
# By `Op` in runtime/abi.h; the rest are reductions.
_STOPS = {
    0: "has returned",
    1: "waits at a threadgroup barrier",
    2: "waits at a SIMD-group barrier",
    3: "waits at a shuffle (whose offset or mask must be the same in every lane)",
    4: "waits at a matrix product",
}
# By the number that clang gives llvm.ubsantrap, and by `Trap` in runtime/abi.h.
_TRAPS = {
    **dict.fromkeys((0, 12, 13, 21), "overflow of a signed integer"),
    3: "integer division by zero or overflow",
    11: "a function ends without returning a value",
    18: "array index out of bounds",
    20: "shift by a negative count or by the type's width or more",
    100: "% of a negative number, or by one",
    101: "a shuffle from a lane that does not exist",
}


def quote(source: str, line: int) -> str:
    lines = source.split("\n")
    return f"  line {line}: {lines[line - 1].strip()}" if 0 < line <= len(lines) else ""


def describe(
    report: Report, source: str, names: list[str], regions: list[Region], buffers: int
) -> str:
    """The regions after the first `buffers` are threadgroup memory."""

    def at(site):
        return quote(source, site % (1 << _OP_SHIFT))

    def stop(thread, site):
        action = _STOPS.get(site >> _OP_SHIFT & 15, "waits at a SIMD reduction")
        return f"thread {thread} {action}\n{at(site)}".rstrip()

    group = f"threadgroup {tuple(report.group)}"
    if report.kind in (Kind.LANES_DIVERGE, Kind.GROUPS_DIVERGE):
        scope = "a SIMD group" if report.kind == Kind.LANES_DIVERGE else "a threadgroup"
        return (
            f"divergent threads in {scope}, in {group}:\n"
            f"{stop(report.thread, report.site)}\n{stop(report.other_thread, report.other_site)}"
        )
    if report.kind == Kind.UNWRITTEN:
        index = region_index(report.address)
        offset = report.address - regions[index].start
        return f"output `{names[index]}` is unwritten at byte {offset} of {regions[index].size}"
    if report.kind == Kind.TOO_LONG:
        return "the emulator takes at most four million barriers and threadgroups in a launch"
    if report.kind in (Kind.UNFENCED_READ, Kind.EARLY_WRITE, Kind.FOREIGN_READ):
        problem = _race(report, names, regions, buffers)
    elif report.kind == Kind.PARTIAL_MATRIX:
        problem = "a matrix product in a SIMD group of fewer than 32 threads"
    elif report.kind == Kind.TRAP:
        problem = _TRAPS.get(report.address, "undefined behaviour")
    else:
        problem = _bad_access(report, names, regions)
    return f"{problem}, by thread {report.thread} of {group}\n{at(report.site)}"


def _race(report, names, regions, buffers):
    index = region_index(report.address)
    place = f"byte {report.address - regions[index].start} of `{names[index]}`"
    other = f"thread {report.other_thread}"
    if report.kind == Kind.FOREIGN_READ:
        return f"race: a read of {place}, which another threadgroup wrote"
    if report.kind == Kind.EARLY_WRITE:
        return f"race: a write to {place}, with no barrier since {other} read it"
    flag = "mem_device" if index < buffers else "mem_threadgroup"
    return f"race: a read of {place}, with no {flag} barrier since {other} wrote it"


def _bad_access(report, names, regions):
    access = f"{Kind(report.kind).name.lower()} of {report.size} bytes"
    index = region_index(report.address)
    if not 0 <= index < len(regions):
        return f"out-of-bounds {access} through a wild pointer"
    region = regions[index]
    offset = report.address - region.start
    access += f" at byte {offset} of `{names[index]}`"
    if not 0 <= offset <= region.size - report.size:
        return f"out-of-bounds {access}, which has {region.size}"
    if report.address % report.alignment:
        skew = region.start % report.alignment
        note = f"; the array is a slice that starts {skew} bytes past one" if skew else ""
        return f"misaligned {access}, which needs a {report.alignment}-byte boundary{note}"
    return f"{access}, which is an input"
