"""What `/metrics` tells Prometheus."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import mlx.core as mx
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import Response

from .work import Timings

_TOTALS: dict[str, tuple[str, Callable[[Timings], float]]] = {
    "replies": ("Replies that have ended, in any way.", lambda _: 1),
    "prompt_tokens": ("Tokens in their prompts.", lambda t: t.stats.prompt_tokens),
    "cached_tokens": ("Prompt tokens that came from a cache.", lambda t: t.stats.cached_tokens),
    "generated_tokens": ("Tokens in the replies.", lambda t: t.stats.generated_tokens),
    "drafted_tokens": ("Drafts that the model verified.", lambda t: t.stats.drafted),
    "accepted_tokens": ("Drafts that it accepted.", lambda t: t.stats.accepted),
    "prompt_seconds": ("Each reply's time until its first token.", lambda t: t.prompt_seconds),
    "decode_seconds": ("Each reply's time after its first token.", lambda t: t.decode_seconds),
}
_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self, load: Callable[[], Mapping[str, int]]) -> None:
        registry = self._registry = CollectorRegistry()
        gauge = partial(Gauge, namespace="dsv4", registry=registry)
        counter = partial(Counter, namespace="dsv4", registry=registry)
        gauge("replies_running", "Replies under way.").set_function(lambda: load()["running"])
        gauge("requests_waiting", "Requests in the queue.").set_function(lambda: load()["waiting"])
        gauge("memory_bytes", "Of MLX's arrays, with weights.").set_function(mx.get_active_memory)
        self._totals = [(counter(name, text), read) for name, (text, read) in _TOTALS.items()]
        self.failures = counter("failures", "Replies that ended in an error.")
        self.first_token = Histogram(
            "dsv4_time_to_first_token_seconds",
            "From a request's arrival in the queue.",
            registry=registry,
            buckets=_BUCKETS,
        )

    def count(self, timings: Timings) -> None:
        """Add a reply that has ended."""
        for counter, read in self._totals:
            counter.inc(read(timings))

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
