"""From a kernel to machine code, through numba, which keeps it on disk.

A kernel is `kernel(c, task, *arguments, **constants)`. It becomes the C function `void(int64 *arguments, int64 task)`,
once for each set of constants.
"""

import functools
import hashlib
import inspect
import logging
from collections.abc import Callable, Hashable
from pathlib import Path
from types import FunctionType
from typing import Any

from numba import cfunc, types
from numba.extending import intrinsic

from kodkod.kernels.cpu.jit.code import I64, Code
from kodkod.kernels.cpu.jit.isa import Isa, processor

log = logging.getLogger(__name__)

Kernel = Callable[..., None]

_SIGNATURE = types.void(types.int64, types.int64)


def write(c: Code, kernel: Kernel, constants: dict[str, Hashable], arguments: Any, task: Any) -> None:
    """The body of the C function, whose two parameters are given."""
    count = sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in inspect.signature(kernel).parameters.values()) - 2
    kernel(c, c.wrap(task), *(c.load(c.wrap(arguments) + 8 * index, I64) for index in range(count)), **constants)


def address_of(kernel: Kernel, isa: Isa, **constants: Hashable) -> int:
    """Compiles a kernel. Its address is valid while the process lives. A constant's repr must say all that matters."""
    return int(_compiled(kernel, isa, tuple(constants.items())).address)


@functools.cache
def _compiled(kernel: Kernel, isa: Isa, constants: tuple[tuple[str, Hashable], ...]) -> Any:
    @intrinsic
    def body(typing, arguments, task):
        def generate(context, builder, signature, values):
            write(Code(builder, isa, processor()[0]), kernel, dict(constants), *values)

        return _SIGNATURE, generate

    # numba names its files after the function, and notices changes only in that function's own file. So each variant
    # is a function of its own, named for all that goes into it. `body` is global, as a closure would spoil the key.
    identity = repr((kernel.__module__, isa.name, constants, processor(), _sources()))
    function = FunctionType(_entry.__code__, {"__name__": __name__, "_body": body})
    function.__qualname__ = f"{kernel.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    try:
        return cfunc(_SIGNATURE, cache=True)(function)
    except Exception as error:  # no folder can be written, the disk is full, or a file is damaged
        compiled = cfunc(_SIGNATURE)(function)
        _warn_uncached(type(error).__name__)
        log.debug("The cache of %s", function.__qualname__, exc_info=error)
        return compiled


_body: Any = None


def _entry(arguments: int, task: int) -> None:
    _body(arguments, task)


@functools.cache
def _warn_uncached(cause: str) -> None:
    log.warning(
        f"The CPU kernels cannot be cached ({cause}), so every start compiles them again. "
        "Set NUMBA_CACHE_DIR to an empty folder that can be written."
    )


@functools.cache
def _sources() -> str:
    """A hash of the CPU kernels' source, and of the layouts and constants that they import."""
    cpu = Path(__file__).parents[1]
    paths = [*sorted(cpu.rglob("*.py")), *sorted((cpu.parent / "ops").rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
