"""A layer's experts on the Triton backends. Importing this imports Triton.

    1  `route_rows`        chooses each row's experts, groups the picks by expert, and writes the inputs
    2  gate and up         its fused epilogue, or `gate_picks`, does the activation
    3  down                its fused epilogue for a lone row, or `mix_rows`, adds each row's picks by their weights

Every shape follows from the number of rows. A launch has programs for the most blocks that there could be.

Under the load MANY, the card may choose FP16 sums. Each input buffer is then scaled, in a launch of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import triton
from torch import Tensor

from kodkod.errors import KodkodError
from kodkod.kernels.choice.chooser import STANDARD, Chooser
from kodkod.kernels.gpu.fusion.activation import Curve, curves_of
from kodkod.kernels.gpu.fusion.expert_epilogue import GateEpilogue, MixEpilogue, gate_picks, mix_rows
from kodkod.kernels.gpu.fusion.expert_stacks import ExpertJob, ExpertProduct, Packing, Stacker
from kodkod.kernels.gpu.fusion.input_transform import InputTransform
from kodkod.kernels.gpu.fusion.operands import Accumulator, InputBuffer
from kodkod.kernels.gpu.fusion.routing import Picks, route_rows
from kodkod.kernels.gpu.portable.experts import PortableExperts
from kodkod.kernels.gpu.prefill.contest import FP16_SUMS, TIMED_ROWS, check_candidate, trial_rows
from kodkod.kernels.gpu.prefill.rows import largest_weight, scaled_rows
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.gpu.tuned.experts import TunedExperts
from kodkod.kernels.ops.alike import ALIKE_ROWS
from kodkod.kernels.ops.expert_costs import FEW_BLOCK, ExpertLoad, expert_load_of, most_blocks, most_rows, most_splits
from kodkod.kernels.ops.experts import Expert, Experts, Routing
from kodkod.kernels.ops.recording.graph_break import Work

_ROW_COLUMNS = 512  # that a program of a small stage takes of one row


def _slot_columns(routing: Routing) -> int:
    """The columns that a program takes of all a row's picks."""
    return 256 if routing.active <= 8 else 128


def triton_experts(routing: Routing, experts: Sequence[Expert], target: Target, *, tuned: bool) -> Experts:
    """Builds a layer. It reads each of `experts` once, and keeps only its own copy of them."""
    assert len(experts) == len(routing.held) and 0 < routing.active <= routing.total < 1 << 16
    if not experts:
        return lambda x, scores: torch.zeros_like(x)
    roles: list[_Role] = []
    contested, bounds = tuned and not target.turing, []
    for expert in experts:
        matrices, activation = expert.matrices, expert.activation
        roles = roles or [_Role(Stacker(TunedExperts.repack if tuned else PortableExperts.repack)) for _ in matrices]
        for index, (role, matrix) in enumerate(zip(roles, matrices, strict=True)):
            assert isinstance(matrix, Tensor) or matrix.bias is None
            role.stacker.add(matrix)
            role.biases.extend(expert.biases[index : index + 1])
            if contested:
                bounds.append(largest_weight(matrix))
    *entry, last = roles
    alike = all(role.has_one_order for role in entry)
    apart = entry[0].family != entry[-1].family and not any(role.family.codebook for role in entry)
    launches = [[role] for role in entry] if apart else [entry]
    entries = [_Projection(some, routing, target, tuned=tuned, alike=alike) for some in launches]
    down = _Projection([last], routing, target, tuned=tuned, alike=False)
    assert all((each.in_features, each.width) == (down.width, down.in_features) for each in entries)
    make = partial(_TritonExperts, routing, entries, curves_of(activation, gated=len(entry) > 1), down)
    if not contested:
        return make()
    ways = {STANDARD: make(), FP16_SUMS: make(float(torch.stack(bounds).max()))}
    shape = " and ".join(each.shape for each in entries) + ("" if len(entry) > 1 else " without a gate")
    return _chosen(ways, routing, shape, down, target.chooser)


