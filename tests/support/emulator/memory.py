"""The addresses that a kernel sees, and the real memory behind them. See runtime/abi.h."""

import ctypes
import functools
import weakref
from typing import NamedTuple

import mlx.core as mx

from dsv4_mlx.ops import stacks

MAX_REGIONS = 63
_REGION_SHIFT = 48
_WIDEST_ACCESS = 16


class Region(NamedTuple):
    start: int
    size: int
    data: int


def region_start(index: int) -> int:
    """Mid-range, so that an index before the start still names the right region."""
    return (2 * index + 3) << (_REGION_SHIFT - 1)


def region_index(address: int) -> int:
    return (address >> _REGION_SHIFT) - 1


# Room for a Py_buffer, whose first field is the address. NumPy cannot view bfloat16.
_View = ctypes.c_uint64 * 10
_FULL_READ_ONLY = 0x11C
_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, _View, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, _View)(("PyBuffer_Release", ctypes.pythonapi))


def address_of(owner) -> int:
    view = _View()
    _get_buffer(owner, view, _FULL_READ_ONLY)
    address = view[0]
    _release_buffer(view)
    return address


@functools.cache
def _allocation_skew() -> int:
    return address_of(mx.zeros(64)) % _WIDEST_ACCESS


def array_region(index: int, array: mx.array) -> Region:
    """A contiguous slice reaches a GPU uncopied, so it keeps its offset from an aligned buffer."""
    if not array.size:
        return Region(region_start(index), 0, 0)
    data = address_of(array)
    skew = (data - _allocation_skew()) % _WIDEST_ACCESS
    return Region(region_start(index) + skew, _reach.get(id(array), array.nbytes), data)


def _reaching_its_stack(first_expert):
    """A kernel that is given a stack's first expert may read to the end of the stack."""

    def noted(plane):
        first = first_expert(plane)
        _reach[id(first)] = plane.nbytes
        weakref.finalize(first, _reach.pop, id(first))
        return first

    return noted


_reach: dict[int, int] = {}
stacks.first_expert = _reaching_its_stack(stacks.first_expert)
