"""Runs rows of tokens through the engine, and hands out the log-probabilities at every position."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from kodkod.commands.eval.subject import EvalSubject
from kodkod.engine.layers.model import Transformer
from kodkod.engine.loading.loader import load_checkpoint
from kodkod.engine.runner.runner import Runner
from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.engine.schedule.sequence import Sequence as Row
from kodkod.errors import KodkodError
from kodkod.protocol.types import PAGE_SIZE, Request

logger = logging.getLogger(__name__)

MEMORY_ADVICE = "Free some memory, lower --length, or choose other devices with --devices or --reference-devices."

_PIECE = 16  # positions whose float64 temporaries fit in the room that a plan keeps for scoring a step


def load_subject(subject: EvalSubject, length: int, progress: Callable[[int, int], None]) -> Transformer:
    """Load the subject with a cache for one row."""
    options = replace(
        subject.options,
        max_seq_len=length,
        cache_size=None,
        chunk_size=subject.step_rows,
        max_batch_size=1,
        tensor_parallel=False,
    )
    try:
        model = load_checkpoint(subject.checkpoint, options, progress)
    except KodkodError as error:
        if not str(error).startswith("Not enough memory"):
            raise
        # The loader's advice names settings of the server.
        raise KodkodError(f"{subject.folder}: {str(error).split('. ')[0]}. {MEMORY_ADVICE}") from error
    logger.info("Loaded %s: %s", subject.folder, model.info.summary)
    return model


def log_probabilities(
    subject: EvalSubject, model: Transformer, rows: Sequence[list[int]]
) -> Iterator[tuple[int, int, Tensor]]:
    """Yield a row's index, a position in it, and float64 [n, vocab_size] for the n positions from there.

    A prefill stores its keys and values before it attends, so even a row's first token sees the cache's rounding.
    """
    step = subject.step_rows
    runner, pages = Runner(model, 1, step, graphs=False), model.info.cache_size // PAGE_SIZE
    for index, row in enumerate(rows):
        scheduler = Scheduler(pages, step, 1, pools=model.info.pools, short_length=model.info.short_length)
        scheduler.add(sequence := Row(Request(index, tuple(row), max_tokens=0), len(row)))
        while sequence.backlog:
            (span,) = (plan := scheduler.plan()).spans
            start, end = span.start, span.end
            span.scored = range(start, end)  # the last position too, which scores no token of the row
            logits = runner.forward(plan)
            scheduler.settle(span)
            for offset in range(0, end - start, _PIECE):
                piece = logits[offset : offset + _PIECE]
                if not bool((finite := piece.isfinite().all(-1)).all()):
                    raise _not_finite(subject, index, start + offset + int(finite.int().argmin()))
                yield index, start + offset, piece.double().log_softmax(-1)


def _not_finite(subject: EvalSubject, row: int, position: int) -> KodkodError:
    return KodkodError(
        f"{subject.folder} gives NaN or infinite logits at token {position + 1} of row {row + 1}. Its weights are "
        "damaged or overflow FP16: try --devices cpu, and if that fails too, download or convert the model again."
    )
