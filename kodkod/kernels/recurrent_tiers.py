"""Which tier advances a layer's recurrent state, and the trials that hold it to the reference."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kodkod.kernels.checks import dense as selfcheck
from kodkod.kernels.checks.dense import check_fused_op, row_counts
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.attention import PagedStep, Prefill
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.projection import Projection
from kodkod.kernels.ops.recurrent import CHUNK, Beside, Recurrence, RecurrentWeights
from kodkod.kernels.reference.recurrent import ReferenceRecurrence

TRIAL_SLOTS = 3
_WORST_ROW = 0.05

Dense = Callable[[Sequence[Tensor], Sequence[Tensor | None]], Projection]


class Ends(NamedTuple):
    """The projections on either side, which a kernel may read from and write to."""

    entry: Projection
    hidden: int
    then: Projection


def recurrent_entry(main: Projection, strength: Tensor, decay: Tensor, dense: Dense, *, triton: bool) -> Projection:
    """Adds the plain matrices, each [value_heads, hidden], to the projection of qkv and the gate."""
    if triton:
        from kodkod.kernels.gpu.linear import PackedProjection
        from kodkod.kernels.gpu.side_projection import SideProjection

        if isinstance(main, PackedProjection):
            return SideProjection(main, torch.cat([strength, decay]))
    return Beside(main, dense([strength, decay], [None, None]))


def load_recurrence(kernels: Kernels, weights: RecurrentWeights, slots: int, ends: Ends, kinds: Hashable) -> Recurrence:
    """`kinds` is equal for layers whose ends make the kernels run the same code."""

    def trial(backend: Backend) -> None:
        check_recurrence(backend, weights, ends, row_counts(backend.direct_rows))

    backend = kernels.choose((weights.shape, kinds), "recurrent state", trial)
    return recurrence_on(backend, weights, slots, kernels.dtype)


def recurrence_on(backend: Backend, weights: RecurrentWeights, slots: int, dtype: torch.dtype) -> Recurrence:
    if backend.name == "reference":
        return ReferenceRecurrence(weights, slots, dtype)
    if dtype == torch.float16:
        from kodkod.kernels.gpu.recurrent import TritonRecurrence

        return TritonRecurrence(weights, slots)
    from kodkod.kernels.cpu.jit.isa import isa_named
    from kodkod.kernels.cpu.recurrent import CpuRecurrence

    return CpuRecurrence(weights, slots, isa_named(backend.name))


def state_step(decodes: Sequence[tuple[int, int]], prefills: Sequence[tuple[int, int, int]], on: Tensor) -> PagedStep:
    """For recurrent layers alone, on the device of `on`. A sequence is a source, a target, and a prefill's length."""
    sources, targets = (
        torch.tensor([each[end] for each in (*decodes, *prefills)], dtype=torch.int32, device=on.device)
        for end in (0, 1)
    )
    spans, unused = tuple(Prefill(count, count) for _, _, count in prefills), sources[:0]
    return PagedStep(unused, unused, unused, unused, len(decodes), spans, (sources, targets))


def trial_steps(counts: Sequence[int], on: Tensor) -> list[tuple[int, PagedStep]]:
    """Prefills, a step that mixes both kinds, and decode steps of these sizes. Each comes with its rows."""
    steps = [state_step([], [(0, 1, 2 * CHUNK + 3), (0, 2, 2)], on), state_step([(1, 1)], [(2, 2, 2), (0, 3, 5)], on)]
    for rows in counts:  # a draft that begins in place, then rows that share a source, and padding
        steps.append(state_step([(1, 1), (1, 2), (2, 0), *[(3, 0), (0, 0)] * rows][:rows], [], on))
    return [(step.decodes + sum(span.count for span in step.prefills), step) for step in steps]


def trial_inputs(rows: int, width: int, device: torch.device) -> Tensor:
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(rows)).half().to(device)


def check_recurrence(backend: Backend, weights: RecurrentWeights, ends: Ends, counts: Sequence[int]) -> None:
    dtype = torch.float16 if backend.name in ("tuned", "portable") else torch.float32
    both = recurrence_on(backend, weights, TRIAL_SLOTS, dtype), ReferenceRecurrence(weights, TRIAL_SLOTS, dtype)
    for rows, step in trial_steps(counts, weights.norm):
        entry = ends.entry.start(trial_inputs(rows, ends.hidden, weights.norm.device).to(dtype))
        check_results(*(each.between(entry, step, ends.then).values()[0] for each in both))
        check_fused_op(*([each.states.flatten(1)] for each in both))


def check_results(got: Tensor, expected: Tensor) -> None:
    """Where a query is almost at right angles to all keys, the norm magnifies a head's rounding. So the median row is
    held to the usual limit, and the worst to a wider one."""
    check_fused_op([got], [expected], by_median=True)
    if expected.isfinite().all():
        selfcheck.compare(got, expected, _WORST_ROW)
