"""Errors, in the shape that each API's clients read."""

from __future__ import annotations

import json
from typing import Any

from starlette.responses import Response

from ..errors import Error

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


class Refusal(Error):
    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def body(self) -> dict[str, Any]:
        """One error body, with the fields that OpenAI's clients and Anthropic's each expect."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"type": kind, "message": str(self), "code": self.code or kind, "param": None}
        return {"type": "error", "error": error}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}}.get(self.status)
        return Response(json.dumps(self.body()), self.status, headers, "application/json")
