"""The mixture-of-experts layer: a router, the experts that it picks for each token, and perhaps one that all share."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, overload

from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.projection import load_projection, loading_scratch, product_scratch
from kodkod.engine.formats.registry import find_linear, find_linears
from kodkod.engine.formats.stored import StoredLinear
from kodkod.engine.layers.interface import Layer, LoadTarget, StoredLayer, Workload
from kodkod.engine.layers.mlp import Mlp, StoredMlp
from kodkod.engine.schedule.plan import bucket_sizes
from kodkod.engine.sharding.exchange import summed
from kodkod.engine.sharding.shards import Sharder
from kodkod.errors import KodkodError
from kodkod.kernels.cpu.offloaded_experts import BOUND_ROWS
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.offload.costs import visiting_bytes
from kodkod.kernels.offload.slots import STAGING_BYTES
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.expert_costs import CPU_TABLE_BYTES, cpu_scratch_bytes, scratch_bytes, variant_rows
from kodkod.kernels.ops.experts import AddShared, Expert, Experts, Routing
from kodkod.kernels.ops.projection import Identity, Product, Projection, Ready
from kodkod.kernels.ops.weights import Weights
from kodkod.models.specs import MatrixSpec, MlpSpec, MoeSpec

StoredExpert = list[StoredLinear]  # gate, up and down


@dataclass(frozen=True, kw_only=True)
class Moe(Layer):
    """A loaded MoE layer. Its `entry` and `output` are identities, since each expert has its own matrices."""

    router: Projection  # the experts' scores, and the shared one's gate if it has one
    experts: Experts
    shared: Mlp | None
    add_shared: AddShared

    @property
    def kind(self) -> type:
        return type(self.experts)

    def with_kernels(self, kernels: Kernels) -> Self:
        return replace(self, kernels=kernels, shared=self.shared and self.shared.with_kernels(kernels))

    def __call__(self, entry: Product) -> Product:
        (x,) = entry.values()
        scores, *gates = self.router.start(x).values()
        total = self.experts(x, scores)
        if self.shared is not None:
            (shared,) = self.shared(self.shared.entry.start(x)).values()
            total = self.add_shared(total, shared, gates[0] if gates else None)
        return self.join(Ready((total,)))


class StoredMoe(StoredLayer[Moe]):
    """A rank's shard of an MoE layer: a run of experts, some features of the shared one, and the whole router."""

    launches = 14

    def __init__(
        self, checkpoint: Checkpoint, spec: MoeSpec, sharder: Sharder, whole: "StoredMoe | None" = None
    ) -> None:
        """`whole` is the unsharded layer, whose experts need not be checked and measured again."""
        held = sharder.experts(len(spec.experts))[sharder.rank]
        self._routing = Routing(len(spec.experts), spec.active, spec.normalised, held)
        self._hidden, self._inner = spec.experts[0].up.in_features, spec.experts[0].up.out_features
        self._router = [_find_router(checkpoint, matrix) for matrix in (spec.router, spec.shared_gate) if matrix]
        self._whole, self._own = whole, slice(held.start, held.stop)
        experts = find_experts(checkpoint, spec.experts[self._own]) if whole is None else whole._experts[self._own]
        self._experts: list[StoredExpert] = experts
        self._shared = None if spec.shared is None else StoredMlp(checkpoint, spec.shared, sharder)
        self._known_sizes: dict[Costs, list[int]] = {}
        self.linears = [linear for expert in self._experts for linear in expert]
        self.linears += self._shared.linears if self._shared else []

    def footprint(self, work: Workload) -> Footprint:
        costs, row = work.costs, 2 * (self._hidden + self._routing.total + 1) * work.costs.item
        visit = self._visiting_bytes(work)
        if work.offloaded:  # every graph keeps what it sends and what it gets back
            sent = 4 * (2 * self._hidden + self._routing.total)
            kept = sent * sum(bucket_sizes(work.sequences)) if costs.on_gpu else 0
            total = Footprint(scratch=2 * sent * work.rows, graph=kept, graph_scratch=sent * work.sequences)
            total = total.then(Footprint(scratch=visit, staging=STAGING_BYTES if visit else 0))
        else:
            total = self._footprint(work)
        if self._shared is not None:
            total, row = total.then(self._shared.footprint(work)), row + 8 * self._hidden * costs.item
        return total.then(work.projections(self._router)) + work.activations(row) + Footprint(visit=visit)

    def expert_footprint(self, work: Workload) -> Footprint:
        fetched = 4 * work.rows * (self._hidden + self._routing.total)
        bound = sum(2 * self._scratch(work.costs, size) for size in range(1, BOUND_ROWS + 1))  # in powers of two
        own = replace(self._footprint(work), graph_scratch=0)
        return own + Footprint(scratch=fetched, buffers=bound if work.costs.on_cpu_backend else 0)

    def load(self, target: LoadTarget) -> Moe:
        kernels, offload = target.kernels, target.offload
        reader = ExpertReader(self._experts, offload or kernels)
        if offload is None:
            experts = kernels.experts(self._routing, reader)
        else:
            experts = kernels.offloaded_experts(self._routing, reader, offload)
        return Moe(
            kernels=kernels,
            entry=Identity(),
            output=Identity(),
            join=summed(target.collectives),
            router=load_projection(self._router, kernels),
            experts=experts,
            shared=None if self._shared is None else self._shared.load(replace(target, collectives=None)),
            add_shared=kernels.shared_adder(),
        )

    def _footprint(self, work: Workload) -> Footprint:
        """The footprint of the routed experts alone."""
        costs, sizes = work.costs, self._sizes(work.costs)
        reading = 2 * max(sizes) + max(loading_scratch([linear], costs) for linear in self._experts[0])
        on_triton = costs.fused and not costs.on_cpu_backend
        stacking = sum(sizes) // 2 if on_triton else 0  # a copy of the gates, the ups or the downs
        self_check = self._scratch(costs, max(variant_rows(self._routing))) if costs.on_gpu else 0
        return Footprint(
            weights=sum(sizes) + (len(sizes) * CPU_TABLE_BYTES if costs.on_cpu_backend else 0),
            scratch=self._scratch(costs, work.rows),
            loading=reading + max(stacking, self_check),
            graph_scratch=self._scratch(costs, work.sequences),
        )

    def _visiting_bytes(self, work: Workload) -> int:
        if not (work.costs.on_gpu and work.costs.fused):
            return 0
        largest = max(self._sizes(work.costs), default=0)
        return visiting_bytes(self._routing, self._hidden, self._inner, work.rows, largest)

    def _sizes(self, costs: Costs) -> list[int]:
        """The bytes of each expert, cached. A plan asks many times, and a model may have ten thousand."""
        if self._whole is not None:
            return self._whole._sizes(costs)[self._own]
        if costs not in self._known_sizes:
            self._known_sizes[costs] = [sum(linear.nbytes(costs) for linear in expert) for expert in self._experts]
        return self._known_sizes[costs]

    def _scratch(self, costs: Costs, rows: int) -> int:
        routing, hidden, inner = self._routing, self._hidden, self._inner
        if costs.on_cpu_backend:
            return cpu_scratch_bytes(routing, hidden, inner, rows)
        if costs.fused:
            return scratch_bytes(routing, hidden, inner, rows)
        # One expert may get every row. The reference computes in twice the precision.
        product = max(product_scratch([linear], costs, rows) for linear in self._experts[0])
        return product + rows * (10 * (hidden + inner) * costs.item + 32 * routing.total)


