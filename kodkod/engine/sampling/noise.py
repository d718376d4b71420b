"""Gumbel noise that is a function of (seed, position, token id) and has no state.

The token with the highest score plus noise is an exact draw from the softmax of the scores. Unlike a walk along the
cumulative distribution, the draw only changes under rounding error when the two leaders all but tie.
`kernels/gpu/sampling/draw.py` computes the same noise.
"""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kodkod.engine.devices.copies import upload

_KEY = struct.Struct("<QQ")
_BELOW_ONE = (1 - 2**-20) / 2**31
"""Scales the magnitude of an int32 into (0, 1), with room for float32's rounding."""


def chance(seed: int, position: int) -> float:
    """A uniform number in [0, 1), independent of the noise for the same seed and position."""
    digest = hashlib.blake2b(_KEY.pack(seed % 2**64, position), digest_size=4, person=b"chance").digest()
    return int.from_bytes(digest, "little") / 2**32


def salts(keys: Sequence[tuple[int, int]]) -> NDArray[np.int32]:
    """[rows, 2]: for each row's (seed, position), what to xor each token's word with, and what to multiply that by."""
    digests = bytearray().join(
        hashlib.blake2b(_KEY.pack(seed % 2**64, position), digest_size=8).digest() for seed, position in keys
    )
    pairs = np.frombuffer(digests, dtype=np.int32).reshape(-1, 2)
    pairs[:, 1] |= 1  # an odd multiplier permutes the int32s
    return pairs


def token_words(vocabulary: int, device: torch.device) -> Tensor:
    """int32 [vocabulary]: a word for each token id. Each round is invertible, so no two are the same."""
    words = np.arange(1, vocabulary + 1, dtype=np.uint32)
    for _ in range(3):
        words *= np.uint32(0x9E3779B1)
        words ^= words >> np.uint32(15)
    return torch.from_numpy(words.view(np.int32)).to(device)


def gumbel(words: Tensor, pairs: Tensor) -> Tensor:
    """Finite noise, float32 [rows, tokens], from the tokens' `words` and int32 rows that begin with their `salts`."""
    mixed = (words ^ pairs[:, :1]).mul_(pairs[:, 1:2])
    # Small values of this uniform variable win, and float32 is finest there: rare tokens get their true share.
    negated_uniform = mixed.float().abs_().add_(0.5).mul_(-_BELOW_ONE)
    return negated_uniform.log1p_().neg_().log_().neg_()


class Noise:
    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self._words = token_words(vocabulary, device)

    def draw(self, keys: Sequence[tuple[int, int]]) -> Tensor:
        """Finite noise, float32 [rows, vocabulary], for each row's (seed, position)."""
        return gumbel(self._words, upload(salts(keys), torch.int32, self._words.device))
