"""`Buffer` for an NVIDIA GPU, whose memory the host cannot write to.

A NumPy view would move a whole pool into managed memory, and index assignment would copy the pool
whenever a graph still held it. So the bytes go from pinned memory to the array's device address,
through the CUDA driver. Each thread copies on a stream of its own, beside MLX's kernels.
"""

from __future__ import annotations

import ctypes
import threading
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np

from ..errors import Error
from .buffers import Buffer, Fill

_PER_THREAD_STREAM = c_void_p(2)
_PORTABLE = c_uint(1)
_LEAST_PINNED = 2 << 20


class CudaBuffer(Buffer):
    def __init__(self, array: mx.array) -> None:
        self.array, self._address = array, int(address_of(array))

    def write(self, start: int, count: int, fill: Fill) -> None:
        staged = _thread.pinned(count)
        fill(staged)
        _thread.copy(self._address + start, staged.ctypes.data, count)

    def copy(self, start: int, count: int, source: Any, offset: int) -> None:
        _thread.copy(self._address + start, source._address + offset, count)

    @staticmethod
    def announce(array: mx.array) -> list[mx.array]:
        array = mx.contiguous(array)
        return [array, address_of(array)]

    @staticmethod
    def fetch(announced: list[mx.array]) -> np.ndarray:
        array, address = announced
        # MLX keeps arrays of 8 bytes where both sides can read them, so this migrates no page.
        source, staged = int(address), _thread.pinned(array.nbytes)
        _thread.copy(staged.ctypes.data, source, array.nbytes)
        return staged.view(np.int32).reshape(array.shape).copy()


def address_of(array: mx.array) -> mx.array:
    """Where a row-contiguous array is in the GPU's memory, which only a kernel is told."""
    return _address_kernel(array.dtype)(
        inputs=[array],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
        output_shapes=[(1,)],
        output_dtypes=[mx.uint64],
    )[0].reshape(())


@cache
def _address_kernel(dtype: mx.Dtype) -> Any:
    # MLX tells kernels apart by name, whatever the types of their arguments.
    return mx.fast.cuda_kernel(
        name=f"dsv4_address_{str(dtype).rpartition('.')[2]}",
        input_names=["values"],
        output_names=["out"],
        source="out[0] = reinterpret_cast<unsigned long long>(values);",
    )


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise Error(
            f"The CUDA driver's {name} failed with error {status} while streaming experts. "
            "Please report the output of `dsv4 doctor`."
        )


class _Thread(threading.local):
    """What each thread needs in order to call the driver."""

    _joined = False
    _pinned = np.zeros(0, np.uint8)

    def pinned(self, count: int) -> np.ndarray:
        if count > len(self._pinned):
            self._join()
            address, size = c_void_p(), max(2 * count, _LEAST_PINNED)
            _call("cuMemHostAlloc", byref(address), c_size_t(size), _PORTABLE)
            pointer = ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8))
            old, self._pinned = self._pinned, np.ctypeslib.as_array(pointer, (size,))
            if len(old):
                _call("cuMemFreeHost", c_void_p(old.ctypes.data))
        return self._pinned[:count]

    def copy(self, to: int, source: int, count: int) -> None:
        self._join()
        _call("cuMemcpyAsync", c_void_p(to), c_void_p(source), c_size_t(count), _PER_THREAD_STREAM)
        _call("cuStreamSynchronize", _PER_THREAD_STREAM)

    def _join(self) -> None:
        """Make current the context that MLX uses, which is the device's primary one."""
        if not self._joined:
            device, context = c_int(), c_void_p()
            _call("cuInit", c_uint(0))
            _call("cuDeviceGet", byref(device), c_int(_ordinal()))
            _call("cuDevicePrimaryCtxRetain", byref(context), device)
            _call("cuCtxSetCurrent", context)
            self._joined = True


def _ordinal() -> int:
    """MLX's Python `Device` shows its index only in its text: `Device(gpu, 0)`."""
    return int(repr(mx.default_device()).rpartition(",")[2].strip(" )"))


_thread = _Thread()


def buffer_type() -> type[Buffer]:
    """The kind of buffer for MLX's default device."""
    separate = mx.default_device().type == mx.gpu and not mx.metal.is_available()
    return CudaBuffer if separate else Buffer
