"""The instruction sets to test: the best that this processor has, and with `-m slow` all the others."""

import pytest

from kodkod.kernels.cpu.jit.isa import ISAS, processor, usable

BEST, *OTHERS = usable(processor()[2])
if BEST is ISAS[0] and ISAS[1] not in OTHERS:  # AVX-512 has the same instructions in another encoding
    OTHERS.append(ISAS[1])
every_isa = pytest.mark.parametrize(
    "isa", [BEST, *(pytest.param(isa, marks=pytest.mark.slow) for isa in OTHERS)], ids=lambda isa: isa.name
)
