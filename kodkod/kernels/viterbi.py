"""Finds the ring of EXL3 trellis bits whose 256 values are closest to a tile.

Each value shifts a few bits into a 16-bit *state*, and the bits that two neighbouring states share are their *overlap*.
A Viterbi step finds, for every overlap, the cheapest of the states that end on it. The ring has no beginning, so a
first lap starts free at value 128 to choose the overlap at the *seam* between values 255 and 0. A second lap starts
and ends on that. Cutting the first lap short costs several percent on some tiles.
"""

import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from kodkod.errors import root_cause
from kodkod.kernels.cpu.viterbi import CpuSearch
from kodkod.kernels.gpu.runtime.toolchain import triton_obstacle
from kodkod.kernels.ops.weights import Codebook
from kodkod.kernels.reference.dequantize import codebook_values, trellis_states

logger = logging.getLogger(__name__)

Search = Callable[[Tensor], Tensor]
"""float32 [tiles, 256], in the ring's order -> their int32 states."""


def step_bits(rate: float) -> tuple[int, int]:
    """The bits that an even value shifts in, and an odd one."""
    return math.floor(rate), math.ceil(rate)


def tile_search(codebook: Codebook, rate: float, device: torch.device) -> Search:
    """The search for a device. A GPU gets the Triton kernel once that has agreed with the CPU on a few tiles."""
    values = codebook_values(codebook, device)
    on_cpu = CpuSearch(values, step_bits(rate))
    if device.type != "cuda":
        return on_cpu
    if (fault := triton_obstacle(device)) is None:
        from kodkod.kernels.gpu.portable.viterbi import TritonSearch

        on_gpu = TritonSearch(values, step_bits(rate))
        if (fault := disagreement(on_gpu, on_cpu, values, rate)) is None:
            return on_gpu
    logger.warning(f"The {rate:g}-bit trellis search runs on the CPU, which is far slower. {fault}")
    return on_cpu


def disagreement(search: Search, standard: Search, values: Tensor, rate: float) -> str | None:
    tiles = torch.randn(4, 256, generator=torch.Generator().manual_seed(0)).to(values.device)
    try:
        error, expected = (
            float((values[trellis_states(pack_states(each(tiles), rate))] - tiles).square().mean())
            for each in (search, standard)
        )
    except Exception as failure:  # Triton's compiler raises nothing narrower
        return f"Its GPU kernel failed: {root_cause(failure)}."
    return None if error <= 1.02 * expected else f"Its GPU kernel has an error of {error:.3g}, not {expected:.3g}."


def pack_states(states: Tensor, rate: float) -> Tensor:
    """int32 [..., 256] -> int32 [..., 8 * rate]: the inverse of `trellis_states`."""
    even, odd = step_bits(rate)
    width = even + odd
    pairs = (states[..., 1::2] & ((1 << width) - 1)).long()  # an odd state ends with the new bits of both
    start = torch.arange(0, 128 * width, width, device=states.device)
    shifted = pairs << (48 - width - start % 32)  # the top 32 of 48 bits are the word that the pair starts in
    words = pairs.new_zeros((*pairs.shape[:-1], 4 * width + 1))
    words.index_add_(-1, start // 32, shifted >> 16)
    words.index_add_(-1, start // 32 + 1, (shifted & 0xFFFF) << 16)
    return words[..., :-1].int()
