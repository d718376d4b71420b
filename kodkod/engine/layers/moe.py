"""The mixture-of-experts layer: a router, the experts that it picks for each token, and perhaps one that all share."""

from dataclasses import dataclass, replace

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.projection import load_projection, loading_scratch, product_scratch
from kodkod.engine.formats.registry import find_linear
from kodkod.engine.formats.stored import StoredLinear
from kodkod.engine.layers.expert_reader import ExpertReader, StoredExpert, find_experts
from kodkod.engine.layers.mlp import Mlp, StoredMlp
from kodkod.engine.schedule.plan import bucket_sizes
from kodkod.engine.sharding.exchange import Added, Collectives, Join, alone
from kodkod.engine.sharding.shards import Sharder
from kodkod.errors import KodkodError
from kodkod.kernels.cpu import expert_costs as cpu_costs
from kodkod.kernels.cpu.offloaded_experts import BOUND_ROWS, OffloadedExperts
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.expert_costs import scratch_bytes, variant_rows
from kodkod.kernels.ops.experts import AddShared, Experts, Routing
from kodkod.kernels.ops.projection import Identity, Product, Projection, Ready
from kodkod.models.specs import MatrixSpec, MoeSpec


@dataclass(frozen=True)
class Moe:
    kernels: Kernels
    entry: Projection  # gives the normed rows as they are
    router: Projection  # the experts' scores, and the shared one's gate if it has one
    experts: Experts
    shared: Mlp | None
    add_shared: AddShared
    join: Join

    def __call__(self, entry: Product) -> Product:
        (x,) = entry.values()
        scores, *gates = self.router.start(x).values()
        total = self.experts(x, scores)
        if self.shared is not None:
            (shared,) = self.shared(self.shared.entry.start(x)).values()
            total = self.add_shared(total, shared, gates[0] if gates else None)
        return self.join(Ready((total,)))


class StoredMoe:
    """A rank holds a run of the experts, some features of the shared one, and the whole router."""

    def __init__(
        self, checkpoint: Checkpoint, spec: MoeSpec, sharder: Sharder, whole: "StoredMoe | None" = None
    ) -> None:
        """`whole` is the undivided layer, whose experts need not be checked and measured again."""
        held = sharder.experts(len(spec.experts))[sharder.rank]
        self._routing = Routing(len(spec.experts), spec.active, spec.normalised, held)
        self._hidden, self._inner = spec.experts[0].up.in_features, spec.experts[0].up.out_features
        self._router = [_find_plain(checkpoint, matrix) for matrix in (spec.router, spec.shared_gate) if matrix]
        self._whole, self._own = whole, slice(held.start, held.stop)
        self._experts: list[StoredExpert] = (
            find_experts(checkpoint, spec.experts[self._own]) if whole is None else whole._experts[self._own]
        )
        self._shared = None if spec.shared is None else StoredMlp(checkpoint, spec.shared, sharder)
        self._known_sizes: dict[Costs, list[int]] = {}
        self.linears = [linear for expert in self._experts for linear in expert]
        self.linears += self._shared.linears if self._shared else []

    def footprint(self, costs: Costs, rows: int, sequences: int, offloaded: bool = False) -> Footprint:
        """Without the experts if they are `offloaded`."""
        routed = (self._hidden + self._routing.total + 1) * costs.item
        if offloaded:  # every graph keeps what it sends and what it gets back
            sent = 4 * (2 * self._hidden + self._routing.total)
            kept = sent * sum(bucket_sizes(sequences)) * costs.on_gpu
            own = Footprint(0, scratch=2 * sent * rows, graph=kept, graph_scratch=sent * sequences)
        else:
            own = self._footprint(costs, rows, sequences)
        shared, row = Footprint(0), 2 * routed
        if self._shared is not None:
            shared, row = self._shared.footprint(costs, rows, sequences), row + 8 * self._hidden * costs.item
        return Footprint(
            weights=own.weights + shared.weights + sum(linear.nbytes(costs) for linear in self._router),
            scratch=rows * row + max(own.scratch, shared.scratch),
            loading=max(own.loading, shared.loading, loading_scratch(self._router, costs)),
            buffers=own.buffers,
            graph=own.graph,
            graph_scratch=sequences * row + own.graph_scratch + shared.graph_scratch,
        )

    def expert_footprint(self, costs: Costs, rows: int, sequences: int) -> Footprint:
        """What offloaded experts take in system memory, whose `costs` these are."""
        own = self._footprint(costs, rows, sequences)
        fetched = 4 * rows * (self._hidden + self._routing.total)
        bound = sum(2 * self._scratch(costs, size) for size in range(1, BOUND_ROWS + 1))  # in powers of two
        return replace(own, scratch=own.scratch + fetched, buffers=bound * costs.on_cpu_backend, graph_scratch=0)

    def load(self, kernels: Kernels, collectives: Collectives | None, offload: Kernels | None = None) -> Moe:
        """With `offload`, the experts are on those kernels of the CPU."""
        home = offload or kernels
        experts = home.experts(self._routing, ExpertReader(self._experts, home))
        return Moe(
            kernels,
            Identity(),
            load_projection(self._router, kernels),
            experts if offload is None else OffloadedExperts(experts, on_cpu_backend=offload.on_cpu_backend),
            None if self._shared is None else self._shared.load(kernels, None),
            kernels.shared_adder(),
            alone if collectives is None else Added(collectives),
        )

    def _footprint(self, costs: Costs, rows: int, sequences: int) -> Footprint:
        """Of the experts alone."""
        sizes = self._sizes(costs)
        reading = 2 * max(sizes) + max(loading_scratch([linear], costs) for linear in self._experts[0])
        on_triton = costs.fused and not costs.on_cpu_backend
        stacking = sum(sizes) // 2 if on_triton else 0  # a copy of the gates, the ups or the downs
        self_check = self._scratch(costs, max(variant_rows(self._routing))) * costs.on_gpu
        return Footprint(
            weights=sum(sizes) + len(sizes) * cpu_costs.TABLE_BYTES * costs.on_cpu_backend,
            scratch=self._scratch(costs, rows),
            loading=reading + max(stacking, self_check),
            graph_scratch=self._scratch(costs, sequences),
        )

    def _sizes(self, costs: Costs) -> list[int]:
        """Of each expert. A plan asks many times, and a model may have ten thousand."""
        if self._whole is not None:
            return self._whole._sizes(costs)[self._own]
        if costs not in self._known_sizes:
            self._known_sizes[costs] = [sum(linear.nbytes(costs) for linear in expert) for expert in self._experts]
        return self._known_sizes[costs]

    def _scratch(self, costs: Costs, rows: int) -> int:
        routing, hidden, inner = self._routing, self._hidden, self._inner
        if costs.on_cpu_backend:
            return cpu_costs.scratch_bytes(routing, hidden, inner, rows)
        if costs.fused:
            return scratch_bytes(routing, hidden, inner, rows)
        # One expert may get every row. The reference computes in twice the precision.
        product = max(product_scratch([linear], costs, rows) for linear in self._experts[0])
        return product + rows * (10 * (hidden + inner) * costs.item + 32 * routing.total)


def _find_plain(checkpoint: Checkpoint, matrix: MatrixSpec) -> StoredLinear:
    linear = find_linear(checkpoint, matrix.name, matrix.in_features, matrix.out_features)
    if linear.format.quantized:
        raise KodkodError(
            f"{matrix.name} in {checkpoint.folder} is {linear.format.name}, and kodkod loads only unquantized routers. "
            "Use an EXL2 or EXL3 version of the model."
        )
    return linear
