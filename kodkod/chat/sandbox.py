"""The Jinja that chat templates are written in, and the process that runs them. `renderers.py` is its other end.

Templates arrive with downloads. Jinja's sandbox keeps Python's objects from them, but not time or memory: one short
expression can take any amount of either, without releasing the GIL. So the kernel bounds both, for a whole process.
"""

import json
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kodkod.errors import KodkodError
from kodkod.ipc.spawn import inherited_channel, limit_cpu_time, limit_memory
from kodkod.protocol import limits

TEXT, FAULT, TOO_LARGE = b"T", b"F", b"L"  # the first byte of an answer, whose rest is UTF-8

REPLACE_IT = "Put a working one in chat_template.jinja in the model's folder."
_LONGEST_FAULT = 2000


def parse_template(source: str) -> nodes.Template:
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


def main() -> None:
    """The arguments are the channel, the bytes that templates may take, and the CPU seconds for one order."""
    limit_memory(int(sys.argv[2]))
    with suppress(EOFError, OSError), Connection(inherited_channel()) as parent:
        while True:
            limit_cpu_time(float(sys.argv[3]))
            parent.send_bytes(_answer(parent.recv_bytes()))


if __name__ == "__main__":
    main()
