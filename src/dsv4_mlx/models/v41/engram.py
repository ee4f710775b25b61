"""Engram: adds to the streams what a table remembers of the last few tokens."""

from __future__ import annotations

import mlx.core as mx
import mlx.nn as nn

from ...cache import Step
from ...config.v41 import Config41
from ...layers.linear import project
from ...ops.engram import EngramGate
from .ngrams import RowCoding


class Engram(nn.Module):
    """Its table stays on disk and is not a parameter. `ngrams` reads rows from it."""

    def __init__(self, config: Config41) -> None:
        super().__init__()
        assert config.engram is not None
        copies, width = config.hc_mult, config.hidden_size
        self.coding, self.eps = RowCoding.released(config.engram), config.rms_norm_eps
        self.wkv = nn.Linear(
            config.engram.lookups * config.engram.head_dim, (copies + 1) * width, bias=False
        )
        self.q_weight, self.k_weight = mx.ones((copies, width)), mx.ones((copies, width))

    def __call__(self, values: mx.array, rows: mx.array, step: Step) -> mx.array:
        """The streams `[batch, tokens, copies, hidden]`, with the memory of `rows` added.

        `rows` is uint8 `[batch, tokens, lookups, bytes]`, as the table stores them.
        Nothing is added to an image's tokens.
        """
        x = self.coding.decode(mx.stop_gradient(rows), values.dtype)
        (kv,) = project(step.backend, x, [self.wkv])
        op = EngramGate(values.dtype, values.shape[2], values.shape[3], self.eps)
        visual = step.inputs.get("visual")
        added, gates = step.backend.run(op, values, kv, self.q_weight, self.k_weight, visual)
        step.show("engram.gates", lambda: gates)
        if step.hooked("engram.output"):
            output = added.astype(mx.float32) - values
            if (edited := step.hook("engram.output", output)) is not output:
                return (added + (edited - output)).astype(values.dtype)
        return added
