"""What the parts of a model take on a device, and which device holds which. Arithmetic only.

A model's parts are, in order: the embedding, each block, and the head.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kodkod.engine.schedule.pages import window_reach
from kodkod.errors import KodkodError
from kodkod.kernels.offload.slots import STAGING_BYTES
from kodkod.protocol.types import PAGE_SIZE, Pools, pages_for
from kodkod.system.units import ceil_div, round_up

_BALANCE_STEPS = 2**20
_WINDOWS = 4  # full windows that have room for each full context that the cache holds
_SNAPSHOTS = 4


@dataclass(frozen=True)
class Unpacked:
    """A prefill's FP16 copy of its context: of all KV heads or, above `limit` bytes, of as few as one."""

    head: int  # bytes for each position
    heads: int
    limit: int

    def nbytes(self, positions: int) -> int:
        return min(self.heads * self.head * positions, max(self.limit, self.head * positions))


@dataclass(frozen=True)
class Footprint:
    """The bytes that one part needs. Parts run one at a time, so a device needs only the largest scratch."""

    weights: int = 0
    page: int = 0  # for each page of the cache
    scratch: int = 0
    scratch_per_position: int = 0  # for each token of max_seq_len
    unpacked: Unpacked | None = None
    shared_with_first: int = 0  # weights that are saved beside the first part: a tied head
    loading: int = 0  # scratch while the part is read
    loading_early: int = 0  # the same for the head, which is read while the blocks' memory is still free
    buffers: int = 0  # working space that is kept between steps
    graph: int = 0
    graph_scratch: int = 0  # graphs have a pool of their own, for the temporaries of a decode step
    windowed: bool = False  # its pages are those of `Pools.window_pages`, if there are any
    state: int = 0  # for each slot of recurrent state
    record: int = 0  # for each of `Pools.records`
    staging: int = 0  # what its offloaded weights arrive through. A device's parts share it
    visit: int = 0  # scratch for its experts on a GPU, if the whole part is on the CPU
    gaps: int = 0  # that a GPU's allocator leaves between its weights
    host: int = 0  # an embedding table that a GPU leaves in system memory, unless it holds a tied head too
    lookups: int = 0  # other tables that a GPU leaves there
    bound: bool = False  # the part must be on the device of the one before

    def __add__(self, other: "Footprint") -> "Footprint":
        """The memory of both at once."""
        assert not (self.unpacked and other.unpacked)
        sums = {name: size + getattr(other, name) for name, size in vars(self).items() if name != "unpacked"}
        flags = {"windowed": self.windowed or other.windowed, "bound": self.bound or other.bound}
        return Footprint(**sums | flags, unpacked=self.unpacked or other.unpacked)

    def stepping(self, positions: int) -> int:
        """The scratch of a step at the end of so long a context."""
        return (
            self.scratch
            + self.scratch_per_position * positions
            + (self.unpacked.nbytes(positions) if self.unpacked else 0)
        )

    def then(self, other: "Footprint") -> "Footprint":
        """The memory of running both in turn, which reuses the scratch."""
        return replace(self + other, scratch=max(self.scratch, other.scratch), loading=max(self.loading, other.loading))


@dataclass(frozen=True)
class Demand:
    """The facts about a model and its settings that decide its `Pools`, beside the context."""

    window: int = 0  # the widest sliding window
    recurrent: bool = False
    batch_slots: int = 1
    chunk_size: int = 1
    draft_rows: int = 0

    def pools(self, context: "Context") -> Pools:
        # A step reads the records of the last drafts while it writes those of its own.
        states, records = (self.batch_slots + _SNAPSHOTS, 2 * self.draft_rows) if self.recurrent else (0, 0)
        sequences = min(self.batch_slots, _WINDOWS * ceil_div(context.cache_size, context.max_seq_len))
        pages = sequences * window_reach(self.window) + pages_for(self.chunk_size) + 1
        if not self.window or pages >= context.cache_size // PAGE_SIZE:  # there is nothing to save
            return Pools(states=states, records=records)
        return Pools(window=self.window, window_pages=pages, states=states, records=records)


@dataclass(frozen=True)
class DeviceLoad:
    """A device, with what each part would cost there: kernels differ in how they hold weights."""

    name: str
    budget: int
    parts: tuple[Footprint, ...]
    rotary_per_position: int = 0
    inputs: int = 0  # the buffer that steps arrive in, without the page tables
    batch_slots: int = 0  # each has a page table
    lent: int = 0  # scratch for the prefills of blocks that are on the CPU, which need the staging too
    demand: Demand = Demand()


@dataclass(frozen=True)
class Context:
    max_seq_len: int
    cache_size: int

    @property
    def pages(self) -> int:
        """The number of pages in the cache, with the dummy page."""
        return self.cache_size // PAGE_SIZE + 1

    def pages_of(self, pools: Pools, windowed: bool) -> int:
        """The number of pages in one layer's cache, with the dummy page."""
        return pools.window_pages + 1 if windowed and pools.window else self.pages

    @property
    def positions(self) -> int:
        return whole_pages(self.max_seq_len)

    def capped(self, tokens: int) -> "Context":
        return Context(min(self.max_seq_len, tokens), min(self.cache_size, tokens))


