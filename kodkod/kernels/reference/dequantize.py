"""Packed weights to plain ones, exactly as the formats define them."""

import functools

import torch
from torch import Tensor

from kodkod.kernels.ops.bits import unpack
from kodkod.kernels.ops.blocks.weights import BlockWeights
from kodkod.kernels.ops.weights import (
    HADAMARD_BLOCK,
    HALVES_FLIP,
    HALVES_MASK,
    INCREMENTS,
    MUL1_BIAS,
    MUL1_STEP,
    MULTIPLIERS,
    Codebook,
    GroupedWeights,
    TrellisWeights,
    Weights,
    column_blocks,
)
from kodkod.kernels.reference.blocks import decode_fields
from kodkod.kernels.reference.hadamard import hadamard


def dequantize(weights: Weights) -> Tensor:
    """float32 [out_features, in_features]."""
    device = (weights.tiles if isinstance(weights, TrellisWeights) else weights.words).device
    plain = torch.empty(weights.columns, weights.in_features, device=device)
    for columns in column_blocks(weights.in_features, weights.columns):
        plain[columns] = dequantize_columns(weights, columns).T
    return plain[: weights.out_features]


def dequantize_columns(weights: Weights, columns: slice) -> Tensor:
    """float32 [in_features, columns], for one of `column_blocks`."""
    if isinstance(weights, GroupedWeights):
        return _grouped(weights, columns).float()
    if isinstance(weights, BlockWeights):
        return _blocks(weights, columns)
    inner = trellis_inner(weights, columns).float()
    rotated = hadamard(hadamard(inner, HADAMARD_BLOCK).T, HADAMARD_BLOCK).T
    return (rotated * weights.input_scales[:, None] * weights.output_scales[columns])[: weights.in_features]


def _blocks(weights: BlockWeights, columns: slice) -> Tensor:
    stored = decode_fields(weights.fields(columns))
    plain = stored.new_empty(weights.in_features + 1, len(stored))  # padding rows land in the extra last one
    plain[weights.order] = stored.T
    return plain[:-1]


def _grouped(weights: GroupedWeights, columns: slice) -> Tensor:
    nibbles = unpack(weights.nibbles[:, columns.start // 8 : columns.stop // 8], 4, dim=1)
    if weights.zero_offset is None:
        scales = ((nibbles + 1) ** 2).half() * weights.scales[:, None]
    else:
        scales = weights.scales[:, columns]
    plain = scales.new_empty(weights.in_features + 1, scales.shape[1])  # padding rows land in the extra last one
    for section, rows, words, groups in weights.spans():
        group = groups.start + torch.arange(section.rows, device=plain.device) // section.group_size
        zero = 1 << (section.bits - 1) if weights.zero_offset is None else nibbles[group] + weights.zero_offset
        codes = unpack(weights.words[words, columns], section.bits, dim=0)
        plain[weights.order[rows]] = (codes - zero).half() * scales[group]
    return plain[:-1]


@functools.cache
def codebook_values(codebook: Codebook, device: torch.device) -> Tensor:
    """float16 [65536]: the value of every trellis state."""
    hashes = (torch.arange(1 << 16) * MULTIPLIERS[codebook] + INCREMENTS[codebook]).int()
    if codebook == "mul1":
        values = (1024 + hashes.view(torch.uint8).view(-1, 4).sum(1)) * MUL1_STEP + MUL1_BIAS
    else:
        halves = ((hashes.long() & HALVES_MASK) ^ HALVES_FLIP).int().view(torch.float16)
        values = halves.view(-1, 2).float().sum(1)
    return values.to(device, torch.float16)


def trellis_states(tiles: Tensor) -> Tensor:
    """int32 [..., 8 * rate] -> int64 [..., 256]: the 16 ring bits that end at each value. Words read top bit first."""
    end = torch.arange(1, 257, device=tiles.device) * tiles.shape[-1] // 8
    word = (end - 1) // 32
    joined = (tiles.roll(1, -1).long() << 32) | (tiles.long() & 0xFFFFFFFF)
    return (joined[..., word] >> (32 * (word + 1) - end)) & 0xFFFF


def trellis_inner(weights: TrellisWeights, columns: slice) -> Tensor:
    """float16 [depth, columns]: the matrix between the two Hadamard transforms."""
    tiles = weights.tiles[:, columns.start // 16 : columns.stop // 16]
    values = codebook_values(weights.codebook, tiles.device)[trellis_states(tiles)]
    # From its top bit down, a value's index is: column % 8, row % 8 // 2, column // 8, row // 8, row % 2.
    return values.view(*tiles.shape[:2], 8, 4, 2, 2, 2).permute(0, 5, 3, 6, 1, 4, 2).reshape(weights.depth, -1)
