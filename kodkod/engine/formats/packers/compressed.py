"""compressed-tensors' integers: packed along the inputs at 2 to 8 bits, or a signed byte each."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kodkod.checkpoint.quantization import INTEGER_WIDTHS
from kodkod.engine.formats.blocks import as_words
from kodkod.engine.formats.cut import Features, index_of
from kodkod.engine.formats.groups import deal_inputs
from kodkod.engine.formats.integers import Integers, integer_bytes, is_act_order, stored_groups
from kodkod.engine.formats.scales import Tiled
from kodkod.engine.formats.stored import FLOATS, LayerTensors, WeightFormat
from kodkod.kernels.ops.bits import unpack_bytes
from kodkod.kernels.ops.blocks.weights import BlockWeights
from kodkod.system.units import ceil_div

_ZEROS, _GROUPS = "weight_zero_point", "weight_g_idx"


def _bits(layer: LayerTensors) -> int:
    if not layer.has("weight_packed"):
        layer.require("weight", (torch.int8,), layer.out_features, layer.in_features)
        return 8
    layer.require("weight_packed", (torch.int32,), layer.out_features, None)
    words = layer.shape("weight_packed")[1]
    for bits in INTEGER_WIDTHS:
        if ceil_div(layer.in_features * bits, 32) == words:
            return bits
    raise layer.damaged(
        f"its weight_packed has {words} words for {layer.in_features} inputs, which is no width of code"
    )


def _check(layer: LayerTensors) -> int:
    bits, scales = _bits(layer), Tiled.of(layer, "weight_scale", FLOATS)
    if layer.has(_ZEROS) and layer.dtype(_ZEROS) == torch.int32:
        layer.require(_ZEROS, (torch.int32,), ceil_div(layer.out_features * bits, 32), _group_count(layer))
    elif layer.has(_ZEROS) and Tiled.of(layer, _ZEROS, (torch.int8,)).group != scales.group:
        raise layer.damaged("its zero points and its scales have different groups")
    if layer.has(_GROUPS):
        layer.require(_GROUPS, (torch.int32, torch.int64), layer.in_features)
    return integer_bytes(layer, bits, scales.group, "weight_scale", zeros=layer.has(_ZEROS))


def _group_count(layer: LayerTensors) -> int:
    return ceil_div(layer.in_features, Tiled.of(layer, "weight_scale", FLOATS).group)


def _zeros(layer: LayerTensors, bits: int, device: torch.device) -> Callable[[Features], Tensor]:
    """Zero points are packed along the outputs, like codes with 2^(bits - 1) added. Older files have signed bytes."""
    if layer.dtype(_ZEROS) == torch.int8:
        table = Tiled.of(layer, _ZEROS, (torch.int8,))
        return lambda outputs: table.read(outputs, device).view(torch.uint8) + (1 << bits - 1)
    strings = layer.read(_ZEROS).t().flatten().view(torch.uint8).view(_group_count(layer), -1)
    zeros = unpack_bytes(strings, bits)
    return lambda outputs: zeros[:, index_of(outputs)].t().to(device)


def _read(layer: LayerTensors, device: torch.device) -> BlockWeights:
    bits, scales = _bits(layer), Tiled.of(layer, "weight_scale", FLOATS)
    groups = stored_groups(layer, _GROUPS, _group_count(layer))

    def words(outputs: Features) -> Tensor:
        suffix = "weight_packed" if layer.has("weight_packed") else "weight"
        strings = layer.read_part(suffix, index_of(outputs), device=device).view(torch.uint8)
        return as_words(strings ^ 0x80 if suffix == "weight" else strings, bits, layer.in_features)

    return Integers(
        bits=bits,
        groups=scales.group if groups is None else groups,
        words=words,
        scales=lambda outputs: scales.read(outputs, device),
        zeros=_zeros(layer, bits, device) if layer.has(_ZEROS) else None,
    ).read(layer, device)


def _deal(layer: LayerTensors, counts: Sequence[int], rank: int) -> Tensor:
    groups = stored_groups(layer, _GROUPS, _group_count(layer))
    assert groups is not None
    return deal_inputs(groups, counts, rank)


COMPRESSED = WeightFormat(
    name="compressed-tensors",
    tensors=("weight_packed", "weight_scale", _ZEROS, _GROUPS),
    check=_check,
    read=_read,
    by_rows=True,
    rate=_bits,
    fused={"weight_packed": "rows", "weight_scale": "tiles", _ZEROS: "rows", _GROUPS: "shared"},
    permuted=lambda layer: is_act_order(layer, _GROUPS),
    deal=_deal,
)
COMPRESSED_BYTES = replace(
    COMPRESSED,
    tensors=("weight", *COMPRESSED.tensors[1:]),
    matches=lambda layer: layer.dtype("weight") == torch.int8 and layer.has("weight_scale"),
)
