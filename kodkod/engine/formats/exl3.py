"""EXL3: trellis-coded tiles between two Hadamard transforms."""

import torch
from torch import Tensor

from kodkod.engine.formats.cut import Features
from kodkod.engine.formats.stored import FLOATS, LayerTensors, StoredQuantized, round_up
from kodkod.errors import KodkodError
from kodkod.kernels.ops.weights import HADAMARD_BLOCK, MULTIPLIERS, Codebook, TrellisWeights

_MARKED: tuple[Codebook, ...] = ("mcg", "mul1")
_RATES = (1, 2, 3, 4, 5, 6, 7, 8)
_HALF_RATES = (1.5, 2.5, 3.5)  # with mul1 only


def find(layer: LayerTensors) -> StoredQuantized:
    depth, columns = round_up(layer.in_features, HADAMARD_BLOCK), round_up(layer.out_features, HADAMARD_BLOCK)
    layer.require("trellis", (torch.int16,), depth // 16, columns // 16, None)
    for signs, channels in (("su", depth), ("sv", columns)):
        if layer.has(signs) and not layer.has(signs + "h"):
            layer.require(signs, (torch.int16,), channels // 16)
        else:
            layer.require(signs + "h", FLOATS, channels)
    biases = layer.require_bias(columns)
    codebook, rate = _codebook(layer), layer.shape("trellis")[2] / 16
    if rate not in _RATES + (_HALF_RATES if codebook == "mul1" else ()):
        raise layer.damaged(f"EXL3 has no rate of {rate:g} bits with the {codebook} codebook")
    (inputs, input_margin), (outputs, output_margin) = _blocks(layer.part.inputs), _blocks(layer.part.outputs)
    size = int(len(inputs) * len(outputs) * rate / 8) + 2 * (len(inputs) + len(outputs) + biases)
    return StoredQuantized(
        "EXL3", layer, size, lambda device: _read(layer, codebook, device), (input_margin, output_margin)
    )


def _blocks(features: Features) -> tuple[range, int]:
    """The whole Hadamard blocks that hold these features, and how many others come first in them."""
    assert isinstance(features, range)
    margin = features.start % HADAMARD_BLOCK
    return range(features.start - margin, round_up(features.stop, HADAMARD_BLOCK)), margin


def _codebook(layer: LayerTensors) -> Codebook:
    marked = [name for name in _MARKED if layer.has(name)]
    if len(marked) > 1:
        raise layer.damaged("it names two codebooks")
    for name in marked:
        if layer.cut is not None or not layer.checkpoint.readable:  # a cut is made of a layer that was checked
            return name
        marker = layer.read(name)
        if marker.numel() != 1 or int(marker.long()) & 0xFFFFFFFF != MULTIPLIERS[name]:
            raise KodkodError(
                f"{layer.name} in {layer.checkpoint.folder} uses an experimental {name} multiplier from an early EXL3 "
                "converter, which kodkod does not load. Download a newer EXL3 conversion of the model."
            )
        return name
    return "3inst"


def _read(layer: LayerTensors, codebook: Codebook, device: torch.device) -> TrellisWeights:
    part = layer.part
    (inputs, input_margin), (outputs, output_margin) = _blocks(part.inputs), _blocks(part.outputs)
    tiles = (slice(span.start // 16, span.stop // 16) for span in (inputs, outputs))
    out_features = output_margin + len(part.outputs)
    return TrellisWeights(
        tiles=layer.read_part("trellis", next(tiles), next(tiles), device).view(torch.int32),
        codebook=codebook,
        input_scales=_scales(layer, "su")[inputs.start : inputs.stop].to(device, copy=True),
        output_scales=_scales(layer, "sv")[outputs.start : outputs.stop].to(device, copy=True),
        bias=layer.read_bias(device, outputs=slice(outputs.start, outputs.start + out_features)),
        in_features=input_margin + len(part.inputs),
        out_features=out_features,
    )


def _scales(layer: LayerTensors, signs: str) -> Tensor:
    """Channel scales, or in the oldest files a bit for each channel that is set where the scale is -1."""
    if layer.has(signs + "h"):
        return layer.read(signs + "h").half()
    negative = (layer.read(signs).int()[:, None] >> torch.arange(16)) & 1
    return (1 - 2 * negative).flatten().half()
