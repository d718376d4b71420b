"""The instruction sets to test: the best that this processor has, and with `-m slow` all the others."""

import pytest

from kodkod.kernels.cpu.isa import processor, usable

BEST, *OTHERS = usable(processor()[2])
every_isa = pytest.mark.parametrize(
    "isa", [BEST, *(pytest.param(isa, marks=pytest.mark.slow) for isa in OTHERS)], ids=lambda isa: isa.name
)
