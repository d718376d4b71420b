"""Lets a draft head guess with the noise that the sampler will draw with.

A head that has the model's odds then picks the model's token, where its likeliest one would often be wrong. A *die* is
four int32: the two salts of a position's noise, and the bits of a float32 temperature and of a floor below the best.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kodkod.engine.sampling.noise import gumbel, salts
from kodkod.engine.sampling.params import is_greedy
from kodkod.engine.sampling.stage import clamp
from kodkod.protocol.types import Sampling

_LEAST_ODDS = 1e-30


def dice_for(sampling: Sampling, positions: range) -> NDArray[np.int32]:
    """[positions, 4]: the dice for the tokens at these positions."""
    dice = np.zeros((len(positions), 4), dtype=np.int32)
    if not is_greedy(sampling):
        temperature = clamp(sampling.temperature)
        # Top-k and top-p would take a sort. A cut by the odds against the best token stands in for them.
        odds = max(sampling.min_p, (1 - sampling.top_p) / 2, 0.1 / sampling.top_k if sampling.top_k else _LEAST_ODDS)
        floor = math.log(odds) * (1 if sampling.temperature_last else temperature)
        dice[:, :2] = salts([(sampling.seed or 0, position) for position in positions])
        dice.view(np.float32)[:, 2:] = temperature, floor
    return dice


def pick(logits: Tensor, words: Tensor, dice: Tensor) -> Tensor:
    """The column, int64 [rows], to guess from each row of float32 `logits` [rows, columns]. A graph can capture it.

    `words`, int32 [columns] or [rows, columns], has `noise.token_words` at each column's id. `dice` is int32 [rows, 4].
    """
    temperature, floor = dice[:, 2:3].view(torch.float32), dice[:, 3:].view(torch.float32)
    scores = logits - logits.amax(dim=1, keepdim=True)
    return scores.masked_fill_(scores < floor, -math.inf).addcmul_(gumbel(words, dice), temperature).argmax(dim=1)
