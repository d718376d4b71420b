"""A GGUF's quantized matrices, which its `Checkpoint` offers as `NAME.gguf_<type>`: uint8 [outputs, bytes of a row].

Beside one may be `gguf_inputs`, the input that each stored column holds, and `gguf_scale`, which multiplies it.
"""

from dataclasses import replace
from functools import partial

import torch

from kodkod.engine.formats.blocks import block_bytes, read_blocks
from kodkod.engine.formats.cut import Features, index_of
from kodkod.engine.formats.gguf.blocks import TYPES, repack
from kodkod.engine.formats.stored import FLOATS, LayerTensors, WeightFormat
from kodkod.kernels.ops.blocks.schemes import SCHEMES
from kodkod.kernels.ops.blocks.weights import BlockWeights

_INPUTS, _SCALE = "gguf_inputs", "gguf_scale"
_REORDERED_HEAD = 128  # the inputs that stay together. A plan cannot read them, so it takes the published models'


def _suffix(name: str) -> str:
    return f"gguf_{name.lower()}"


def _check(name: str, layer: LayerTensors) -> int:
    kind, scheme = TYPES[name], SCHEMES[name]
    if layer.in_features % kind.weights:
        raise layer.damaged(f"its {layer.in_features} inputs are not whole {name} blocks of {kind.weights}")
    layer.require(_suffix(name), (torch.uint8,), layer.out_features, layer.in_features // kind.weights * kind.nbytes)
    if layer.has(_SCALE):
        layer.require(_SCALE, FLOATS, 1)
    if layer.has(_INPUTS):
        layer.require(_INPUTS, (torch.int32, torch.int64), layer.in_features)
        scheme = replace(scheme, block=min(scheme.block, _REORDERED_HEAD)) if layer.cuts_inputs else scheme
    return block_bytes(layer, scheme, factors=layer.has(_SCALE))


def _is_made_whole(name: str, layer: LayerTensors) -> bool:
    return layer.checkpoint.is_made_whole(f"{layer.name}.{_suffix(name)}")


def _scratch(name: str, layer: LayerTensors) -> int:
    return 2 * layer.stored_bytes([_suffix(name)]) if _is_made_whole(name, layer) else 0


def _read(name: str, layer: LayerTensors, device: torch.device) -> BlockWeights:
    suffix, factor = _suffix(name), layer.read(_SCALE, device).float() if layer.has(_SCALE) else None
    whole = layer.read(suffix) if _is_made_whole(name, layer) else None

    def read(outputs: Features) -> BlockWeights:
        rows = layer.read_part(suffix, index_of(outputs)) if whole is None else whole[index_of(outputs)]
        weights = repack(name, rows.to(device))
        if weights.steps is not None and weights.scheme.steps == "e8m0" and weights.steps.max() == 0xFF:
            raise layer.damaged("its scales are not finite")
        return weights if factor is None else replace(weights, factors=factor.expand(len(rows)))

    return read_blocks(layer, device, read, layer.read(_INPUTS) if layer.has(_INPUTS) else None)


GGUF = tuple(
    WeightFormat(
        name=name,
        tensors=(_suffix(name),),
        check=partial(_check, name),
        read=partial(_read, name),
        read_scratch=partial(_scratch, name),
        by_rows=True,
        fused={_suffix(name): "rows", _SCALE: "shared"},
    )
    for name in TYPES
)
