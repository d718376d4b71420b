"""EXL2: groups of rows at 2 to 8 bits, in order of importance, with 4-bit scale codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from kodkod.checkpoint.reader import ALL, Index
from kodkod.engine.formats.cut import listed, padded_index
from kodkod.engine.formats.groups import deal_rows, read_nibbles, regular_sections
from kodkod.engine.formats.stored import LayerTensors, WeightFormat
from kodkod.kernels.ops.weights import GroupedWeights
from kodkod.system.units import round_up

ALIGNMENT = 32
"""The number of stored rows that fill whole words at any width, and the multiple that columns are padded to."""

WIDTHS = (2, 3, 4, 5, 6, 8)


def _check(layer: LayerTensors) -> int:
    columns, part = round_up(layer.out_features, ALIGNMENT), layer.part
    size = layer.require("q_weight", (torch.int32,), None, columns)
    size += layer.require("q_scale", (torch.int32,), None, columns // 8)
    size = size * round_up(len(part.outputs), ALIGNMENT) // columns
    groups = layer.shape("q_scale")[0]
    size += layer.require("q_scale_max", (torch.float16,), groups)
    size += layer.require("q_groups", (torch.int16,), 2 * groups)
    size += layer.require("q_invperm", (torch.int32, torch.int16), layer.in_features)
    return size * len(part.inputs) // layer.in_features + 2 * layer.require_bias(columns)


def _deal(layer: LayerTensors, counts: Sequence[int], rank: int) -> Tensor:
    """The inputs that a rank can hold, in stored order. Each count is a multiple of `ALIGNMENT`."""
    widths, sizes = list[int](), list[int]()
    for width, size in zip(*_groups(layer), strict=True):
        if sizes and sizes[-1] % ALIGNMENT:
            sizes[-1] += size
        else:
            widths.append(width)
            sizes.append(size)
    return _stored_rows(layer).argsort()[deal_rows(widths, sizes, counts, rank)]


def _read(layer: LayerTensors, device: torch.device) -> GroupedWeights:
    part, (widths, sizes) = layer.part, _groups(layer)
    words: Index = ALL
    groups, order = torch.arange(len(sizes)), _stored_rows(layer).argsort()
    if layer.cuts_inputs:
        groups, words, sizes = _keep(widths, sizes, _stored_rows(layer)[listed(part.inputs)])
        order = torch.arange(len(part.inputs))
    sections, sources = regular_sections([widths[group] for group in groups.tolist()], sizes)
    whole = part.outputs == range(layer.out_features)
    columns = slice(0, round_up(layer.out_features, ALIGNMENT)) if whole else padded_index(part.outputs, ALIGNMENT)
    return GroupedWeights(
        words=layer.read_part("q_weight", words, columns, device),
        sections=sections,
        order=order.to(device, torch.int32),
        nibbles=read_nibbles(layer, "q_scale", groups[sources], columns).to(device),
        # The quantizer chose its codes against this FP16 rounding, subnormals included.
        scales=(layer.read("q_scale_max")[groups[sources]] / 256).to(device),
        zero_offset=None,
        bias=layer.read_bias(device),
        in_features=len(part.inputs),
        out_features=len(part.outputs),
    )


def _keep(widths: list[int], sizes: list[int], rows: Tensor) -> tuple[Tensor, Index, list[int]]:
    """For stored `rows` in whole runs of 32: their groups, their rows of q_weight, and each group's row count."""
    group_of = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    assert torch.equal(rows, (rows[::ALIGNMENT, None] // ALIGNMENT * ALIGNMENT + torch.arange(ALIGNMENT)).flatten())
    bits = torch.tensor(widths)[group_of[::ALIGNMENT]]  # of each run, and so its words
    runs, offsets = rows[::ALIGNMENT] // ALIGNMENT, torch.arange(max(WIDTHS))
    words = ((bits.cumsum(0) - bits)[runs, None] + offsets)[offsets < bits[runs, None]]
    groups, counts = torch.unique_consecutive(group_of[rows], return_counts=True)
    return groups, words, counts.tolist()


def _stored_rows(layer: LayerTensors) -> Tensor:
    """The stored row of each input, as int64 [in_features]."""
    rows = layer.read("q_invperm")
    rows = rows.long() & 0xFFFF if rows.dtype == torch.int16 else rows.long()
    if not torch.equal(rows.sort().values, torch.arange(layer.in_features)):
        raise layer.damaged("its q_invperm is not a permutation")
    return rows


def _groups(layer: LayerTensors) -> tuple[list[int], list[int]]:
    """Each group's bit width and rows. The file gives the width and the first word."""
    table = (layer.read("q_groups").int() & 0xFFFF).tolist()
    widths, starts = table[::2], [*table[1::2], layer.shape("q_weight")[0]]
    bits = [32 * (end - start) for start, end in pairwise(starts)]
    if any(width not in WIDTHS or n <= 0 or n % (16 * width) for width, n in zip(widths, bits, strict=True)):
        raise layer.damaged("its q_groups is not a table of EXL2 groups")
    sizes = [n // width for width, n in zip(widths, bits, strict=True)]
    if starts[0] != 0 or sum(sizes) != layer.in_features:
        raise layer.damaged(f"its groups hold {sum(sizes)} inputs where {layer.in_features} are expected")
    if any(section.rows % ALIGNMENT for section in regular_sections(widths, sizes)[0]):
        raise layer.damaged("its q_groups changes the bit width inside a run of 32 rows")
    return widths, sizes


@dataclass(frozen=True)
class QuantGroup:
    """Consecutive stored rows (input features) that share a width, and a scale in each column."""

    rows: int
    bits: int


def stored_bits(group: QuantGroup, out_features: int) -> int:
    """The bits that a group takes in the five tensors."""
    columns = round_up(out_features, ALIGNMENT)
    return (group.rows * group.bits + 4) * columns + 32 * group.rows + 32 + 16


EXL2 = WeightFormat(
    name="EXL2",
    tensors=("q_weight", "q_scale", "q_scale_max", "q_groups", "q_invperm"),
    check=_check,
    read=_read,
    group_table="q_scale",
    input_unit=ALIGNMENT,
    permuted=lambda layer: True,
    deal=_deal,
)
