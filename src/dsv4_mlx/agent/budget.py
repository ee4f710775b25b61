"""How the context is shared out, so that there is always room to compact it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..errors import Error
from .prompts import shortened

_SHORTEST_RESULT = 100


@dataclass(frozen=True)
class Budget:
    """All sizes are in tokens."""

    context: int

    @property
    def results(self) -> int:
        """For the results of one reply's calls together."""
        return self.context // 4

    @property
    def summary(self) -> int:
        return self.context // 16

    def is_full(self, prompt: int) -> bool:
        return prompt > self.context * 3 // 4

    def for_reply(self, prompt: int) -> int:
        """The last eighth is kept for a summary and the request for it."""
        return max(self.context * 7 // 8 - prompt, self.summary)

    def before_summary(self, used: int) -> int:
        return self.context - self.summary - used

    def quoted(self, request: str) -> str:
        """As much of the user's request as is repeated after a summary."""
        return shortened(request, self.context // 8)

    def fitted(
        self, results: Sequence[str], room: int, encode: Callable[[Sequence[str]], list[int]]
    ) -> list[int]:
        """Encode `results`, taking the middle out of the longest until they fit in `room`."""
        most = max(map(len, results), default=0)
        while True:
            tokens = encode([shortened(result, most) for result in results])
            if len(tokens) <= room or most <= _SHORTEST_RESULT:
                return tokens
            most = most * 3 // 4

    def require_room(self, head: int) -> None:
        if head > self.context // 2:
            raise Error(
                f"The system prompt, the tools and AGENTS.md take {head:,} tokens, over half of "
                f"the context of {self.context:,}. Raise --max-context, or shorten AGENTS.md."
            )

    def require_fit(self, head: int, message: int) -> None:
        if self.is_full(head + self.summary + message):
            raise Error(
                f"That message has {message:,} tokens, too many for the context of "
                f"{self.context:,}. Put it in a file for the agent to read, or raise --max-context."
            )
