"""Unquantized matrices. FP16 matches any `weight`, so its check refuses those that hold no floats."""

from dataclasses import replace

import torch

from kodkod.engine.formats.stored import FLOATS, LayerTensors, WeightFormat
from kodkod.kernels.ops.weights import HADAMARD_BLOCK
from kodkod.system.units import round_up


def _check(layer: LayerTensors) -> int:
    shape = (layer.out_features, layer.in_features)
    padded = (round_up(shape[0], HADAMARD_BLOCK), round_up(shape[1], HADAMARD_BLOCK))
    if layer.shape("weight") == padded:  # EXL3's converter pads even the layers that it leaves at 16 bits
        shape = padded
    layer.require("weight", FLOATS, *shape)
    layer.require_bias(shape[0])
    return 0


FP16 = WeightFormat(name="FP16", tensors=("weight",), check=_check, read=None)
BF16 = replace(FP16, name="BF16", matches=lambda layer: layer.dtype("weight") == torch.bfloat16)
FP32 = replace(FP16, name="FP32", matches=lambda layer: layer.dtype("weight") == torch.float32)
