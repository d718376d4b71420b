"""Random matrices and layers of any shape, in every format."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.kernels.ops.attention import AttentionSpec, HeadNorms, KeyCalibration, PagedStep, Rotary
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.blocks.schemes import Scheme
from kodkod.kernels.ops.blocks.weights import BlockFields, BlockWeights
from kodkod.kernels.ops.projection import Product, Residual, RmsNorm
from kodkod.kernels.ops.weights import HADAMARD_BLOCK, Codebook, GroupedWeights, Section, TrellisWeights, Weights, moved
from kodkod.kernels.reference.blocks import decode_fields
from kodkod.system.units import ceil_div

MakeMatrix = Callable[[int, int], Weights]
"""Makes a matrix from in_features and out_features."""


def _random_words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def random_rows(rows: int, width: int, device: torch.device) -> Tensor:
    """float16 inputs, which are the same for the same sizes."""
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(rows)).half().to(device)


def grouped(sections: tuple[Section, ...], columns: int, zero_offset: int | None = None) -> GroupedWeights:
    """A random EXL2 matrix, or with a zero offset, act-order GPTQ. A product about keeps its input's magnitude."""
    rows, groups = sum(s.rows for s in sections), sum(s.groups for s in sections)
    if zero_offset is None:
        scales = torch.cat([(1 + torch.rand(s.groups)) / (50 * 2**s.bits) for s in sections]) / math.sqrt(rows)
    else:
        scales = torch.rand(groups, columns) / (4 * math.sqrt(rows))
    words, nibbles = _random_words(sum(s.words for s in sections), columns), _random_words(groups, columns // 8)
    order = torch.randperm(rows, dtype=torch.int32)
    return GroupedWeights(words, sections, order, nibbles, scales.half(), zero_offset, None, rows, columns)


def mixed(*parts: tuple[int, float, int], zero_offset: int | None = None) -> MakeMatrix:
    """Makes grouped matrices. A part is (bits, fraction of the depth, group size), and the last takes what is left."""

    def make(in_features: int, out_features: int) -> Weights:
        sections, left = [], in_features
        for bits, share, size in parts:
            if rows := min(math.ceil(share * in_features / size) * size, left):
                sections.append(Section(bits, rows, size))
                left -= rows
        padded = grouped(tuple(sections), ceil_div(out_features, 32) * 32, zero_offset)
        return dataclasses.replace(padded, out_features=out_features)

    return make


def trellis(codebook: Codebook, rate: float, in_features: int, out_features: int) -> TrellisWeights:
    depth, columns = (ceil_div(size, HADAMARD_BLOCK) * HADAMARD_BLOCK for size in (in_features, out_features))
    tiles = _random_words(depth // 16, columns // 16, int(8 * rate))
    scales = (torch.randn(depth) / math.sqrt(depth)).half(), torch.randn(columns).half()
    return TrellisWeights(tiles, codebook, *scales, torch.randn(out_features).half(), in_features, out_features)


def block_fields(scheme: Scheme, depth: int, outputs: int) -> BlockFields:
    """Random fields, with which a product about keeps its input's magnitude. A scheme that lacks its grid gets a random
    one, which is always the same. FP8 and NVFP4 have factors."""
    if scheme.values == "grid" and not scheme.grid:
        shape, generator = (256 << scheme.high_bits, scheme.width), torch.Generator().manual_seed(len(scheme.name))
        least = 1 if scheme.signs else -127
        scheme = scheme.with_grid(torch.randint(least, 128, shape, dtype=torch.int8, generator=generator))
    groups, blocks = (outputs, ceil_div(depth, scheme.group)), (outputs, ceil_div(depth, scheme.block))
    count = 1 << scheme.bits * scheme.width + scheme.high_bits
    codes = torch.randint(count, (outputs, depth // scheme.width), dtype=torch.int16 if count > 256 else torch.uint8)
    ranges = {"zero": (0, count), "e8m0": (117 - depth.bit_length() // 2, 128 - depth.bit_length() // 2)}
    span = (ranges | {"e4m3": (0, 127)}).get(scheme.steps, (0, 1 << scheme.step_bits))
    steps, offset_steps = (torch.randint(*span, groups, dtype=torch.uint8) for _ in range(2))
    fields = BlockFields(
        scheme,
        codes,
        signs=torch.randint(2, (outputs, depth), dtype=torch.uint8) if scheme.signs else None,
        steps=steps if scheme.step_bits else None,
        offset_steps=offset_steps if scheme.step_bits and scheme.offsets else None,
        scales=torch.randn(blocks) if scheme.scaled else None,
        offsets=torch.randn(blocks) * count / 2 if scheme.offsets else None,
    )
    size = float(decode_fields(fields).square().mean().sqrt()) * math.sqrt(depth)
    if "e4m3" in (scheme.values, scheme.steps):
        return dataclasses.replace(fields, factors=(0.5 + torch.rand(outputs)) / size)
    scales, offsets = (None if x is None else (x / size).half() for x in (fields.scales, fields.offsets))
    return dataclasses.replace(fields, scales=scales, offsets=offsets)


def blocks(scheme: Scheme, *, permuted: bool = False) -> MakeMatrix:
    """Makes block-quantized matrices, with padding rows up to a multiple of 32."""

    def make(in_features: int, out_features: int) -> BlockWeights:
        depth = ceil_div(in_features, 32) * 32
        order = (torch.randperm if permuted else torch.arange)(depth, dtype=torch.int32)
        packed = block_fields(scheme, depth, out_features).pack()
        return dataclasses.replace(packed, order=order.where(order < in_features, -1), in_features=in_features)

    return make


def in_turn(*schemes: Scheme, permuted: bool = False) -> MakeMatrix:
    """Makes each matrix in the next of these schemes."""
    makes = itertools.cycle([blocks(scheme, permuted=permuted) for scheme in schemes])
    return lambda in_features, out_features: next(makes)(in_features, out_features)


def random_calibration(spec: AttentionSpec, count: int, generator: torch.Generator) -> KeyCalibration:
    """A calibration of `count` terms for keys of about unit size, so mild that their codes are hardly coarser."""
    half, calibration = spec.head_dim // 2, KeyCalibration.neutral(spec, torch.device("cpu"), count)
    for head in range(spec.kv_heads):
        pairs = torch.randperm(half, generator=generator)[: count - 1]
        if count <= half:
            calibration.terms[head, 1:] = 1 + pairs
        calibration.key_mean.view(-1, 2, half)[head, :, pairs] = torch.randn(2, len(pairs), generator=generator) / 2
    calibration.first.normal_(0, 0.5, generator=generator)
    if spec.softcap is not None:
        calibration.key_mean.zero_()
        calibration.first.zero_()
    calibration.scale.uniform_(0.75, 1.25, generator=generator)
    return calibration


@dataclass(frozen=True)
class LayerWeights:
    spec: AttentionSpec
    projections: tuple[list[Weights], ...]  # query, key and value; output; gate and up; down
    norm: Tensor
    head_norms: tuple[Tensor, Tensor] | None

    @classmethod
    def random(
        cls, make: MakeMatrix, spec: AttentionSpec, hidden: int, inner: int, *, normed: bool = False
    ) -> "LayerWeights":
        attended = spec.heads * spec.head_dim
        shapes = [(hidden, spec.widths), (attended, (hidden,)), (hidden, (inner, inner)), (inner, (hidden,))]
        projections = tuple(_sharing_order([make(depth, width) for width in widths]) for depth, widths in shapes)
        query_norm, key_norm = (1 + torch.randn(heads, spec.head_dim) / 4 for heads in (spec.heads, spec.kv_heads))
        return cls(spec, projections, torch.randn(hidden) / 2, (query_norm, key_norm) if normed else None)


def _sharing_order(weights: list[Weights]) -> list[Weights]:
    """Gives grouped matrices the first one's permutation, as a converter does."""
    first = weights[0]
    if isinstance(first, TrellisWeights):
        return weights
    return [dataclasses.replace(w, order=first.order) for w in weights if not isinstance(w, TrellisWeights)]


class RandomBlock:
    """A decoder block on one backend, with a cache for one page table of `pages`."""

    def __init__(self, weights: LayerWeights, backend: Backend, pages: int, device: torch.device) -> None:
        spec, self._backend = weights.spec, backend
        self.qkv, self.output, self.gate_up, self.down = (
            backend.projection([moved(matrix, device) for matrix in matrices]) for matrices in weights.projections
        )
        self._norm = RmsNorm.of(weights.norm.to(device), 1e-5)
        angles = torch.outer(torch.arange(pages * spec.page_size), torch.linspace(0, 1, spec.head_dim // 2)).to(device)
        norms = weights.head_norms
        head_norms = None if norms is None else HeadNorms(norms[0].to(device), norms[1].to(device), 1e-6)
        self.cache = backend.attention(spec, pages, Rotary(angles.cos(), angles.sin()), head_norms)

    def __call__(self, hidden: Tensor, step: PagedStep) -> tuple[Residual, Product]:
        """Takes float32 [rows, hidden]. Goes on into the next block, which is taken to be the same: returns the
        residual, and that block's query, key and value."""
        backend = self._backend
        residual, qkv = backend.add_norm(Residual(hidden), None, self._norm, self.qkv)
        attended = backend.attend(self.cache, qkv, step, self.output)
        residual, gate_up = backend.add_norm(residual, attended, self._norm, self.gate_up)
        return backend.add_norm(residual, backend.swiglu(gate_up, self.down), self._norm, self.qkv)
