"""A layer's experts on the CPU: seven stages, however many there are. `expert_kernels` explains the terms."""

import itertools
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from kodkod.kernels.cpu import expert_kernels as k
from kodkod.kernels.cpu.expert_kernels import Phase
from kodkod.kernels.cpu.jit.arena import Arena
from kodkod.kernels.cpu.jit.compiler import address_of
from kodkod.kernels.cpu.jit.isa import Isa
from kodkod.kernels.cpu.jit.program import Call, KernelStage, call
from kodkod.kernels.cpu.jit.recording import dense_rows, invoke, pitch, temporary
from kodkod.kernels.cpu.jit.tiling import BLOCK_ROWS, Blocks, parts_for
from kodkod.kernels.cpu.matmul.dense import DenseMatrix
from kodkod.kernels.cpu.matmul.layouts import Layout
from kodkod.kernels.cpu.matmul.projection import CpuMatrix, cpu_matrix, same_inputs
from kodkod.kernels.cpu.pointwise import swiglu_call
from kodkod.kernels.ops.expert_costs import cpu_pass_rows
from kodkod.kernels.ops.experts import Expert, Routing


class CpuExperts:
    """One layer's experts. Each matrix may have its own format, mix or rate."""

    def __init__(self, routing: Routing, experts: Sequence[Expert], isa: Isa) -> None:
        assert len(experts) == len(routing.held)
        self._routing, self._isa = routing, isa
        self._experts, arena = list[list[CpuMatrix]](), Arena()
        for index, expert in enumerate(experts):
            allocate, self._activation = partial(arena.take, expected=len(experts) - index), expert.activation
            self._experts.append(
                [
                    DenseMatrix(matrix, bias, isa) if isinstance(matrix, Tensor) else cpu_matrix(matrix, isa, allocate)
                    for matrix, bias in expert.with_biases()
                ]
            )
        roles = list(zip(*self._experts, strict=True))
        gates, ups, downs = roles[0], roles[-2], roles[-1]  # without a gate, up takes its place
        assert all(len({(m.features, m.columns) for m in role}) == 1 for role in roles)
        self._hidden = gates[0].features[0]
        inputs = max(matrix.input_bytes for matrix in gates + ups)
        self._pitches = {
            k.GATE_INPUTS: inputs,
            k.UP_INPUTS: 0 if all(map(same_inputs, gates, ups)) else inputs,
            k.GATE: 4 * gates[0].columns,
            k.UP: 0 if ups is gates else 4 * ups[0].columns,
            k.DOWN_INPUTS: max(matrix.input_bytes for matrix in downs),
            k.DOWN: 4 * downs[0].columns,
        }
        *starts, end = itertools.accumulate((self._pitches[area] for area in k.AREAS[:-1]), initial=0)
        if starts[-1] < self._pitches[k.DOWN]:  # which takes the place of all before its own inputs
            starts[-1], end = self._pitches[k.DOWN], self._pitches[k.DOWN] + self._pitches[k.DOWN_INPUTS]
        self._slot_bytes, self._table = end, self._make_table([*starts, 0])
        kernels = k.sort_pairs, k.run_pair, k.run_block, k.add_up
        self._sort, self._pair, self._block, self._add = (address_of(each, isa) for each in kernels)
        if routing.is_plain:
            self._route, self._routing_table = address_of(k.route, isa), None
        else:
            constants = {"total": routing.total, "sigmoid": routing.sigmoid, "groups": routing.groups}
            self._route = address_of(k.route_by_weights, isa, **constants)
            self._routing_table = routing.table(torch.device("cpu"))

    def __call__(self, x: Tensor, scores: Tensor) -> Tensor:
        x, scores, routing = dense_rows(x), dense_rows(scores), self._routing
        assert x.shape[1] == self._hidden and scores.shape == (len(x), routing.total)
        step, out = cpu_pass_rows(routing), temporary(*x.shape)
        slots = min(len(x), step) * routing.active
        space = temporary(slots * self._slot_bytes // 4)
        records = temporary((slots + self._most_blocks(slots)) * k.ROUTE_BYTES // 4 + len(routing.held))
        for first in range(0, len(x), step):
            places = [(each.data_ptr() + first * pitch(each), pitch(each)) for each in (x, scores, out)]
            invoke(*self._stages(min(len(x) - first, step), places, space.data_ptr(), records.data_ptr()))
        return out

    def layouts(self, expert: int) -> list[Layout]:
        return [matrix.layout() for matrix in self._experts[expert]]

    def _stages(self, rows: int, places: list[tuple[int, int]], space: int, pairs: int) -> list[KernelStage]:
        """places: the address and the pitch of the pass's rows of x, of the scores and of the result."""
        routing, (x, scores, (out, _)), (gate, *_, down) = self._routing, places, self._experts[0]
        active, held, slots = routing.active, len(routing.held), rows * routing.active
        most, blocks = self._most_blocks(slots), pairs + slots * k.ROUTE_BYTES
        work, expected = (self._table.data_ptr(), space, slots), max(min(slots * held // routing.total, held), 1)

        def by_pair(phase: Phase) -> KernelStage:
            return KernelStage(slots, (call(self._pair, *work, phase, pairs, active, *x),))

        def by_block(phase: Phase, matrix: CpuMatrix) -> KernelStage:
            parts = parts_for(expected, matrix.panels, matrix.nbytes * max(slots // routing.total, 1))
            return KernelStage(most * parts, (call(self._block, *work, phase, blocks, parts),))

        choice = active, routing.normalised, routing.held.start, held, pairs
        choosing = (routing.total, *choice) if self._routing_table is None else (*choice, self._routing_table)
        return [
            KernelStage.rows(rows, call(self._route, *scores, *choosing)),
            KernelStage(1, (call(self._sort, pairs, slots, held, blocks + most * k.ROUTE_BYTES, blocks, most),)),
            by_pair(Phase.PREPARE),
            by_block(Phase.GATE_UP, gate),
            by_pair(Phase.ACTIVATE),
            by_block(Phase.DOWN, down),
            KernelStage.rows(rows, call(self._add, *work, pairs, active, self._hidden, out)),
        ]

    def _most_blocks(self, slots: int) -> int:
        return min(slots, len(self._routing.held) + slots // BLOCK_ROWS)

    def _make_table(self, starts: list[int]) -> Tensor:
        phases = [calls for expert in self._experts for calls in self._phases(expert)]
        assert all(each[1] <= k.MOST_ARGUMENTS for calls in phases for each in calls)
        words = [[word for each in calls for word in each] for calls in phases]
        areas = [word for start, area in zip(starts, k.AREAS, strict=True) for word in (start, self._pitches[area])]
        firsts = itertools.accumulate(map(len, words), initial=k.STARTS + len(words) + 1)
        return torch.tensor([*areas, *firsts, *itertools.chain.from_iterable(words)], dtype=torch.int64)

    def _phases(self, expert: Sequence[CpuMatrix]) -> list[list[Call]]:
        def multiply(matrix: CpuMatrix, inputs: int, out: int) -> list[Call]:
            return matrix.multiply(Blocks(k.ROW_COUNT, matrix.panels, k.PARTS), inputs, self._pitches[inputs], out)

        gate, up, down = expert[0], expert[-2], expert[-1]
        before, products = gate.prepare(k.SOURCE, 0, k.GATE_INPUTS), multiply(gate, k.GATE_INPUTS, k.GATE)
        after, entry = gate.finish(k.GATE), [(k.GATE, 0)]
        if up is not gate:
            shared = same_inputs(gate, up)
            before = before + ([] if shared else up.prepare(k.SOURCE, 0, k.UP_INPUTS))
            products = products + multiply(up, k.GATE_INPUTS if shared else k.UP_INPUTS, k.UP)
            after, entry = after + up.finish(k.UP), [*entry, (k.UP, 0)]
        activate = swiglu_call(self._isa, self._activation, gate.features[1], entry, k.GATE)  # one row, in place
        return [
            before,
            products,
            [*after, activate, *down.prepare(k.GATE, 0, k.DOWN_INPUTS)],
            multiply(down, k.DOWN_INPUTS, k.DOWN),
            down.finish(k.DOWN),
        ]


class SharedAdder:
    """The CPU backend's form of `reference.experts.add_shared`."""

    def __init__(self, isa: Isa) -> None:
        self._kernel = address_of(k.add_gated, isa)

    def __call__(self, routed: Tensor, shared: Tensor, gate: Tensor | None) -> Tensor:
        routed, shared, out = dense_rows(routed).contiguous(), dense_rows(shared), temporary(*routed.shape)
        assert shared.shape == routed.shape and (gate is None or gate.dtype == torch.float32)
        gates = gate, 0 if gate is None else pitch(gate)
        invoke(KernelStage.rows(len(out), call(self._kernel, out.shape[1], routed, shared, pitch(shared), *gates, out)))
        return out
