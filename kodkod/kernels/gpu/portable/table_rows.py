"""Reading rows of a table in pinned system memory, across the bus and without the host."""

from collections.abc import Sequence
from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.runtime.launch import launch

_BLOCK = 1024


@triton.jit(do_not_specialize_on_alignment=["ids"], do_not_specialize=["end_a", "end_b", "end_c", "end_d"])
def table_rows(out, ids, a, b, c, d, end_a, end_b, end_c, end_d, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    wanted = tl.load(ids + row).to(tl.int64)
    values = tl.zeros((BLOCK,), out.dtype.element_ty)
    values = _from_piece(values, a, wanted, 0, end_a, width, columns, inside)
    values = _from_piece(values, b, wanted, end_a, end_b, width, columns, inside)
    values = _from_piece(values, c, wanted, end_b, end_c, width, columns, inside)
    values = _from_piece(values, d, wanted, end_c, end_d, width, columns, inside)
    tl.store(out + row * width + columns, values, inside)


@triton.jit
def _from_piece(others, piece, wanted, start, end, width, columns, inside):
    return tl.load(piece + (wanted - start) * width + columns, inside & (wanted >= start) & (wanted < end), others)


def read_rows(out: Tensor, ids: Tensor, pieces: Sequence[Tensor]) -> None:
    """Fills `out` [T, width] with the rows `ids` [T] of a table that is cut into up to four `pieces` [rows, width]."""
    ends, absent, width = list(accumulate(map(len, pieces))), 4 - len(pieces), out.shape[1]
    table = *pieces, *[pieces[-1]] * absent, *ends, *[ends[-1]] * absent
    launch(table_rows, (len(ids), triton.cdiv(width, _BLOCK)), out, ids.contiguous(), *table, width, _BLOCK)
