"""Rearranges llama.cpp's blocks into the bit strings of `BlockWeights`, without changing a number.

Each parser takes a block's fields, uint8 [blocks, bytes] each, and gives the tensors of `BlockWeights` by name, with a
row for each block. It may overwrite the fields. Multi-byte numbers are little-endian.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from kodkod.engine.formats.blocks import of_words
from kodkod.kernels.ops.bits import pack_bytes
from kodkod.kernels.ops.blocks.schemes import SCHEMES, Scheme
from kodkod.kernels.ops.blocks.weights import BlockWeights
from kodkod.kernels.reference.dequantize import dequantize

Parsed = dict[str, Tensor]

_WIDE = {"words": torch.int32, "signs": torch.int32, "scales": torch.float16, "offsets": torch.float16}
_GRID_EIGHTHS = {"IQ3_XXS": 2, "IQ3_S": 8}  # what a grid's number is worth beside a step of 2s + 1. Otherwise 1


@dataclass(frozen=True)
class BlockType:
    weights: int
    fields: tuple[int, ...]  # the bytes of each
    parse: Callable[..., Parsed]

    @property
    def nbytes(self) -> int:
        return sum(self.fields)


def repack(name: str, rows: Tensor) -> BlockWeights:
    """The matrix whose outputs are `rows`, uint8 [outputs, bytes], of blocks of the type `name`."""
    kind = TYPES[name]
    fields = rows.reshape(-1, kind.nbytes).split_with_sizes(kind.fields, 1)
    parsed = kind.parse(*(field.clone(memory_format=torch.contiguous_format) for field in fields))
    tensors = {
        key: tensor.flatten().view(_WIDE.get(key, torch.uint8)).view(len(rows), -1) for key, tensor in parsed.items()
    }
    return of_words(_scheme(name), tensors.pop("words").t(), **tensors)


def decode(name: str, rows: Tensor) -> Tensor:
    """The same matrix as float32 [outputs, inputs]."""
    return dequantize(repack(name.upper(), rows))


@cache
def _scheme(name: str) -> Scheme:
    if (scheme := SCHEMES[name]).values != "grid":
        return scheme
    from gguf import quants  # only now, since nothing but these tables needs it

    (kind := getattr(quants, name)).init_grid()
    grid = torch.tensor(kind.grid).view(-1, scheme.width)
    grid = grid * _GRID_EIGHTHS.get(name, 1) if scheme.signs else torch.cat([8 * grid + 1, 8 * grid - 1])
    return scheme.with_grid(grid.to(torch.int8))


def _planes(field: Tensor, bits: int, run: int) -> Tensor:
    """A byte for each number, where each `run` of bytes holds `run` numbers in its lowest `bits`, then as many in the
    next, and so on."""
    wide = torch.int64 if run % 8 == 0 else torch.uint8
    runs = field.view(wide).view(len(field), -1, 1, run // wide.itemsize)
    shifts = torch.arange(0, 8, bits, dtype=wide, device=field.device)[:, None]
    mask = int.from_bytes(bytes([(1 << bits) - 1] * wide.itemsize))
    return (runs >> shifts).bitwise_and_(mask).view(torch.uint8).flatten(1)


def _nibbles(field: Tensor, run: int) -> Tensor:
    """A faster `pack_bytes(_planes(field, 4, run), 4)`, as [blocks, runs, 2, bytes]. It overwrites `field`."""
    words = field.view(torch.int64)
    difference = (words >> 4).bitwise_xor_(words).bitwise_and_(0x00F000F000F000F0)
    words.bitwise_xor_(difference).bitwise_xor_(difference.bitwise_left_shift_(4))  # swaps each pair's inner nibbles
    return field.view(len(field), -1, run // 2, 2).transpose(2, 3).contiguous()


def _joined(low: Tensor, high: Tensor, low_bits: int, bits: int) -> Tensor:
    return pack_bytes(low.add_(high, alpha=1 << low_bits), bits)


def _numbers(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` numbers of each of the `words` [blocks, words], as uint8 [blocks, words, count]."""
    return torch.stack([(words >> bits * at & (1 << bits) - 1).to(torch.uint8) for at in range(count)], 2)