def _chosen(
    ways: dict[str, "_TritonExperts"], routing: Routing, shape: str, down: "_Projection", chooser: Chooser
) -> Experts:
    def prepare(name: str) -> Work:
        first = most_rows(routing, ExpertLoad.SOME) + 1
        x, scores = (trial_rows(max(first, TIMED_ROWS), n, down.device) for n in (down.width, routing.total))
        if name != STANDARD:
            check_candidate(name, *([ways[each](x[:first], scores[:first])] for each in (name, STANDARD)))

        def work() -> None:
            ways[name](x, scores)

        return work

    shape = f"{routing.active} of {routing.total} experts, {len(routing.held)} held, {shape}"
    return ways[chooser.choose("experts of a prefill", shape, {name: partial(prepare, name) for name in ways})]


@dataclass(frozen=True)
class _Role:
    """Every expert's gate, up or down, while they are read."""

    stacker: Stacker
    biases: list[Tensor] = field(default_factory=list)

    @property
    def family(self) -> Packing:
        return self.stacker.packings[0].family

    @property
    def has_one_order(self) -> bool:
        first, *others = self.stacker.inputs
        return not self.family.codebook and all(torch.equal(first, other) for other in others)


class _Projection:
    """The one or two roles that a launch multiplies."""

    def __init__(self, roles: Sequence[_Role], routing: Routing, target: Target, *, tuned: bool, alike: bool) -> None:
        stackers = [role.stacker for role in roles]
        packings = list(dict.fromkeys(packing for stacker in stackers for packing in stacker.packings))
        first, self.device = packings[0], stackers[0].inputs[0].device
        if other := next((packing for packing in packings if packing.family != first.family), None):
            raise KodkodError(
                f"A layer's experts have matrices that one launch must multiply, but one is {first} and another "
                f"{other}. Convert the model again, or start with --kernels reference."
            )
        self.in_features, self.width = first.in_features, first.out_features
        self.shape = f"{first.format} {first.in_features}x{first.out_features}"
        self.product: ExpertProduct = (
            TunedExperts(packings, len(stackers), routing, target, self.device)
            if tuned and first.packed
            else PortableExperts(packings, len(stackers), target)
        )
        tabled = any(len(set(stacker.packings)) > 1 for stacker in stackers)
        self._stacks = [stacker.take(self.product.codes, tabled=tabled) for stacker in stackers]
        self._scales = [(torch.stack(stacker.outputs),) if stacker.outputs else () for stacker in stackers]
        tables = [torch.stack(stacker.inputs) for stacker in stackers]
        self._biases = [(torch.stack(role.biases),) if role.biases else () for role in roles]
        self.alike = alike
        """All experts take a row's inputs in one order, so they are written once."""
        self.input_transform = InputTransform(
            [table[0] for table in tables] if self.alike else tables, self.in_features
        )

    def job(self, picks: Picks, rows: int, load: ExpertLoad, input_buffers: Sequence[InputBuffer]) -> ExpertJob:
        count, columns = len(picks.experts), len(self._stacks) * self.product.columns
        if load == ExpertLoad.MANY:
            sums = picks.weights.new_empty((1, count, columns), dtype=torch.float16)
        else:
            # Steps that are to be alike all take the splits of a lone row, if the largest has room for their sums.
            active, few = count // rows, rows <= ALIKE_ROWS
            most = most_splits(ALIKE_ROWS * active if few else count, columns)
            splits = self.product.splits(load, active if few else len(picks.blocks), most)
            sums = picks.weights.new_empty(splits, count, columns)
        sharing = count // rows if self.alike else 1
        inputs = self.input_transform.for_each_matrix(input_buffers)
        return ExpertJob(picks, rows, load, self._stacks, inputs, sharing, sums)

    def accumulators(self, job: ExpertJob) -> list[Accumulator]:
        parts = zip(job.sums.chunk(len(self._stacks), dim=2), self._scales, self._biases, strict=True)
        return [Accumulator(sums, job.sums.shape[2], self.width, *ends) for sums, *ends in parts]


