"""Random delta-nets of any shape, and holding a Triton tier to the reference on them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kodkod.kernels.checks.dense import Disagreement, check_fused_op
from kodkod.kernels.checks.random_weights import MakeMatrix
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.projection import Product, Residual, RmsNorm
from kodkod.kernels.ops.recurrent import Recurrence, RecurrentShape, RecurrentWeights
from kodkod.kernels.ops.weights import moved
from kodkod.kernels.recurrent_tiers import (
    TRIAL_SLOTS,
    Ends,
    check_results,
    recurrence_on,
    recurrent_entry,
    trial_inputs,
    trial_steps,
)
from kodkod.kernels.reference.recurrent import ReferenceRecurrence


class RandomLayer:
    """A delta-net between two norms, with random weights."""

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
        residual, _ = backend.add_norm(Residual(trial_inputs(rows, hidden, device).float()), None, self._norm, entry)
        delta = then.start(trial_inputs(rows, self.weights.shape.width, device))
        return backend.add_norm(residual, delta, self._norm, entry)[1]


def check_random_layer(layer: RandomLayer, backend: Backend, counts: Sequence[int], repeats: int = 0) -> None:
    """Each repeat must give the same bits, which a race would not."""
    weights, then = layer.weights, layer.ends.then
    steps = [(layer.entry(rows), step) for rows, step in trial_steps(counts, weights.norm)]

    def results(recurrence: Recurrence) -> list[Tensor]:
        outputs = [recurrence.between(entry, step, then).values()[0] for entry, step in steps]
        return [torch.cat(outputs), recurrence.states.flatten(1), recurrence.history.flatten(1)]

    got = results(recurrence_on(backend, weights, TRIAL_SLOTS, torch.float16))
    expected = results(ReferenceRecurrence(weights, TRIAL_SLOTS, torch.float16))
    check_results(got[0], expected[0])
    check_fused_op(got[1:], expected[1:])
    for _ in range(repeats):
        if not all(map(torch.equal, results(recurrence_on(backend, weights, TRIAL_SLOTS, torch.float16)), got)):
            raise Disagreement("the same steps gave different results in two runs")
