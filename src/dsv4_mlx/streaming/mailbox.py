"""Brings a layer's routing from the GPU to the host."""

from __future__ import annotations

import mlx.core as mx
import numpy as np


class Mailbox:
    """For unified memory. It carries one int32 array at a time, by three calls in this order."""

    expected: mx.array | None = None
    """After an error, wait for this: it may still be on its way, and would pass for the next."""

    def post(self, array: mx.array) -> mx.array:
        """What to compute so that `array` arrives. It may be part of a compiled graph."""
        return array

    def expect(self, posted: mx.array) -> None:
        """Call this just before `posted` is launched."""
        self.expected = posted

    def receive(self, posted: mx.array) -> np.ndarray:
        """Wait for the array. The rest of its launch may still be running."""
        mx.eval(posted)
        return np.array(posted)

    def send(self, array: mx.array) -> mx.array:
        """Post any array of integers, and launch it."""
        self.expect(posted := self.post(array.astype(mx.int32)))
        mx.async_eval(posted)
        return posted

    def fetch(self, array: mx.array) -> np.ndarray:
        return self.receive(self.send(array))
