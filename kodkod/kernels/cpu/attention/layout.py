"""How the CPU holds a cache, whose codes `reference.attention` defines.

A KV tile, 32 tokens of one head, has a *side* of keys and a side of values. A token's record is, for each group of 32
dimensions, 32 FP16 values, or the codes' words. The groups' FP16 scales follow all the records. Values keep a record
together, and in keys each word or number is followed by the other tokens'. So both decode to a tile with the lanes that
their product needs.
"""

import operator
from dataclasses import dataclass

from kodkod.kernels.cpu.jit.arithmetic import TILE, fma, fold, from_half, hadamard, largest_magnitude, to_half
from kodkod.kernels.cpu.jit.code import F32, I16, I32, Code, Value
from kodkod.kernels.cpu.matmul.grouped_kernels import field
from kodkod.kernels.ops.attention import GROUP, KV_TILE

assert GROUP == KV_TILE == TILE


@dataclass(frozen=True)
class Side:
    bits: int
    groups: int

    @property
    def nbytes(self) -> int:
        return KV_TILE * self.groups * (4 * self.bits + (2 if self.bits < 16 else 0))

    def store_key(self, c: Code, side: Value, token: Value, group: Value, x: Value) -> None:
        units, size = self._encode(c, side, token, group, x), 2 if self.bits == 16 else 4
        for index in range(len(units)):
            c.store(side + ((group * len(units) + index) * KV_TILE + token) * size, units.lane(index))

    def store_value(self, c: Code, side: Value, token: Value, group: Value, x: Value) -> None:
        c.store(side + (token * self.groups + group) * (4 * self.bits), self._encode(c, side, token, group, x))

    def decode_keys(self, c: Code, side: Value, tile: Value) -> None:
        """tile: float32 [dimensions, KV_TILE]."""
        if self.bits == 16:
            for row in c.range(0, self.groups * GROUP):
                c.store(tile + row * (4 * KV_TILE), from_half(c, c.load(side + row * (2 * KV_TILE), I16, KV_TILE)))
            return
        lanes = c.isa.lanes
        for group in c.range(0, self.groups):
            for token in c.range(0, KV_TILE, lanes):
                first = side + (group * self.bits * KV_TILE + token) * 4
                words = [c.load(first + 4 * KV_TILE * word, I32, lanes) for word in range(self.bits)]
                scale = from_half(c, c.load(self._scale(side, token, group), I16, lanes))
                for index in range(GROUP):
                    place = tile + ((group * GROUP + index) * KV_TILE + token) * 4
                    c.store(place, self._levels(c, field(words, self.bits, index), scale))

    def decode_value(self, c: Code, side: Value, token: Value, group: Value) -> Value:
        record = side + (token * self.groups + group) * (4 * self.bits)
        if self.bits == 16:
            return from_half(c, c.load(record, I16, GROUP))
        words, starts = c.load(record, I32, self.bits), [index * self.bits for index in range(GROUP)]
        codes = words.pick([start // 32 for start in starts]) >> [start % 32 for start in starts]
        if 32 % self.bits:  # bits that the next word adds above a whole code are masked off
            later = words.pick([min(start // 32 + 1, self.bits - 1) for start in starts])
            codes |= later << [min(32 - start % 32, 31) for start in starts]
        scale = from_half(c, c.load(self._scale(side, token, group), I16))
        return self._levels(c, codes & (1 << self.bits) - 1, scale)

    def _scale(self, side: Value, token: Value, group: Value) -> Value:
        return side + KV_TILE * self.groups * 4 * self.bits + (group * KV_TILE + token) * 2

    def _levels(self, c: Code, codes: Value, scale: Value) -> Value:
        return fma(c, codes.to(F32), scale * 2.0 ** (1 - self.bits), scale * (2.0**-self.bits - 1))

    def _encode(self, c: Code, side: Value, token: Value, group: Value, x: Value) -> Value:
        """Stores the group's scale, and returns its part of the record."""
        if self.bits == 16:
            return to_half(c, x)
        x, top = hadamard(c, x), float((1 << self.bits) - 1)
        largest = largest_magnitude(x)
        c.store(self._scale(side, token, group), to_half(c, largest))
        levels = (x / largest.max(1e-10) + 1.0) * 2.0 ** (self.bits - 1)
        codes = levels.like(top).unless(levels < top, levels).to(I32)  # a NaN shows in the scale alone
        words = c.constant(0, I32, self.bits)
        for word in range(self.bits):
            shifts = [index * self.bits - 32 * word for index in range(GROUP)]
            moved = codes << [min(max(shift, 0), 31) for shift in shifts] >> [min(max(-s, 0), 31) for s in shifts]
            words = words.with_lane(word, fold(moved & [-(shift < 32) for shift in shifts], operator.or_))
        return words
