"""The status of each way in which a conversation may fail to become a prompt."""

from collections.abc import Iterator
from contextlib import contextmanager

from kodkod.chat.renderers import RendererLost
from kodkod.errors import KodkodError
from kodkod.server.http.errors import ApiError


@contextmanager
def rendering(param: str) -> Iterator[None]:
    """`param` is the field that holds the messages."""
    try:
        yield
    except RendererLost as error:
        raise ApiError(503, str(error), code="renderer_lost") from error
    except KodkodError as error:
        raise ApiError(400, str(error), param=param) from error
