"""EXL3: trellis-coded tiles between two Hadamard transforms."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kodkod.engine.formats.cut import Cut, Features
from kodkod.engine.formats.stored import FLOATS, LayerTensors, StoredLinear, WeightFormat
from kodkod.errors import KodkodError
from kodkod.kernels.ops.weights import HADAMARD_BLOCK, MULTIPLIERS, Codebook, TrellisWeights
from kodkod.system.units import round_up

_MARKED: tuple[Codebook, ...] = ("mcg", "mul1")
_RATES = (1, 2, 3, 4, 5, 6, 7, 8)
_HALF_RATES = (1.5, 2.5, 3.5)  # with mul1 only


def _check(layer: LayerTensors) -> int:
    depth, columns = round_up(layer.in_features, HADAMARD_BLOCK), round_up(layer.out_features, HADAMARD_BLOCK)
    layer.require("trellis", (torch.int16,), depth // 16, columns // 16, None)
    for signs, channels in (("su", depth), ("sv", columns)):
        if layer.has(signs) and not layer.has(signs + "h"):
            layer.require(signs, (torch.int16,), channels // 16)
        else:
            layer.require(signs + "h", FLOATS, channels)
    biases = layer.require_bias(columns)
    codebook, rate = _codebook(layer), _rate(layer)
    _check_marker(layer, codebook)
    if rate not in _RATES + (_HALF_RATES if codebook == "mul1" else ()):
        raise layer.damaged(f"EXL3 has no rate of {rate:g} bits with the {codebook} codebook")
    inputs, outputs = len(_blocks(layer.part.inputs)[0]), len(_blocks(layer.part.outputs)[0])
    return int(inputs * outputs * rate / 8) + 2 * (inputs + outputs + biases)


def _blocks(features: Features) -> tuple[range, int]:
    """The whole Hadamard blocks that hold these features, and how many other features precede them there."""
    assert isinstance(features, range)
    margin = features.start % HADAMARD_BLOCK
    return range(features.start - margin, round_up(features.stop, HADAMARD_BLOCK)), margin


def _rate(layer: LayerTensors) -> float:
    return layer.shape("trellis")[2] / 16


def _codebook(layer: LayerTensors) -> Codebook:
    return next(filter(layer.has, _MARKED), "3inst")


def _check_marker(layer: LayerTensors, name: Codebook) -> None:
    if all(map(layer.has, _MARKED)):
        raise layer.damaged("it names two codebooks")
    if name in _MARKED and layer.cut is None and layer.checkpoint.readable:  # a cut is made of a checked layer
        marker = layer.read(name)
        if marker.numel() != 1 or int(marker.long()) & 0xFFFFFFFF != MULTIPLIERS[name]:
            raise KodkodError(
                f"{layer.name} in {layer.checkpoint.folder} uses an experimental {name} multiplier from an early EXL3 "
                "converter, which kodkod does not load. Download a newer EXL3 conversion of the model."
            )


def _read(layer: LayerTensors, device: torch.device) -> TrellisWeights:
    part = layer.part
    (inputs, input_margin), (outputs, output_margin) = _blocks(part.inputs), _blocks(part.outputs)
    tiles = (slice(span.start // 16, span.stop // 16) for span in (inputs, outputs))
    out_features = output_margin + len(part.outputs)
    return TrellisWeights(
        tiles=layer.read_part("trellis", next(tiles), next(tiles), device).view(torch.int32),
        codebook=_codebook(layer),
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


def _join_runs(linear: StoredLinear, cut: Cut, runs: Sequence[range]) -> tuple[StoredLinear, list[range]]:
    parts, places, width = [linear.cut(Cut(cut.inputs, run)) for run in runs], [], 0
    for part in parts:
        places.append(range(width + part.margins[1], width + part.shape[1]))
        width = round_up(places[-1].stop, HADAMARD_BLOCK)
    size = sum(part.packed_bytes for part in parts) - 2 * (len(parts) - 1) * round_up(len(cut.inputs), HADAMARD_BLOCK)
    joined = replace(EXL3, read=lambda _, device: _side_by_side([_read(part.layer, device) for part in parts]))
    padded = places[-1].stop != len(cut.outputs)
    return StoredLinear(joined, replace(linear.layer, cut=cut), size), places if padded else []


def _side_by_side(parts: list[TrellisWeights]) -> TrellisWeights:
    width = sum(part.columns for part in parts[:-1]) + parts[-1].out_features
    biases = [torch.nn.functional.pad(p.bias, (0, p.columns - p.out_features)) for p in parts if p.bias is not None]
    return replace(
        parts[0],
        tiles=torch.cat([part.tiles for part in parts], 1),
        output_scales=torch.cat([part.output_scales for part in parts]),
        bias=torch.cat(biases)[:width] if biases else None,
        out_features=width,
    )


EXL3: WeightFormat = WeightFormat(
    name="EXL3",
    tensors=("trellis", "suh", "svh", "su", "sv", *_MARKED),
    check=_check,
    read=_read,
    codebook=_codebook,
    rate=_rate,
    block=HADAMARD_BLOCK,
    join_runs=_join_runs,
)
