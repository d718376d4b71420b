"""FP16 sums for a prefill's products with unquantized matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kodkod.kernels.choice.chooser import STANDARD, Chooser
from kodkod.kernels.gpu.prefill.contest import FP16_SUMS, RowRange, check_candidate, trial_rows
from kodkod.kernels.gpu.prefill.rows import largest_weight, scaled_rows
from kodkod.kernels.gpu.prefill.tiles import multiply_tile
from kodkod.kernels.ops.costs import BATCH_ROWS, fits_tiles
from kodkod.kernels.ops.projection import Projection, Stacked
from kodkod.kernels.ops.recording.graph_break import Work
from kodkod.kernels.ops.weights import Linear
from kodkod.kernels.reference.backend import library_dense
from kodkod.kernels.reference.padded import padded_linear

_ROWS = RowRange(BATCH_ROWS + 1)  # fewer are bound by reading the weights


@dataclass(frozen=True, eq=False)
class _Fp16Sums:
    weight: Tensor
    bias: Tensor | None
    bound: float

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) not in _ROWS:
            return padded_linear(x, self.weight, self.bias)
        out, packed = x.new_empty(len(x), len(self.weight)), x.contiguous()
        multiply_tile(scaled_rows(packed, self.bound, in_place=packed is not x), self.weight, out, self.bias)
        return out


def chosen_dense(weights: Sequence[Tensor], biases: Sequence[Tensor | None], chooser: Chooser) -> Projection:
    """A `MakeDense` that lets the card choose between the library's product and FP16 sums."""
    widths, depth = [len(weight) for weight in weights], weights[0].shape[1]
    present = [bias for bias in biases if bias is not None]
    if not fits_tiles(depth, sum(widths)) or 0 < len(present) < len(biases):
        return library_dense(weights, biases, torch.float16)
    weight, bias = _joined(weights), _joined(present) if present else None
    ways: dict[str, Linear] = {
        STANDARD: partial(padded_linear, weight=weight, bias=bias),
        FP16_SUMS: _Fp16Sums(weight, bias, float(largest_weight(weight))),
    }

    def prepare(name: str) -> Work:
        x = trial_rows(_ROWS.timed(len(weight)), depth, weight.device)
        if name != STANDARD:
            check_candidate(name, *([ways[each](x[: _ROWS.first])] for each in (name, STANDARD)))

        def work() -> None:
            ways[name](x)

        return work

    shape = f"FP16 {depth}x{len(weight)}{' with a bias' * bool(present)}"
    name = chooser.choose(f"product of {_ROWS}", shape, {name: partial(prepare, name) for name in ways})
    return Stacked(ways[name], widths)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.half() for part in parts]) if len(parts) > 1 else parts[0].half().contiguous()
