"""The mixture-of-experts layer: a router, the experts that it picks for each token, and perhaps one that all share."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, overload

import torch
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.projection import load_projection, loading_scratch, product_scratch
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.formats.stored import StoredLinear
from kodkod.engine.layers.interface import LoadTarget, StoredLayer, Workload
from kodkod.engine.layers.mlp import (
    FeedForward,
    Mlp,
    StoredMlp,
    read_activation,
    read_floats,
    require_floats,
    restorer_footprint,
    restorer_of,
    shrunk,
)
from kodkod.engine.schedule.plan import bucket_sizes
from kodkod.engine.sharding.exchange import summed
from kodkod.engine.sharding.shards import Sharder
from kodkod.errors import KodkodError
from kodkod.kernels.cpu.matmul.streamed import Streamed
from kodkod.kernels.cpu.offloaded_experts import BOUND_ROWS
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.offload.costs import visiting_bytes
from kodkod.kernels.offload.slots import STAGING_BYTES
from kodkod.kernels.ops.activations import Activation, ScaledSwiglu
from kodkod.kernels.ops.alike import ALIKE_ROWS
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.expert_costs import CPU_TABLE_BYTES, cpu_scratch_bytes, scratch_bytes, variant_rows
from kodkod.kernels.ops.experts import AddShared, Expert, Experts, Routing
from kodkod.kernels.ops.projection import Identity, OnlyMatrix, Product, Projection, Ready
from kodkod.kernels.ops.weights import Linear, Weights
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.kernels.reference.experts import Fp32Router
from kodkod.models.specs import MlpSpec, MoeSpec

StoredExpert = list[StoredLinear]  # any gate, up and down


@dataclass(frozen=True, kw_only=True)
class Moe(FeedForward):
    """A loaded MoE layer. Its `entry` and `output` are identities, since each expert has its own matrices."""

    router: Projection  # the experts' scores, and the shared one's gate if it has one
    experts: Experts
    shared: Mlp | None
    add_shared: AddShared
    latent: tuple[Linear, ...] = ()  # into the routed experts' width, and out of it

    @property
    def kind(self) -> type:
        return type(self.experts)

    def with_kernels(self, kernels: Kernels) -> Self:
        return replace(self, kernels=kernels, shared=self.shared and self.shared.with_kernels(kernels))

    def __call__(self, entry: Product, router_input: Tensor | None = None) -> Product:
        """`router_input` [rows, hidden] is what the router reads, if that is not what the experts do."""
        (x,) = entry.values()
        scores, *gates = self.router.start(x if router_input is None else router_input).values()
        total = self.latent[1](self.experts(self.latent[0](x), scores)) if self.latent else self.experts(x, scores)
        if self.shared is not None:
            (shared,) = self.shared(self.shared.entry.start(x)).values()
            total = self.add_shared(total, shared, gates[0] if gates else None)
        return self._finished(Ready((total,)))


class StoredMoe(StoredLayer[Moe]):
    """A rank's shard of an MoE layer: a run of experts, some features of the shared one, and all else whole."""

    launches = 14

    def __init__(
        self, checkpoint: Checkpoint, spec: MoeSpec, sharder: Sharder, whole: "StoredMoe | None" = None
    ) -> None:
        """`whole` is the unsharded layer, whose experts need not be checked and measured again."""
        held = sharder.experts(len(spec.experts))[sharder.rank]
        self._checkpoint, self._spec = checkpoint, spec
        self._routing = Routing(len(spec.experts), spec.active, spec.normalised, held)  # all that memory depends on
        self._hidden, self._inner = spec.experts[0].up.in_features, spec.experts[0].up.out_features
        self._router = find_linears(checkpoint, filter(None, (spec.router, spec.shared_gate)))
        for name in filter(None, (spec.choice_bias, spec.expert_scales)):
            require_floats(checkpoint, name, len(spec.experts))
        self._latent = find_linears(checkpoint, spec.latent)
        if self._latent and sharder.rank:  # each rank takes its own sum out, and one of them adds the bias
            self._latent[1] = self._latent[1].cut(replace(self._latent[1].layer.part, biased=False))
        self._whole, self._own = whole, slice(held.start, held.stop)
        experts = find_experts(checkpoint, spec.experts[self._own]) if whole is None else whole._experts[self._own]
        self._experts: list[StoredExpert] = experts
        self._shared = None if spec.shared is None else StoredMlp(checkpoint, spec.shared, sharder)
        self._known_sizes: dict[Costs, list[int]] = {}
        self.linears = [linear for expert in self._experts for linear in expert]
        for linear in (self._router[0], *self.linears) if spec.biased else ():
            if not linear.layer.has("bias"):
                raise linear.layer.damaged("it lacks its bias")
        self.linears += (self._shared.linears if self._shared else []) + self._latent

    def footprint(self, work: Workload) -> Footprint:
        costs, hidden = work.costs, self._spec.router.in_features
        row = 2 * (hidden + self._routing.total + 1) * costs.item
        visit = self._visiting_bytes(work)
        if work.offloaded:  # every graph keeps what it sends and what it gets back
            sent = 4 * (2 * self._hidden + self._routing.total)
            kept = sent * sum(bucket_sizes(work.sequences)) if costs.on_gpu else 0
            total = Footprint(scratch=2 * sent * work.rows, graph=kept, graph_scratch=sent * work.sequences)
            total = total.then(Footprint(scratch=visit, staging=STAGING_BYTES if visit else 0))
        else:
            total = self._footprint(work)
        if self._shared is not None:
            total, row = total.then(self._shared.footprint(work)), row + 8 * hidden * costs.item
        if self._latent:
            total, row = total.then(work.projections(self._latent[:1], self._latent[1:])), row + hidden * costs.item
        if self._shared is None:  # or it has counted this
            total += restorer_footprint(self._spec.experts[0].activation, hidden, work)
        return total.then(self._router_footprint(work)) + work.activations(row) + Footprint(visit=visit)

    def _router_footprint(self, work: Workload) -> Footprint:
        own, hidden = work.projections(self._router), self._spec.router.in_features
        outputs = sum(linear.shape[1] for linear in self._router)
        if self._spec.fp32_scores and work.costs.item == 2:
            padded = replace(work, rows=max(work.rows, ALIKE_ROWS), sequences=max(work.sequences, ALIKE_ROWS))
            return replace(own, weights=4 * (hidden + 1) * outputs) + padded.activations(4 * (hidden + outputs))
        if any(linear.format.quantized for linear in self._router):
            return replace(own, weights=work.costs.plain_item(2) * hidden * outputs)
        return own

    def expert_footprint(self, work: Workload) -> Footprint:
        fetched = 4 * work.rows * (self._hidden + self._routing.total)
        bound = sum(2 * self._scratch(work.costs, size) for size in range(1, BOUND_ROWS + 1))  # in powers of two
        own = replace(self._footprint(work), graph_scratch=0)
        return own + Footprint(scratch=fetched, buffers=bound if work.costs.on_cpu_backend else 0)

    def load(self, target: LoadTarget) -> Moe:
        kernels, offload = target.kernels, target.offload
        spec = replace(self._spec, factor=self._spec.factor * self._spec.up_divisor)
        routing = read_routing(self._checkpoint, spec, self._routing.held)
        activation, factor = shrunk(read_activation(self._checkpoint, spec.experts[0].activation))
        if spec.up_divisor != 1 and not self._experts[0][1].layer.has("trellis"):
            assert activation == "silu" and spec.experts[0].gate and not spec.biased
            activation = ScaledSwiglu(1 / spec.up_divisor)
        stored = [[*entry, down.with_bias_times(factor)] for *entry, down in self._experts]
        reader = ExpertReader(stored, offload or kernels, activation, spec.biased)
        if offload is None:
            experts = kernels.experts(routing, reader)
        else:
            experts = kernels.offloaded_experts(routing, reader, offload)
        shared = None
        if self._shared is not None:  # which stays shrunk until it is added
            assert spec.shared and spec.shared.activation == spec.experts[0].activation
            shared = replace(self._shared.load(replace(target, collectives=None)), restorer=None)
        latent = *self._latent[:1], *(out.with_bias_times(factor) for out in self._latent[1:])
        return Moe(
            kernels=kernels,
            entry=Identity(),
            output=Identity(),
            join=summed(target.collectives),
            router=_load_router(self._router, kernels, fp32=spec.fp32_scores),
            experts=experts,
            shared=shared,
            add_shared=kernels.shared_adder(),
            latent=tuple(OnlyMatrix(load_projection([linear], kernels)) for linear in latent),
            restorer=restorer_of(factor, spec.router.in_features, kernels.device),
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


def read_routing(checkpoint: Checkpoint, spec: MoeSpec, held: range) -> Routing:
    total = len(spec.experts)
    bias, scales = (
        read_floats(checkpoint, name).tolist() if name else [] for name in (spec.choice_bias, spec.expert_scales)
    )
    if spec.factor != 1:
        scales = [spec.factor * scale for scale in scales or [1.0] * total]
    return Routing(
        total,
        spec.active,
        spec.normalised,
        held,
        sigmoid=spec.sigmoid,
        bias=tuple(bias),
        scales=tuple(scales),
        groups=spec.groups,
        fp32_scores=spec.fp32_scores,
    )


def _load_router(linears: Sequence[StoredLinear], kernels: Kernels, *, fp32: bool) -> Projection:
    """A router is small, so a quantized one is decoded. Its scores then do not depend on how inputs are rounded."""
    weights, widths = [_router_weight(linear) for linear in linears], [linear.shape[1] for linear in linears]
    biases = [linear.layer.read_bias(kernels.device, torch.float32) for linear in linears]
    if not fp32 or kernels.dtype == torch.float32:
        router = kernels.dense(
            [each.to(kernels.plain_dtype(each.dtype)).to(kernels.device) for each in weights], biases
        )
        return router.own if fp32 and isinstance(router, Streamed) else router  # a GPU would round its scores
    weight, bias = torch.cat([each.float() for each in weights]).to(kernels.device), None
    if any(own is not None for own in biases):
        bias = torch.cat([weight.new_zeros(n) if own is None else own for own, n in zip(biases, widths, strict=True)])
    return Fp32Router(weight, bias, widths)


def _router_weight(linear: StoredLinear) -> Tensor:
    """In 16 bits, if that loses nothing. GGUF widens routers to float32, for which a CPU's step would leave its own
    kernels."""
    if linear.format.quantized:
        return dequantize(linear.read(torch.device("cpu"))).half()
    weight = linear.layer.read_part("weight", slice(0, linear.shape[1]), slice(0, linear.shape[0]))
    narrowed = (weight.to(dtype) for dtype in (torch.float16, torch.bfloat16) if weight.dtype == torch.float32)
    return next((each for each in narrowed if torch.equal(each.float(), weight)), weight)


def find_experts(checkpoint: Checkpoint, specs: Sequence[MlpSpec]) -> list[StoredExpert]:
    """Checks the experts' headers. One kernel multiplies all the gates, ups or downs, so each have one format. If one
    has a codebook, so do the others, since it decides how picks are grouped."""
    experts = [find_linears(checkpoint, spec.matrices) for spec in specs]
    coded = any(linear.format.codebook(linear.layer) for linear in experts[0])
    for role in [list(itertools.chain.from_iterable(experts))] if coded else zip(*experts, strict=True):
        first, wanted = role[0], _family(role[0])
        if other := next((linear for linear in role if _family(linear) != wanted), None):
            raise KodkodError(
                f"In {checkpoint.folder}, {first.layer.name} is {wanted}, but {other.layer.name} is "
                f"{_family(other)}. The experts of a layer may differ in bits, but not in format or codebook. "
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
    activation: Activation = "silu"
    biased: bool = False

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
            return replace(self, stored=self.stored[index])
        *gate, up, down = map(self._read, self.stored[index])
        biases = (linear.layer.read_bias(self.kernels.device) for linear in self.stored[index] if self.biased)
        return Expert(gate[0] if gate else None, up, down, self.activation, tuple(b for b in biases if b is not None))

    def _read(self, linear: StoredLinear) -> Weights | Tensor:
        layer = linear.layer
        # GPTQ's older quantizers give every matrix a bias of zeros.
        if not self.biased and layer.has("bias") and layer.read("bias").any():
            raise layer.damaged("it has a bias, which no expert of this family has")
        if not linear.format.quantized:
            return linear.read_dense(self.kernels)[0]
        return replace(linear.read(self.kernels.device), bias=None)
