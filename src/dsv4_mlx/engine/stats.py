"""What a session reports about its work."""

from __future__ import annotations

from dataclasses import dataclass

from ..streaming.slots import Counters


@dataclass
class Stats:
    """About the latest call, or the one under way."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Those of the prompt that did not have to be read."""
    generated_tokens: int = 0
    prefill_tps: float = 0.0
    """The other tokens of the prompt, over the time to the first generated one."""
    decode_tps: float = 0.0
    """The generated tokens after the first piece, over the time since that piece."""
    drafted: int = 0
    accepted: int = 0
    """Of the `drafted` tokens that the model verified."""
    expert_hits: int = 0
    """For a streamed model: how often a pass found an expert that it needed in memory."""
    expert_misses: int = 0
    expert_bytes_read: int = 0
    expert_wait_seconds: float = 0.0
    """For those reads. Replies that run at the same time count each other's too."""

    def count_reads(self, reads: Counters) -> None:
        self.expert_hits, self.expert_misses = reads.hits, reads.misses
        self.expert_bytes_read, self.expert_wait_seconds = reads.bytes_read, reads.wait_seconds

    def __str__(self) -> str:
        text = (
            f"{self.prompt_tokens} prompt tokens ({self.cached_tokens} cached, the rest at "
            f"{self.prefill_tps:.0f}/s), {self.generated_tokens} generated at "
            f"{self.decode_tps:.1f}/s"
        )
        if self.drafted:
            text += f", {self.accepted / self.drafted:.0%} of {self.drafted} drafts accepted"
        if self.expert_hits + self.expert_misses:
            counts = self.expert_hits, self.expert_misses, self.expert_bytes_read
            text += f"; {Counters(*counts, self.expert_wait_seconds)}"
        return text
