"""Which prompts a prefill's launch takes: one that the host names, or all those in `PagedStep.bounds`.

One binary serves both. A prompt is cut into blocks of BLOCK items, SCALE to a token, and a program takes a block.
Prompt i's first block is the count of whole blocks before it plus i, so no two prompts share one, and some go unused.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.ops.attention import PagedStep


class Spans(NamedTuple):
    """A launch's prompts. Kernels take these as separate arguments, all in `do_not_specialize`."""

    bounds: Tensor  # not read without `prompts`
    prompts: int  # 0 if the host names the span
    sequence: int  # the first
    first_row: int
    rows: int  # with `prompts`, the most that they can have together

    def blocks(self, scale: int, block: int) -> int:
        return self.rows * scale // block + self.prompts if self.prompts else -(-self.rows * scale // block)


def spans_of(step: PagedStep, rows: int, unread: Tensor) -> list[Spans]:
    """The launches for the prefills of a step of `rows` rows. `unread` is any int32 tensor on the device."""
    row, launches = step.decodes, []
    if step.bounds is not None:
        assert not step.prefills and len(step.bounds) > 1
        return [Spans(step.bounds, len(step.bounds) - 1, step.decodes, row, rows - row)]
    for sequence, span in enumerate(step.prefills, step.decodes):
        launches.append(Spans(unread, 0, sequence, row, span.count))
        row += span.count
    return launches


@triton.jit
def nth_span(bounds, prompts, first_row, count, prompt, SCALE: tl.constexpr, BLOCK: tl.constexpr):
    """A prompt's first row, its count of rows, and its first block."""
    start = tl.load(bounds + prompt, prompts > 0, other=first_row)
    end = tl.load(bounds + prompt + 1, prompts > 0, other=first_row + count)
    return start, end - start, tl.maximum(start - first_row, 0) * SCALE // BLOCK + prompt


@triton.jit
def find_span(bounds, prompts, first_row, count, block, SCALE: tl.constexpr, BLOCK: tl.constexpr):
    """The last prompt that begins at or before `block`, followed by its `nth_span`. It may end before that block."""
    prompt = block * 0
    for later in range(1, prompts):
        prompt += (nth_span(bounds, prompts, first_row, count, later, SCALE, BLOCK)[2] <= block).to(tl.int32)
    start, own, first_block = nth_span(bounds, prompts, first_row, count, prompt, SCALE, BLOCK)
    return prompt, start, own, first_block
