"""Which device holds which part of a model, and how much context fits. Arithmetic only.

A model's parts are, in order: the embedding, each block, and the head.
"""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from kodkod.engine.types import PAGE_SIZE, LoadOptions
from kodkod.errors import KodkodError

logger = logging.getLogger(__name__)

MB = 2**20
GB = 2**30

_SHORTEST_USEFUL = 256  # a context is not shortened below this without being asked
_BALANCE_STEPS = 2**20


@dataclass(frozen=True)
class Footprint:
    """The bytes that one part needs. Parts run one at a time, so a device needs only the largest scratch."""

    weights: int
    page: int = 0  # for each page of the cache
    scratch: int = 0
    scratch_per_position: int = 0  # for each token of max_seq_len
    shared_with_first: int = 0  # weights that are saved beside the first part: a tied head


@dataclass(frozen=True)
class Host:
    """A device, with what each part would cost there: kernels differ in how they hold weights."""

    name: str
    budget: int
    parts: tuple[Footprint, ...]
    rotary_per_position: int


@dataclass(frozen=True)
class Context:
    max_seq_len: int
    cache_size: int

    @property
    def pages(self) -> int:
        """With the dummy page."""
        return self.cache_size // PAGE_SIZE + 1

    @property
    def positions(self) -> int:
        return _whole_pages(self.max_seq_len)


@dataclass(frozen=True)
class Usage:
    weights: int
    cache: int
    scratch: int  # with the rotary tables

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.scratch


@dataclass(frozen=True)
class Placement:
    context: Context
    spans: tuple[range, ...]  # the parts on each host; empty for a host that is not needed


def place(hosts: Sequence[Host], options: LoadOptions, own_length: int) -> Placement:
    """Split the parts over the hosts, or refuse with what would fit. `own_length` is the model's context length."""
    balanced = bool(options.devices) and not options.gpu_split
    if balanced and len(hosts) > len(hosts[0].parts):
        raise KodkodError(
            f"This model has only {len(hosts[0].parts)} parts to spread over {len(hosts)} devices. Name fewer devices."
        )
    context = _wanted_context(options, own_length)
    if _fill(hosts, context, balanced) is None:
        largest = _largest_context(hosts, context, balanced)
        if options.max_seq_len or options.cache_size or largest is None or largest.cache_size < _SHORTEST_USEFUL:
            raise KodkodError(_refusal(hosts, options, context, largest))
        logger.warning(
            f"The model's own context of {own_length} tokens does not fit in memory, so it is cut to "
            f"{largest.max_seq_len}. Set max_seq_len to choose a length{_cache_hint(options)}."
        )
        context = largest
    spans = _balance(hosts, context) if balanced else _fill(hosts, context, balanced)
    assert spans is not None
    return Placement(context, spans)


def usage(host: Host, span: range, context: Context) -> Usage:
    parts = host.parts[span.start : span.stop]
    cache = sum(part.page for part in parts) * context.pages
    scratch = max((part.scratch + part.scratch_per_position * context.positions for part in parts), default=0)
    return Usage(
        weights=sum(part.weights - (part.shared_with_first if span.start == 0 else 0) for part in parts),
        cache=cache,
        scratch=scratch + (host.rotary_per_position * context.positions if cache else 0),
    )


def size_text(nbytes: float) -> str:
    return f"{nbytes / GB:.2f} GB" if nbytes >= GB else f"{nbytes / MB:.1f} MB"


def _wanted_context(options: LoadOptions, own_length: int) -> Context:
    length = options.max_seq_len or own_length
    cache_size = _whole_pages(options.cache_size or length)
    if options.max_seq_len and length > cache_size:
        logger.warning(f"max_seq_len is cut from {length} to the cache's {cache_size} tokens. Raise cache_size.")
    length = min(length, cache_size)
    if length > own_length:
        logger.warning(
            f"max_seq_len is {length}, but the model was made for {own_length} tokens. Expect poor text beyond that."
        )
    return Context(length, cache_size)


def _fill(hosts: Sequence[Host], context: Context, use_all: bool, share: float = 1.0) -> tuple[range, ...] | None:
    """Fill the hosts in order, each up to `share` of its budget. None if parts are left over."""
    count = len(hosts[0].parts)
    # With `use_all`, every host gets a block, or at least a part when blocks are too few.
    ends = int(use_all and count - 2 >= len(hosts))
    spans, start = [], 0
    for index, host in enumerate(hosts):
        later = len(hosts) - 1 - index
        limit = count - later - ends if use_all and later else count
        stop = start
        while stop < limit and usage(host, range(start, stop + 1), context).total <= host.budget * share:
            stop += 1
        if use_all and stop <= max(start, ends):
            return None
        spans.append(range(start, stop))
        start = stop
    return tuple(spans) if start == count else None


def _balance(hosts: Sequence[Host], context: Context) -> tuple[range, ...] | None:
    """The split that leaves the fullest host least full."""

    def fill(step: int) -> tuple[range, ...] | None:
        return _fill(hosts, context, True, step / _BALANCE_STEPS)

    return fill(bisect_left(range(_BALANCE_STEPS), True, key=lambda step: fill(step) is not None))


def _largest_context(hosts: Sequence[Host], wanted: Context, use_all: bool) -> Context | None:
    def shortened(cache_size: int) -> Context:
        return Context(min(wanted.max_seq_len, cache_size), cache_size)

    sizes = range(PAGE_SIZE, wanted.cache_size, PAGE_SIZE)
    fitting = bisect_left(sizes, True, key=lambda size: _fill(hosts, shortened(size), use_all) is None)
    return shortened(sizes[fitting - 1]) if fitting else None


def _refusal(hosts: Sequence[Host], options: LoadOptions, wanted: Context, largest: Context | None) -> str:
    need = usage(hosts[0], range(len(hosts[0].parts)), wanted)
    budgets = ", ".join(f"{size_text(host.budget)} on {host.name}" for host in hosts)
    message = (
        f"Not enough memory: the model needs {size_text(need.total)} ({size_text(need.weights)} of weights, "
        f"{size_text(need.cache)} for {wanted.cache_size} tokens of {options.cache_mode} cache and "
        f"{size_text(need.scratch)} of working space{' on each device' if len(hosts) > 1 else ''}), "
        f"and may use {budgets}. "
    )
    if largest is None:
        message += (
            "No context fits: free some memory, add a device, lower chunk_size or max_batch_size, "
            "or use a smaller model."
        )
    else:
        keys = "cache_size" if largest.max_seq_len == wanted.max_seq_len else "max_seq_len and cache_size"
        message += f"Lower {keys} to {largest.cache_size} or less{_cache_hint(options)}."
    if hosts[0].name == "cpu":
        message += " A CPU holds weights unpacked, at 4 bytes each."
    if options.gpu_split:
        message += " The limits follow gpu_split, which is in GB; raise it or remove it to use what is free."
    elif not options.devices and not options.gpu_split_auto:
        message += " With gpu_split_auto on, other GPUs would be used too."
    return message


def _cache_hint(options: LoadOptions) -> str:
    mode = options.cache_mode
    return ", or set cache_mode to Q4 to fit more" if mode.key_bits + mode.value_bits > 8 else ""


def _whole_pages(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE) * PAGE_SIZE
