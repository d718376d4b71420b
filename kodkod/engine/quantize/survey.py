"""Estimates, from the weights alone, which inputs of each matrix matter most.

A norm's output is taken to be independent channels of unit spread, times the norm's weight. Their energy is then
carried through the block. That misses what only text would show, but it costs a single reading of the weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.layers.specs import BlockSpec, Matrix, NormSpec
from kodkod.errors import KodkodError

_ROWS = 1024  # of a matrix, widened to float32 at a time

# The harm of an equal relative error in each matrix of a block.
_QUERY, _KEY, _VALUE, _OUTPUT, _GATE, _UP, _DOWN = 1, 1, 1, 1, 1, 1, 1


@dataclass(frozen=True)
class Survey:
    matrix: Matrix
    energy: Tensor  # float32 [in]: the expected square of each input feature, with a mean of 1
    order: Tensor  # int64 [in]: the input features, most sensitive first
    sensitivity: Tensor  # float32 [in], in that order: the harm of a given relative error in a feature's weights


def survey_block(checkpoint: Checkpoint, block: BlockSpec) -> list[Survey]:
    attention, mlp = block.attention, block.mlp
    energy = _norm_energy(checkpoint, block.attention_norm)
    projections = [(attention.query, _QUERY), (attention.key, _KEY), (attention.value, _VALUE)]
    qkv, (_, _, values) = _survey(checkpoint, projections, energy)
    attended = values.view(attention.kv_heads, -1).repeat_interleave(attention.heads // attention.kv_heads, 0)
    output, _ = _survey(checkpoint, [(attention.output, _OUTPUT)], attended.flatten())
    energy = _norm_energy(checkpoint, block.mlp_norm)
    gate_up, (gates, ups) = _survey(checkpoint, [(mlp.gate, _GATE), (mlp.up, _UP)], energy)
    down, _ = _survey(checkpoint, [(mlp.down, _DOWN)], gates * ups)
    return qkv + output + gate_up + down


def survey_head(checkpoint: Checkpoint, head: Matrix, norm: NormSpec) -> Survey:
    surveys, _ = _survey(checkpoint, [(head, 1.0)], _norm_energy(checkpoint, norm))
    return surveys[0]


def read_finite(checkpoint: Checkpoint, name: str) -> Tensor:
    """A source tensor, all of whose values FP16 can hold."""
    tensor = checkpoint.read(name)
    if not all(abs(float(extreme)) <= torch.finfo(torch.float16).max for extreme in tensor.aminmax()):
        raise KodkodError(
            f"'{name}' in {checkpoint.folder} holds NaN or values beyond FP16's range, which EXL2 cannot store. "
            "The weights are probably damaged: download them again."
        )
    return tensor


def _norm_energy(checkpoint: Checkpoint, norm: NormSpec) -> Tensor:
    return read_finite(checkpoint, f"{norm.name}.weight").float().square()


def _survey(
    checkpoint: Checkpoint, matrices: Sequence[tuple[Matrix, float]], energy: Tensor
) -> tuple[list[Survey], list[Tensor]]:
    """Surveys of matrices that read one input and so share one order, and the energy of each one's outputs."""
    energy = _damped(energy)
    shares, outputs = torch.zeros_like(energy), []
    for matrix, harm in matrices:
        columns, rows = torch.zeros_like(energy), []
        for part in read_finite(checkpoint, f"{matrix.name}.weight").split(_ROWS):
            squares = part.float().square()
            columns += squares.sum(0)
            rows.append(squares @ energy)
        shares += harm * _damped(columns * energy)
        outputs.append(torch.cat(rows))
    shares, order = (shares / shares.sum()).sort(descending=True, stable=True)
    return [Survey(matrix, energy, order, harm * shares) for matrix, harm in matrices], outputs


def _damped(energy: Tensor, floor: float = 0.1) -> Tensor:
    """Scaled to a mean of 1, and kept off zero, since the estimate is rough."""
    return (energy / energy.mean().clamp(min=1e-30) + floor) / (1 + floor)
