"""OpenAI's penalties and `logit_bias`, as logits processors."""

from __future__ import annotations

from collections.abc import Mapping

import mlx.core as mx
from mlx_lm.sample_utils import make_logits_processors

from .picker import Processor

_EVERY_TOKEN = 1 << 30


def penalties(
    prompt_length: int,
    logit_bias: Mapping[int, float] | None = None,
    repetition_penalty: float = 1,
    presence_penalty: float = 0,
    frequency_penalty: float = 0,
) -> list[Processor]:
    """The repetition penalty counts the prompt's tokens, and the other two only the reply's.

    By default mlx-lm's look at the last 20 tokens, which is not what these APIs' clients expect.
    """
    over_all = make_logits_processors(
        logit_bias={token: float(bias) for token, bias in (logit_bias or {}).items()},
        repetition_penalty=None if repetition_penalty == 1 else repetition_penalty,
        repetition_context_size=_EVERY_TOKEN,
    )
    over_reply = make_logits_processors(
        presence_penalty=presence_penalty,
        presence_context_size=_EVERY_TOKEN,
        frequency_penalty=frequency_penalty,
        frequency_context_size=_EVERY_TOKEN,
    )
    return [*over_all, *(_after(prompt_length, processor) for processor in over_reply)]


def _after(start: int, processor: Processor) -> Processor:
    def on_reply(tokens: mx.array, logits: mx.array) -> mx.array:
        return processor(tokens[start:], logits)

    return on_reply
