"""One request from the queue to its last byte: keep-alives, failures and disconnects."""

from __future__ import annotations

import asyncio
import json
import math
from abc import ABC, abstractmethod
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .refusal import Refusal
from .worker import Job, Output, Work, Worker

_OPEN_AFTER = 1.0


def event(data: str, name: str | None = None) -> str:
    return f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n"


class Exchange(ABC):
    """Turns the model's output into the body of one API's reply."""

    def __init__(self, work: Work, stream: bool) -> None:
        self.work, self.stream, self.finished = work, stream, False

    @abstractmethod
    def push(self, output: Output) -> str:
        """What to send now. Unless streaming, that is nothing until `finished`."""

    def ping(self) -> str:
        return ": keep-alive\n\n"

    def failure(self, refusal: Refusal) -> str:
        return event(json.dumps(refusal.body()))


class Reply(Response):
    def __init__(self, exchange: Exchange, worker: Worker, keep_alive: float) -> None:
        self._exchange, self._worker, self._keep_alive = exchange, worker, keep_alive
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()
        outputs: asyncio.Queue[Output | Refusal] = asyncio.Queue()

        def deliver(output: Output | Refusal) -> None:
            # The loop closes at shutdown, and then nobody is listening.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(outputs.put_nowait, output)

        job = Job(self._exchange.work, deliver)
        try:
            self._worker.submit(job)
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)
        tasks = [
            asyncio.create_task(self._write(outputs, scope, receive, send)),
            asyncio.create_task(_disconnected(receive)),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            self._worker.cancel(job)
            for task in tasks:
                task.cancel()

    async def _write(
        self, outputs: asyncio.Queue[Output | Refusal], scope: Scope, receive: Receive, send: Send
    ) -> None:
        exchange, clock = self._exchange, asyncio.get_running_loop().time
        # The status waits for the first output, so that a prompt that the model refuses gets a 400.
        # A stream waits only briefly, since clients give up on one that does not open.
        due = clock() + min(self._keep_alive, _OPEN_AFTER if exchange.stream else math.inf)
        while not exchange.finished:
            try:
                async with asyncio.timeout_at(due):
                    output = await outputs.get()
            except TimeoutError:
                # A reply that is not streamed is kept alive by white space, which JSON allows.
                text = exchange.ping() if exchange.stream else "\n"
            else:
                if isinstance(output, Refusal):
                    return await self._fail(output, scope, receive, send)
                text = exchange.push(output)
            if text:
                await self._send(send, text, last=exchange.finished)
                due = clock() + self._keep_alive

    async def _fail(self, refusal: Refusal, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._started:
            await refusal.response()(scope, receive, send)
        elif self._exchange.stream:
            await self._send(send, self._exchange.failure(refusal), last=True)
        else:
            # The status has gone out as 200. Leaving the body unfinished drops the connection,
            # so that no client takes this for a reply.
            await self._send(send, json.dumps(refusal.body()))

    async def _send(self, send: Send, text: str, last: bool = False) -> None:
        if not self._started:
            self._started = True
            kind = b"text/event-stream" if self._exchange.stream else b"application/json"
            headers = [
                (b"content-type", kind + b"; charset=utf-8"),
                (b"cache-control", b"no-store"),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