def _with_parity(signs: Tensor) -> Tensor:
    """Completes seven signs by an eighth that makes the negative ones even."""
    folded = signs ^ signs >> 4
    folded ^= folded >> 2
    return signs | (folded ^ folded >> 1) << 7


def _q4_0(d: Tensor, q: Tensor) -> Parsed:
    return {"scales": d, "words": _nibbles(q, 16)}


def _q4_1(d: Tensor, m: Tensor, q: Tensor) -> Parsed:
    return _q4_0(d, q) | {"offsets": -m.view(torch.float16)}


def _q5_0(d: Tensor, high: Tensor, q: Tensor) -> Parsed:
    return {"scales": d, "words": _joined(_planes(q, 4, 16), _planes(high, 1, 1), 4, 5)}


def _q5_1(d: Tensor, m: Tensor, high: Tensor, q: Tensor) -> Parsed:
    return _q5_0(d, high, q) | {"offsets": -m.view(torch.float16)}


def _q8_0(d: Tensor, q: Tensor) -> Parsed:
    return {"scales": d, "words": q.bitwise_xor_(0x80)}


def _q2_k(steps: Tensor, q: Tensor, d: Tensor, dmin: Tensor) -> Parsed:
    low, high = _nibbles(steps, 16)[:, 0].unbind(1)
    return {"scales": d, "offsets": dmin, "steps": low, "offset_steps": high, "words": pack_bytes(_planes(q, 2, 32), 2)}


def _q3_k(high: Tensor, q: Tensor, low_steps: Tensor, high_steps: Tensor, d: Tensor) -> Parsed:
    steps = (_planes(low_steps, 4, 8) | _planes(high_steps, 2, 4) << 4) - 32
    return {"scales": d, "steps": steps, "words": _joined(_planes(q, 2, 32), _planes(high, 1, 32), 2, 3)}


def _six_bit_steps(d: Tensor, dmin: Tensor, steps: Tensor) -> Parsed:
    """Four scales and four offsets have a byte each, whose top two bits belong to the other four."""
    scales, offsets, rest = steps.view(torch.int32).unbind(1)

    def eight(first: Tensor, nibbles: Tensor) -> Tensor:
        return torch.stack([first & 0x3F3F3F3F, nibbles & 0x0F0F0F0F | first >> 2 & 0x30303030], 1)

    return {"scales": d, "offsets": dmin, "steps": eight(scales, rest), "offset_steps": eight(offsets, rest >> 4)}


def _q4_k(d: Tensor, dmin: Tensor, steps: Tensor, q: Tensor) -> Parsed:
    return _six_bit_steps(d, dmin, steps) | {"words": _nibbles(q, 32)}


def _q5_k(d: Tensor, dmin: Tensor, steps: Tensor, high: Tensor, q: Tensor) -> Parsed:
    return _six_bit_steps(d, dmin, steps) | {"words": _joined(_planes(q, 4, 32), _planes(high, 1, 32), 4, 5)}


def _q6_k(q: Tensor, high: Tensor, steps: Tensor, d: Tensor) -> Parsed:
    return {"scales": d, "steps": steps, "words": _joined(_planes(q, 4, 64), _planes(high, 2, 32), 4, 6)}


def _iq4_xs(d: Tensor, high_steps: Tensor, low_steps: Tensor, q: Tensor) -> Parsed:
    return _q4_0(d, q) | {"steps": (_planes(low_steps, 4, 1) | _planes(high_steps, 2, 1) << 4) - 32}


def _mxfp4(exponent: Tensor, q: Tensor) -> Parsed:
    return {"steps": exponent, "words": _nibbles(q, 16)}


def _nvfp4(steps: Tensor, q: Tensor) -> Parsed:
    return {
        "steps": steps.masked_fill(steps == 0x7F, 0) & 0x7F,
        "words": _nibbles(q, 8),
    }  # llama.cpp reads FP8's NaN as 0


def _signs_and_steps(words: Tensor) -> Parsed:
    """An int32 has four sets of seven signs, and a step."""
    return {"signs": _with_parity(_numbers(words, 7, 4)), "steps": pack_bytes((words >> 28 & 15).to(torch.uint8), 4)}


