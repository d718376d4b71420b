"""The candidates for a CPU's long prefills, checked and timed at load. Importing this imports Triton and numba."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from kodkod.kernels.checks.comparison import IF_FINITE, check_results
from kodkod.kernels.checks.experts import decisive, expected_mix
from kodkod.kernels.checks.random_weights import random_rows
from kodkod.kernels.choice.chooser import STANDARD, Chooser
from kodkod.kernels.cpu.jit.isa import best_isa
from kodkod.kernels.cpu.matmul.layouts import Layout
from kodkod.kernels.cpu.matmul.streamed import Movable, Plain, Visit
from kodkod.kernels.offload.costs import PICKS, SAMPLE_ROUNDS, visiting_rows
from kodkod.kernels.offload.experts import ExpertLayouts, ExpertVisit, VisitingExperts
from kodkod.kernels.offload.product import multiply
from kodkod.kernels.offload.staging import Staging
from kodkod.kernels.ops.costs import STREAMED_ROWS
from kodkod.kernels.ops.experts import Expert, Experts, Routing
from kodkod.kernels.ops.recording.graph_break import Work
from kodkod.kernels.ops.weights import Weights
from kodkod.kernels.reference.linear import dense_linear, reference_linear

PINNED_UPLOADS, VISITING_EXPERTS = "pinned-uploads", "visiting-experts"

_SAMPLE_WEIGHTS = (
    1 << 27
)  # of the experts in a contest: enough for a few parcels, and for the CPU a fraction of a second
_CHECKED_ROWS = 19


class OffloadCandidates:
    """Those of one GPU, which share its staging."""

    def __init__(self, device: torch.device, chooser: Chooser) -> None:
        self._device, self._chooser = device, chooser

    @cached_property
    def _staging(self) -> Staging:
        return Staging(self._device)

    def projection(self, own: Movable, standard: Callable[[], Visit]) -> Visit:
        """The faster way to multiply by a projection's matrices. `standard` builds and checks the standard one."""
        layouts = own.layouts()

        def staged(x: Tensor) -> tuple[Tensor, ...]:
            return tuple(multiply(self._staging, x.contiguous()[None], [matrix])[0] for matrix in layouts)

        def timed(visit: Visit) -> Work:
            return partial(_discard, visit, random_rows(STREAMED_ROWS, layouts[0].features[0], self._device))

        def checked() -> Work:
            x = random_rows(_CHECKED_ROWS, layouts[0].features[0], self._device)
            check_results(partial(staged, x), list(map(partial(_reference, x), own.on(self._device))), IF_FINITE)
            return timed(staged)

        candidates = {STANDARD: lambda: timed(standard()), PINNED_UPLOADS: checked}
        name = self._chooser.choose("offloaded product", _shape(layouts), candidates, eager=True)
        return standard() if name == STANDARD else staged

    def experts(
        self, routing: Routing, stored: Sequence[Expert], layouts: ExpertLayouts, own: Experts, *, on_card: bool
    ) -> Experts:
        """`own` with visits, from the least size of step at which they win, if there is one. It runs the `stored`
        experts on the CPU, for activations that are there or `on_card`."""
        first, home = layouts(0), (self._device, torch.float16) if on_card else (torch.device("cpu"), torch.float32)
        hidden, weights = first[0].features[0], sum(each.features[0] * each.features[1] for each in first)
        sample = min(max(_SAMPLE_WEIGHTS // weights, routing.active), SAMPLE_ROUNDS * routing.active, routing.total)

        def step(rows: int, experts: int) -> tuple[Tensor, Tensor]:
            """Inputs and scores that favour the first `experts`."""
            scores = random_rows(rows, routing.total, torch.device("cpu"))
            scores[:, experts:] -= 32
            return random_rows(rows, hidden, torch.device("cpu")).to(*home), decisive(routing, scores).to(*home)

        def visiting() -> Experts:
            return ExpertVisit(routing, layouts, self._staging, stored[0].activation)

        @cache
        def checked() -> Experts:
            visit, few = visiting(), min(routing.active + 1, routing.total)
            given = step(_CHECKED_ROWS, few)
            x, scores = (each.to(self._device, torch.float16) for each in given)
            check_results(lambda: [visit(*given)], [expected_mix(routing, stored, x, scores)], IF_FINITE)
            return visit

        def timed(experts: Callable[[], Experts], picks: int) -> Work:
            return partial(_discard, experts(), *step(picks * sample // routing.active, sample))

        bits = round(8 * sum(tensor.nbytes for each in first for tensor in each.tensors) / weights)
        shape = f"{routing.active} of {routing.total}, {_shape(first)}, {bits} bits, inputs on {home[0].type}"
        for picks in PICKS:
            candidates = {
                STANDARD: partial(timed, lambda: own, picks),
                VISITING_EXPERTS: partial(timed, checked, picks),
            }
            if (
                self._chooser.choose("offloaded experts", f"{picks} rows each, {shape}", candidates, eager=True)
                != STANDARD
            ):
                return VisitingExperts(own, visiting(), visiting_rows(routing, picks))
        return own


def _shape(layouts: Sequence[Layout]) -> str:
    """Names all that decides which kernel variants run, and the CPU's side of a contest."""
    matrices = (f"{each.format} {each.features[0]} x {each.features[1]}" for each in layouts)
    return f"{' + '.join(matrices)}, {best_isa().name} on {torch.get_num_threads()} threads"


def _discard(work: Callable[..., object], *arguments: Tensor) -> None:
    work(*arguments)


def _reference(x: Tensor, matrix: Weights | Plain) -> Tensor:
    if isinstance(matrix, tuple):
        weight, bias = matrix
        return dense_linear(weight.half(), None if bias is None else bias.half())(x)
    return reference_linear(matrix, torch.float16)(x)
