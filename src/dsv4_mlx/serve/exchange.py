"""One request from the queue to its last byte: keep-alives, failures and disconnects."""

from __future__ import annotations

import asyncio
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .refusal import Refusal
from .work import Output, Work
from .worker import Job, Worker

_OPEN_AFTER = 1.0


def event(data: str, name: str | None = None) -> str:
    return f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n"


class Exchange(ABC):
    """Turns the model's output for one choice into its part of a reply's body."""

    def __init__(self, work: Work, stream: bool) -> None:
        self.work, self.stream, self.finished = work, stream, False

    @abstractmethod
    def push(self, output: Output) -> str:
        """What to send now. Unless streaming, that is nothing until all are `finished`."""

    def ping(self) -> str:
        return ": keep-alive\n\n"

    def failure(self, refusal: Refusal) -> str:
        return event(json.dumps(refusal.body()))


class Reply(Response):
    def __init__(self, exchanges: Sequence[Exchange], worker: Worker, keep_alive: float) -> None:
        self._worker, self._keep_alive, self._stream = worker, keep_alive, exchanges[0].stream
        self._loop, self._started = asyncio.get_running_loop(), False
        self._outputs: asyncio.Queue[tuple[Exchange, Output | Refusal]] = asyncio.Queue()
        deliver = partial(_deliver, self._loop, self._outputs)
        self._jobs = {each: Job(each.work, partial(deliver, each)) for each in exchanges}
        """Of the choices that have not finished."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._worker.submit(list(self._jobs.values()))
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)
        tasks = [
            asyncio.create_task(self._write(scope, receive, send)),
            asyncio.create_task(_disconnected(receive)),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            self._worker.cancel(list(self._jobs.values()))
            for task in tasks:
                task.cancel()

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        clock = self._loop.time
        # The status waits for the first output, so that a prompt that the model refuses gets a 400.
        # A stream waits only briefly, since clients give up on one that does not open.
        due = clock() + min(self._keep_alive, _OPEN_AFTER if self._stream else math.inf)
        while self._jobs:
            try:
                async with asyncio.timeout_at(due):
                    exchange, output = await self._outputs.get()
            except TimeoutError:
                # A reply that is not streamed is kept alive by white space, which JSON allows.
                text = next(iter(self._jobs)).ping() if self._stream else "\n"
            else:
                if exchange.finished:
                    continue  # It met a stop string, and the model had not yet heard of it.
                if isinstance(output, Refusal):
                    return await self._fail(exchange, output, scope, receive, send)
                text = exchange.push(output)
                if exchange.finished:
                    self._worker.cancel([self._jobs.pop(exchange)])
            if text:
                await self._send(send, text, last=not self._jobs)
                due = clock() + self._keep_alive

    async def _fail(
        self, exchange: Exchange, refusal: Refusal, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if not self._started:
            await refusal.response()(scope, receive, send)
        elif self._stream:
            await self._send(send, exchange.failure(refusal), last=True)
        else:
            # The status has gone out as 200. Leaving the body unfinished drops the connection,
            # so that no client takes this for a reply.
            await self._send(send, json.dumps(refusal.body()))

    async def _send(self, send: Send, text: str, last: bool = False) -> None:
        if not self._started:
            self._started = True
            kind = b"text/event-stream" if self._stream else b"application/json"
            headers = [
                (b"content-type", kind + b"; charset=utf-8"),
                (b"cache-control", b"no-store"),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})


def _deliver(loop: asyncio.AbstractEventLoop, queue: asyncio.Queue[Any], *item: Any) -> None:
    """Called on the model's thread. The loop closes at shutdown, and then nobody is listening."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(queue.put_nowait, item)


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
