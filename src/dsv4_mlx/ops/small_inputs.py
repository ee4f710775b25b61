"""MLX passes an input of under 8 elements in Metal's `constant` address space, not in `device`.

That changes the kernel's signature, so MLX compiles it again, and the first-use check would not
have seen that text. No op may let the size of a call decide it: an op pads such an input, does
without it, or has a field that says which form it is.
"""

from __future__ import annotations

import mlx.core as mx

DEVICE_FROM = 8


def in_device_space(x: mx.array) -> mx.array:
    """`x`, repeated along its first axis if it is too small. That costs a launch."""
    return x if x.size >= DEVICE_FROM else mx.tile(x, (DEVICE_FROM, *[1] * (x.ndim - 1)))
