"""Which tier advances a layer's recurrent state, and the trials that hold it to the reference."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kodkod.kernels import selfcheck
from kodkod.kernels.backends import Backend
from kodkod.kernels.paged import PagedStep, Prefill
from kodkod.kernels.projection import Product, Projection, Residual, RmsNorm
from kodkod.kernels.recurrent import CHUNK, Beside, Recurrence, RecurrentShape, RecurrentWeights
from kodkod.kernels.reference.recurrent import ReferenceRecurrence
from kodkod.kernels.selfcheck import Disagreement, check_junction, row_counts
from kodkod.kernels.synthetic import MakeMatrix, moved
from kodkod.kernels.tiers import Kernels

_TRIAL_SLOTS = 3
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
        from kodkod.kernels.packed_linear import PackedProjection
        from kodkod.kernels.tapped import Tapped

        if isinstance(main, PackedProjection):
            return Tapped(main, torch.cat([strength, decay]))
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
        from kodkod.kernels.triton_recurrence import TritonRecurrence

        return TritonRecurrence(weights, slots)
    from kodkod.kernels.cpu.isa import ISAS
    from kodkod.kernels.cpu.recurrent import CpuRecurrence

    return CpuRecurrence(weights, slots, next(isa for isa in ISAS if isa.name == backend.name))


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


def _inputs(rows: int, width: int, device: torch.device) -> Tensor:
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(rows)).half().to(device)


def check_recurrence(backend: Backend, weights: RecurrentWeights, ends: Ends, counts: Sequence[int]) -> None:
    dtype = torch.float16 if backend.name in ("tuned", "portable") else torch.float32
    both = recurrence_on(backend, weights, _TRIAL_SLOTS, dtype), ReferenceRecurrence(weights, _TRIAL_SLOTS, dtype)
    for rows, step in trial_steps(counts, weights.norm):
        entry = ends.entry.start(_inputs(rows, ends.hidden, weights.norm.device).to(dtype))
        _check_results(*(each.between(entry, step, ends.then).values()[0] for each in both))
        check_junction(*([each.states.flatten(1)] for each in both))


def _check_results(got: Tensor, expected: Tensor) -> None:
    """Where a query is almost at right angles to all keys, the norm magnifies a head's rounding. So the median row is
    held to the usual limit, and the worst to a wider one."""
    check_junction([got], [expected], through_cache=True)
    if expected.isfinite().all():
        selfcheck._compare(got, expected, _WORST_ROW)


class RandomLayer:
    """A delta-net between two norms, with random weights, for `kodkod doctor` and for compiling ahead of time."""

    def __init__(
        self, backend: Backend, make: MakeMatrix, shape: RecurrentShape, hidden: int, device: torch.device
    ) -> None:
        def noise(*sizes: int) -> Tensor:
            return torch.randn(sizes, generator=generator).to(device)

        generator, heads = torch.Generator().manual_seed(0), shape.value_heads
        rates, norm = -torch.logspace(-2, 0.5, heads, device=device), 1 + noise(shape.value_dim) / 4
        self.weights = RecurrentWeights(shape, noise(shape.taps, shape.channels) / 2, rates, noise(heads), norm, 1e-6)
        main = backend.projection([moved(make(hidden, width), device) for width in (shape.channels, shape.width)])
        strength, decay = (noise(2, heads, hidden) * hidden**-0.5).half()
        entry = recurrent_entry(main, strength, decay, backend.dense, triton=True)
        self.ends = Ends(entry, hidden, backend.projection([moved(make(shape.width, hidden), device)]))
        self.backend, self._norm = backend, RmsNorm.of(1 + noise(hidden) / 4, 1e-6)

    def entry(self, rows: int) -> Product:
        """As it comes in a model: from a norm that adds the product before it, and may run in that one's tail."""
        device, backend, (entry, hidden, then) = self._norm.weight.device, self.backend, self.ends
        residual, _ = backend.add_norm(Residual(_inputs(rows, hidden, device).float()), None, self._norm, entry)
        delta = then.start(_inputs(rows, self.weights.shape.width, device))
        return backend.add_norm(residual, delta, self._norm, entry)[1]


def check_random_layer(layer: RandomLayer, backend: Backend, counts: Sequence[int], repeats: int = 0) -> None:
    """Each repeat must give the same bits, which a race would not."""
    weights, then = layer.weights, layer.ends.then
    steps = [(layer.entry(rows), step) for rows, step in trial_steps(counts, weights.norm)]

    def results(recurrence: Recurrence) -> list[Tensor]:
        outputs = [recurrence.between(entry, step, then).values()[0] for entry, step in steps]
        return [torch.cat(outputs), recurrence.states.flatten(1), recurrence.history.flatten(1)]

    got = results(recurrence_on(backend, weights, _TRIAL_SLOTS, torch.float16))
    expected = results(ReferenceRecurrence(weights, _TRIAL_SLOTS, torch.float16))
    _check_results(got[0], expected[0])
    check_junction(got[1:], expected[1:])
    for _ in range(repeats):
        if not all(map(torch.equal, results(recurrence_on(backend, weights, _TRIAL_SLOTS, torch.float16)), got)):
            raise Disagreement("the same steps gave different results in two runs")
