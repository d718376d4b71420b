"""A table that stays in system memory, though its rows are wanted on a GPU, which alone may know their ids.

Pinned, a kernel reads it, so a graph holds the whole lookup. Otherwise the host fetches the ids and uploads the rows,
which cuts a graph in two and waits for the step before.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from kodkod.errors import root_cause
from kodkod.kernels.checks.comparison import Tolerance, compare
from kodkod.kernels.ops.recording.graph_break import on_host

log = logging.getLogger(__name__)

_PIECES = 4  # the most that the kernel takes


class HostTable(ABC):
    """FP16 [rows, width], in `pieces` of whole rows. Any GPU can read it."""

    def __init__(self, pieces: Sequence[Tensor]) -> None:
        self.pieces = tuple(pieces)

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    @abstractmethod
    def __call__(self, ids: Tensor) -> Tensor:
        """The rows [T, width] of the integer `ids` [T], on their device."""


class PinnedTable(HostTable):
    def __init__(self, table: Tensor) -> None:
        sizes = piece_rows(len(table), 2 * table.shape[1])
        pieces = [torch.empty(size, table.shape[1], dtype=torch.float16, pin_memory=True) for size in sizes]
        super().__init__([piece.copy_(part) for piece, part in zip(pieces, torch.split(table, sizes), strict=True)])

    def __call__(self, ids: Tensor) -> Tensor:
        from kodkod.kernels.gpu.portable.table_rows import read_rows  # only now, as it imports Triton

        out = ids.new_empty((len(ids), self.pieces[0].shape[1]), dtype=torch.float16)
        read_rows(out, ids, self.pieces)
        return out

    def check(self, device: torch.device) -> None:
        """Raises unless `device` reads each piece's first and last row as the host does."""
        ends = accumulate(map(len, self.pieces))
        ids = [row for piece, end in zip(self.pieces, ends, strict=True) for row in (end - len(piece), end - 1)]
        expected = torch.cat([piece[[0, -1]] for piece in self.pieces])
        got = self(torch.tensor(ids, dtype=torch.int32, device=device)).cpu()
        compare(got.nan_to_num(), expected.nan_to_num(), Tolerance())


class PageableTable(HostTable):
    def __init__(self, table: Tensor) -> None:
        super().__init__([table.half()])

    def __call__(self, ids: Tensor) -> Tensor:
        (table,) = self.pieces
        out = ids.new_zeros((len(ids), table.shape[1]), dtype=torch.float16)  # so that no graph before it is empty

        def fetch() -> None:
            out.copy_(table.index_select(0, ids.cpu()))

        on_host(fetch)
        return out


def host_table(table: Tensor, device: torch.device, *, on_triton: bool) -> HostTable:
    """The host's `table` [rows, width], in the fastest form that works on `device`."""
    if on_triton:
        try:
            pinned = PinnedTable(table)
            pinned.check(device)
        except Exception as error:  # torch, Triton and the driver each have their own kinds
            torch.cuda.synchronize(device)  # raises if the card did not survive
            log.warning(
                f"The embedding table cannot be read from pinned memory: {root_cause(error)}. "
                "The host will look tokens up, which makes each step a little slower."
            )
        else:
            return pinned
        getattr(torch._C, "_host_emptyCache", lambda: None)()  # or torch would keep what it did pin
    return PageableTable(table)


def piece_rows(rows: int, row_bytes: int) -> list[int]:
    """The rows of each piece. Torch rounds pinned memory up to a power of two, so all but the last just fill one."""
    sizes: list[int] = []
    while left := rows - sum(sizes):
        filling = (1 << (left * row_bytes).bit_length() - 1) // row_bytes
        sizes.append(filling if filling and len(sizes) < _PIECES - 1 else left)
    return sizes
