"""Errors as OpenAI's clients expect them, and TabbyAPI's too."""

import traceback
from typing import Any

from starlette.responses import JSONResponse

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}, 503: {"Retry-After": "5"}}


class ApiError(Exception):
    """A request that is refused or has failed."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None, trace: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self._trace = trace

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        trace = {"trace": self._trace} if self._trace else {}
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code, **trace}}

    def response(self) -> JSONResponse:
        return JSONResponse({**self.body(), "detail": str(self)}, self.status, _HEADERS.get(self.status))


def own_fault(error: Exception, send_traceback: bool) -> ApiError:
    trace = "".join(traceback.format_exception(error)) if send_traceback else None
    return ApiError(500, "The server met a fault of its own. Its log has the details.", trace=trace)
