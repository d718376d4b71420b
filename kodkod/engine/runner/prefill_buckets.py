"""The sizes of the graphs for steps that read prompts, the steps that each takes, and made-up steps to try it on."""

import random
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from kodkod.engine.batch import StepShape
from kodkod.engine.schedule.plan import Span, StepPlan
from kodkod.protocol.types import ModelInfo, pages_for

_ROWS = 16, 32, 64, 128, 256
MOST_ROWS = _ROWS[-1]
_MOST_PROMPTS = 4
_MOST_DECODES = 8  # spare decodes take programs from the real ones, so there are few
_FEWEST_MIXED_ROWS = 64


@dataclass(frozen=True)
class PrefillBucket:
    shape: StepShape
    fewest: int  # tokens of prompts. With fewer, a smaller bucket or an eager step is faster
    longest: int  # context of a prompt

    @property
    def most(self) -> int:
        """The tokens of prompts that it has room for."""
        return self.shape.tokens - self.shape.decodes

    def takes(self, step: StepShape) -> bool:
        own = self.shape
        return (
            bool(step.decodes) == bool(own.decodes)
            and step.decodes <= own.decodes
            and 0 < len(step.prefills) <= own.prompts
            and step.logit_rows <= own.logit_rows
            and self.fewest <= step.tokens - step.decodes <= self.most
            and all(prefill.length <= self.longest for prefill in step.prefills)
        )


def prefill_buckets(info: ModelInfo, batch_slots: int, chunk_size: int) -> list[PrefillBucket]:
    """Buckets for prompts alone, and for prompts beside decodes. None has more sequences than `batch_slots`."""
    beside = min(max(batch_slots // 4, 1), _MOST_PROMPTS)
    kinds = [(0, min(batch_slots, _MOST_PROMPTS), 0)]
    if batch_slots > beside:
        kinds.append((min(batch_slots - beside, _MOST_DECODES), beside, _FEWEST_MIXED_ROWS))
    buckets = []
    for decodes, prompts, fewest_rows in kinds:
        fewest = 1
        for rows in _ROWS:
            if fewest_rows <= rows <= min(chunk_size, info.cache_size, info.max_seq_len):
                buckets.append(PrefillBucket(StepShape.bounded(decodes, prompts, rows), fewest, info.max_seq_len))
                fewest = buckets[-1].most + 1
    return buckets


def shape_for(step: StepShape, buckets: Iterable[PrefillBucket]) -> StepShape | None:
    return next((replace(bucket.shape, short=step.short) for bucket in buckets if bucket.takes(step)), None)


def made_up_step(info: ModelInfo, decodes: int, counts: Sequence[int], length: int = 0) -> StepPlan:
    """Decodes and then prompts of `counts` random tokens, as consecutive parts of one text that is at least `length`
    long. Its table goes round and round the few pages that the step's own tokens need, which it overwrites."""
    sizes, spans, chance = [1] * decodes + list(counts), [], random.Random(0)
    start, pages = max(length - sum(sizes), 0), pages_for(sum(sizes))
    table = array("i", (1 + index % pages for index in range(pages_for(start + sum(sizes)))))
    for batch_slot, size in enumerate(sizes):
        span = Span(
            batch_slot=batch_slot,
            epoch=0,
            start=start,
            end=start + size,
            tokens=[chance.randrange(info.vocab_size) for _ in range(size)],
            carried_row=None,
            pages=table,
            scored=range(0),
            samples=True,
            window_pages=table if info.pools.window else None,
            states=(0, 0) if info.pools.states else (),
        )
        spans.append(span)
        start += size
    return StepPlan(spans, decodes)


def trial_step(info: ModelInfo, bucket: PrefillBucket) -> StepPlan:
    """A step that leaves a little of each kind of room in a bucket spare, where the bucket is large enough."""
    decodes, count = max(bucket.shape.decodes - 1, min(bucket.shape.decodes, 1)), bucket.most - 1
    return made_up_step(info, decodes, [count] if bucket.shape.prompts < 2 else [count // 3, count - count // 3])
