"""GPTQ, as AutoGPTQ, GPTQModel and AutoRound write it: codes packed along the inputs, and a scale and a zero point for
each group, whose inputs may lie anywhere. Models that have only 4 bits share EXL2's kernels."""

import functools
import logging
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from kodkod.checkpoint.quantization import INTEGER_WIDTHS
from kodkod.checkpoint.reader import ALL
from kodkod.engine.formats.cut import index_of, listed, padded_index
from kodkod.engine.formats.groups import deal_inputs, read_nibbles, regular_sections, sort_rows
from kodkod.engine.formats.integers import Integers, integer_bytes, is_act_order, stored_groups, whole_runs
from kodkod.engine.formats.scales import group_inputs
from kodkod.engine.formats.stored import FLOATS, LayerTensors, WeightFormat
from kodkod.kernels.ops.bits import pack, unpack, unpack_bytes
from kodkod.kernels.ops.blocks.weights import BlockWeights
from kodkod.kernels.ops.weights import GroupedWeights, column_blocks

logger = logging.getLogger(__name__)

# What GPTQModel subtracts from each three words of 3-bit zero points to write v1. It is not 1 from each of them.
_THREE_BIT_OFFSETS = (0x24924924, 0x92492492 - (1 << 32), 0x49249249)


def _bits(layer: LayerTensors) -> int:
    """The width that the number of words shows, or 4 if it shows none."""
    rows = layer.shape("qweight")[:1]
    return next((bits for bits in INTEGER_WIDTHS if rows == (layer.in_features * bits / 32,)), 4)


