"""What all formats of `BlockWeights` share: their size, and reading a shard a few outputs at a time."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.engine.formats.cut import Features, Scattered, listed
from kodkod.engine.formats.stored import LayerTensors
from kodkod.kernels.ops.blocks.schemes import Scheme
from kodkod.kernels.ops.blocks.weights import BlockWeights, in_half_range
from kodkod.kernels.ops.weights import column_blocks
from kodkod.system.units import round_up

RUN = 32
"""The inputs that fill whole words at any width."""

ReadOutputs = Callable[[Features], BlockWeights]
"""Reads some outputs of a matrix, without their bias."""


def block_bytes(layer: LayerTensors, scheme: Scheme, *, factors: bool) -> int:
    """What a shard takes with its order and its bias, which this checks. Blocks that it cuts become smaller ones."""
    inputs = layer.part.inputs
    first = inputs.start // RUN * RUN if isinstance(inputs, range) else 0
    depth = round_up(inputs.stop - first if isinstance(inputs, range) else len(inputs), RUN)

    def kept(size: int) -> int:
        if not isinstance(inputs, range):
            return math.gcd(size, depth)
        return math.gcd(size, first) if first % size + depth > size else size

    block = kept(scheme.block)
    scheme = replace(scheme, group=min(kept(scheme.group), block), block=block)
    weights = scheme.matrix_bytes(depth, len(layer.part.outputs), factors=factors)
    return weights + 4 * depth + 2 * layer.require_bias(layer.out_features)


def as_words(string: Tensor, bits: int, inputs: int) -> Tensor:
    """Bit strings uint8 [outputs, bytes] of `inputs` codes as int32 [words, outputs], padded to whole runs."""
    spare = round_up(inputs, RUN) * bits // 8 - string.shape[1]
    return (F.pad(string, (0, spare)) if spare else string).flatten().view(torch.int32).view(len(string), -1).t()


def of_words(scheme: Scheme, words: Tensor, **by_output: Tensor) -> BlockWeights:
    """A matrix with its inputs in order. Its other tensors are given packed, with a row for each output. Scales may be
    any floats."""
    scales = by_output.get("scales")
    if scales is not None and (scales.dtype != torch.float16 or scheme.values == "e4m3"):
        by_output["scales"], by_output["factors"] = in_half_range(scales)
    depth, outputs = len(words) * 32 // scheme.bits, words.shape[1]
    order = torch.arange(depth, dtype=torch.int32, device=words.device)
    return BlockWeights(scheme, order, depth, outputs, words, **{name: x.t() for name, x in by_output.items()})


def read_blocks(
    layer: LayerTensors, device: torch.device, read: ReadOutputs, features: Tensor | None = None
) -> BlockWeights:
    """Reads a shard, where `read` gives all inputs. `features` has the input that each stored row holds, unless they
    are in order. Other ranks' inputs that share a run with this one's are kept as padding."""
    places = torch.full((layer.in_features,), -1, dtype=torch.int32)
    places[listed(layer.part.inputs)] = torch.arange(len(layer.part.inputs), dtype=torch.int32)
    order = F.pad(places if features is None else places[features], (0, -len(places) % RUN), value=-1).view(-1, RUN)
    runs = (order.amax(1) >= 0).nonzero().flatten()
    if len(runs) == len(order):
        return assemble(layer, device, read, order.flatten())
    return assemble(layer, device, lambda some: read(some).fields().take_inputs(runs).pack(), order[runs].flatten())


def assemble(layer: LayerTensors, device: torch.device, read: ReadOutputs, order: Tensor) -> BlockWeights:
    """Reads a shard whose stored rows, as `read` gives them, hold the inputs in `order`."""
    outputs, whole = layer.part.outputs, dict[str, Tensor]()
    for columns in column_blocks(layer.in_features, len(outputs)):
        part = read(_among(outputs, columns))
        for name, tensor in part.by_column.items():
            if name not in whole:
                whole[name] = tensor.new_empty(*tensor.shape[:-1], len(outputs))
            whole[name][..., columns] = tensor
    # Extremes keep NaN, and need no temporary.
    extremes = [extreme.float() for x in whole.values() if x.is_floating_point() for extreme in x.aminmax()]
    if extremes and not torch.stack(extremes).isfinite().all():
        raise layer.damaged("its scales are not finite")
    inputs, bias = len(layer.part.inputs), layer.read_bias(device)
    return BlockWeights(part.scheme, order.to(device), inputs, len(outputs), bias=bias, **whole)


def _among(features: Features, part: slice) -> Features:
    if isinstance(features, range):
        return features[part]
    return Scattered(part.stop - part.start, lambda: features.find()[part])
