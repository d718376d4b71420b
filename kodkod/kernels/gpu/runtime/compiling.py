"""Compiles a load's kernel variants in other processes, into Triton's cache, from which the load then takes them.

Triton compiles a variant at its first launch, one after another, and much of that work holds Python's lock. So at the
first variant that the cache lacks, a dry run finds the others. A load that finds them all cached starts no process.
Whatever goes wrong here, Triton still compiles what is missing, and reports its own errors.
"""

import hashlib
import json
import logging
import os
import pkgutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler import ASTSource, make_backend
from triton.runtime.cache import get_cache_key, get_cache_manager

from kodkod.ipc.pool import Fault, Pool, PoolCall
from kodkod.kernels.ops.recording.dry_run import dry_run, is_dry
from kodkod.system.progress import Progress

log = logging.getLogger(__name__)

_PATIENCE = 600.0  # seconds, for one variant


@dataclass(frozen=True)
class Variant:
    """A kernel as Triton has specialised it for a launch and a card."""

    kernel: str  # "module:name"
    specialization: tuple[Any, Any, Any]  # its signature, constants and attributes
    options: dict[str, Any]
    target: Any

    @classmethod
    def of(cls, function: Any, facts: dict[str, Any]) -> "Variant":
        """Builds a variant from the arguments of Triton's hook."""
        options = json.loads(facts["specialization_data"])["options"]
        return cls(
            f"{function.module}:{function.name}",
            (facts["signature"], facts["constants"], facts["configs"][0]),
            {name: _as_tuples(value) for name, value in options.items()},
            triton.runtime.driver.active.get_current_target(),
        )

    @property
    def source(self) -> Any:
        return ASTSource(pkgutil.resolve_name(self.kernel), *self.specialization)

    def digest(self) -> str:
        """The name of the variant's entry in Triton's cache."""
        backend = make_backend(self.target)
        options = backend.parse_options(dict(self.options))
        key = get_cache_key(self.source, backend, options, get_cache_invalidating_env_vars())
        return hashlib.sha256(key.encode()).hexdigest()


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def compile_variant(variant: Variant) -> None:
    """Compiles a variant into Triton's cache. This runs in a child."""
    binary = triton.compile(variant.source, variant.target, variant.options)
    triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)  # Triton 3.6 builds one for each signature


class _Compiler:
    def __init__(self, jobs: int, find_variants: Callable[[], None], progress: Progress, stack: ExitStack) -> None:
        self._jobs, self._find_variants, self._progress, self._stack = jobs, find_variants, progress, stack
        self._owner, self._own = threading.get_ident(), threading.local()
        self._threads = ThreadPoolExecutor(jobs, "compiler")
        self._started = False
        self._futures: dict[str, Future[None]] = {}

    def before_compiling(self, *, fn: Any, compile: dict[str, Any], **_: object) -> bool:
        """Triton's hook, for a variant that this process has not loaded yet. True keeps it from compiling."""
        if threading.get_ident() != self._owner:
            return False
        try:
            variant = Variant.of(fn, compile)
            digest = variant.digest()
            cached = bool(get_cache_manager(digest).get_group(f"{fn.name}.json"))
        except Exception:  # such as a cache that cannot be written
            log.debug("Looking up %s in Triton's cache", fn.name, exc_info=True)
            return is_dry()
        if not (cached or is_dry() or self._started):
            self._start()
        if is_dry():
            if not cached and digest not in self._futures:
                self._futures[digest] = self._threads.submit(self._compile, variant)
            return True
        while digest in self._futures and not self._futures[digest].done():
            wait([each for each in self._futures.values() if not each.done()], return_when=FIRST_COMPLETED)
            self.report()
        return False

    def report(self) -> None:
        if self._futures:
            self._progress(sum(future.done() for future in self._futures.values()), len(self._futures))

    def finish(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _start(self) -> None:
        self._started = True
        cores = f"{self._jobs} cores" if self._jobs > 1 else "one core"
        log.info(f"Compiling the kernels for this model and card, on {cores}. Later loads reuse them.")
        if self._jobs > 1:
            try:
                with dry_run():
                    self._find_variants()
            except Exception:
                log.debug("The dry run that finds the kernel variants", exc_info=True)
            self.report()

    def _compile(self, variant: Variant) -> None:
        if not hasattr(self._own, "pool"):
            self._own.pool = self._stack.enter_context(Pool(1, _PATIENCE, os.environ))
        if isinstance(fault := self._own.pool.call(PoolCall(f"{__name__}:compile_variant", (variant,))), Fault):
            log.debug("Compiling %s in another process: %s\n%s", variant.kernel, fault.reason, fault.log)


@contextmanager
def compiling_ahead(jobs: int, find_variants: Callable[[], None], progress: Progress) -> Iterator[None]:
    """Compiles in parallel during a load. `find_variants` makes its launches, in the order that it will need them."""
    with ExitStack() as stack:
        compiler, before = _Compiler(jobs, find_variants, progress, stack), triton.knobs.runtime.jit_cache_hook
        triton.knobs.runtime.jit_cache_hook = compiler.before_compiling
        try:
            yield
        finally:
            triton.knobs.runtime.jit_cache_hook = before
            compiler.finish()
    compiler.report()
