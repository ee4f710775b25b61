"""The stand-in for `mx.fast.metal_kernel`."""

import math

import mlx.core as mx

from .faults import Fault
from .generate import generate, real_metal_kernel
from .launch import MAX_THREADS, Variant

# MLX passes inputs with fewer elements in the constant address space.
_MIN_DEVICE_SIZE = 8

sources: list[str] = []
_by_source: dict[str, Variant] = {}


def metal_kernel(
    name,
    input_names,
    output_names,
    source,
    header="",
    ensure_row_contiguous=True,
    atomic_outputs=False,
    **options,
):
    """Like `mx.fast.metal_kernel`, but a call evaluates its inputs and runs at once."""
    if atomic_outputs or not ensure_row_contiguous:
        raise NotImplementedError("the emulator has neither atomics nor strided inputs")
    mode = (options.get("compile_options") or {}).get("math_mode", "safe")
    if mode != "safe":
        raise Fault(f"{name}: math mode {mode!r} drops the rules for infinities")
    real = real_metal_kernel(name, input_names, output_names, source, header, **options)
    return _Kernel(name, list(input_names), real)


class _Kernel:
    def __init__(self, name, input_names, real):
        self._name = name
        self._input_names = input_names
        self._real = real
        self._variants = {}

    def __call__(
        self,
        *,
        inputs,
        output_shapes,
        output_dtypes,
        grid,
        threadgroup,
        template=None,
        init_value=None,
        verbose=False,
        stream=None,
    ):
        inputs = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
        try:
            _check_launch(grid, threadgroup)
            variant = self._variant(inputs, template or [], output_shapes, output_dtypes)
            if verbose:
                print(variant.source)
            outputs = [
                mx.full(shape, init_value or 0, dtype)
                for shape, dtype in zip(output_shapes, output_dtypes, strict=True)
            ]
            mx.eval(inputs, outputs)
            buffers = self._input_buffers(inputs, variant.buffer_names[: -len(outputs)])
            variant.run(buffers, outputs, grid, threadgroup, init_value is not None)
        except Fault as fault:
            raise Fault(f"{self._name}: {fault}") from None
        return outputs

    def _variant(self, inputs, template, output_shapes, output_dtypes) -> Variant:
        key = (
            # True equals 1, and a dtype cannot be compared with a number.
            *((name, type(value), value) for name, value in template),
            tuple((x.dtype, x.ndim == 0, x.size < _MIN_DEVICE_SIZE) for x in inputs),
            tuple(output_dtypes),
        )
        variant = self._variants.get(key)
        if variant is None:
            if any(isinstance(value, int) and value < 0 for _, value in template):
                raise Fault("a negative template value makes an illegal function name in older MLX")
            source = generate(
                self._real,
                inputs,
                template=list(template),
                output_shapes=output_shapes,
                output_dtypes=output_dtypes,
                grid=(1, 1, 1),
                threadgroup=(1, 1, 1),
            )
            if source not in _by_source:
                _by_source[source] = Variant(source)
                sources.append(source)
            variant = self._variants[key] = _by_source[source]
        return variant

    def _input_buffers(self, inputs, names):
        by_name = dict(zip(self._input_names, inputs, strict=True))
        return [
            _contiguous(by_name[name]) if name in by_name else _layout(name, by_name)
            for name in names
        ]


def _check_launch(grid, threadgroup):
    if len(grid) != 3 or len(threadgroup) != 3 or min(*grid, *threadgroup) < 1:
        raise Fault(f"grid {grid} and threadgroup {threadgroup} need three positive sizes each")
    if math.prod(threadgroup) > MAX_THREADS:
        raise Fault(f"{math.prod(threadgroup)} threads in a group; the limit is {MAX_THREADS}")


def _contiguous(x):
    return x if not x.size or memoryview(x).c_contiguous else mx.contiguous(x)


def _layout(name, inputs):
    """The buffer for an argument such as `x_shape`."""
    owner, _, part = name.rpartition("_")
    shape = inputs[owner].shape
    if part == "strides":
        return mx.array([math.prod(shape[i + 1 :]) for i in range(len(shape))], mx.int64)
    return mx.array(shape if part == "shape" else len(shape), mx.int32)
