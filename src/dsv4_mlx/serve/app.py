"""The routes, and the thread that answers them."""

from __future__ import annotations

import asyncio
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ..errors import Error
from . import completions
from .answers import answers
from .connections import Connection
from .conversations import CHAT, MESSAGES, RESPONSES, Api
from .exchange import Exchange, Reply
from .guard import guarded, is_loopback, parse_body, read_body
from .own_replies import OwnReplies
from .refusal import Refusal
from .settings import MAX_CONNECTIONS, Settings
from .worker import Worker

Prepare = Callable[[dict[str, Any], Any, Settings], list[Exchange]]


def bind(host: str, port: int) -> socket.socket:
    """Bind without listening, so that clients are refused, not stalled, while the model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        bound = socket.socket(family, kind, protocol)
        try:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
        except OSError:
            bound.close()
            raise
    except (OSError, UnicodeError) as error:
        raise Error(
            f"Cannot listen on {host!r}, port {port}: {error}. Give another --host or --port."
        ) from None
    return bound


@contextmanager
def serving(bound: socket.socket, session: Any, settings: Settings) -> Iterator[Worker]:
    """Answer HTTP in the background. Replies are made by whichever thread runs the worker."""
    worker = Worker(session, settings)
    # Two at a time bounds the memory of parsing, and one huge prompt does not hold up the rest.
    with ThreadPoolExecutor(2, "dsv4-prepare") as pool:
        app = _app(worker, pool, session.tokenizer, settings)
        config = uvicorn.Config(
            guarded(app, is_loopback(bound.getsockname()[0]), settings),
            http=cast(Any, partial(Connection, timeout=settings.header_timeout)),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=2,
        )
        server = uvicorn.Server(config)
        bound.listen(config.backlog)
        thread = threading.Thread(target=server.run, args=([bound],), name="dsv4-http", daemon=True)
        thread.start()
        try:
            yield worker
        finally:
            worker.stop()
            server.should_exit = True
            thread.join()


def _app(worker: Worker, pool: ThreadPoolExecutor, tokenizer: Any, settings: Settings) -> Starlette:
    started, own_replies = int(time.time()), OwnReplies()

    def answer(api: Api) -> Prepare:
        return partial(answers, api, own_replies)

    async def read(request: Request, prepare: Prepare) -> list[Exchange]:
        data = await read_body(request, settings.upload_timeout)

        def run() -> list[Exchange]:
            body = {name: value for name, value in parse_body(data).items() if value is not None}
            return prepare(body, tokenizer, settings)

        return await asyncio.get_running_loop().run_in_executor(pool, run)

    def generating(prepare: Prepare) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            return Reply(await read(request, prepare), worker, settings.keep_alive)

        return endpoint

    async def count_tokens(request: Request) -> Response:
        (exchange,) = await read(request, answer(MESSAGES))
        return JSONResponse({"input_tokens": exchange.work.size})

    async def models(request: Request) -> Response:
        model = {
            "id": settings.name,
            "object": "model",
            "created": started,
            "owned_by": "dsv4-mlx",
            "context_length": settings.context,
            "type": "model",
            "display_name": settings.name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started)),
        }
        listing = {"object": "list", "data": [model], "has_more": False}
        return JSONResponse(model if request.path_params else listing)

    async def health(request: Request) -> Response:
        status, code = ("stopping", 503) if worker.stopping else ("ok", 200)
        return JSONResponse({"status": status, **worker.load()}, code)

    async def metrics(request: Request) -> Response:
        return worker.metrics.response()

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            paths = ", ".join(route.path for route in routes)
            what = f"{request.method} {request.scope['path']:.80}"
            error = Refusal(f"There is no {what}. The routes are {paths}.", error.status_code)
        return (error if isinstance(error, Refusal) else Refusal(str(error))).response()

    async def fail(request: Request, error: Exception) -> Response:
        return Refusal(f"The server failed ({type(error).__name__}). See its log.", 500).response()

    routes = [
        Route("/v1/chat/completions", generating(answer(CHAT)), methods=["POST"]),
        Route("/v1/completions", generating(completions.prepare), methods=["POST"]),
        Route("/v1/responses", generating(answer(RESPONSES)), methods=["POST"]),
        Route("/v1/messages", generating(answer(MESSAGES)), methods=["POST"]),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    handlers: dict[Any, Any] = dict.fromkeys((Error, HTTPException, ClientDisconnect), refuse)
    return Starlette(routes=routes, exception_handlers=handlers | {Exception: fail})
