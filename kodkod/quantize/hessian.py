"""The second moments H of a matrix's inputs, and the error feedback that follows from them.

An error E [inputs, outputs] in the weights costs trace(E' H E). With H = L D L', rounding the last rows first and
adding their errors to the earlier ones, weighted by L, leaves each row's own rounding error weighted by D alone.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

ENOUGH_TOKENS = 4  # tokens for each input feature. With fewer, the damping rises in proportion

_DAMPING = 0.025  # of the mean diagonal


@dataclass(frozen=True)
class Moments:
    hessian: Tensor  # float32 [in_features, in_features], damped
    activity: Tensor  # [in_features], by which EXL2 orders the inputs


def damped(hessian: Tensor, tokens: int, name: str) -> Tensor:
    """Damps a Hessian in place. It is the mean over `tokens` tokens of the inputs of the matrix `name`."""
    if not (mean := hessian.diagonal().mean()).isfinite():
        raise FloatingPointError(f"the inputs of {name} are not finite")
    hessian.diagonal().add_(_DAMPING * max(ENOUGH_TOKENS * len(hessian) / tokens, 1) * (mean if mean else 1e-12))
    return hessian


def factor(hessian: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Block LDL, for rounding `block` rows at a time: L without its diagonal blocks [K, K], and D's diagonal [K]."""
    lower, failed = torch.linalg.cholesky_ex(hessian)
    for more in (1e-4, 1e-2, 1.0):  # float32 can lose the damping beside a huge input
        if failed:
            lower, failed = torch.linalg.cholesky_ex(hessian + torch.diag(more * hessian.diagonal()))
    if failed:
        raise FloatingPointError("the inputs of a matrix have no covariance")
    count = len(lower) // block
    corners = lower.reshape(count, block, count, block).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    feedback = torch.einsum("rnb,nbc->rnc", lower.reshape(-1, count, block), torch.linalg.inv(corners)).contiguous()
    feedback.view(count, block, count, block).diagonal(dim1=0, dim2=2).zero_()
    return feedback.flatten(1), corners.square().sum(2).flatten()
