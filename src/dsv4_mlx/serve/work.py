"""What the HTTP thread asks of the model's thread, and what it gets back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..engine.grammar import Grammar
from ..engine.logprobs import Logprob
from ..engine.stats import Stats
from ..text.chat import Messages


@dataclass(frozen=True)
class Chat:
    """A prompt with images, which ids alone cannot carry."""

    messages: Messages
    options: dict[str, Any]
    reply_start: list[int]


@dataclass(frozen=True)
class Work:
    """One reply to one prompt."""

    prompt: list[int] | Chat
    size: int
    """The prompt's tokens, with each image at its largest."""
    max_tokens: int
    sampling: dict[str, Any]
    """For `Sampler.seeded`."""
    penalties: dict[str, Any]
    """For `engine.penalties.penalties`."""
    stop: Sequence[str] = ()
    logprobs: int | None = None
    """How many alternatives to give with each token's log probability; None to give nothing."""
    score_prompt: bool = False
    grammar: Grammar | None = None
    in_reasoning: bool = False
    """Whether the first token is reasoning. In a continued turn it may not be, though it thinks."""
    budget: int | None = None
    """Reasoning is ended for the model once it has run for this many tokens."""


@dataclass(frozen=True)
class Timings:
    """Of a reply so far."""

    stats: Stats = field(default_factory=Stats)
    prompt_seconds: float = 0.0
    """Until its first token, without the time in the queue."""
    decode_seconds: float = 0.0

    def json(self) -> dict[str, float]:
        """With the names that llama.cpp's server uses, which chat UIs read."""
        stats = self.stats
        read = stats.prompt_tokens - stats.cached_tokens
        drafts = {"draft_n": stats.drafted, "draft_n_accepted": stats.accepted}
        return {
            "cache_n": stats.cached_tokens,
            **_phase("prompt", read, self.prompt_seconds, stats.prefill_tps),
            **_phase("predicted", stats.generated_tokens, self.decode_seconds, stats.decode_tps),
            **(drafts if stats.drafted else {}),
        }


def _phase(name: str, tokens: int, seconds: float, rate: float) -> dict[str, float]:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": round(1e3 * seconds, 3),
        f"{name}_per_token_ms": round(1e3 / rate, 3) if rate else 0.0,
        f"{name}_per_second": round(rate, 3),
    }


@dataclass(frozen=True)
class Output:
    text: str
    tokens: list[int]
    prompt_tokens: int
    cached_tokens: int
    finish_reason: str | None
    timings: Timings = Timings()
    logprobs: Sequence[Logprob] = ()
    """One for each of `tokens`, if they were asked for."""
    prompt_logprobs: Sequence[Logprob] = ()
    """Of each prompt token but the first, if they were asked for."""