def _require(layer: LayerTensors) -> int:
    """Checks the headers, and returns the size of the codes, scales and zero points."""
    bits, inputs, outputs = _bits(layer), layer.in_features, layer.out_features
    size = layer.require("qweight", (torch.int32,), inputs * bits // 32, outputs)
    size += layer.require("scales", FLOATS, None, outputs)
    size += layer.require("qzeros", (torch.int32,), layer.shape("scales")[0], outputs * bits // 32)
    if inputs * bits % 32 or outputs * bits % 32 or not layer.shape("scales")[0]:
        raise layer.damaged("GPTQ needs at least one group, and inputs and outputs that fill whole words")
    if layer.has("g_idx"):
        layer.require("g_idx", (torch.int32, torch.int64), inputs)
    return size


def _check(layer: LayerTensors) -> int:
    inputs, outputs = len(layer.part.inputs), len(layer.part.outputs)
    size = _require(layer) * inputs * outputs // (layer.in_features * layer.out_features)
    return size + 4 * inputs + 2 * layer.require_bias(layer.out_features)


def _check_any_width(layer: LayerTensors) -> int:
    _require(layer)
    group, symmetric = group_inputs(layer, layer.shape("scales")[0]), layer.checkpoint.quantization.symmetric
    return integer_bytes(layer, _bits(layer), group, "scales", zeros=not symmetric)


def _read_any_width(layer: LayerTensors, device: torch.device) -> BlockWeights:
    bits, words, scales = _bits(layer), layer.read("qweight", device), layer.read("scales", device)
    zeros, groups = _zero_points(layer, bits).to(device), stored_groups(layer, "g_idx", len(scales))
    centred = layer.checkpoint.quantization.symmetric and bool((zeros == 1 << bits - 1).all())
    group = group_inputs(layer, len(scales))
    return Integers(
        bits=bits,
        groups=group if groups is None or torch.equal(groups, torch.arange(len(groups)) // group) else groups,
        words=lambda outputs: whole_runs(words[:, index_of(outputs)], bits),
        scales=lambda outputs: scales[:, index_of(outputs)].t(),
        zeros=None if centred else lambda outputs: zeros[:, index_of(outputs)].t(),
    ).read(layer, device)


def _zero_points(layer: LayerTensors, bits: int) -> Tensor:
    """uint8 [groups, outputs]. GPTQModel writes v1 by subtracting from whole words, so a zero point of 0 borrows from
    its neighbour, and only adding to whole words undoes that."""

    def unpacked(words: Tensor) -> Tensor:
        return unpack_bytes(words.view(torch.uint8), bits)

    words = layer.read("qzeros")
    if not _zero_offset(layer, words, bits):
        return unpacked(words)
    if 32 % bits == 0:
        return unpacked(words + 0xFFFFFFFF // ((1 << bits) - 1))
    usual = unpacked(words) + 1 & (1 << bits) - 1
    if bits != 3:
        return usual
    other = unpacked(words + torch.tensor(_THREE_BIT_OFFSETS).int().repeat(words.shape[1] // 3))
    if not (layer.checkpoint.quantization.by_gptqmodel or (other == 4).all()):
        return usual
    # True zero points gather in the middle of the codes, and those of the wrong reading do not.
    return min(usual, other, key=lambda zeros: float((zeros - 3.5).abs().sum()))


def _read(layer: LayerTensors, device: torch.device) -> GroupedWeights:
    inputs, outputs = listed(layer.part.inputs), layer.part.outputs
    order, groups, sizes = sort_rows(_group_of_each_input(layer)[inputs])
    sections, sources = regular_sections([4] * len(sizes), sizes)
    columns = padded_index(outputs, 8)
    zeros = read_nibbles(layer, "qzeros", groups[sources], columns)
    kept = torch.unique(inputs // 8)  # the rows of words that hold any of the inputs
    words = layer.read_part("qweight", kept if layer.cuts_inputs else ALL, columns, device)
    places = torch.searchsorted(kept, inputs // 8) * 8 + inputs % 8
    scales = layer.read_part("scales", groups if layer.cuts_inputs else ALL, columns)
    return GroupedWeights(
        words=_reorder(words, places[order].to(device, torch.int32)),
        sections=sections,
        order=order.to(device),
        nibbles=zeros.to(device),
        scales=scales[sources if layer.cuts_inputs else groups[sources]].to(device, torch.float16),
        zero_offset=_zero_offset(layer, zeros, 4),
        bias=layer.read_bias(device),
        in_features=len(inputs),
        out_features=len(outputs),
    )


def _zero_offset(layer: LayerTensors, words: Tensor, bits: int) -> int:
    """What to add to the stored zero points, which GPTQ v1 stores one too low. A symmetric model's are all in the
    middle of the codes, so they show its version whatever its label says."""
    settings = layer.checkpoint.quantization
    offset = 0 if settings.layout == "gptq_v2" else 1
    other_middle = (1 << bits - 1) - (1 - offset)
    if not settings.asymmetric and bool((unpack_bytes(words.view(torch.uint8), bits) == other_middle).all()):
        _warn_mislabelled(layer.checkpoint.folder, offset)
        return 1 - offset
    return offset


@functools.cache  # once for a model, not for each of its layers
def _warn_mislabelled(folder: Path, labelled_offset: int) -> None:
    labelled, stored = ("gptq", "gptq_v2") if labelled_offset else ("gptq_v2", "gptq")
    logger.warning(
        f"{folder} is labelled {labelled}, but its zero points are those of a symmetric model with "
        f'"checkpoint_format": "{stored}", so it is read as that.'
    )


def _group_of_each_input(layer: LayerTensors) -> Tensor:
    groups = layer.shape("scales")[0]
    index = stored_groups(layer, "g_idx", groups)
    return torch.arange(layer.in_features) // group_inputs(layer, groups) if index is None else index


def _reorder(words: Tensor, order: Tensor) -> Tensor:
    if torch.equal(order, torch.arange(8 * len(words), dtype=torch.int32, device=order.device)):
        return words
    reordered = words.new_empty(len(order) // 8, words.shape[1])
    for columns in column_blocks(8 * len(words), words.shape[1]):
        reordered[:, columns] = pack(unpack(words[:, columns], 4, dim=0)[order].T, 4).T
    return reordered


GPTQ = WeightFormat(
    name="GPTQ",
    tensors=("qweight", "qzeros", "scales", "g_idx"),
    matches=lambda layer: _bits(layer) == 4 and not layer.checkpoint.quantization.mixes_widths,
    check=_check,
    read=_read,
    # After act-order, a rank reads words that also hold other ranks' inputs.
    read_scratch=lambda layer: layer.in_features * len(layer.part.outputs) // 2,
    group_table="scales",
    fused={"qweight": "columns", "scales": "columns", "qzeros": "columns", "g_idx": "shared"},
    permuted=lambda layer: is_act_order(layer, "g_idx"),
    deal=lambda layer, counts, rank: deal_inputs(_group_of_each_input(layer), counts, rank),
)
GPTQ_ANY_WIDTH = replace(
    GPTQ,
    matches=lambda layer: True,
    check=_check_any_width,
    read=_read_any_width,
    read_scratch=lambda layer: layer.stored_bytes(GPTQ.tensors) + layer.shape("scales")[0] * layer.out_features,
    group_table=None,
    rate=_bits,
)
