"""Makes `mx.grad` of the model give the true gradient or an `Error`, and never silent zeros.

Kernels and quantised cache rows have no gradient. So a pass that may be differentiated runs on the
reference ops, and one that cannot give a true gradient raises when a gradient is asked of it.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NoReturn

import mlx.core as mx

from ..errors import Error

WITH_A_CACHE = (
    "Gradients do not pass through a cache, whose rows are stored quantised. "
    "Call model(tokens) on the whole sequence, with no cache, or use mx.stop_gradient."
)
ON_KERNELS = (
    "Inside mx.compile and mx.vmap the model runs on its kernels, which have no gradients. "
    "Call model.train() first, or take the gradient outside them."
)


def in_transformation() -> bool:
    """Whether this thread is inside `mx.grad`, `mx.compile`, `mx.vmap` or the like.

    MLX has no call that says so. But evaluating a placeholder left over from an earlier trace
    raises ValueError during any transformation and RuntimeError otherwise, and computes nothing.
    """
    try:
        mx.async_eval(_left_over_from_a_trace())
    except ValueError:
        return True
    except RuntimeError:
        pass
    return False


def has_values(array: mx.array) -> bool:
    """True under `mx.grad`, and false for what comes from the inputs of `mx.compile` or `vmap`."""
    try:
        mx.eval(array)
    except ValueError:
        return False
    return True


def without_gradient(value: mx.array, reason: str) -> mx.array:
    """The same array, but a gradient that reaches it raises `Error(reason)`."""

    def refuse(*_: Any) -> NoReturn:
        raise Error(reason)

    same: Any = mx.custom_function(lambda x: x)
    same.vjp(refuse)
    same.jvp(refuse)
    guarded: mx.array = same(value)
    return guarded


@cache
def _left_over_from_a_trace() -> mx.array:
    traced = []

    def keep(x: mx.array) -> mx.array:
        traced.append(mx.negative(x, stream=mx.cpu))
        return x

    mx.vmap(keep)(mx.array([0]))
    return traced[0]
