"""FP4 (E2M1), two codes to a byte with the first in the low nibble.

MXFP4 has an exponent for each 32 inputs. NVFP4 has an FP8 scale for each 16, and one number for the matrix, by which
compressed-tensors divides and ModelOpt multiplies. ModelOpt calls the codes `weight`.
"""

import torch
import torch.nn.functional as F

from kodkod.engine.formats.blocks import RUN, as_words, block_bytes, of_words, read_blocks
from kodkod.engine.formats.cut import Features, index_of
from kodkod.engine.formats.scales import Tiled
from kodkod.engine.formats.stored import FLOATS, LayerTensors, WeightFormat
from kodkod.kernels.ops.blocks.schemes import SCHEMES
from kodkod.kernels.ops.blocks.weights import BlockWeights
from kodkod.system.units import ceil_div, round_up

_DIVISOR, _MULTIPLIER = "weight_global_scale", "weight_scale_2"
_FIRST_NAN = {"MXFP4": 0xFF, "NVFP4": 0x7F}  # of the scales. Above NVFP4's they are negative


def _kind(layer: LayerTensors) -> str:
    return "MXFP4" if layer.dtype("weight_scale") == torch.uint8 else "NVFP4"


def _codes(layer: LayerTensors) -> str:
    return "weight_packed" if layer.has("weight_packed") else "weight"


def _overall(layer: LayerTensors) -> Tiled | None:
    if _kind(layer) == "MXFP4" and not (layer.has(_DIVISOR) or layer.has(_MULTIPLIER)):
        return None
    table = Tiled.of(layer, _DIVISOR if _codes(layer) == "weight_packed" else _MULTIPLIER, FLOATS)
    if table.group != layer.in_features:
        raise layer.damaged(f"its {table.suffix} differs along the inputs")
    return table


def _check(layer: LayerTensors) -> int:
    scheme, outputs = SCHEMES[_kind(layer)], layer.out_features
    layer.require(_codes(layer), (torch.uint8,), outputs, ceil_div(layer.in_features, 2))
    layer.require(
        "weight_scale", (torch.float8_e4m3fn, torch.uint8), outputs, ceil_div(layer.in_features, scheme.group)
    )
    layer.require_plain_inputs()
    return block_bytes(layer, scheme, factors=_overall(layer) is not None)


def _read(layer: LayerTensors, device: torch.device) -> BlockWeights:
    scheme, overall, inputs = SCHEMES[_kind(layer)], _overall(layer), layer.in_features

    def read(outputs: Features) -> BlockWeights:
        codes, steps = (
            layer.read_part(suffix, index_of(outputs), device=device).view(torch.uint8)
            for suffix in (_codes(layer), "weight_scale")
        )
        if steps.max() >= _FIRST_NAN[scheme.name]:
            raise layer.damaged("its scales are negative or not finite")
        tensors = {"steps": F.pad(steps, (0, round_up(inputs, RUN) // scheme.group - steps.shape[1]))}
        if overall is not None:
            factors = overall.read(outputs, device).float().flatten()
            tensors["factors"] = 1 / factors if overall.suffix == _DIVISOR else factors
        return of_words(scheme, as_words(codes, 4, inputs), **tensors)

    return read_blocks(layer, device, read)


def _format(kind: str, codes: str) -> WeightFormat:
    return WeightFormat(
        name=kind,
        tensors=(codes, "weight_scale", _DIVISOR, _MULTIPLIER),
        matches=lambda layer: layer.dtype(codes) == torch.uint8 and _kind(layer) == kind,
        check=_check,
        read=_read,
        by_rows=True,
        convertible=kind == "MXFP4",
        fused={codes: "rows", "weight_scale": "tiles", _DIVISOR: "tiles", _MULTIPLIER: "tiles"},
    )


FP4 = tuple(_format(kind, codes) for kind in _FIRST_NAN for codes in ("weight_packed", "weight"))
