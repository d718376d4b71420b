"""Which bit widths each matrix gets, following the mixes that ExLlama's converters choose from."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain, repeat
from typing import TypeVar

from kodkod.engine.formats.exl2 import QuantGroup, stored_bits
from kodkod.models.specs import BlockSpec, MatrixSpec, MlpSpec, MoeSpec

Layout = TypeVar("Layout")

EXL2_HEAD = "8/128:15 6/128"
EXL3_HEAD = 6.0
MTP_BITS, EXL2_FUSION = 4.0, "4/128"

# "8/32:5 4/128" is 8-bit groups of 32 rows for the first 5% of a matrix, then 4-bit groups of 128. A row starts with
# its bits per weight at Llama-3-8B shapes.
_ATTENTION = (  # q and k, v, o
    (2.14, "3/64:5 2/64", "3/64:5 2/64", "3/64:5 2/64"),
    (2.68, "3/64:10 2/64", "4/128:10 3/128", "4/128:10 3/128"),
    (3.17, "4/128:10 3/128", "4/64:10 3/64", "4/128:10 3/128"),
    (4.05, "4/128", "4/64", "4/128"),
    (4.27, "5/64:10 4/64", "5/64", "5/64:10 4/64"),
    (5.26, "6/128:10 5/128", "6/128", "6/128:10 5/128"),
    (6.34, "6/32", "8/32", "6/32"),
    (8.04, "8/128", "8/128", "8/128"),
)
_MLP = (  # gate, up, down
    (2.24, "3/64:5 2/64", "3/64:5 2/64", "6/32:5 3/64:20 2/64"),
    (2.60, "3/64:10 2/64", "3/64:30 2/64", "5/32:5 3/32"),
    (3.28, "4/128:10 3/128", "4/128:25 3/128", "8/32:5 4/128:10 3/128"),
    (3.62, "4/32:10 3/32", "4/32:25 3/32", "8/32:5 4/128"),
    (4.14, "4/128", "4/32", "8/32:5 4/128"),
    (4.35, "5/32:10 4/32", "5/32:25 4/32", "8/32:5 5/32:10 4/32"),
    (5.25, "6/128:10 5/128", "6/128:25 5/128", "8/32:5 6/128:10 5/128"),
    (6.30, "8/128:10 6/128", "8/128:10 6/128", "8/128:15 6/128"),
    (8.04, "8/128", "8/128", "8/128"),
)
_RATES = (1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0, 5.0, 6.0, 7.0, 8.0)


def exl2_groups(matrix: MatrixSpec, mix: str) -> list[QuantGroup]:
    groups, left = [], matrix.in_features
    for part in mix.split():
        shape, _, percent = part.partition(":")
        bits, size = map(int, shape.split("/"))
        for _ in range(math.ceil(min(matrix.in_features * int(percent or 100) / 100, left) / size)):
            groups.append(QuantGroup(min(size, left), bits))
            left -= groups[-1].rows
    return groups


def exl2_mixes(blocks: Sequence[BlockSpec], bits: float) -> tuple[dict[MatrixSpec, str], float]:
    """Each matrix's mix, and the bits per weight that they come to, with scales and permutations."""
    ordered = _ends_first(blocks)
    ladders = [
        [(rank, _attention_mixes(b.attention.matrices, qk, v, o)) for rank, qk, v, o in _ATTENTION] for b in ordered
    ]
    for block in ordered:
        entries, downs = mlp_units(block)
        gates = {mlp.gate for mlp in _mlps(block)}
        rungs = ((rank, {m: gate if m in gates else up for m in entries}, down) for rank, gate, up, down in _MLP)
        ladders.append([(rank, mixes | dict.fromkeys(downs, down)) for rank, mixes, down in rungs])
    return _climb(ladders, lambda matrix, mix: _exl2_bits(matrix.in_features, matrix.out_features, mix), bits)


def _attention_mixes(matrices: Sequence[MatrixSpec], qk: str, v: str, o: str) -> dict[MatrixSpec, str]:
    return dict(zip(matrices[::-1], chain((o, v), repeat(qk)), strict=False))


@cache  # by shape, which thousands of experts may share
def _exl2_bits(inputs: int, outputs: int, mix: str) -> int:
    return sum(stored_bits(group, outputs) for group in exl2_groups(MatrixSpec("", inputs, outputs), mix))


def exl3_rates(blocks: Sequence[BlockSpec], bits: float) -> tuple[dict[MatrixSpec, float], float]:
    """Each matrix's rate, and their average. Attention moves up before the MLP does."""
    ordered = _ends_first(blocks)
    units = [unit for b in ordered for unit in (b.attention.matrices[:-1], b.attention.matrices[-1:])]
    units += [unit for b in ordered for unit in mlp_units(b)]
    # A unit climbs as one matrix of its size, since it may have a thousand.
    wholes = {MatrixSpec(unit[0].name, sum(matrix.size for matrix in unit), 1): unit for unit in units if unit}
    ladders = [[(rate, {whole: rate}) for rate in _RATES] for whole in wholes]
    rates, reached = _climb(ladders, lambda whole, rate: whole.size * rate, bits)
    return {matrix: rate for whole, rate in rates.items() for matrix in wholes[whole]}, reached


def mlp_units(block: BlockSpec) -> tuple[tuple[MatrixSpec, ...], tuple[MatrixSpec, ...]]:
    """Every gate and up matrix, and all the others."""
    entries = dict.fromkeys(matrix for mlp in _mlps(block) for matrix in mlp.entry)
    return tuple(entries), tuple(matrix for matrix in block.mlp.matrices if matrix not in entries)


def _mlps(block: BlockSpec) -> list[MlpSpec]:
    half = block.mlp
    parts = (*half.experts, half.shared) if isinstance(half, MoeSpec) else (half,)
    return [part for part in parts if isinstance(part, MlpSpec)]


def _ends_first(blocks: Sequence[BlockSpec]) -> list[BlockSpec]:
    return [blocks[index] for index in sorted(range(len(blocks)), key=lambda i: min(i, len(blocks) - 1 - i))]


def _climb(
    ladders: Sequence[Sequence[tuple[float, dict[MatrixSpec, Layout]]]],
    size: Callable[[MatrixSpec, Layout], float],
    bits: float,
) -> tuple[dict[MatrixSpec, Layout], float]:
    """Picks layouts for a bitrate. A ladder ranks some matrices' layouts, and the lowest rungs are taken first."""
    chosen = {matrix: layout for ladder in ladders for matrix, layout in ladder[0][1].items()}
    weights = sum(matrix.size for matrix in chosen)
    total = sum(size(matrix, layout) for matrix, layout in chosen.items())
    for _, rung in sorted((step for ladder in ladders for step in ladder[1:]), key=lambda step: step[0]):
        cost = sum(size(matrix, layout) - size(matrix, chosen[matrix]) for matrix, layout in rung.items())
        if cost > 2 * (bits * weights - total):
            break
        chosen |= rung
        total += cost
    return chosen, total / weights
