"""The Jinja that chat templates are written in, and the process that runs them. `renderers.py` is its other end.

Templates arrive with downloads. Jinja's sandbox keeps Python's objects from them, but not time or memory: one short
expression can take any amount of either, without releasing the GIL. So the kernel bounds both, for a whole process.
"""

import json
import pickle
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kodkod.errors import KodkodError
from kodkod.protocol import limits

TEXT, FAULT, TOO_LARGE = b"T", b"F", b"L"  # the first byte of an answer, whose rest is UTF-8

REPLACE_IT = "Put a working one in chat_template.jinja in the model's folder."
_LONGEST_FAULT = 2000
_HEADER = 8


def write_frame(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(_HEADER, "little"))
    pipe.write(data)
    pipe.flush()


def read_frame(pipe: IO[bytes]) -> bytes:
    """Raises `EOFError` if the writer is gone."""
    header = pipe.read(_HEADER)
    size = int.from_bytes(header, "little")
    if len(header) < _HEADER or len(data := pipe.read(size)) < size:
        raise EOFError
    return data


def parse(source: str) -> nodes.Template:
    with _syntax_reported():
        return _environment().parse(source)


def check_syntax(source: str) -> None:
    """Raise `KodkodError` unless `source` compiles. None of it runs, though Jinja would fold its constants."""

    def not_now(*arguments: object, **options: object) -> NoReturn:
        raise nodes.Impossible

    environment = _environment()
    environment.filters = dict.fromkeys(environment.filters, not_now)
    environment.tests = dict.fromkeys(environment.tests, not_now)
    environment.intercepted_binops = frozenset(environment.binop_table)
    with _syntax_reported():
        environment.compile(source)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and only has to render its body here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json  # Jinja's own sorts keys and escapes for HTML
    return environment


@contextmanager
def _syntax_reported() -> Iterator[None]:
    try:
        yield
    except jinja2.TemplateSyntaxError as error:
        fault = f"line {error.lineno}: {error.message!s:.200}"
        raise KodkodError(f"The chat template is not valid Jinja ({fault}). {REPLACE_IT}") from error
    except (RecursionError, SyntaxError, ValueError) as error:  # Python's own limits, on nesting and on digits
        raise KodkodError(f"The chat template is not valid Jinja ({error!s:.200}). {REPLACE_IT}") from error


@lru_cache(maxsize=4)
def _compile(source: str) -> jinja2.Template:
    functions = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    with _syntax_reported():
        return _environment().from_string(source, functions)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(reason: str) -> NoReturn:
    raise KodkodError(f"The model's chat template refused these messages: {reason}")


def _answer(order: bytes) -> bytes:
    try:
        source, context = pickle.loads(order)
        text = _compile(source).render(context).encode(errors="surrogatepass")
        return TEXT + text if len(text) <= limits.TEMPLATE_TEXT + 4 * len(order) else TOO_LARGE
    except MemoryError:
        return TOO_LARGE
    except KodkodError as error:
        fault = str(error)
    except Exception as error:  # a template is a program, and can fail in any way that Python can
        fault = f"The chat template could not render these messages: {error}"
    return FAULT + fault[:_LONGEST_FAULT].encode(errors="replace")


def _address_space() -> int:
    """What is mapped already. A preloaded allocator or agent may have reserved more than a template is allowed."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
    except OSError:
        return 0


def main() -> None:
    """The arguments are the answers' pipe, the bytes that templates may take, and the CPU seconds for one order."""
    pipe, memory, seconds = int(sys.argv[1]), _address_space() + int(sys.argv[2]), float(sys.argv[3])
    for number in (signal.SIGINT, signal.SIGTERM):  # systemd signals every process, but the server may want to drain
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # it ends the process, even within a call to C
    with suppress(ValueError):  # a lower limit holds already
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    with suppress(EOFError), open(pipe, "wb") as answers:
        while True:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            write_frame(answers, _answer(read_frame(sys.stdin.buffer)))


if __name__ == "__main__":
    main()