def _iq2_xxs(d: Tensor, groups: Tensor) -> Parsed:
    codes, rest = groups.view(torch.int32).view(-1, 8, 2).unbind(2)
    return _signs_and_steps(rest) | {"scales": d, "words": codes.contiguous()}


def _iq2_xs(d: Tensor, q: Tensor, steps: Tensor) -> Parsed:
    low, high = (each.contiguous() for each in q.view(-1, 32, 2).unbind(2))
    return {
        "scales": d,
        "steps": steps,
        "words": low,
        "highs": pack_bytes(high & 1, 2),
        "signs": _with_parity(high >> 1),
    }


def _iq2_s(d: Tensor, q: Tensor, signs: Tensor, high: Tensor, steps: Tensor) -> Parsed:
    return {"scales": d, "steps": steps, "words": q, "highs": high, "signs": signs}


def _iq3_xxs(d: Tensor, q: Tensor, rest: Tensor) -> Parsed:
    return _signs_and_steps(rest.view(torch.int32)) | {"scales": d, "words": q}


def _iq3_s(d: Tensor, q: Tensor, high: Tensor, signs: Tensor, steps: Tensor) -> Parsed:
    return _iq2_s(d, q, signs, high, steps)


def _iq1_s(d: Tensor, q: Tensor, rest: Tensor) -> Parsed:
    """An int16 has three high bits for each of four codes, three of a step, and the sign of the grid's shift."""
    numbers = _numbers(rest.view(torch.int16), 3, 5)
    highs = numbers[:, :, :4] | (rest[:, 1::2, None] >> 7 << 3)
    return {"scales": d, "words": q, "highs": pack_bytes(highs.flatten(1), 4), "steps": pack_bytes(numbers[:, :, 4], 4)}


def _iq1_m(q: Tensor, high: Tensor, rest: Tensor) -> Parsed:
    """An int16 has four steps of three bits, and a nibble of the block's scale."""
    steps = _numbers(rest.view(torch.int16), 3, 4).flatten(1)
    d = rest[:, 1::4] >> 4 | rest[:, 3::4] & 0xF0
    return {"scales": d, "words": q, "highs": high, "steps": pack_bytes(steps, 4)}


TYPES = {
    "Q4_K": BlockType(256, (2, 2, 12, 128), _q4_k),
    "Q6_K": BlockType(256, (128, 64, 16, 2), _q6_k),
    "Q8_0": BlockType(32, (2, 32), _q8_0),
    "Q5_K": BlockType(256, (2, 2, 12, 32, 128), _q5_k),
    "Q3_K": BlockType(256, (32, 64, 8, 4, 2), _q3_k),
    "Q2_K": BlockType(256, (16, 64, 2, 2), _q2_k),
    "Q4_0": BlockType(32, (2, 16), _q4_0),
    "Q4_1": BlockType(32, (2, 2, 16), _q4_1),
    "Q5_0": BlockType(32, (2, 4, 16), _q5_0),
    "Q5_1": BlockType(32, (2, 2, 4, 16), _q5_1),
    "IQ4_XS": BlockType(256, (2, 2, 4, 128), _iq4_xs),
    "IQ4_NL": BlockType(32, (2, 16), _q4_0),
    "IQ3_S": BlockType(256, (2, 64, 8, 32, 4), _iq3_s),
    "IQ3_XXS": BlockType(256, (2, 64, 32), _iq3_xxs),
    "IQ2_S": BlockType(256, (2, 32, 32, 8, 8), _iq2_s),
    "IQ2_XS": BlockType(256, (2, 64, 8), _iq2_xs),
    "IQ2_XXS": BlockType(256, (2, 64), _iq2_xxs),
    "IQ1_M": BlockType(256, (32, 16, 8), _iq1_m),
    "IQ1_S": BlockType(256, (2, 32, 16), _iq1_s),
    "MXFP4": BlockType(32, (1, 16), _mxfp4),
    "NVFP4": BlockType(64, (4, 32), _nvfp4),
}