def _find_router(checkpoint: Checkpoint, matrix: MatrixSpec) -> StoredLinear:
    linear = find_linear(checkpoint, matrix.name, matrix.in_features, matrix.out_features)
    if linear.format.quantized:
        raise KodkodError(
            f"{matrix.name} in {checkpoint.folder} is {linear.format.name}, and kodkod loads only unquantized routers. "
            "Use an EXL2 or EXL3 version of the model."
        )
    return linear


def find_experts(checkpoint: Checkpoint, specs: Sequence[MlpSpec]) -> list[StoredExpert]:
    """Checks the experts' headers. One kernel multiplies them all, so they must have one format."""
    assert all(spec.activation == "silu" for spec in specs)
    experts = [find_linears(checkpoint, spec.matrices) for spec in specs]
    first = experts[0][0]
    wanted = _family(first)
    for linear in itertools.chain.from_iterable(experts):
        if _family(linear) != wanted:
            raise KodkodError(
                f"In {checkpoint.folder}, {first.layer.name} is {wanted}, but {linear.layer.name} is "
                f"{_family(linear)}. The experts of a layer may differ in bits, but not in format or codebook. "
                "Use a version of the model as its converter wrote it, or make one with kodkod convert."
            )
    return experts


def _family(linear: StoredLinear) -> str:
    format = linear.format
    return f"{format.name} {format.codebook(linear.layer)}".strip() if format.quantized else "unquantized"


@dataclass(frozen=True)
class ExpertReader(Sequence[Expert]):
    """Reads an expert whenever it is asked for, so that the files' layout of a layer is never held whole."""

    stored: Sequence[StoredExpert]
    kernels: Kernels

    def __len__(self) -> int:
        return len(self.stored)

    def __iter__(self) -> Iterator[Expert]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Expert: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Expert]: ...
    def __getitem__(self, index: int | slice) -> Expert | Sequence[Expert]:
        if isinstance(index, slice):
            return ExpertReader(self.stored[index], self.kernels)
        return Expert(*map(self._read, self.stored[index]))

    def _read(self, linear: StoredLinear) -> Weights | Tensor:
        layer = linear.layer
        if layer.has("bias") and layer.read("bias").any():  # GPTQ's older quantizers give every matrix one of zeros
            raise layer.damaged("it has a bias, which no expert of this family has")
        if not linear.format.quantized:
            return linear.read_dense(self.kernels)[0]
        return replace(linear.read(self.kernels.device), bias=None)
