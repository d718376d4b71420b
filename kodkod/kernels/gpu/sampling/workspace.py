"""What the three launches hand to each other, and the integers in which they measure a token.

A token's *gap* is how far its score lies below the row's best, as the bits of that float32, which rise with it. Its
*mass* is its odds against the best token at the row's temperature, in fixed point.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.system.units import round_up

TILE, MOST_TILES, BINS = map(tl.constexpr, (2048, 256, 2048))
MOST_TOKENS = TILE.value * MOST_TILES.value
RULED_OUT = tl.constexpr(0x7F800000)
"""The gap of a masked token, which is infinity. Those of NaN are larger."""

_UNIT = tl.constexpr(2.0**43)  # the best token's mass. `MOST_TOKENS` of them fit an int64

# A row's state. Its bracket is the gaps from NEAR to FAR, and the two sums are of the tokens before it.
NEAR, FAR, COUNT_BEFORE, MASS_BEFORE, TOTAL_MASS, LISTED, WINNER, STATE_WORDS = map(tl.constexpr, range(8))


class Workspace(NamedTuple):
    """Each tensor has a row for each row of logits. The launches leave the histograms and tickets at zero, and the
    state's LISTED and WINNER."""

    scores: Tensor  # float32 [rows, whole tiles]
    listed: Tensor  # int32, as wide: the tokens in the bracket, in any order
    tile_best: Tensor  # float32 [rows, MOST_TILES]
    tile_sums: Tensor  # the same, of the logits
    bin_counts: Tensor  # int32 [rows, BINS]
    bin_masses: Tensor  # int64 [rows, BINS]
    state: Tensor  # int64 [rows, STATE_WORDS]
    tickets: Tensor  # int32 [rows]

    @classmethod
    def new(cls, rows: int, known: int, device: torch.device) -> "Workspace":
        def zeros(width: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(rows, width, dtype=dtype, device=device)

        width = round_up(known, TILE.value)
        return cls(
            scores=zeros(width, torch.float32),
            listed=zeros(width, torch.int32),
            tile_best=zeros(MOST_TILES.value, torch.float32),
            tile_sums=zeros(MOST_TILES.value, torch.float32),
            bin_counts=zeros(BINS.value, torch.int32),
            bin_masses=zeros(BINS.value, torch.int64),
            state=zeros(STATE_WORDS.value, torch.int64),
            tickets=zeros(1, torch.int32),
        )


@triton.jit
def own_row(tensor, width):
    return tensor + tl.program_id(1).to(tl.int64) * width


@triton.jit
def own_tokens():
    return tl.program_id(0) * TILE + tl.arange(0, TILE)


@triton.jit
def own_scores(work):
    return own_row(work.scores, tl.num_programs(0) * TILE)


@triton.jit
def of_tiles(tensor, tile, other):
    """This row's entries in `tile_best` or `tile_sums`, with `other` for the tiles that it lacks."""
    return tl.load(own_row(tensor, MOST_TILES) + tile, tile < tl.num_programs(0), other=other)


@triton.jit
def best_score(work):
    return tl.max(of_tiles(work.tile_best, tl.arange(0, MOST_TILES), -float("inf")), 0)


@triton.jit
def gap_of(score, best):
    return (best - score).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def mass_of(gap, temperature):
    odds = tl.exp(gap.to(tl.float32, bitcast=True) * (-1.0 / temperature))
    return tl.where(gap < RULED_OUT, odds * _UNIT, 0.0).to(tl.int64)


@triton.jit
def nucleus_mass(total, top_p):
    """The mass that top-p must reach. It is reckoned from the rest, which float32 holds well when that is small."""
    return tl.maximum(total - (total.to(tl.float32) * (1.0 - top_p)).to(tl.int64), 1)
