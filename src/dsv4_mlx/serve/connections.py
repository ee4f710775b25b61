"""Closes connections that keep the server waiting, which would otherwise shut the rest out."""

from __future__ import annotations

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from .settings import MAX_CONNECTIONS


class Connection(H11Protocol):
    """uvicorn times out only a connection that is silent after a reply, never a new one.

    Args:
        timeout: Seconds in which each request's headers must arrive.
    """

    def __init__(self, *args: Any, timeout: float, **options: Any) -> None:
        super().__init__(*args, **options)
        self._timeout, self._heard = timeout, self.loop.time()
        self._deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        others: set[Any] = self.connections
        if len(others) + 1 >= MAX_CONNECTIONS and (idle := [c for c in others if c._stalled]):
            quietest = min(idle, key=lambda connection: connection._heard)
            others.discard(quietest)
            quietest.transport.abort()
        super().connection_made(transport)
        self._await_request()

    def data_received(self, data: bytes) -> None:
        self._heard = self.loop.time()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._await_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        super().connection_lost(exc)

    @property
    def _between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    @property
    def _stalled(self) -> bool:
        """Whether the client has yet to send a whole request, or has stopped reading a reply."""
        return self._between_requests or self.cycle.more_body or self.flow.write_paused

    def _await_request(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(self._timeout, self._expire)

    def _expire(self) -> None:
        if self._between_requests:
            self.transport.close()
