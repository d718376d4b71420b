"""Lays a model out on devices for a given context: split by layer, or with every layer sharded."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Context, Demand, DeviceLoad, Footprint, Placement, balance, fill, usage
from kodkod.engine.formats.views import architecture_of
from kodkod.engine.layers.rotary import rotary_position_bytes, spare_positions
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.engine.lora.stack import AdapterStack
from kodkod.engine.runner.inputs import InputLayout
from kodkod.engine.sharding.shards import Shard
from kodkod.errors import KodkodError
from kodkod.kernels.offload.slots import STAGING_BYTES
from kodkod.kernels.ops.costs import STREAMED_ROWS, Costs
from kodkod.models.latent import LatentAttentionSpec
from kodkod.models.specs import Architecture
from kodkod.protocol.types import PAGE_SIZE, LoadOptions, Pools
from kodkod.system.units import GB, MB

LARGEST_CACHE = 2**22
"""The cache size in tokens at which a search for the largest context stops. The scheduler lists every page."""

_ALIKE = 0.9  # cards whose free memory is this close get equal shares, since the largest share sets the pace
_CORRECTIONS = 2
_SAVING = 0.98
_GAPS = 4 * MB  # a large layer's tensors leave about 9 MB of torch's blocks unused. The reserve covers the rest

_Loads = tuple[DeviceLoad, ...]


@dataclass(frozen=True)
class Device:
    name: str
    budget: int  # the bytes that the model may take
    costs: Costs
    claim: int = 0  # the bytes that gpu_split gives it, which may be more than is free
    margin: int = 0  # the part of the budget that a plan leaves to a desktop if it can

    @classmethod
    def found(cls, name: str, budget: int, costs: Costs, claim: int) -> "Device":
        """A device of this machine. A GPU whose budget is its free memory gets a desktop margin."""
        return cls(name, budget, costs, claim, desktop_margin(budget) if costs.on_gpu and claim != budget else 0)


def desktop_margin(budget: int) -> int:
    """The bytes that a GPU keeps free for windows that are opened after a load."""
    return min(512 * MB, budget // 16)


def ample_room(budget: int) -> int:
    """The free bytes that cover a plan's error, graphs for prefills, later adapters or an embedding model, and a
    desktop."""
    return max(2 * GB, budget // 8)


def step_rows(options: LoadOptions, context: Context) -> int:
    """The most tokens in a step, which cannot exceed the cache."""
    return max(min(options.chunk_size, context.cache_size), options.batch_size) + options.draft_rows


def demand_of(architecture: Architecture, options: LoadOptions) -> Demand:
    window = max(attention.window or 0 for attention in architecture.attentions)
    batch_slots = min(options.batch_size, options.chunk_size)
    return Demand(window, architecture.recurrent, batch_slots, options.chunk_size, options.draft_rows)


def load_on(device: Device, stored: StoredModel, stack: AdapterStack, options: LoadOptions, rows: int) -> DeviceLoad:
    demand = demand_of(stored.architecture, options)
    batch_slots = demand.batch_slots + demand.draft_rows
    offloaded = options.cpu_moe_offload_layers
    own = stored.footprints(device.costs, options.cache_mode, rows, batch_slots, offloaded, demand.draft_rows)
    parts = stack.added_to(own, device.costs, rows, batch_slots)
    if device.costs.on_gpu:
        parts = tuple(replace(part, gaps=min(_GAPS, part.weights // 32)) for part in parts)
    pools = Pools(window=demand.window, states=1 if demand.recurrent else 0)
    inputs = 4 * InputLayout(batch_slots, options.chunk_size, 0, pools).size
    waves = device.costs.fused and options.cache_mode.key_bits < 16
    calibrated = {each.rope: not isinstance(each, LatentAttentionSpec) for each in stored.architecture.attentions}
    ropes = {rope: rotary_position_bytes(rope, waves=waves and own) for rope, own in calibrated.items()}
    inputs += sum(nbytes * spare_positions(rope) for rope, nbytes in ropes.items())
    rotary = sum(ropes.values())
    return DeviceLoad(device.name, device.budget, parts, rotary, inputs=inputs, batch_slots=batch_slots, demand=demand)


class Planner:
    """Places a model on devices. The constructor checks the options, adapters and headers, and reads no weights.

    With `gpu_layers`, the embedding and the first blocks go to `ram`, so a step crosses to the GPUs once and samples
    there. A placement then has that device before the others.
    """

    def __init__(
        self, checkpoint: Checkpoint, options: LoadOptions, devices: Sequence[Device], ram: Device | None = None
    ) -> None:
        _check_sizes(options)
        self.checkpoint, self.options, self.ram = checkpoint, options, ram
        self.architecture = architecture_of(checkpoint, options.rope)
        usable = [device for device in devices if device.budget or options.tensor_parallel]
        self.devices = tuple(usable or devices[:1])
        self._models: dict[Shard, tuple[StoredModel, AdapterStack]] = {}  # without any MTP head
        self._loads: dict[tuple[int, tuple[float, ...] | None], _Loads] = {}  # by rows and fractions; None is `ram`
        self._corrected: dict[tuple[float, ...], tuple[float, ...]] = {}
        self.whole: StoredModel = self._model(Shard())[0]
        if self.sharded and options.cpu_moe_offload_layers and self.whole.moe_layers:
            raise KodkodError("cpu_moe_offload_layers does not work with tensor_parallel. Turn one of them off.")
        if self._use_all and not self.sharded and len(self.devices) > self.whole.parts:
            raise KodkodError(
                f"This model has only {self.whole.parts} parts to spread over {len(self.devices)} devices. "
                "Name fewer devices."
            )

    @property
    def sharded(self) -> bool:
        return self.options.tensor_parallel and len(self.devices) > 1

    @property
    def offloads(self) -> bool:
        return self.ram is not None and self.options.gpu_layers is not None and not self.sharded

    @property
    def offloaded_moe_layers(self) -> int:
        """The number of layers whose experts stay on the CPU."""
        return 0 if self.ram is None else min(self.options.cpu_moe_offload_layers, len(self.whole.moe_layers))

    def expert_bytes(self, context: Context) -> int:
        """The system memory that offloaded experts take, where the rest of their layer is on a GPU. It includes the
        staging of each GPU that they may visit."""
        if self.ram is None or not self.offloaded_moe_layers:
            return 0
        first, rows = self._first_on_gpu(self.gpu_layers(context)), step_rows(self.options, context)
        away = [part for part in self.whole.moe_layers[: self.offloaded_moe_layers] if part >= first]
        parts = [self.whole.expert_footprint(part, self.ram.costs, rows, rows) for part in away]
        visited = sum(device.costs.fused for device in self.devices) if self.ram.costs.on_cpu_backend else 0
        held = sum(p.weights + p.buffers for p in parts) + STAGING_BYTES * min(visited, len(parts))
        return held + max((max(p.scratch, p.loading) for p in parts), default=0)

    @property
    def _use_all(self) -> bool:
        """Whether to spread over every device. Offload fills GPUs in order, or the smallest would limit them all."""
        return bool(self.options.devices) and not self.options.gpu_split and not self.offloads

    def gpu_layers(self, context: Context) -> int:
        """The number of layers on the GPUs. For `auto`, it is the most that they have room for, which may be 0."""
        wanted, blocks = self.options.gpu_layers, self.whole.layers
        if wanted is None or not self.offloads:
            return blocks
        if wanted != "auto":
            if self._first_on_gpu(min(wanted, blocks)) > max(blocks + 1 - wanted, 0):
                least = blocks + 2 - min(self.whole.bound)
                raise KodkodError(
                    f"gpu_layers is {wanted}, but this model's last {least} layers share caches, and so a device. "
                    f"Set it to 0, to {least} or more, or to auto."
                )
            return min(wanted, blocks)
        if self._gpu_spans(context, blocks) is not None:
            return blocks
        most = bisect_left(range(1, blocks), True, key=lambda layers: self._gpu_spans(context, layers) is None)
        return blocks + 1 - self._first_on_gpu(most)

    def varied(self, options: LoadOptions, devices: Sequence[Device] = ()) -> "Planner":
        """A planner for the same model and adapters, with other options or devices. It reuses the shards."""
        other = copy.copy(self)
        other.options, other.devices, other._loads, other._corrected = options, tuple(devices or self.devices), {}, {}
        other.whole = other._model(Shard())[0]
        return other

    def within_margins(self) -> "Planner":
        if not any(device.margin for device in self.devices):
            return self
        return self.varied(self.options, [replace(d, budget=d.budget - d.margin, margin=0) for d in self.devices])

    def leaving_spare(self, placement: Placement | None = None) -> "Planner":
        """A planner for a cache that nobody asked for. It leaves room on each card for what no plan counts, and takes
        no card that `placement` does without."""
        spans = placement.spans[-len(self.devices) :] if placement else [range(1)] * len(self.devices)
        rooms = [
            max(d.budget - ample_room(d.budget), 0) if span else 0 for d, span in zip(self.devices, spans, strict=True)
        ]
        return self.varied(
            self.options, [replace(d, budget=room, margin=0) for d, room in zip(self.devices, rooms, strict=True)]
        )

    def without_smallest(self) -> "Planner":
        """A planner without the smallest card, which limits the others since every rank needs scratch and a head."""
        smallest = min(self.devices, key=lambda device: device.budget)
        return self.varied(self.options, [device for device in self.devices if device is not smallest])

    def check_sharding(self) -> None:
        """Refuses a model that cannot be cut into so many shards."""
        self._model(Shard(0, next(self._shardings())))

    def fits(self, context: Context) -> bool:
        if self.sharded:
            return self._may_fit(context) and any(self._sharded_by(context, each).fits for each in self._shardings())
        layers = self.gpu_layers(context)
        on_cpu = range(self._first_on_gpu(layers))
        held = all(usage(load, on_cpu, context).total <= load.budget for load in self._ram_loads(context))
        return held and self.experts_fit(context) and self._gpu_spans(context, layers) is not None

    def experts_fit(self, context: Context) -> bool:
        return self.ram is None or not self.offloaded_moe_layers or self.beside_cards(context) <= self.ram.budget

    def beside_cards(self, context: Context) -> int:
        """The system memory that a model on GPUs takes, apart from whole layers on the CPU: for offloaded experts,
        the embedding table and an MTP head."""
        table, on_cpu = self.whole.host_table_bytes, self._first_on_gpu(self.gpu_layers(context)) > 0
        tables = 0 if on_cpu or (self.whole.tied and (self.sharded or len(self.devices) == 1)) else 1
        others = self.expert_bytes(context) + (0 if on_cpu else self.whole.lookup_bytes)
        if (mtp := self.whole.mtp) is None:
            return others + tables * table
        return others + (tables + (on_cpu or self.sharded)) * table + mtp.host_bytes

    def place(self, context: Context) -> Placement:
        """The placement for a context, or the nearest miss if it does not fit."""
        if self.sharded:
            tried = []
            for fractions in self._shardings():
                tried.append(self._sharded_by(context, fractions))
                if tried[-1].fits or not self._may_fit(context):
                    return tried[-1]
            return min(tried, key=lambda placement: placement.excess)
        first = self._first_on_gpu(self.gpu_layers(context))
        loads, ram = self._gpu_loads(context, first), self._ram_loads(context)
        spans = None if self._use_all else fill(loads, context, False, first=first)
        spans = (range(first),) * len(ram) + (spans or balance(loads, context, self._use_all, first))
        return Placement(context, ram + loads, spans, experts_fit=self.experts_fit(context))

    def largest(self, max_seq_len: int = LARGEST_CACHE, cache_size: int = LARGEST_CACHE) -> Context | None:
        """The largest context that fits, within these two sizes."""
        return largest_context(self.fits, max_seq_len, cache_size)

    def grown(self, placement: Placement, cache_size: int) -> Placement:
        """The placement with as much more cache as fits, up to `cache_size`. Ranks keep their fractions."""
        length, fractions = placement.context.max_seq_len, placement.fractions
        if self.sharded:
            context = largest_context(lambda context: self._sharded_by(context, fractions).fits, length, cache_size)
            return self._sharded_by(context or placement.context, fractions)
        return self.place(self.largest(length, cache_size) or placement.context)

    def _model(self, shard: Shard) -> tuple[StoredModel, AdapterStack]:
        if shard not in self._models:
            whole = self._models[Shard()][0] if shard.ranks > 1 else None
            stored = StoredModel(self.checkpoint, self.architecture, shard, whole)
            self._models[shard] = stored, AdapterStack(self.options.adapters, stored)
        stored, stack = self._models[shard]
        if (draft := self.options.draft) is not None and draft.folder is None and draft.head != "off":
            stored = stored.with_mtp(required=draft.head == "required")
        return stored, stack

    def _loads_for(self, context: Context, fractions: tuple[float, ...] = ()) -> _Loads:
        rows = step_rows(self.options, context)
        if (rows, fractions) not in self._loads:
            self._loads[rows, fractions] = tuple(
                load_on(device, *self._model(Shard(rank, fractions) if fractions else Shard()), self.options, rows)
                for rank, device in enumerate(self.devices)
            )
        return self._loads[rows, fractions]

    def _first_on_gpu(self, layers: int) -> int:
        """The index of the first part on a GPU, when the GPUs hold `layers` blocks. Blocks that read an earlier one's
        cache stay with it."""
        first = 0 if layers == self.whole.layers else self.whole.parts - 1 - layers
        while first in self.whole.bound:
            first += 1
        return first

    def _gpu_spans(self, context: Context, layers: int) -> tuple[range, ...] | None:
        first = self._first_on_gpu(layers)
        return fill(self._gpu_loads(context, first), context, self._use_all, first=first)

    def _gpu_loads(self, context: Context, first: int) -> _Loads:
        loads, rows = self._loads_for(context), step_rows(self.options, context)
        if not (first and self.ram is not None and self.ram.costs.on_cpu_backend):
            return loads
        lent = self.whole.streaming_scratch(self.devices[0].costs, max(rows, STREAMED_ROWS))  # as a contest has
        lent = max(lent, *(part.visit for part in loads[0].parts[:first]))
        return tuple(replace(load, lent=lent) for load in loads)

    def _ram_loads(self, context: Context) -> _Loads:
        if self.ram is None or not self.offloads:
            return ()
        away = self.offloaded_moe_layers or self.gpu_layers(context) < self.whole.layers
        others = self.beside_cards(context) if away else 0
        if ((rows := step_rows(self.options, context)), None) not in self._loads:
            load = load_on(self.ram, *self._model(Shard()), self.options, rows)
            first = load.parts[0] + Footprint(staging=STAGING_BYTES if self.ram.costs.on_cpu_backend else 0)
            self._loads[rows, None] = (replace(load, parts=(first, *load.parts[1:])),)
        return tuple(replace(load, budget=load.budget - others) for load in self._loads[rows, None])

    def _sharded_by(self, context: Context, fractions: tuple[float, ...]) -> Placement:
        spans = (range(self.whole.parts),) * len(self.devices)
        return Placement(context, self._loads_for(context, fractions), spans, fractions)

    def _may_fit(self, context: Context) -> bool:
        """False if the ranks together lack more than other fractions could save."""
        first = self._sharded_by(context, next(self._shardings()))
        return sum(used.total for used in first.usages) * _SAVING <= sum(device.budget for device in self.devices)

    def _shardings(self) -> Iterator[tuple[float, ...]]:
        """The ranks' fractions, best first. They follow gpu_split, or the budgets. But rank 0 also samples, and
        heads come whole, so the later ones move weight from the fullest ranks. None depends on the context asked for.
        """
        sizes: Sequence[float] = [device.claim or max(device.budget, 1) for device in self.devices]
        if not any(device.claim for device in self.devices) and min(sizes) >= _ALIKE * max(sizes):
            sizes = [1] * len(sizes)
        yield (fractions := _normalised(sizes))
        for _ in range(_CORRECTIONS):
            if fractions not in self._corrected:
                self._corrected[fractions] = self._correct(fractions)
            yield (fractions := self._corrected[fractions])

    def _correct(self, fractions: tuple[float, ...]) -> tuple[float, ...]:
        context = largest_context(
            lambda context: self._sharded_by(context, fractions).fits, LARGEST_CACHE, LARGEST_CACHE
        )
        usages = self._sharded_by(context or Context(PAGE_SIZE, PAGE_SIZE), fractions).usages
        sizes = []
        for device, used, fraction in zip(self.devices, usages, fractions, strict=True):
            divisible = used.weights + used.cache
            sizes.append(fraction * max((device.budget - used.total + divisible) / divisible, 0.01))
        return _normalised(sizes)


def largest_context(fits: Callable[[Context], bool], max_seq_len: int, cache_size: int) -> Context | None:
    context = Context(max_seq_len, cache_size).capped
    sizes = range(PAGE_SIZE, cache_size + 1, PAGE_SIZE)
    if not sizes or not fits(context(sizes[0])):
        return None
    return context(sizes[bisect_left(sizes, True, lo=1, key=lambda size: not fits(context(size))) - 1])


def _normalised(sizes: Sequence[float]) -> tuple[float, ...]:
    return tuple(size / sum(sizes) for size in sizes)


def _check_sizes(options: LoadOptions) -> None:
    for key in ("max_seq_len", "cache_size", "chunk_size", "max_batch_size"):
        if isinstance(value := getattr(options, key), int) and value < 1:
            raise KodkodError(f"{key} is {value}, but it must be at least 1. Leave it out to get the default.")
