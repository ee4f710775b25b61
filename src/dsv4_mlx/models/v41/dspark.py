"""V4.1's DSpark drafter: V4's, with V4.1's layers and fewer experts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...config.v41 import Config41
from ...ops.hyper_mix import Streams
from ..drafter import draft_plan
from ..dspark import DSpark, Settings
from ..v4.model import Block
from .block import Collapse, LaggedBlock


class DSpark41(DSpark):
    reads_below = 1

    def __init__(self, config: Config41, settings: Settings, stages: int) -> None:
        fewer = replace(
            config,
            experts_by_layer=(),
            n_routed_experts=config.dspark_n_routed_experts or config.n_routed_experts,
            num_experts_per_tok=config.dspark_num_experts_per_tok or config.num_experts_per_tok,
        )
        super().__init__(fewer, settings, stages)

    def make_stage(self, config: Any) -> Block:
        return LaggedBlock(config, replace(draft_plan(config), lagged=True))

    def make_head(self, config: Any) -> nn.Module:
        return Collapse(config)

    def shares(self, streams: Streams, values: mx.array) -> mx.array:
        return streams.shares