class _TritonExperts:
    def __init__(
        self,
        routing: Routing,
        entries: Sequence[_Projection],
        activation: tuple[Curve, ...],
        down: _Projection,
        bound: float | None = None,
    ) -> None:
        """Gate and up are two `entries` if their formats differ. With a `bound` on the weights, a prefill has FP16
        sums."""
        self._routing, self._entries, self._activation, self._down = routing, entries, activation, down
        self._products, self._bound = [each.product for each in (*entries, down)], bound
        self._table = () if routing.is_plain and not routing.fp32_scores else (routing.table(down.device),)
        self._counters = torch.zeros(routing.total + 1, dtype=torch.int32, device=down.device)

    @property
    def alike_rows(self) -> int:
        """FEW and SOME give a pick the same bits, unless they take its inputs in different forms."""
        if all(product.form(ExpertLoad.FEW) == product.form(ExpertLoad.SOME) for product in self._products):
            return ALIKE_ROWS
        return most_rows(self._routing, ExpertLoad.FEW, self._block(ExpertLoad.FEW))

    def __call__(self, x: Tensor, scores: Tensor) -> Tensor:
        routing, down, rows = self._routing, self._down, len(x)
        assert (x.shape[1], scores.shape) == (down.width, (rows, routing.total))
        assert x.dtype == torch.float16 and (routing.fp32_scores or scores.dtype == x.dtype)
        scores = scores.float() if routing.fp32_scores else scores
        if rows == 0:
            return torch.empty_like(x)
        load = expert_load_of(routing, rows, min(self._block(ExpertLoad.FEW), FEW_BLOCK))
        scores = scores if scores.stride(1) == 1 else scores.contiguous()
        picks, input_buffers = self._activate(x.contiguous(), scores, load)
        job = down.job(picks, rows, load, self._scaled(input_buffers, load))
        mixing = MixEpilogue(down.accumulators(job)[0], x.new_empty(x.shape))
        if not down.product.multiply(job, mixing):
            columns = _slot_columns(routing)
            grid = rows, triton.cdiv(down.width, columns)
            launch(mix_rows, grid, mixing.out, mixing, picks, len(job.sums), routing.active, columns)
        return mixing.out

    def _block(self, load: ExpertLoad) -> int:
        return min(product.block(load) for product in self._products)

    def _scaled(self, input_buffers: Sequence[InputBuffer], load: ExpertLoad) -> Sequence[InputBuffer]:
        """Under MANY, a product has FP16 sums if its buffers have units: one for each row."""
        if self._bound is None or load != ExpertLoad.MANY:
            return input_buffers
        return [b._replace(units=(scaled_rows(b.out, self._bound, in_place=True).units,)) for b in input_buffers]

    def _activate(self, x: Tensor, scores: Tensor, load: ExpertLoad) -> tuple[Picks, tuple[InputBuffer, ...]]:
        """Routes the rows, and runs gate, up and the activation. Returns the picks and the inputs of down."""
        down, (picks, inputs) = self._down, self._route(x, scores, load)
        entries = zip(self._entries, inputs, strict=True)
        jobs = {each: each.job(picks, len(x), load, self._scaled(own, load)) for each, own in entries}
        accumulators = tuple(accumulator for each, job in jobs.items() for accumulator in each.accumulators(job))
        input_buffers = down.input_transform.input_buffers(len(picks.experts), down.product.form(load))
        gating = GateEpilogue(accumulators, self._activation, input_buffers)
        fused = [each.product.multiply(job, gating if len(jobs) == 1 else None) for each, job in jobs.items()]
        if not all(fused):
            grid = len(picks.experts), triton.cdiv(down.in_features, _ROW_COLUMNS)
            splits = len(accumulators[0].sums), len(accumulators[-1].sums)
            launch(gate_picks, grid, picks.experts, gating, *splits, _ROW_COLUMNS)
        return picks, input_buffers

    def _route(self, x: Tensor, scores: Tensor, load: ExpertLoad) -> tuple[Picks, list[tuple[InputBuffer, ...]]]:
        """The picks, and the input buffers of each entry."""
        routing, alike, (rows, width) = self._routing, self._entries[0].alike, x.shape
        count, block, new = rows * routing.active, self._block(load), self._counters.new_empty
        blocks = most_blocks(routing, rows, block)
        picks = Picks(new(count), new(count, dtype=torch.float32), new(len(routing.held), rows), new(blocks, 4))
        written = rows if alike else count
        inputs = [each.input_transform.input_buffers(written, each.product.form(load)) for each in self._entries]
        columns = _ROW_COLUMNS if alike else _slot_columns(routing)
        tensors = x, scores, self._table, picks, sum(inputs, ()), self._counters
        numbers = width, scores.stride(0), routing.held.start, len(routing.held), block, blocks
        constants = routing.total, routing.active, routing.normalised, routing.sigmoid, *routing.groups, alike, columns
        launch(route_rows, (rows, triton.cdiv(width, columns)), *tensors, *numbers, *constants)
        return picks, inputs
