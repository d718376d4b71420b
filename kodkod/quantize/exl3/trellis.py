"""Quantizes a matrix to EXL3: scales and Hadamard transforms make it Gaussian, and LDLQ feeds it to the tile search."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.ops.weights import HADAMARD_BLOCK, MULTIPLIERS, Codebook
from kodkod.kernels.reference.dequantize import codebook_values
from kodkod.kernels.reference.hadamard import hadamard
from kodkod.kernels.viterbi import Search, pack_states
from kodkod.quantize.hessian import factor
from kodkod.system.units import round_up

CODEBOOK: Codebook = "mul1"

RATES = {
    1.0: (1.1, 0.274),
    1.5: (1.05, 0.138),
    2.0: (0.98, 0.069),
    2.5: (0.95, 0.035),
    3.0: (0.93, 0.0176),
    3.5: (0.92, 0.009),
    4.0: (0.89, 0.0045),
    5.0: (0.86, 0.00117),
    6.0: (0.83, 0.00031),
    7.0: (0.8, 0.00008),
    8.0: (0.78, 0.000021),
}
"""For each rate, the size at which unit Gaussian values meet the codebook best, and their squared error then."""

_TILE = 16
_COLUMNS = 16384  # at a time, so that a head needs no more memory than a block
_PADDING_WEIGHT = 0.01  # errors in padding are free, but sending too much there would push values out of range
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-20, 2.0**15


@dataclass(frozen=True)
class _Scales:
    """Channel scales, float32 and zero-padded. Dividing by them gives each 128 x 128 block a mean square near 1."""

    inputs: Tensor
    outputs: Tensor

    def divide(self, weight: Tensor, first: int) -> Tensor:
        """Scales and transforms a weight's outputs [n, in], from output `first` on, to the padded matrix [in, n]."""
        padded = F.pad(weight.float(), (0, len(self.inputs) - weight.shape[1], 0, -len(weight) % HADAMARD_BLOCK))
        padded = padded * _inverse(self.inputs) * _inverse(self.outputs[first : first + len(padded), None])
        return hadamard(hadamard(padded, HADAMARD_BLOCK).T.contiguous(), HADAMARD_BLOCK)


def matrix_harm(weight: Tensor, hessian: Tensor, sensitivity: Tensor) -> Tensor:
    """The loss from the whole matrix, as a multiple of the squared error in `RATES`."""
    scales = _find_scales(weight, sensitivity)
    _, pivots = factor(_rotated(hessian, scales.inputs), _TILE)
    return pivots.sum() * (sensitivity @ scales.outputs[: len(weight)].square())


def quantize(
    weight: Tensor, hessian: Tensor, sensitivity: Tensor, rate: float, search: Search, advance: Callable[[int], None]
) -> dict[str, Tensor]:
    """The tensors for `weight` [out, in], by suffix. `advance` is told of each number of padded weights done."""
    scales = _find_scales(weight, sensitivity)
    feedback, _ = factor(_rotated(hessian, scales.inputs), _TILE)
    gain, error = RATES[rate]
    gain *= math.sqrt(1 - min(error * float(feedback.square().sum()) / len(feedback), 0.5))  # fed errors add variance
    scales = _Scales((scales.inputs / gain).half().float(), scales.outputs.half().float())
    words = [
        _ldlq(scales.divide(weight[first : first + _COLUMNS], first), feedback, rate, search, advance)
        for first in range(0, len(weight), _COLUMNS)
    ]
    return {
        "trellis": torch.cat(words, 1).view(torch.int16),
        "suh": scales.inputs.half(),
        "svh": scales.outputs.half(),
        CODEBOOK: torch.tensor(MULTIPLIERS[CODEBOOK]).int(),
    }


def _ldlq(rows: Tensor, feedback: Tensor, rate: float, search: Search, advance: Callable[[int], None]) -> Tensor:
    """Quantizes rows [K, N] to int32 [K / 16, N / 16, 8 * rate], and replaces each row by its error."""
    values, words = codebook_values(CODEBOOK, rows.device), []
    for start in reversed(range(0, len(rows), _TILE)):
        own, later = slice(start, start + _TILE), slice(start + _TILE, None)
        targets = torch.addmm(rows[own], feedback[later, own].T, rows[later])
        # From its top bit down, a value's index is: column % 8, row % 8 // 2, column // 8, row // 8, row % 2.
        states = search(targets.view(2, 4, 2, -1, 2, 8).permute(3, 5, 1, 4, 0, 2).reshape(-1, 256))
        rows[own] -= values[states].view(-1, 8, 4, 2, 2, 2).permute(4, 2, 5, 0, 3, 1).reshape(_TILE, -1)
        words.append(pack_states(states, rate))
        advance(targets.numel())
    return torch.stack(words[::-1])


def _find_scales(weight: Tensor, sensitivity: Tensor) -> _Scales:
    """Chooses channel scales. The transform gives a block's outputs one error, which each scale multiplies, so a
    scale's square is best at the output's size over the root of its sensitivity. ExLlamaV3's is the size itself."""
    generator = torch.Generator().manual_seed(0)
    parts = torch.split(weight, _COLUMNS)
    sizes = _floored(torch.cat([part.float().square().mean(1) for part in parts])).sqrt()
    outputs = _unit_blocks((sizes / _floored(sensitivity).sqrt()).sqrt(), sizes)
    outputs /= outputs.log().mean().exp()
    shares = zip(parts, torch.split(outputs, _COLUMNS), strict=True)
    squares = torch.stack([scale.pow(-2) @ part.float().square() for part, scale in shares]).sum(0)
    sizes = (_floored(squares) / round_up(len(weight), HADAMARD_BLOCK)).sqrt()
    return _Scales(*(_signed(scales, generator) for scales in (_unit_blocks(sizes, sizes), outputs)))


def _floored(values: Tensor) -> Tensor:
    return values + (1e-4 * values.mean()).clamp(min=1e-30)


def _unit_blocks(scales: Tensor, sizes: Tensor) -> Tensor:
    """Scales in the same proportions, under which each padded block of `sizes` has a mean square of 1."""
    squares = F.pad((sizes / scales).square(), (0, -len(sizes) % HADAMARD_BLOCK)).view(-1, HADAMARD_BLOCK)
    return scales * squares.mean(1).sqrt().repeat_interleave(HADAMARD_BLOCK)[: len(scales)]


def _signed(scales: Tensor, generator: torch.Generator) -> Tensor:
    signs = 2 * torch.randint(2, scales.shape, generator=generator).to(scales.device) - 1
    return F.pad(scales.clamp(_SMALLEST_SCALE, _LARGEST_SCALE) * signs, (0, -len(scales) % HADAMARD_BLOCK))


def _inverse(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, scales.reciprocal())


def _rotated(hessian: Tensor, scales: Tensor) -> Tensor:
    """The Hessian of the inputs as the tiles see them."""
    real = len(hessian)
    padded = F.pad(hessian, (0, len(scales) - real, 0, len(scales) - real)).mul_(scales).mul_(scales[:, None])
    padded.diagonal()[real:] = _PADDING_WEIGHT * padded.diagonal()[real - real % HADAMARD_BLOCK : real].mean()
    return hadamard(hadamard(padded, HADAMARD_BLOCK).T.contiguous(), HADAMARD_BLOCK)
