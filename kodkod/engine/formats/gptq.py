"""4-bit GPTQ: an FP16 scale and a zero point for each group, with the groups in any order along the inputs."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kodkod.checkpoint.folder import gptq_layout
from kodkod.checkpoint.reader import ALL, Checkpoint
from kodkod.engine.formats.cut import listed, padded_index
from kodkod.engine.formats.groups import deal_rows, read_nibbles, regular_sections
from kodkod.engine.formats.stored import FLOATS, LayerTensors, WeightFormat
from kodkod.errors import KodkodError
from kodkod.kernels.ops.bits import pack, unpack
from kodkod.kernels.ops.weights import GroupedWeights, column_blocks
from kodkod.system.files import read_optional_json
from kodkod.system.units import ceil_div

logger = logging.getLogger(__name__)


def _check(layer: LayerTensors) -> int:
    _refuse_lookalikes(layer)
    size = layer.require("qweight", (torch.int32,), layer.in_features // 8, layer.out_features)
    size += layer.require("scales", FLOATS, None, layer.out_features)
    size += layer.require("qzeros", (torch.int32,), layer.shape("scales")[0], layer.out_features // 8)
    if layer.in_features % 8 or layer.out_features % 8 or not layer.shape("scales")[0]:
        raise layer.damaged("GPTQ needs at least one group, and inputs and outputs in multiples of 8")
    if layer.has("g_idx"):
        layer.require("g_idx", (torch.int32, torch.int64), layer.in_features)
    inputs, outputs = len(layer.part.inputs), len(layer.part.outputs)
    size = size * inputs * outputs // (layer.in_features * layer.out_features)
    return size + 4 * inputs + 2 * layer.require_bias(layer.out_features)


def _is_permuted(layer: LayerTensors) -> bool:
    """Whether a group's inputs lie apart, as after act-order."""
    if not layer.checkpoint.readable:
        return bool(_embedded(layer.checkpoint).get("desc_act"))
    return layer.has("g_idx") and bool((layer.read("g_idx").diff() < 0).any())


def _deal(layer: LayerTensors, counts: Sequence[int], rank: int) -> Tensor:
    """The inputs that a rank can hold without sharing groups with another."""
    ranked, inputs = _group_of_each_input(layer, None).sort(stable=True)
    sizes = torch.unique_consecutive(ranked, return_counts=True)[1].tolist()
    return inputs[deal_rows([4] * len(sizes), sizes, counts, rank)]


def _refuse_lookalikes(layer: LayerTensors) -> None:
    shape, folder = layer.shape("qweight"), layer.checkpoint.folder
    advice = "Download an EXL3, EXL2 or 4-bit GPTQ version of the model instead."
    if shape == (layer.in_features, layer.out_features // 8):
        raise KodkodError(f"{folder} holds an AWQ model, which kodkod does not load. {advice}")
    for bits in (2, 3, 8):
        if shape == (layer.in_features * bits // 32, layer.out_features):
            raise KodkodError(f"{folder} holds {bits}-bit GPTQ, and kodkod loads only 4-bit GPTQ. {advice}")


def _embedded(checkpoint: Checkpoint) -> dict[str, Any]:
    settings = checkpoint.config.get("quantization_config") or {}
    if not isinstance(settings, dict):
        raise KodkodError(
            f"quantization_config in {checkpoint.folder / 'config.json'} is no object. Download it again."
        )
    return settings


def _read(layer: LayerTensors, device: torch.device) -> GroupedWeights:
    # The quantizer's settings come from config.json and, where that is silent, from quantize_config.json.
    settings = read_optional_json(layer.checkpoint.folder / "quantize_config.json") | _embedded(layer.checkpoint)
    inputs, outputs = listed(layer.part.inputs), layer.part.outputs
    order, groups, sizes = _sort_rows(_group_of_each_input(layer, settings.get("group_size"))[inputs])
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
        zero_offset=_zero_offset(layer.checkpoint.folder, settings, zeros),
        bias=layer.read_bias(device),
        in_features=len(inputs),
        out_features=len(outputs),
    )


def _zero_offset(folder: Path, settings: dict[str, Any], zeros: Tensor) -> int:
    """What to add to the stored zero points, which GPTQ v1 stores one too low. A symmetric model's are all 8, so they
    show its version whatever its label says."""
    offset = 0 if gptq_layout(settings) == "gptq_v2" else 1
    if settings.get("sym") is not False and bool((zeros.view(torch.uint8) == (0x88 if offset else 0x77)).all()):
        _warn_mislabelled(folder, offset)
        return 1 - offset
    return offset


@functools.cache  # once for a model, not for each of its layers
def _warn_mislabelled(folder: Path, labelled_offset: int) -> None:
    labelled, stored = ("gptq", "gptq_v2") if labelled_offset else ("gptq_v2", "gptq")
    logger.warning(
        f"{folder} is labelled {labelled}, but its zero points are those of a symmetric model with "
        f'"checkpoint_format": "{stored}", so it is read as that.'
    )


def _group_of_each_input(layer: LayerTensors, group_size: object) -> Tensor:
    inputs, groups = layer.in_features, layer.shape("scales")[0]
    if layer.has("g_idx") and (index := layer.read("g_idx").long()).any():
        if index.min() < 0 or index.max() >= groups:
            raise layer.damaged("its g_idx names groups that it does not have")
        return index
    if not (isinstance(group_size, int) and group_size > 0 and ceil_div(inputs, group_size) == groups):
        group_size = 1 << (ceil_div(inputs, groups) - 1).bit_length()
    return torch.arange(inputs) // group_size


def _sort_rows(group_of: Tensor) -> tuple[Tensor, Tensor, list[int]]:
    """Brings each group's inputs together, padded to 16 rows and the whole to 32. Returns the input in each stored
    row (-1 for padding), the groups that have any, and their rows."""
    ranked, inputs = group_of.sort(stable=True)
    groups, counts = torch.unique_consecutive(ranked, return_counts=True)
    sizes = (counts + 15) // 16 * 16
    sizes[-1] += sizes.sum() % 32
    padding_before = (sizes - counts).cumsum(0) - (sizes - counts)
    order = torch.full((int(sizes.sum()),), -1, dtype=torch.int32)
    order[torch.arange(len(inputs)) + padding_before.repeat_interleave(counts)] = inputs.int()
    return order, groups, sizes.tolist()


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
    check=_check,
    read=_read,
    # After act-order, a rank reads words that also hold other ranks' inputs.
    read_scratch=lambda layer: layer.in_features * len(layer.part.outputs) // 2,
    group_table="scales",
    fused_columns={"qweight": 1, "scales": 1, "qzeros": 8},
    fused_inputs=("g_idx",),
    permuted=_is_permuted,
    deal=_deal,
)
