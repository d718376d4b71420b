"""Self-checks of a recurrent layer: a model's own, and random ones of any shape."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kodkod.kernels.checks.comparison import IF_FINITE, ROUNDING, Tolerance, check_results
from kodkod.kernels.checks.dense import row_counts
from kodkod.kernels.checks.random_weights import MakeMatrix, random_rows
from kodkod.kernels.ops.attention import PagedStep
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.projection import Product, Residual, RmsNorm
from kodkod.kernels.ops.recurrent import CHUNK, Ends, Recurrence, RecurrentShape, RecurrentWeights, Run, state_step
from kodkod.kernels.ops.weights import moved
from kodkod.kernels.reference.recurrent import ReferenceRecurrence

_SLOTS, _DRAFTED = 3, 5
# Where a query is almost at right angles to all keys, the norm magnifies a head's rounding.
_OUTPUTS = Tolerance(worst=0.05, median=ROUNDING, if_finite=True)


def variant_steps(counts: Sequence[int], on: Tensor) -> list[tuple[int, PagedStep]]:
    """Prefills, a step that mixes both kinds, and decode steps of these sizes. Each comes with its rows."""
    steps = [state_step([], [(0, 1, 2 * CHUNK + 3), (0, 2, 2)], on), state_step([(1, 1)], [(2, 2, 2), (0, 3, 5)], on)]
    applied = range(0)
    for index, rows in enumerate(counts):  # a draft that follows the last, then rows that share a source, and padding
        recorded = range(index % 2 * _DRAFTED, 2 * _DRAFTED)[: min(rows - 1, _DRAFTED)]
        others = [(3, 0), (0, 0)] * rows
        steps.append(
            state_step([Run(1, 1, 7 * index, applied, recorded, (2, 2)), *others[: rows - 1 - len(recorded)]], [], on)
        )
        applied = recorded[:-1]
    return [(step.decodes + sum(span.count for span in step.prefills), step) for step in steps]


def check_recurrence(backend: Backend, weights: RecurrentWeights, ends: Ends) -> None:
    """Compares the outputs and the states after each step."""
    candidate, reference = backend.recurrence(weights, _SLOTS), ReferenceRecurrence(weights, _SLOTS, backend.dtype)
    for each in (candidate, reference):
        each.allocate_records(2 * _DRAFTED)

    def run(recurrence: Recurrence, entry: Product, step: PagedStep) -> list[Tensor]:
        return [recurrence.between(entry, step, ends.then).values()[0], recurrence.states.flatten(1)]

    for rows, step in variant_steps(row_counts(backend.direct_rows), weights.norm):
        entry = ends.entry.start(random_rows(rows, ends.hidden, weights.norm.device).to(backend.dtype))
        check_results(partial(run, candidate, entry, step), run(reference, entry, step), _OUTPUTS, IF_FINITE)


class RandomLayer:
    """A recurrent layer between two norms, with random weights."""

    def __init__(
        self, backend: Backend, make: MakeMatrix, shape: RecurrentShape, hidden: int, device: torch.device
    ) -> None:
        def noise(*sizes: int) -> Tensor:
            return torch.randn(sizes, generator=generator).to(device)

        generator, heads = torch.Generator().manual_seed(0), shape.value_heads
        rates, norm = -torch.logspace(-2, 0.5, heads, device=device), 1 + noise(shape.value_dim) / 4
        filters = noise(shape.taps + shape.mamba, shape.channels) / 2
        self.weights = RecurrentWeights(shape, filters, rates, noise(heads), norm, 1e-6)
        entry = backend.projection([moved(make(hidden, width), device) for width in shape.projected])
        if shape.mamba:
            norm = 1 + noise(shape.width) / 4
            self.weights = replace(self.weights, norm=norm, skips=noise(heads), step_limits=(0.2, 2.0))
        else:
            strength, decay = (noise(2, heads, hidden) * hidden**-0.5).half()
            entry = backend.recurrent_entry(entry, strength, decay)
        self.ends = Ends(entry, hidden, backend.projection([moved(make(shape.width, hidden), device)]))
        self.backend, self._norm = backend, RmsNorm.of(1 + noise(hidden) / 4, 1e-6)

    def entry(self, rows: int) -> Product:
        """The layer's input as a model gives it: from a norm that may be fused into the product before it."""
        device, backend, (entry, hidden, then) = self._norm.weight.device, self.backend, self.ends
        residual, _ = backend.add_norm(Residual(random_rows(rows, hidden, device).float()), None, self._norm, entry)
        delta = then.start(random_rows(rows, self.weights.shape.width, device))
        return backend.add_norm(residual, delta, self._norm, entry)[1]


def check_random_layer(layer: RandomLayer, backend: Backend, counts: Sequence[int], repeats: int = 0) -> None:
    """Compares the outputs of all `variant_steps`, and the states and histories that they leave."""
    weights, then = layer.weights, layer.ends.then
    steps = [(layer.entry(rows), step) for rows, step in variant_steps(counts, weights.norm)]

    def results(recurrence: Recurrence) -> list[Tensor]:
        recurrence.allocate_records(2 * _DRAFTED)
        outputs = [recurrence.between(entry, step, then).values()[0] for entry, step in steps]
        return [torch.cat(outputs), recurrence.states.flatten(1), recurrence.history.flatten(1)]

    def run() -> list[Tensor]:
        return results(backend.recurrence(weights, _SLOTS))

    expected = results(ReferenceRecurrence(weights, _SLOTS, backend.dtype))
    check_results(run, expected, _OUTPUTS, IF_FINITE, IF_FINITE, repeats=repeats, inputs="steps")
