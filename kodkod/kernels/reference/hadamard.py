"""The orthonormal Walsh-Hadamard transform, in Sylvester order. It is its own inverse."""

import functools
import math

import torch
from torch import Tensor


@functools.cache
def _matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    signs = torch.ones(1, 1, dtype=torch.float64)
    while len(signs) < size:
        signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
    return (signs / math.sqrt(size)).to(device, dtype)


def hadamard(x: Tensor, size: int) -> Tensor:
    """Transforms each run of `size` values along the last axis."""
    return (x.reshape(-1, size) @ _matrix(size, x.dtype, x.device)).view(x.shape)
