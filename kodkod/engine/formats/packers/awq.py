"""AWQ's gemm version: 4-bit codes and zero points, both packed along the outputs."""

import torch
from torch import Tensor

from kodkod.engine.formats.cut import Features, index_of, listed
from kodkod.engine.formats.integers import Integers, integer_bytes, whole_runs
from kodkod.engine.formats.scales import group_inputs
from kodkod.engine.formats.stored import FLOATS, LayerTensors, WeightFormat
from kodkod.kernels.ops.blocks.weights import BlockWeights


def _check(layer: LayerTensors) -> int:
    layer.require("qweight", (torch.int32,), layer.in_features, layer.out_features // 8)
    layer.require("scales", FLOATS, None, layer.out_features)
    layer.require("qzeros", (torch.int32,), groups := layer.shape("scales")[0], layer.out_features // 8)
    if layer.in_features % 8 or layer.out_features % 8:
        raise layer.damaged("AWQ needs inputs and outputs in multiples of 8")
    return integer_bytes(layer, 4, group_inputs(layer, groups), "scales", zeros=True)


def _place(outputs: Tensor) -> Tensor:
    """Each output's nibble in its word, which holds the even ones and then the odd ones."""
    return outputs % 2 * 4 + outputs % 8 // 2


def _transpose_nibbles(words: Tensor) -> None:
    """In each eight rows of int32 [rows, columns], nibble i of row j trades places with nibble j of row i."""
    for rows, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = words.view(-1, 2, rows * words.shape[1]).unbind(1)
        difference = (upper >> 4 * rows).bitwise_xor_(lower).bitwise_and_(mask)
        lower ^= difference
        upper ^= difference.bitwise_left_shift_(4 * rows)


def _read(layer: LayerTensors, device: torch.device) -> BlockWeights:
    codes, zeros, scales = (layer.read(suffix, device) for suffix in AWQ.tensors)
    _transpose_nibbles(codes)

    def words(outputs: Features) -> Tensor:
        index = listed(outputs).to(device)
        columns = _place(index) * codes.shape[1] + index // 8
        return whole_runs(codes.view(-1, layer.out_features).index_select(1, columns), 4)

    def zero_points(outputs: Features) -> Tensor:
        index = listed(outputs).to(device)
        return (zeros[:, index // 8] >> 4 * _place(index) & 15).to(torch.uint8).t()

    group = group_inputs(layer, len(scales))
    return Integers(4, group, words, lambda outputs: scales[:, index_of(outputs)].t(), zero_points).read(layer, device)


AWQ: WeightFormat = WeightFormat(
    name="AWQ",
    tensors=("qweight", "qzeros", "scales"),
    matches=lambda layer: layer.shape("qweight")[:1] == (layer.in_features,),
    check=_check,
    read=_read,
    read_scratch=lambda layer: 2 * layer.stored_bytes(AWQ.tensors),
    fused=dict.fromkeys(("qweight", "qzeros", "scales"), "columns"),
)
