"""Chooses the width of every EXL2 group so that the model meets a target size."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

from kodkod.engine.formats.exl2 import ALIGNMENT, WIDTHS, QuantGroup, stored_bits
from kodkod.errors import KodkodError
from kodkod.models.latent import LatentAttentionSpec
from kodkod.models.specs import Absent, BlockSpec, MatrixSpec, SelfAttentionSpec
from kodkod.models.streams import SparseAttentionSpec
from kodkod.quantize.source import Copies
from kodkod.quantize.targets import TOLERANCE
from kodkod.system.units import ceil_div

Layouts = dict[MatrixSpec, list[QuantGroup]]

_HEAD_MIXES = {2: (4, 0.3), 3: (4, 0.15), 4: (6, 0.15), 5: (6, 0.15), 6: (8, 0.15), 8: (8, 0.0)}
"""For each head_bits: a wider width, and the share of the head's inputs that get it."""

_GROUP_ROWS = (32, 64, 128)

# The harm of an equal relative error in each matrix. It roughly follows the KL divergence that each causes in
# SmolLM2-135M when it alone has 4 bits. A delta-net's are those of the matrices with a like job.
_ATTENTION_HARM = (1.5, 1.2, 3.5, 1.5)  # q, k, v and o
_MLP_HARM = (3.0, 6.0, 8.0)  # gate, up and down
_DELTA_NET_HARM = (sum(_ATTENTION_HARM[:3]), _MLP_HARM[0], _ATTENTION_HARM[3])


def usual_harms(blocks: Sequence[BlockSpec]) -> dict[MatrixSpec, list[float]]:
    """Typical harms for `allocate`, where none were measured. A layer's routed experts together count as one MLP."""
    harms: dict[MatrixSpec, float] = {}
    for block in blocks:
        if isinstance(block.attention, SelfAttentionSpec):
            harms |= _attention_harms(block.attention)
        elif isinstance(sparse := block.attention, SparseAttentionSpec):
            harms |= _attention_harms(sparse.dense) | {sparse.index: _ATTENTION_HARM[1]}
        elif isinstance(latent := block.attention, LatentAttentionSpec):
            q, k, v, o = _ATTENTION_HARM
            harms |= dict.fromkeys(latent.matrices, q) | {latent.down: k + v, latent.output: o}
        elif matrices := block.attention.matrices:  # a recurrent layer, whose first two may be one matrix
            qkv, gate, output = _DELTA_NET_HARM
            harms |= zip(matrices, (qkv + gate, output) if len(matrices) == 2 else _DELTA_NET_HARM, strict=True)
        if isinstance(mlp := block.mlp, Absent):
            continue
        for each, count in [(mlp.experts[0], len(mlp.experts)), (mlp.shared, 1)] if mlp.experts else [(mlp, 1)]:
            if each is not None:
                own = _MLP_HARM[-len(each.matrices) :]
                harms |= {matrix: harm / count for matrix, harm in zip(each.matrices, own, strict=True)}
        harms |= dict.fromkeys(mlp.latent if mlp.experts else (), _MLP_HARM[-1])
    return {matrix: [harm / matrix.size] * ceil_div(matrix.in_features, ALIGNMENT) for matrix, harm in harms.items()}


def _attention_harms(spec: SelfAttentionSpec) -> dict[MatrixSpec, float]:
    """Keys that serve as values do the harm of both, and a gate does that of an MLP's."""
    query, key, value, output = _ATTENTION_HARM
    roles = {spec.query: query, spec.key: key + (0 if spec.value else value), spec.value: value, spec.output: output}
    return {matrix: roles.get(matrix, _MLP_HARM[0]) for matrix in spec.matrices}


def allocate(harms: Mapping[MatrixSpec, Sequence[float]], copies: Copies, bits: float) -> Layouts:
    """Start every group at 2 bits, then widen those that save the most harm for their cost.

    `harms` has the harm of one weight at a given width, for each run of 32 stored rows.
    """
    layouts = narrowest(copies, bits)
    spare = (bits - bits_per_weight(layouts, copies)) * sum(copies[matrix] * matrix.size for matrix in layouts)
    steps = [
        # A bit quarters the squared error.
        (harm * (4.0**-width - 4.0**-wider) / (wider - width), index, matrix, wider)
        for matrix, runs in harms.items()
        for index, harm in enumerate(_never_rising(runs)[:: ceil_div(layouts[matrix][0].rows, ALIGNMENT)])
        for width, wider in pairwise(WIDTHS)
    ]
    # Ties go by index, so all layers advance together, and widths never rise along a matrix, as the format demands.
    steps.sort(key=lambda step: (-step[0], step[1]))
    finished = set()
    for _, index, matrix, wider in steps:
        old = layouts[matrix][index]
        new = QuantGroup(old.rows, wider)
        cost = copies[matrix] * (stored_bits(new, matrix.out_features) - stored_bits(old, matrix.out_features))
        if matrix in finished or cost > 2 * spare:  # it would land further from the target
            finished.add(matrix)
        else:
            spare -= cost
            layouts[matrix][index] = new
    return layouts


def head_layout(head: MatrixSpec, head_bits: int) -> list[QuantGroup]:
    wide, share = _HEAD_MIXES[head_bits]
    count = head.in_features // ALIGNMENT
    return [QuantGroup(ALIGNMENT, wide if index < share * count else head_bits) for index in range(count)]


def bits_per_weight(layouts: Layouts, copies: Copies) -> float:
    total = sum(copies[m] * stored_bits(group, m.out_features) for m, groups in layouts.items() for group in groups)
    return total / sum(copies[matrix] * matrix.size for matrix in layouts)


def narrowest(copies: Copies, bits: float) -> Layouts:
    """The layouts with every group at 2 bits, in the smallest groups that the target can afford."""
    for rows in _GROUP_ROWS:
        layouts = {
            matrix: [QuantGroup(min(rows, left), WIDTHS[0]) for left in range(matrix.in_features, 0, -rows)]
            for matrix in copies
        }
        if (least := bits_per_weight(layouts, copies)) <= bits:
            break
    if least > bits + TOLERANCE:
        raise KodkodError(
            f"With its scales and permutations, this model cannot be smaller than {least:.2f} bits per weight in "
            f"EXL2. Ask for {math.ceil(least * 10) / 10} or more."
        )
    return layouts


def _never_rising(values: Sequence[float]) -> list[float]:
    """Isotonic regression: each stretch that rises is replaced by its mean."""
    pools: list[tuple[float, int]] = []
    for mean in values:
        count = 1
        while pools and pools[-1][0] < mean:
            before, size = pools.pop()
            mean, count = (before * size + mean * count) / (size + count), size + count
        pools.append((mean, count))
    return [mean for mean, count in pools for _ in range(count)]
