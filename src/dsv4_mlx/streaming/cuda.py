"""`Buffer` and `Mailbox` for an NVIDIA GPU, whose memory the host cannot reach.

A NumPy view would move a whole pool into managed memory, and index assignment would copy the pool
whenever a graph still held it. So the bytes go from pinned memory to the array's device address,
through the CUDA driver. Each thread copies on a stream of its own, beside MLX's kernels.
"""

from __future__ import annotations

import ctypes
import math
import os
import threading
import time
import weakref
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np

from ..errors import Error
from .buffers import Buffer, Fill
from .files import File, huge_pages
from .mailbox import Mailbox

_PER_THREAD_STREAM = c_void_p(2)
_PORTABLE_AND_MAPPED = c_uint(3)
_MAIL = 1 << 19
"""The most numbers that a mailbox holds."""
_EMPTY = -(1 << 31)
_POLL_SECONDS = 0.002


class CudaBuffer(Buffer):
    def __init__(self, array: mx.array) -> None:
        # Only a kernel is told where an array is.
        source = "out[0] = reinterpret_cast<unsigned long long>(values);"
        self.array = array
        self._address = int(
            _launch("address", source, {"values": array}, (1,), mx.uint64).reshape(())
        )

    def write(self, start: int, count: int, fill: Fill) -> None:
        fill(staged := _thread.pinned(count))
        self._upload(start, staged)

    def copy(self, start: int, count: int, source: Any, offset: int) -> None:
        _thread.join()
        to, held = c_void_p(self._address + start), c_void_p(source._address + offset)
        _call("cuMemcpyAsync", to, held, c_size_t(count), _PER_THREAD_STREAM)
        _call("cuStreamSynchronize", _PER_THREAD_STREAM)

    def read(self, start: int, count: int, file: File, offset: int) -> None:
        self._upload(start, file.read(offset, count, _thread.pinned))

    def _upload(self, start: int, pinned: np.ndarray) -> None:
        # One call that copies and waits, since after each the thread queues for Python's lock.
        to, held = c_void_p(self._address + start), c_void_p(pinned.ctypes.data)
        _call("cuMemcpyHtoD_v2_ptds", to, held, c_size_t(len(pinned)))


class CudaMailbox(Mailbox):
    """A kernel writes to the host's memory, which the host watches. MLX would put it to sleep
    until an interrupt came, and then move the array's page.
    """

    def __init__(self) -> None:
        self._numbers = _pinned(4 * _MAIL).view(np.int32)
        address = c_void_p()
        host = c_void_p(self._numbers.ctypes.data)
        _call("cuMemHostGetDevicePointer_v2", byref(address), host, c_uint(0))
        self._address = mx.array([address.value or 0], mx.uint64) + 0
        mx.eval(self._address)

    def post(self, array: mx.array) -> mx.array:
        if not 0 < array.size <= _MAIL:
            return array + 0  # It is a copy that the host's view moves into managed memory.
        source = "reinterpret_cast<int*>(to[0])[blockIdx.x] = out[blockIdx.x] = values[blockIdx.x];"
        return _launch(
            "post", source, {"values": array, "to": self._address}, array.shape, mx.int32
        )

    def expect(self, posted: mx.array) -> None:
        super().expect(posted)
        self._numbers[: posted.size] = _EMPTY

    def receive(self, posted: mx.array) -> np.ndarray:
        if not 0 < posted.size <= _MAIL:
            return super().receive(posted)
        numbers, give_up = self._numbers[: posted.size], time.perf_counter() + _POLL_SECONDS
        while numbers.min() == _EMPTY:
            os.sched_yield()
            if time.perf_counter() > give_up:
                mx.eval(posted)
                break
        return numbers.reshape(posted.shape).copy()


def _launch(
    name: str, source: str, inputs: dict[str, mx.array], shape: tuple[int, ...], dtype: mx.Dtype
) -> mx.array:
    """One thread for each element of `out`."""
    # MLX tells kernels apart by name, whatever the types of their arguments.
    name = f"dsv4_{name}_{str(inputs['values'].dtype).rpartition('.')[2]}"
    return _kernel(name, source, tuple(inputs))(
        inputs=list(inputs.values()),
        grid=(math.prod(shape), 1, 1),
        threadgroup=(1, 1, 1),
        output_shapes=[shape],
        output_dtypes=[dtype],
    )[0]


@cache
def _kernel(name: str, source: str, inputs: tuple[str, ...]) -> Any:
    return mx.fast.cuda_kernel(name, list(inputs), ["out"], source)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise Error(
            f"The CUDA driver's {name} failed with error {status} while streaming experts. "
            "Please report the output of `dsv4 doctor`."
        )


def _pinned(count: int) -> np.ndarray:
    """Memory that the GPU can reach, in huge pages for the disk's sake."""
    pages = huge_pages(count)
    start = c_void_p(pages.ctypes.data)
    _thread.join()
    _call("cuMemHostRegister_v2", start, c_size_t(len(pages)), _PORTABLE_AND_MAPPED)
    weakref.finalize(pages.base, _unpin, start).atexit = False
    return pages


def _unpin(start: c_void_p) -> None:
    # It may run as its thread ends, so it cannot rely on what `_thread` remembers.
    _use_mlx_s_context()
    _call("cuMemHostUnregister", start)


class _Thread(threading.local):
    """What each thread needs in order to call the driver."""

    _joined = False
    _pages = np.zeros(0, np.uint8)

    def pinned(self, count: int) -> np.ndarray:
        if count > len(self._pages):
            self._pages = _pinned(count)
        return self._pages[:count]

    def join(self) -> None:
        if not self._joined:
            _use_mlx_s_context()
            self._joined = True


def _use_mlx_s_context() -> None:
    """It is the device's primary one."""
    device, context = c_int(), c_void_p()
    _call("cuInit", c_uint(0))
    _call("cuDeviceGet", byref(device), c_int(_ordinal()))
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    _call("cuCtxSetCurrent", context)


def _ordinal() -> int:
    """MLX's Python `Device` shows its index only in its text: `Device(gpu, 0)`."""
    return int(repr(mx.default_device()).rpartition(",")[2].strip(" )"))


_thread = _Thread()


def for_default_device() -> tuple[type[Buffer], Mailbox]:
    """The kind of buffer for MLX's default device, and a mailbox."""
    if mx.default_device().type == mx.gpu and not mx.metal.is_available():
        return CudaBuffer, CudaMailbox()
    return Buffer, Mailbox()
