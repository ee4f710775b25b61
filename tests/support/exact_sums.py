"""MLX's matrix products on the CPU, with results that do not depend on the machine's BLAS.

Each BLAS, and each of its kernels for a kind of CPU, adds in its own order. Here the sums are taken
in float64 and rounded once, so the order no longer shows in float32.
"""

import mlx.core as mx


def install(monkeypatch):
    """Does nothing on a GPU, which has no float64."""
    if mx.default_device().type != mx.cpu:
        return
    monkeypatch.setattr(mx.array, "__matmul__", _in_float64(mx.matmul))
    monkeypatch.setattr(mx, "addmm", _in_float64(mx.addmm))
    monkeypatch.setattr(mx, "gather_mm", lambda a, b, rhs_indices, **_: a @ b[rhs_indices])
    attention = _in_float64(mx.fast.scaled_dot_product_attention)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attention)


def _in_float64(product):
    def widened(*arrays, **options):
        result = product(*(array.astype(mx.float64) for array in arrays), **options)
        return result.astype(mx.result_type(*arrays))

    return widened
