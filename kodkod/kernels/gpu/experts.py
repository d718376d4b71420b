"""A layer's experts on the Triton backends. Importing this imports Triton.

    1  `route_rows`        chooses each row's experts, groups the picks by expert, and writes the inputs
    2  gate and up         its fused epilogue, or `gate_picks`, does SwiGLU
    3  down                its fused epilogue for a lone row, or `mix_rows`, adds each row's picks by their weights

Every shape follows from the number of rows. A launch has programs for the most blocks that there could be.

Under the load MANY, the card may choose FP16 sums. Each input buffer is then scaled, in a launch of its own.
"""

from collections.abc import Sequence
from functools import partial

import torch
import triton
from torch import Tensor

from kodkod.errors import KodkodError
from kodkod.kernels.choice.chooser import STANDARD, Chooser
from kodkod.kernels.gpu.fusion.expert_epilogue import GateEpilogue, MixEpilogue, gate_picks, mix_rows
from kodkod.kernels.gpu.fusion.expert_stacks import ExpertJob, ExpertProduct, Stacker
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
from kodkod.kernels.ops.graph_break import Work

_ROW_COLUMNS, _SLOT_COLUMNS = 512, 256  # that a program of a small stage takes: of one row, or of all a row's picks


def triton_experts(routing: Routing, experts: Sequence[Expert], target: Target, *, tuned: bool) -> Experts:
    """Builds a layer. It reads each of `experts` once, and keeps only its own copy of them."""
    assert len(experts) == len(routing.held) and 0 < routing.active <= routing.total < 1 << 16
    if not experts:
        return lambda x, scores: torch.zeros_like(x)
    stackers = [Stacker(TunedExperts.repack if tuned else PortableExperts.repack) for _ in Expert._fields]
    contested, bounds = tuned and not target.turing, []
    for expert in experts:
        for name, stacker, matrix in zip(Expert._fields, stackers, expert, strict=True):
            if not isinstance(matrix, Tensor) and matrix.bias is not None:
                raise KodkodError(f"An expert's {name} matrix has a bias. Start with --kernels reference.")
            stacker.add(matrix)
            if contested:
                bounds.append(largest_weight(matrix))
    gate_up, down = (_Projection(some, routing, target, tuned) for some in (stackers[:2], stackers[2:]))
    assert (gate_up.in_features, gate_up.width) == (down.width, down.in_features)
    ways = {STANDARD: _TritonExperts(routing, gate_up, down)}
    if not contested:
        return ways[STANDARD]
    ways[FP16_SUMS] = _TritonExperts(routing, gate_up, down, float(torch.stack(bounds).max()))
    return _chosen(ways, routing, gate_up, down, target.chooser)


def _chosen(
    ways: dict[str, "_TritonExperts"], routing: Routing, gate_up: "_Projection", down: "_Projection", chooser: Chooser
) -> Experts:
    def prepare(name: str) -> Work:
        first = most_rows(routing, ExpertLoad.SOME) + 1
        x, scores = (trial_rows(max(first, TIMED_ROWS), n, down.device) for n in (down.width, routing.total))
        if name != STANDARD:
            check_candidate(name, *([ways[each](x[:first], scores[:first])] for each in (name, STANDARD)))

        def work() -> None:
            ways[name](x, scores)

        return work

    shape = f"{routing.active} of {routing.total} experts, {len(routing.held)} held, {gate_up.shape}"
    return ways[chooser.choose("experts of a prefill", shape, {name: partial(prepare, name) for name in ways})]


