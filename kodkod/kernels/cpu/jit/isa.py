"""The instruction sets that the CPU kernels are written for, and which of them this processor has."""

import functools
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Isa:
    name: str
    needs: frozenset[str]  # LLVM's names for the features
    lanes: int  # 32-bit values in a register
    registers: int
    dot: Literal["vnni", "pairs", "sdot", "plain"]  # how bytes are multiplied and added up

    @property
    def panel(self) -> int:
        """The columns that a product works on at once."""
        return 2 * self.lanes

    @property
    def modern(self) -> bool:
        """Whether the processor is sure to have a fused multiply-add, and conversions from and to FP16."""
        return self.dot != "plain"


_AVX2 = frozenset({"avx2", "fma", "f16c"})

ISAS = (
    Isa("avx512-vnni", _AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512vnni"}, 16, 32, "vnni"),
    Isa("avx-vnni", _AVX2 | {"avxvnni"}, 8, 16, "vnni"),
    Isa("avx2", _AVX2, 8, 16, "pairs"),
    Isa("neon-dot", frozenset({"neon", "dotprod"}), 4, 32, "sdot"),
    Isa("generic", frozenset(), 4, 16, "plain"),
)
"""The instruction sets, best first."""


def usable(features: str) -> list[Isa]:
    """The instruction sets that these features allow. They are listed as by LLVM, such as "+avx2,-avx512f"."""
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    return [isa for isa in ISAS if isa.needs <= present]


@functools.cache
def processor() -> tuple[str, str, str]:
    """The triple, the processor and the features that numba compiles for."""
    from numba.core.registry import cpu_target

    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features


def best_isa() -> Isa:
    return usable(processor()[2])[0]
