"""What the server is started with, and its fixed limits."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..text.releases import Release

MAX_BODY_BYTES = 32 << 20
MAX_DEPTH = 100
MAX_VALUES = 1_000_000
"""Arrays, objects and their members, in one body. Each costs far more memory than its bytes."""
MAX_CHOICES = 1024
"""Of one request: its prompts times `n`."""
MAX_STRICT_BYTES = 500_000
"""Of all the strict tools' schemas in one request."""
IMAGE_TOKENS = 1024
"""The most tokens that one image takes."""
MAX_CONNECTIONS = 200
"""Under the 256 open files that macOS allows a process by default."""


@dataclass(frozen=True)
class Settings:
    name: str
    release: Release
    context: int
    max_tokens: int = 32768
    sampling: dict[str, float | int | None] = field(default_factory=dict)
    """Keyword arguments of `Sampler.seeded`, for requests that leave them out."""
    thinking: bool = True
    effort: str | int | None = None
    api_key: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()
    """Of the web pages that may call."""
    max_concurrency: int = 8
    max_queue: int = 32
    keep_alive: float = 10.0
    """Seconds of silence after which a reply sends a keep-alive."""
    header_timeout: float = 10.0
    upload_timeout: float = 60.0
