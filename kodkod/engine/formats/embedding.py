"""The embedding table: plain; in EXL3's row format, which is decoded once as it loads; or quantized like a matrix, in
which case it stays so, and a lookup decodes its rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.cut import Cut, index_of
from kodkod.engine.formats.registry import format_of
from kodkod.engine.formats.stored import FLOATS, LayerTensors, StoredLinear
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.offload.packed_table import ROW_PADDING, PackedRows, PackedTable
from kodkod.kernels.offload.table import HostTable, host_table
from kodkod.kernels.ops.bits import unpack
from kodkod.kernels.ops.blocks.weights import BlockWeights
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.weights import column_blocks
from kodkod.kernels.reference.dequantize import codebook_values
from kodkod.kernels.reference.hadamard import hadamard
from kodkod.system.units import ceil_div

_RECORD = 256  # values that share a scale, a ring of trellis bits and a Hadamard transform


@dataclass(frozen=True)
class StoredEmbedding:
    layer: LayerTensors  # seen as the head that it can be tied to: hidden size in, vocabulary out
    _on_host: WeakValueDictionary[bool, HostTable] = field(default_factory=WeakValueDictionary, compare=False)

    @cached_property
    def packed(self) -> StoredLinear | None:
        """The table as a matrix, if it stays quantized."""
        format = format_of(self.layer)
        return StoredLinear(format, self.layer, format.check(self.layer)) if format and format.by_rows else None

    @property
    def dtype(self) -> torch.dtype:
        return self.layer.dtype("weight") if self.layer.has("weight") and self.packed is None else torch.float16

    def nbytes(self, costs: Costs) -> int:
        if self.packed is not None:
            return self.packed.packed_bytes + ROW_PADDING * len(self.layer.part.outputs)
        return self.layer.in_features * len(self.layer.part.outputs) * costs.plain_item(self.dtype.itemsize)

    def load(self, kernels: Kernels) -> Tensor:
        """Reads a table that is not `packed`, as [tokens, hidden], for the tokens of this rank's shard."""
        assert self.packed is None
        return self._read(kernels, kernels.device).to(kernels.plain_dtype(self.dtype)).to(kernels.device)

    def load_for_lookup(self, kernels: Kernels) -> Tensor | HostTable:
        """Reads a table that no head shares. A step needs few of its rows, so a GPU leaves it in system memory,
        where one copy serves all cards."""
        if not kernels.costs.on_gpu:
            return self.load(kernels) if self.packed is None else self._host_table(kernels)
        if (table := self._on_host.get(kernels.costs.fused)) is None:
            table = self._on_host[kernels.costs.fused] = self._host_table(kernels)
        return table

    def look_up_sample(self, kernels: Kernels) -> None:
        """Looks a token up in a table of the first one alone, which launches the kernels that the whole table needs."""
        first = replace(self.layer, cut=Cut(range(self.layer.in_features), range(1)))
        StoredEmbedding(first)._host_table(kernels)(torch.zeros(1, dtype=torch.int32, device=kernels.device))

    def _host_table(self, kernels: Kernels) -> HostTable:
        device, on_triton = kernels.device, kernels.costs.fused
        if self.packed is None:
            return host_table(self._read(kernels, torch.device("cpu")), device, on_triton=on_triton)
        rows = PackedRows.of(self._parts(self.packed, device), len(self.layer.part.outputs))
        return PackedTable(rows, device, on_triton=on_triton)

    def _parts(self, matrix: StoredLinear, device: torch.device) -> Iterator[BlockWeights]:
        """Runs of the table's rows. A GPU repacks them, since a core would take seconds for a large vocabulary."""
        hidden, tokens = self.layer.in_features, self.layer.part.outputs
        assert isinstance(tokens, range)
        for rows in column_blocks(hidden, len(tokens)):
            part = matrix.cut(Cut(range(hidden), tokens[rows])).read(device)
            assert isinstance(part, BlockWeights)
            yield part

    def _read(self, kernels: Kernels, home: torch.device) -> Tensor:
        """A plain table as it is stored, on the host. One in EXL3 is decoded by the `kernels`' device, into `home`."""
        tokens, dtype = self.layer.part.outputs, kernels.plain_dtype(self.dtype)
        hidden, vocab_size = self.layer.in_features, len(tokens)
        if self.layer.has("weight"):
            return self.layer.read_part("weight", index_of(tokens))
        records, signs = self.layer.read_part("trellis", index_of(tokens)), self.layer.read("signs", kernels.device)
        table = torch.empty(vocab_size, hidden, dtype=dtype, device=home)
        for rows in column_blocks(hidden, vocab_size):
            table[rows] = _decode(records[rows].to(kernels.device), signs)[:, :hidden].to(home, dtype)
        return table


def find_embedding(checkpoint: Checkpoint, name: str, vocab_size: int, hidden: int) -> StoredEmbedding:
    layer = LayerTensors(checkpoint, name, hidden, vocab_size)
    if (embedding := StoredEmbedding(layer)).packed is not None:
        if embedding.packed.permuted:
            raise layer.refused("is an embedding in act-order")
        return embedding
    if layer.has("weight") or not layer.has("trellis"):
        layer.require("weight", FLOATS, vocab_size, hidden)
        return StoredEmbedding(layer)
    groups = ceil_div(hidden, _RECORD)
    layer.require("signs", FLOATS, groups, _RECORD)
    layer.require("trellis", (torch.int16,), vocab_size, None)
    if layer.shape("trellis")[1] not in [groups * (1 + 16 * rate) for rate in range(1, 9)]:
        raise layer.damaged("its rows are not whole EXL3 records")
    return StoredEmbedding(layer)


def _decode(rows: Tensor, signs: Tensor) -> Tensor:
    """Decodes records of an FP16 scale and 256 symbols. A state is a symbol below its predecessors, cyclically."""
    records = rows.view(len(rows), len(signs), -1)
    rate = records.shape[-1] // 16
    symbols = unpack(records[..., 1:].flatten().clone().view(torch.int32), rate, dim=0).view(len(rows), -1, _RECORD)
    states = torch.zeros_like(symbols)
    for age in range(ceil_div(16, rate)):
        states |= symbols.roll(age, -1) << (age * rate)
    values = codebook_values("mul1", rows.device)[states & 0xFFFF].float() * records[..., :1].view(torch.float16)
    return (hadamard(values, _RECORD) * signs).flatten(1)
