"""Steps that a model runs as it loads, so that each kernel variant is compiled and checked before any request."""

from collections.abc import Sequence

import torch

from kodkod.engine.batch import Batch
from kodkod.engine.devices.copies import moved
from kodkod.engine.layers.model import Segment
from kodkod.kernels.checks.dense import synthetic_step
from kodkod.protocol.types import PAGE_SIZE


@torch.inference_mode()
def warm_up(
    segments: Sequence[Segment],
    row_counts: Sequence[int],
    vocab_size: int,
    inputs: torch.Tensor | None = None,
    *,
    sharded: bool = False,
) -> None:
    """Runs a step of decodes and one that ends in a prefill, at each size. No size may exceed the cache, whose first
    pages are overwritten. `inputs` are the hidden states, if the first segment has no embedding.

    The ranks of a `sharded` model all run the same steps, whatever their cards choose, since those call collectives.
    """

    def run(rows: int) -> None:
        for prefilled in (0, 1):
            hidden = None if inputs is None else inputs[:rows]
            for segment in segments:
                given = None if hidden is None else moved(hidden, segment.device)
                hidden = segment(given, _batch(rows, prefilled, vocab_size, segment.device))

    for rows in row_counts:
        run(rows)
        # Held now, the contest leaves the larger steps to be compiled only for its winner.
        if rows == 1 and (sum(segment.choose_overlap() for segment in segments) or sharded):
            run(rows)


def _batch(rows: int, prefilled: int, vocab_size: int, device: torch.device) -> Batch:
    row = torch.arange(rows, dtype=torch.int32, device=device)
    return Batch((300 + 37 * row) % vocab_size, synthetic_step(rows, prefilled, PAGE_SIZE, device), row)
