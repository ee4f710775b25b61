"""Checks of a request's Host, Origin and API key, and limits on its body."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
import json
import math
import re
from typing import Any

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from .refusal import Refusal
from .settings import MAX_BODY_BYTES, MAX_DEPTH, MAX_VALUES, Settings

_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[^:\[\]]+))(?::\d+)?")
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def guarded(app: ASGIApp, local: bool, settings: Settings) -> ASGIApp:
    app = Guard(app, local, settings)
    if not settings.origins:
        return app
    # Outside the guard: a browser's preflight has no API key, and a page must get to read a 401.
    methods = ("GET", "POST")
    return CORSMiddleware(app, settings.origins, methods, ["*"], allow_private_network=True)


class Guard:
    """Keeps web pages out, which can reach loopback from the user's own browser."""

    def __init__(self, app: ASGIApp, local: bool, settings: Settings) -> None:
        self.app, self.local = app, local
        self.api_key, self.origins = settings.api_key, settings.origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(Headers(scope=scope), scope["path"])
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)
        await self.app(scope, receive, send)

    def _check(self, headers: Headers, path: str) -> None:
        # DNS rebinding: a page whose name resolves to 127.0.0.1 still sends that name as Host.
        host = _HOST.fullmatch(headers.get("host", "").lower())
        if self.local and not (host and is_loopback(host["v6"] or host["name"])):
            raise Refusal("The Host header must be 127.0.0.1 or localhost. Call it so.", 403)
        # The server has no pages, so any request from a browser page is cross-origin.
        from_page = "origin" in headers or headers.get("sec-fetch-site", "none") != "none"
        if from_page and headers.get("origin") not in self.origins:
            raise Refusal(
                "Calls from this web page are not allowed. Name it with --allow-origin.", 403
            )
        if self.api_key is None or path == "/health":
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
        key = self.api_key.encode()
        if not any(hmac.compare_digest(text.encode("latin-1"), key) for text in offered):
            raise Refusal("The API key is missing or wrong. Send it as a bearer token.", 401)


async def read_body(request: Request, timeout: float) -> bytes:
    too_large = Refusal(f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send less.", 413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise Refusal(f"The body is encoded as {encoding:.40}. Send it uncompressed.", 415)
    data = bytearray()
    try:
        async with asyncio.timeout(timeout):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(f"The body did not arrive in {timeout:g} s. Send it again.", 408) from None
    return bytes(data)


def parse_body(data: bytes) -> dict[str, Any]:
    _check_size(data)
    try:
        body = json.loads(data.decode("utf-8-sig"), parse_constant=_finite, parse_float=_finite)
    except ValueError as error:
        raise Refusal(f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(body, dict):
        raise Refusal("The body must be a JSON object.")
    if _SURROGATE.search(data):
        # Agents that cut a tool's output by UTF-16 units leave half a surrogate pair.
        # It becomes U+FFFD.
        wide = json.dumps(body, ensure_ascii=False).encode("utf-16", "surrogatepass")
        body = json.loads(wide.decode("utf-16", "replace"))
    return body


def _check_size(data: bytes) -> None:
    """Limit depth and value count first, since the parser's recursion and memory follow them."""
    too_many = Refusal(f"The body has over {MAX_VALUES:,} JSON values. Send fewer.", 413)
    parts = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * MAX_VALUES)
    outside = b"".join(parts[::2])
    if len(parts) > 4 * MAX_VALUES or sum(map(outside.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise too_many
    depth = 0
    for bracket in re.finditer(rb"[][{}]", outside):
        depth += 1 if bracket[0] in b"[{" else -1
        if depth > MAX_DEPTH:
            raise Refusal(f"The body is nested over {MAX_DEPTH} deep. Flatten it.")
        if depth < 0:
            return


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return value
