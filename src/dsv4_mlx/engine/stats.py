"""What a session reports about its work."""

from __future__ import annotations

from dataclasses import dataclass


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

    def __str__(self) -> str:
        text = (
            f"{self.prompt_tokens} prompt tokens ({self.cached_tokens} cached, the rest at "
            f"{self.prefill_tps:.0f}/s), {self.generated_tokens} generated at "
            f"{self.decode_tps:.1f}/s"
        )
        if self.drafted:
            text += f", {self.accepted / self.drafted:.0%} of {self.drafted} drafts accepted"
        return text
