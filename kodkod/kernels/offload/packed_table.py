"""A table that stays quantized in system memory. A lookup fetches its rows' bytes, and decodes them on the device."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.errors import root_cause
from kodkod.kernels.checks.comparison import Tolerance, compare
from kodkod.kernels.offload.table import HostTable, PinnedTable, host_table
from kodkod.kernels.ops.blocks.weights import BlockWeights
from kodkod.kernels.ops.projection import Projection
from kodkod.kernels.reference.blocks import decode_fields
from kodkod.system.units import round_up

log = logging.getLogger(__name__)

_ALIGNMENT = 16  # of each field, in bytes
ROW_PADDING = 4 * _ALIGNMENT
"""An allowance for the bytes between a row's fields."""


@dataclass(frozen=True)
class PackedRows:
    """A matrix with all the fields of each output side by side."""

    rows: Tensor  # [outputs, bytes / 2] on the CPU. They are called float16, which a `HostTable` copies bit for bit
    first: BlockWeights  # its first output, on the CPU

    @classmethod
    def of(cls, parts: Iterable[BlockWeights], outputs: int) -> "PackedRows":
        """Joins matrices, from any device, whose inputs are in order, of which only one is held at a time."""
        packed, done = None, 0
        for part in parts:
            fields = [x.view(-1, part.columns).t().flatten().view(torch.uint8) for x in part.by_column.values()]
            fields = [field.view(part.columns, -1) for field in fields]
            rows = torch.cat([F.pad(field, (0, -field.shape[1] % _ALIGNMENT)) for field in fields], 1)
            if packed is None:
                first = {name: x[..., :1].cpu().clone() for name, x in part.by_column.items()}
                table = torch.empty(outputs, rows.shape[1] // 2, dtype=torch.float16)
                packed = cls(table, replace(part, order=part.order.cpu(), out_features=1, **first))  # type: ignore[arg-type]
            packed.rows.view(torch.uint8)[done : done + len(rows)] = rows.cpu()
            done += len(rows)
        assert packed is not None and done == outputs
        return packed


class PackedTable(HostTable):
    """Gives FP16 rows on a GPU, and float32 ones on a CPU."""

    def __init__(self, packed: PackedRows, device: torch.device, *, on_triton: bool) -> None:
        self._first, self._expands = packed.first, False
        self._orders: dict[torch.device, Tensor] = {}
        self._fetch: Callable[[Tensor], Tensor] = partial(packed.rows.index_select, 0)
        if device.type == "cpu":
            super().__init__([packed.rows])
            return
        self._fetch = table = host_table(packed.rows, device, on_triton=on_triton)
        super().__init__(table.pieces)
        if isinstance(table, PinnedTable):
            self._try_kernel(device)

    def __call__(self, ids: Tensor) -> Tensor:
        weights = self._matrix(self._fetch(ids))
        if not self._expands:
            rows = decode_fields(weights.fields())[:, : weights.in_features]
            return rows if ids.device.type == "cpu" else rows.half()
        from kodkod.kernels.gpu.portable.matmul import expand_blocks  # only now, as it imports Triton

        out = ids.new_empty((weights.in_features, len(ids)), dtype=torch.float16)
        expand_blocks(weights, out)
        return out.t().contiguous()

    def _matrix(self, rows: Tensor) -> BlockWeights:
        fields, start, device = {}, 0, rows.device
        for name, like in self._first.by_column.items():
            field = rows.view(torch.uint8)[:, start : start + like.nbytes].view(like.dtype)
            fields[name] = field.t() if like.dim() == 2 else field[:, 0]
            start += round_up(like.nbytes, _ALIGNMENT)
        if device not in self._orders:
            self._orders[device] = self._first.order.to(device)
        return replace(self._first, order=self._orders[device], out_features=len(rows), **fields)  # type: ignore[arg-type]

    def _try_kernel(self, device: torch.device) -> None:
        ids = torch.tensor([0, len(self) // 2, len(self) - 1], dtype=torch.int32, device=device)
        expected, self._expands = self(ids), True
        try:
            compare(self(ids), expected, Tolerance(if_finite=True))
        except Exception as error:  # torch, Triton and the driver each have their own kinds
            torch.cuda.synchronize(device)  # raises if the card did not survive
            self._expands = False
            log.warning(f"PyTorch decodes the embeddings, a little slower than their kernel: {root_cause(error)}.")


class HeadTable(HostTable):
    """The rows of a tied head that the CPU kernels hold, as float32."""

    def __init__(self, lookup: Callable[[Tensor], Tensor], tokens: int) -> None:
        super().__init__([])
        self._lookup, self._tokens = lookup, tokens

    @classmethod
    def of(cls, head: Projection, tokens: int) -> "HeadTable | None":
        from kodkod.kernels.cpu.matmul.projection import rows_of  # only now, as it imports numba

        return None if (lookup := rows_of(head)) is None else cls(lookup, tokens)

    def __len__(self) -> int:
        return self._tokens

    def __call__(self, ids: Tensor) -> Tensor:
        return self._lookup(ids.contiguous())