class _Projection:
    """Every expert's gate and up, or its down."""

    def __init__(self, stackers: Sequence[Stacker], routing: Routing, target: Target, tuned: bool) -> None:
        packings = list(dict.fromkeys(packing for stacker in stackers for packing in stacker.packings))
        first, self.device = packings[0], stackers[0].inputs[0].device
        if other := next((packing for packing in packings if packing.family != first.family), None):
            raise KodkodError(
                f"The {'gate and up' if len(stackers) > 1 else 'down'} matrices of a layer's experts must have one "
                f"format and shape, but one is {first} and another {other}. Convert the model again, or start with "
                "--kernels reference."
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
        self.alike = len(stackers) > 1 and not first.codebook and all(bool((t == t[0]).all()) for t in tables)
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
        parts = zip(job.sums.chunk(len(self._stacks), dim=2), self._scales, strict=True)
        return [Accumulator(sums, job.sums.shape[2], self.width, scales) for sums, scales in parts]


class _TritonExperts:
    def __init__(self, routing: Routing, gate_up: _Projection, down: _Projection, bound: float | None = None) -> None:
        """With a `bound` on the weights, a prefill has FP16 sums."""
        self._routing, self._gate_up, self._down, self._bound = routing, gate_up, down, bound
        self._counters = torch.zeros(routing.total + 1, dtype=torch.int32, device=down.device)

    @property
    def alike_rows(self) -> int:
        """FEW and SOME give a pick the same bits, unless they take its inputs in different forms."""
        if self._down.product.form(ExpertLoad.FEW) == self._down.product.form(ExpertLoad.SOME):
            return ALIKE_ROWS
        return most_rows(self._routing, ExpertLoad.FEW, self._block(ExpertLoad.FEW))

    def __call__(self, x: Tensor, scores: Tensor) -> Tensor:
        routing, down, rows = self._routing, self._down, len(x)
        assert (x.shape[1], scores.shape) == (down.width, (rows, routing.total))
        assert x.dtype == scores.dtype == torch.float16
        if rows == 0:
            return torch.empty_like(x)
        load = expert_load_of(routing, rows, min(self._block(ExpertLoad.FEW), FEW_BLOCK))
        scores = scores if scores.stride(1) == 1 else scores.contiguous()
        picks, input_buffers = self._activate(x.contiguous(), scores, load)
        job = down.job(picks, rows, load, self._scaled(input_buffers, load))
        mixing = MixEpilogue(down.accumulators(job)[0], x.new_empty(x.shape))
        if not down.product.multiply(job, mixing):
            grid = rows, triton.cdiv(down.width, _SLOT_COLUMNS)
            launch(mix_rows, grid, mixing.out, mixing, picks, len(job.sums), routing.active, _SLOT_COLUMNS)
        return mixing.out

    def _block(self, load: ExpertLoad) -> int:
        return min(self._gate_up.product.block(load), self._down.product.block(load))

    def _scaled(self, input_buffers: Sequence[InputBuffer], load: ExpertLoad) -> Sequence[InputBuffer]:
        """Under MANY, a product has FP16 sums if its buffers have units: one for each row."""
        if self._bound is None or load != ExpertLoad.MANY:
            return input_buffers
        return [b._replace(units=(scaled_rows(b.out, self._bound, in_place=True).units,)) for b in input_buffers]

    def _activate(self, x: Tensor, scores: Tensor, load: ExpertLoad) -> tuple[Picks, tuple[InputBuffer, ...]]:
        """Routes the rows, and runs gate, up and SwiGLU. Returns the picks and the inputs of down."""
        gate_up, down = self._gate_up, self._down
        picks, input_buffers = self._route(x, scores, load)
        job = gate_up.job(picks, len(x), load, self._scaled(input_buffers, load))
        gate, up = gate_up.accumulators(job)
        gating = GateEpilogue(gate, up, down.input_transform.input_buffers(len(picks.experts), down.product.form(load)))
        if not gate_up.product.multiply(job, gating):
            grid = len(picks.experts), triton.cdiv(gate_up.width, _ROW_COLUMNS)
            launch(gate_picks, grid, picks.experts, gating, len(job.sums), _ROW_COLUMNS)
        return picks, gating.input_buffers

    def _route(self, x: Tensor, scores: Tensor, load: ExpertLoad) -> tuple[Picks, tuple[InputBuffer, ...]]:
        routing, gate_up, alike, (rows, width) = self._routing, self._gate_up, self._gate_up.alike, x.shape
        count, block, new = rows * routing.active, self._block(load), self._counters.new_empty
        blocks = most_blocks(routing, rows, block)
        picks = Picks(new(count), new(count, dtype=torch.float32), new(len(routing.held), rows), new(blocks, 4))
        input_buffers = gate_up.input_transform.input_buffers(rows if alike else count, gate_up.product.form(load))
        columns = _ROW_COLUMNS if alike else _SLOT_COLUMNS
        numbers = width, scores.stride(0), routing.held.start, len(routing.held), block, blocks
        constants = routing.total, routing.active, routing.normalised, alike, columns
        grid = rows, triton.cdiv(width, columns)
        launch(route_rows, grid, x, scores, picks, input_buffers, self._counters, *numbers, *constants)
        return picks, input_buffers
