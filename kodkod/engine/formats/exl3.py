"""EXL3: trellis-coded tiles between two Hadamard transforms."""

import torch
from torch import Tensor

from kodkod.engine.formats.stored import FLOATS, Layer, StoredQuantized, round_up
from kodkod.errors import KodkodError
from kodkod.kernels.weights import HADAMARD_BLOCK, MULTIPLIERS, Codebook, TrellisWeights

_MARKED: tuple[Codebook, ...] = ("mcg", "mul1")
_RATES = (1, 2, 3, 4, 5, 6, 7, 8)
_HALF_RATES = (1.5, 2.5, 3.5)  # with mul1 only


def find(layer: Layer) -> StoredQuantized:
    depth, columns = round_up(layer.in_features, HADAMARD_BLOCK), round_up(layer.out_features, HADAMARD_BLOCK)
    size = layer.require("trellis", (torch.int16,), depth // 16, columns // 16, None)
    for signs, channels in (("su", depth), ("sv", columns)):
        if layer.has(signs) and not layer.has(signs + "h"):
            layer.require(signs, (torch.int16,), channels // 16)
        else:
            layer.require(signs + "h", FLOATS, channels)
    size += 2 * (depth + columns) + layer.require_bias(columns)
    codebook, rate = _codebook(layer), layer.shape("trellis")[2] / 16
    if rate not in _RATES + (_HALF_RATES if codebook == "mul1" else ()):
        raise layer.damaged(f"EXL3 has no rate of {rate:g} bits with the {codebook} codebook")
    return StoredQuantized("EXL3", layer, size, lambda device: _read(layer, codebook, device))


def _codebook(layer: Layer) -> Codebook:
    marked = [name for name in _MARKED if layer.has(name)]
    if len(marked) > 1:
        raise layer.damaged("it names two codebooks")
    for name in marked:
        marker = layer.read(name)
        if marker.numel() != 1 or int(marker.long()) & 0xFFFFFFFF != MULTIPLIERS[name]:
            raise KodkodError(
                f"{layer.name} in {layer.checkpoint.folder} uses an experimental {name} multiplier from an early EXL3 "
                "converter, which kodkod does not load. Download a newer EXL3 conversion of the model."
            )
        return name
    return "3inst"


def _read(layer: Layer, codebook: Codebook, device: torch.device) -> TrellisWeights:
    return TrellisWeights(
        tiles=layer.read("trellis", device).view(torch.int32),
        codebook=codebook,
        input_scales=_scales(layer, "su").to(device),
        output_scales=_scales(layer, "sv").to(device),
        bias=layer.read_bias(device),
        in_features=layer.in_features,
        out_features=layer.out_features,
    )


def _scales(layer: Layer, signs: str) -> Tensor:
    """Channel scales, or in the oldest files a bit for each channel that is set where the scale is -1."""
    if layer.has(signs + "h"):
        return layer.read(signs + "h").half()
    negative = (layer.read(signs).int()[:, None] >> torch.arange(16)) & 1
    return (1 - 2 * negative).flatten().half()
