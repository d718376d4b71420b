"""Steps that a model runs as it loads, so that each kernel variant is compiled and tried before a request needs it."""

from collections.abc import Sequence

import torch

from kodkod.engine.batch import Batch
from kodkod.engine.models.model import Segment
from kodkod.engine.types import PAGE_SIZE
from kodkod.kernels.paged import PagedStep, Prefill


@torch.inference_mode()
def warm_up(segments: Sequence[Segment], row_counts: Sequence[int], vocab_size: int) -> None:
    """Runs a step of decodes and one that ends in a prefill, at each size. No size may exceed the cache, whose first
    pages are overwritten."""
    for rows in row_counts:
        for prefilled in (0, 1):
            hidden = None
            for segment in segments:
                given = None if hidden is None else hidden.to(segment.device)
                hidden = segment(given, _batch(rows, prefilled, vocab_size, segment.device))


def _batch(rows: int, prefilled: int, vocab_size: int, device: torch.device) -> Batch:
    """A sequence for each token, which sees those before it on its page."""
    row = torch.arange(rows, dtype=torch.int32, device=device)
    positions, pages = row % PAGE_SIZE, 1 + row // PAGE_SIZE
    prefills = (Prefill(1, (rows - 1) % PAGE_SIZE + 1),) * prefilled
    paged = PagedStep(positions, PAGE_SIZE + row, pages[:, None], positions + 1, rows - prefilled, prefills)
    return Batch((300 + 37 * row) % vocab_size, paged, row)
