"""What every kind of layer provides. `block.py` finds a layer's stored form by the type of its spec."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Self, TypeVar

from torch import Tensor

from kodkod.engine.devices.placement import Context, Footprint
from kodkod.engine.formats.projection import loading_scratch, product_scratch
from kodkod.engine.formats.stored import StoredLinear
from kodkod.engine.layers.rotary import RotaryTables
from kodkod.engine.sharding.exchange import Collectives, Join
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.attention import Cache, PagedStep
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.latent import LatentCache
from kodkod.kernels.ops.projection import Identity, Product, Projection
from kodkod.protocol.types import CacheMode, Pools


@dataclass(frozen=True)
class Workload:
    """The largest step that a footprint must allow for, and the device that runs it."""

    costs: Costs
    rows: int
    sequences: int
    mode: CacheMode = field(default_factory=CacheMode)
    offloaded: bool = False  # the layer's experts stay on the CPU

    def projections(self, *groups: Sequence[StoredLinear]) -> Footprint:
        """The footprint of projections that run in turn. The matrices of a group share an input."""
        return Footprint(
            weights=sum(linear.nbytes(self.costs) for group in groups for linear in group),
            scratch=max(product_scratch(group, self.costs, self.rows) for group in groups),
            loading=max(loading_scratch(group, self.costs) for group in groups),
            graph_scratch=sum(product_scratch(group, self.costs, self.sequences) for group in groups),
        )

    def activations(self, row_bytes: int) -> Footprint:
        return Footprint(scratch=self.rows * row_bytes, graph_scratch=self.sequences * row_bytes)


@dataclass(frozen=True)
class CachePlan:
    """The sizes of a device's caches. A layer takes `pages` of keys and values, or `pools.states` of state."""

    mode: CacheMode
    context: Context
    pools: Pools
    tables: RotaryTables
    most_pages: int | None = None

    def pages(self, windowed: bool) -> int:
        pages = self.context.pages_of(self.pools, windowed)
        return min(pages, self.most_pages or pages)


@dataclass(frozen=True)
class LoadTarget:
    kernels: Kernels
    caches: CachePlan
    collectives: Collectives | None = None  # to the ranks that hold the other shards
    offload: Kernels | None = None  # the CPU's, if the layer's experts stay there
    lent: dict[str, Cache] = field(default_factory=dict)  # the caches loaded so far, by the name of their keys' matrix


@dataclass(frozen=True)
class CachedTensors:
    """Contiguous tensors of any type, with a row for each page or slot."""

    by_page: tuple[Tensor, ...] = ()  # page p is row p
    by_slot: tuple[Tensor, ...] = ()  # slot s is row s - 1
    windowed: bool = False  # its pages are those of `Pools.window_pages`, if there are any


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A loaded half of a block. The norm before it starts `entry`, so that one kernel can do both."""

    kernels: Kernels
    entry: Projection
    output: Projection
    join: Join  # from this rank's result to the whole

    @property
    def kind(self) -> type:
        """A key that is equal for layers that take about the same memory in a step."""
        return type(self)

    def with_kernels(self, kernels: Kernels) -> Self:
        return replace(self, kernels=kernels)


@dataclass(frozen=True, kw_only=True)
class TokenMixer(Layer, ABC):
    """The first half of a block, in which a token sees the earlier ones."""

    join_heads: Join | None  # for an output matrix that needs every rank's heads
    cache: Cache | LatentCache | None = None  # if it has pages of its own
    _unprojected: Projection = field(default_factory=Identity)

    @property
    def windowed(self) -> bool:
        """Whether it reads the pages of window layers."""
        return self.cache is not None and self.cache.spec.window is not None

    @property
    def reads_bounds(self) -> bool:
        """Whether it serves steps with `PagedStep.bounds`."""
        return self.cache is not None and self.cache.reads_bounds

    def __call__(self, entry: Product, step: PagedStep) -> Product:
        if self.join_heads is None:
            return self.join(self._mix(entry, step, self.output))
        (heads,) = self.join_heads(self._mix(entry, step, self._unprojected)).values()
        return self.join(self.output.start(heads))

    @abstractmethod
    def cached(self) -> CachedTensors:
        """All that the layer keeps for a page or for a snapshot. The second tier copies only what is listed here."""

    @abstractmethod
    def _mix(self, entry: Product, step: PagedStep, then: Projection) -> Product:
        """Updates the layer's cache, and projects this rank's heads by `then`."""


AnyLayer = TypeVar("AnyLayer", bound=Layer)


class StoredLayer(ABC, Generic[AnyLayer]):
    """A rank's shard of a layer, with its headers checked. It is made from a checkpoint, its spec, a `Sharder`, and
    the unsharded layer if that is at hand."""

    linears: list[StoredLinear]  # the matrices that converters quantize
    launches = 0  # kernel launches in a decode step, beyond those of plain attention or a plain MLP

    @abstractmethod
    def footprint(self, work: Workload) -> Footprint: ...

    @abstractmethod
    def load(self, target: LoadTarget) -> AnyLayer: ...

    def expert_footprint(self, work: Workload) -> Footprint:
        """What the layer's experts take in system memory when they are offloaded."""
        return Footprint()
