"""FP8 (E4M3), times a scale for each block, group, output or matrix. Activations are not rounded."""

import torch

from kodkod.engine.formats.blocks import as_words, block_bytes, of_words, read_blocks
from kodkod.engine.formats.cut import Features, index_of
from kodkod.engine.formats.integers import checked_group
from kodkod.engine.formats.scales import Tiled, in_regular_groups
from kodkod.engine.formats.stored import FLOATS, LayerTensors, WeightFormat
from kodkod.kernels.ops.blocks.schemes import SCHEMES, Scheme
from kodkod.kernels.ops.blocks.weights import BlockWeights

_SCALES = "weight_scale_inv", "weight_scale"  # both multiply, despite the name


def _scales(layer: LayerTensors) -> Tiled:
    suffix = next(filter(layer.has, _SCALES), _SCALES[0])
    return Tiled.of(layer, suffix, (*FLOATS, torch.uint8))  # bytes are exponents


def _scheme(layer: LayerTensors) -> Scheme:
    return SCHEMES["FP8"].in_groups(checked_group(layer, _scales(layer).group))


def _check(layer: LayerTensors) -> int:
    layer.require("weight", (torch.float8_e4m3fn,), layer.out_features, layer.in_features)
    layer.require_plain_inputs()
    return block_bytes(layer, _scheme(layer), factors=True)


def _read(layer: LayerTensors, device: torch.device) -> BlockWeights:
    table, scheme, inputs = _scales(layer), _scheme(layer), layer.in_features
    if layer.has("weight_zero_point") and layer.read("weight_zero_point").float().any():
        raise layer.refused("is FP8 with zero points")

    def read(outputs: Features) -> BlockWeights:
        codes = layer.read_part("weight", index_of(outputs), device=device).view(torch.uint8)
        if (codes | 0x80).max() == 0xFF:
            raise layer.damaged("its weight holds NaN")
        scales = table.read(outputs, device)
        if scales.dtype == torch.uint8:
            scales = (scales.int() << 23).view(torch.float32)
        return of_words(scheme, as_words(codes, 8, inputs), scales=in_regular_groups(scales, table.group, inputs))

    return read_blocks(layer, device, read)


FP8 = WeightFormat(
    name="FP8",
    tensors=("weight", *_SCALES),
    matches=lambda layer: layer.dtype("weight") == torch.float8_e4m3fn,
    check=_check,
    read=_read,
    by_rows=True,
    convertible=True,
    fused={"weight": "rows", "weight_zero_point": "rows", "weight_scale": "tiles", "weight_scale_inv": "tiles"},
)
