"""The error of a request that is refused or has failed. Each dialect words it in its own way."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass

from kodkod.errors import KodkodError


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    _: KW_ONLY
    param: str | None = None
    code: str | None = None
    trace: str | None = None
    hang_up: bool = False  # the connection is closed after the reply

    def __str__(self) -> str:
        return self.message


@dataclass(eq=False, kw_only=True)
class PromptTooLong(ApiError):
    """A prompt that leaves no room for a reply. Some dialects state its figures in a fixed form."""

    tokens: int  # an estimate, if the prompt was too long to be worth encoding
    context: int
    code: str | None = "context_length_exceeded"


@contextmanager
def as_api_error(status: int, param: str | None = None, *, code: str | None = None, lead: str = "") -> Iterator[None]:
    """Turn a `KodkodError` into an `ApiError` with the same message, after `lead`."""
    try:
        yield
    except KodkodError as error:
        raise ApiError(status, f"{lead}{error}", param=param, code=code) from error


def own_fault(error: Exception, send_traceback: bool) -> ApiError:
    trace = "".join(traceback.format_exception(error)) if send_traceback else None
    return ApiError(500, "The server met a fault of its own. Its log has the details.", trace=trace)
