"""The library's products for a few rows on a GPU, always at one shape.

cuBLAS chooses its kernel, and so the order of its sums, by the number of rows. Fewer than `ALIKE_ROWS` are therefore
multiplied as that many, which reads the same weights. A spare row may hold anything, since rows never mix.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.ops.alike import ALIKE_ROWS


def with_spare_rows(rows: int, width: int, device: torch.device) -> Tensor:
    """An empty float16 [rows, width] that these products can take without a copy."""
    return torch.empty(max(rows, ALIKE_ROWS), width, dtype=torch.float16, device=device)[:rows]


def padded_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not 0 < len(x) < ALIKE_ROWS:
        return F.linear(x, weight, bias)
    return F.linear(_padded(x), weight, bias)[: len(x)]


def add_product(y: Tensor, x: Tensor, weight: Tensor) -> None:
    """Adds x times `weight` [out_features, in_features] to y. Whatever follows y's rows in its storage is spoiled."""
    if not 0 < len(x) < ALIKE_ROWS:
        torch.addmm(y, x, weight.T, out=y)
        return
    whole = _padded(y)
    torch.addmm(whole, _padded(x), weight.T, out=whole)
    if not _has_room(y):
        y.copy_(whole[: len(y)])


def _has_room(x: Tensor) -> bool:
    (pitch, step), width = x.stride(), x.shape[1]
    end = int(x.storage_offset()) + (ALIKE_ROWS - 1) * pitch + width
    return step == 1 and pitch >= width and end * x.element_size() <= x.untyped_storage().nbytes()


def _padded(x: Tensor) -> Tensor:
    if _has_room(x):
        return x.as_strided((ALIKE_ROWS, x.shape[1]), x.stride())
    whole = x.new_empty(ALIKE_ROWS, x.shape[1])
    whole[: len(x)] = x
    return whole