@dataclass(frozen=True)
class Usage:
    weights: int = 0
    cache: int = 0
    buffers: int = 0
    scratch: int = 0
    graphs: int = 0
    host: int = 0  # in system memory, and so no part of the total

    @property
    def held(self) -> int:
        """The bytes of the tensors that stay between steps, outside the graphs."""
        return self.weights + self.cache + self.buffers

    @property
    def total(self) -> int:
        return self.held + self.scratch + self.graphs


@dataclass(frozen=True)
class Placement:
    context: Context
    loads: tuple[DeviceLoad, ...]
    spans: tuple[range, ...]  # the parts on each device; empty for a device that is not needed
    fractions: tuple[float, ...] = ()  # under tensor parallelism, how much of every part each device has
    experts_fit: bool = True  # whether system memory has room for the offloaded experts

    @property
    def usages(self) -> list[Usage]:
        return [usage(load, span, self.context) for load, span in zip(self.loads, self.spans, strict=True)]

    @property
    def excess(self) -> int:
        """The bytes by which the fullest device is over its budget, or less than 0 if all have room."""
        return max(used.total - load.budget for load, used in zip(self.loads, self.usages, strict=True))

    @property
    def fits(self) -> bool:
        return self.experts_fit and self.excess <= 0


def usage(load: DeviceLoad, span: range, context: Context) -> Usage:
    if not (parts := load.parts[span.start : span.stop]):
        return Usage()
    pools = load.demand.pools(context)
    cache = sum(part.page * context.pages_of(pools, part.windowed) + part.state * pools.states for part in parts)
    cache += sum(part.record for part in parts) * pools.records
    tables = 4 * load.batch_slots * round_up(pages_for(context.positions), 16) * (2 if pools.window else 1)
    stepping = max(part.stepping(context.positions) for part in parts)
    still_free = cache + sum(part.weights for part in parts if part.page or part.state)
    passing = max(stepping, load.lent, max(part.loading for part in parts), parts[-1].loading_early - still_free)
    rotary = load.rotary_per_position * context.positions if any(part.page for part in parts) else 0
    staging = STAGING_BYTES if load.lent else max(part.staging for part in parts)
    shared = sum(part.shared_with_first for part in parts) if span.start == 0 else 0
    return Usage(
        weights=sum(part.weights for part in parts) - (0 if parts[0].host else shared),
        host=(0 if shared else parts[0].host) + parts[0].lookups,
        cache=cache,
        buffers=sum(part.buffers for part in parts) + load.inputs + tables + rotary + staging,
        scratch=passing + sum(part.gaps for part in parts),
        graphs=sum(part.graph for part in parts) + max(part.graph_scratch for part in parts),
    )


def fill(
    loads: Sequence[DeviceLoad], context: Context, use_all: bool, share: float = 1.0, first: int = 0
) -> tuple[range, ...] | None:
    """Fills the devices in order from part `first`, each up to `share` of its budget. None if parts are left over."""
    count = len(loads[0].parts)
    # With `use_all`, every device gets a block, or at least a part when blocks are too few.
    ends = 1 if use_all and count - 2 >= len(loads) else 0
    spans, start = [], first
    assert not (use_all and first)
    bound = {index for index, part in enumerate(loads[0].parts) if part.bound}
    cuts = [part for part in range(1 + ends, count - ends) if part not in bound]
    if use_all and bound and len(cuts) < len(loads) - 1:
        raise KodkodError(
            f"This model's layers cannot be split between {len(loads)} devices, since its last ones read the caches of "
            "earlier ones. Name fewer devices, or turn tensor_parallel on."
        )
    for index, load in enumerate(loads):
        later = len(loads) - 1 - index
        limit = (cuts[-later] if bound else count - later - ends) if use_all and later else count
        stop = _reach(load, range(start, limit), context, max(load.budget, 1) * share)
        while stop in bound and stop > start:
            stop -= 1
        if use_all and stop <= max(start, ends):
            return None
        if not use_all and stop == 1 and load.parts[0].host:  # a card that only looks tokens up saves nothing
            stop = 0
        spans.append(range(start, stop))
        start = stop
    return tuple(spans) if start == count else None


def balance(loads: Sequence[DeviceLoad], context: Context, use_all: bool, first: int = 0) -> tuple[range, ...]:
    """The split that leaves the fullest device least full, even if that is more than full."""
    ceiling = 1.0
    while fill(loads, context, use_all, ceiling, first) is None:
        ceiling *= 2

    def filled(step: int) -> tuple[range, ...] | None:
        return fill(loads, context, use_all, ceiling * step / _BALANCE_STEPS, first)

    spans = filled(bisect_left(range(_BALANCE_STEPS), True, key=lambda step: filled(step) is not None))
    assert spans is not None
    return spans


def _reach(load: DeviceLoad, parts: range, context: Context, room: float) -> int:
    """Where the longest run from the start of `parts` that fits ends."""
    return parts.start + bisect_left(
        parts, True, key=lambda last: usage(load, range(parts.start, last + 1), context).total > room
    )


def whole_pages(tokens: int) -> int:
    return round_up(tokens, PAGE_SIZE)
