"""Writing to a terminal or a log, so that text from a file, a client or a peer stays text."""

import io
import os
import re
import sys
import traceback
from contextlib import suppress
from types import TracebackType
from typing import TextIO

# Control characters but the tab and the newline, line separators, what reverses the direction of text, and surrogates.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def as_text(text: str) -> str:
    """The text, with an escape such as \\x1b in place of each character that a terminal would obey."""
    return _NOT_TEXT.sub(lambda found: ascii(found[0])[1:-1], text)


def show(text: str) -> None:
    """Print a command's result."""
    print(as_text(text), flush=True)


def tell(text: str) -> None:
    """Print a remark or an error on standard error. Only its first line starts in the first column."""
    with suppress(OSError):  # a full disk under the log must not end the work
        print(as_text(text).replace("\n", "\n    "), file=sys.stderr, flush=True)


def tell_traceback(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """A `sys.excepthook` that escapes the traceback, since any exception may quote a file."""
    tell("".join(traceback.format_exception(kind, error, trace)).rstrip())


def is_watched() -> bool:
    """Whether standard output is only a terminal. The output of a container's first process is also its log."""
    if not sys.stdout.isatty():
        return False
    with suppress(OSError):
        return not os.path.samestat(os.fstat(sys.stdout.fileno()), os.stat("/proc/1/fd/1"))
    return True


class _TextOnly(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(as_text(text))
        return len(text)


def guard_output() -> None:
    """Escape all that Python code prints from here on, as a worker must: its libraries quote a model's files."""

    def guarded(stream: TextIO) -> TextIO:
        file = open(stream.fileno(), "wb", closefd=False)  # noqa: SIM115
        return _TextOnly(file, stream.encoding, "backslashreplace", line_buffering=True)

    sys.stdout, sys.stderr = guarded(sys.stdout), guarded(sys.stderr)
