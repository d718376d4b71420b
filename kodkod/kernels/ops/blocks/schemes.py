"""The arithmetic of each kind of block-quantized matrix."""

from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor

from kodkod.system.units import ceil_div, round_up

IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
E2M1_TABLE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # in halves

Values = Literal["centred", "unsigned", "iq4", "e2m1", "e4m3", "grid"]
"""A code's value.

centred    code - 2^(bits - 1)
unsigned   code, less the group's step if that is a zero point
iq4, e2m1  `Scheme.table[code] * Scheme.unit`
e4m3       an FP8 number. The two codes for NaN read as 480 and -480
grid       the code of 4 or 8 consecutive inputs names a row of `Scheme.grid`, which is multiplied by `Scheme.unit`
"""

Steps = Literal["none", "zero", "int8", "uint4", "odd", "e8m0", "e4m3"]
"""The small number that each group has. But for a zero point, it multiplies the block's scale, if there is one.

zero         a byte, which is subtracted from the codes
int8, uint4  a signed byte, or a nibble. With offsets there are two, of which the second multiplies the block's offset
odd          a nibble, for 2 * step + 1
e8m0         a byte, for 2^(step - 127)
e4m3         a byte, for an FP8 number that is not negative
"""


@dataclass(frozen=True)
class Scheme:
    name: str = field(compare=False)
    values: Values
    bits: int  # for each input in `BlockWeights.words`, which holds only the low byte of a grid's code
    group: int  # inputs that share a step: a power of two from 16 to 32768. The last group may be short
    block: int  # inputs that share an FP16 scale and offset: the same, and no fewer than `group`
    steps: Steps = "none"
    offsets: bool = False
    high_bits: int = 0  # of a grid's code, above its low byte
    signs: bool = False  # each weight has a bit that negates it
    grid: bytes = field(default=b"", repr=False)  # int8 [256 << high_bits, width]

    @property
    def width(self) -> int:
        """The inputs that one code stands for."""
        return 8 // self.bits if self.values == "grid" else 1

    @property
    def step_bits(self) -> int:
        return {"none": 0, "uint4": 4, "odd": 4}.get(self.steps, 8)

    @property
    def scaled(self) -> bool:
        """Whether blocks have scales."""
        return self.steps not in ("e8m0", "e4m3")

    @property
    def table(self) -> tuple[int, ...]:
        return {"iq4": IQ4_TABLE, "e2m1": E2M1_TABLE}.get(self.values, ())

    @property
    def unit(self) -> float:
        """What the integers of a table or a grid count."""
        return {"e2m1": 0.5, "grid": 0.125}.get(self.values, 1.0)

    def in_groups(self, size: int) -> "Scheme":
        """A scheme with one level of scales, for groups of another size."""
        return replace(self, group=size, block=size)

    def with_grid(self, rows: Tensor) -> "Scheme":
        """rows: int8 [codes, width], in eighths. Codes past the last row read as zeros."""
        assert rows.itemsize == 1 and rows.shape[1] == self.width and len(rows) <= 256 << self.high_bits
        return replace(self, grid=rows.contiguous().numpy().tobytes().ljust(self.width * 256 << self.high_bits, b"\0"))

    def column_bytes(self, depth: int) -> int:
        """What a column of `depth` stored rows takes, without its factor."""
        codes = depth * (self.bits + self.signs) // 8 + depth // self.width * self.high_bits // 8
        steps, scales = ceil_div(ceil_div(depth, self.group) * self.step_bits, 8), 2 * ceil_div(depth, self.block)
        return codes + (steps + scales * self.scaled) * (1 + self.offsets)

    def matrix_bytes(self, depth: int, outputs: int, *, factors: bool) -> int:
        """The most that a matrix takes in any backend, without its order and bias. A GPU pads a column to whole words,
        and gives FP4 and FP8 factors anyway."""
        factors = factors or self.values in ("e2m1", "e4m3")
        return round_up(outputs, 64) * (round_up(self.column_bytes(depth), 4) + 4 * factors)


def integers(bits: int, group: int, *, zeros: bool) -> Scheme:
    """GPTQ, AWQ and compressed-tensors: codes of 2 to 6 or 8 bits, centred or with a zero point for each group."""
    if zeros:
        return Scheme(f"asymmetric INT{bits}", "unsigned", bits, group, group, "zero")
    return Scheme(f"INT{bits}", "centred", bits, group, group)


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("Q4_0", "centred", 4, 32, 32),
        Scheme("Q5_0", "centred", 5, 32, 32),
        Scheme("Q8_0", "centred", 8, 32, 32),
        Scheme("Q4_1", "unsigned", 4, 32, 32, offsets=True),
        Scheme("Q5_1", "unsigned", 5, 32, 32, offsets=True),
        Scheme("Q2_K", "unsigned", 2, 16, 256, "uint4", offsets=True),
        Scheme("Q3_K", "centred", 3, 16, 256, "int8"),
        Scheme("Q4_K", "unsigned", 4, 32, 256, "int8", offsets=True),
        Scheme("Q5_K", "unsigned", 5, 32, 256, "int8", offsets=True),
        Scheme("Q6_K", "centred", 6, 16, 256, "int8"),
        Scheme("IQ4_NL", "iq4", 4, 32, 32),
        Scheme("IQ4_XS", "iq4", 4, 32, 256, "int8"),
        # IQ1's grid is there twice: shifted up by an eighth, and from code 2048 on shifted down.
        Scheme("IQ1_S", "grid", 1, 32, 256, "odd", high_bits=4),
        Scheme("IQ1_M", "grid", 1, 16, 256, "odd", high_bits=4),
        Scheme("IQ2_XXS", "grid", 1, 32, 256, "odd", signs=True),
        Scheme("IQ2_XS", "grid", 1, 16, 256, "odd", high_bits=2, signs=True),
        Scheme("IQ2_S", "grid", 1, 16, 256, "odd", high_bits=2, signs=True),
        Scheme("IQ3_XXS", "grid", 2, 32, 256, "odd", signs=True),
        Scheme("IQ3_S", "grid", 2, 32, 256, "odd", high_bits=1, signs=True),
        Scheme("MXFP4", "e2m1", 4, 32, 32, "e8m0"),
        Scheme("NVFP4", "e2m1", 4, 16, 16, "e4m3"),
        Scheme("FP8", "e4m3", 8, 128, 128),
    )
}
"""By their usual names. Those with a grid still need `Scheme.with_grid`."""
