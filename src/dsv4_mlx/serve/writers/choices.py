"""What the choices of one Chat Completions or Completions reply share."""

from __future__ import annotations

import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from ..work import Output, Timings


@dataclass
class Usage:
    prompt: int
    cached: int = 0
    generated: int = 0
    reasoning: int = 0
    timings: Timings = field(default_factory=Timings)

    def follow(self, output: Output) -> None:
        self.prompt, self.cached = output.prompt_tokens, output.cached_tokens
        self.timings = output.timings


class Choices:
    """They are numbered as they join: all `per_prompt` of the first prompt, and so on."""

    def __init__(self, per_prompt: int = 1) -> None:
        self.id, self.created = uuid.uuid4().hex, int(time.time())
        self._per_prompt = per_prompt
        self._usages: list[Usage] = []
        self._ended: dict[int, dict[str, Any]] = {}

    def join(self, usage: Usage) -> int:
        self._usages.append(usage)
        return len(self._usages) - 1

    def end(self, choice: dict[str, Any]) -> list[dict[str, Any]] | None:
        """All the choices in order, if this was the last to end."""
        self._ended[choice["index"]] = choice
        if len(self._ended) < len(self._usages):
            return None
        return [self._ended[index] for index in range(len(self._usages))]

    def totals(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has. The timings are the first choice's."""
        firsts = self._usages[:: self._per_prompt]
        prompt, cached = sum(u.prompt for u in firsts), sum(u.cached for u in firsts)
        generated = sum(usage.generated for usage in self._usages)
        reasoning = sum(usage.reasoning for usage in self._usages)
        counts = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
            "prompt_cache_hit_tokens": cached,
            "prompt_cache_miss_tokens": prompt - cached,
        }
        return {"usage": counts, "timings": firsts[0].timings.json()}
