"""Times an engine in this process, through `Engine.step`."""

import itertools
import random
import statistics
from collections.abc import Sequence

from kodkod.commands.bench.cells import Skipped
from kodkod.commands.bench.device import Clock
from kodkod.commands.bench.plan import BenchPlan
from kodkod.engine.core import Engine
from kodkod.engine.devices.placement import whole_pages
from kodkod.engine.layers.model import Transformer
from kodkod.errors import KodkodError
from kodkod.protocol.types import PAGE_SIZE, Event, Failed, Finished, LoadOptions, Request, Sampling
from kodkod.text.tokenizer import Tokenizer

_GREEDY = Sampling(temperature=0.0)


def cache_needed(plan: BenchPlan, context: int, batch: int) -> int:
    """Tokens of cache in which no sequence of the batch waits or is preempted."""
    return batch * whole_pages(context + plan.reply)


def timed_engine(model: Transformer, tokenizer: Tokenizer, options: LoadOptions) -> Engine:
    """An engine that does not pace prompts, or a large batch's first replies would end before the last began."""
    return Engine(model, tokenizer, options, paced=False)


class SteppedEngine:
    def __init__(self, engine: Engine, plan: BenchPlan, clock: Clock) -> None:
        self._engine = engine
        self._plan = plan
        self._clock = clock
        self._ids = itertools.count()
        self._random = random.Random(0)
        self._prompts: dict[int, list[tuple[int, ...]]] = {}  # of the batches so far, by context

    def check_room(self, context: int, batch: int) -> None:
        info, needed = self._engine.info, cache_needed(self._plan, context, batch)
        if needed > info.cache_size or context + self._plan.reply > info.max_seq_len:
            raise Skipped(
                f"A cache of {needed} tokens does not fit in memory. Fewer bits in --cache-mode make it smaller."
            )

    def first_token(self, context: int) -> tuple[int, float]:
        prompt = self._new_prompt(context)
        start = self._clock()
        self._submit([prompt], 1)
        (finished,) = self._drain()
        return context - finished.cached_tokens, self._clock() - start

    def decode_rate(self, context: int, batch: int) -> float:
        plan, ids = self._plan, []
        prompts = self._prompts.setdefault(context, [])
        fresh = [self._new_prompt(context) for _ in range(batch - len(prompts))]
        prompts += fresh
        try:
            # With their prompts in the prefix cache, the sequences begin together and stay the same length.
            if context > PAGE_SIZE:
                ids += self._submit(fresh, 0)
                self._drain()
            ids += (replies := self._submit(prompts[:batch], plan.reply))
            silent = set(replies)
            while silent:
                silent -= {event.id for event in self._step()}
            steps = self._warm_up()
            seconds = statistics.median(self._decode(steps) for _ in range(plan.samples))
            if self._engine.stats().running != batch:
                raise Skipped("Some sequences ended before the batch had been timed. Try a smaller --batch.")
            return batch * steps / seconds
        finally:
            for number in ids:
                self._engine.cancel(number)
            self._engine.step()  # collects the step that is still in flight

    def _warm_up(self) -> int:
        """Returns the steps for a sample: fewer than planned on kernels so slow that they would take minutes."""
        plan = self._plan
        if plan.quick:
            return plan.steps
        affordable = int(plan.patience / plan.samples / self._decode(1))
        self._decode(min(plan.warm_steps - 1, affordable))
        return max(min(plan.steps, affordable), 1)

    def _decode(self, steps: int) -> float:
        start = self._clock()
        for _ in range(steps):
            self._step()
        return self._clock() - start

    def _new_prompt(self, length: int) -> tuple[int, ...]:
        return tuple(self._random.choices(range(self._engine.info.vocab_size), k=length))

    def _submit(self, prompts: Sequence[tuple[int, ...]], max_tokens: int) -> list[int]:
        requests = [Request(next(self._ids), prompt, max_tokens, _GREEDY, ignore_eos=True) for prompt in prompts]
        for request in requests:
            self._engine.submit(request)
        return [request.id for request in requests]

    def _drain(self) -> list[Finished]:
        finished = []
        while self._engine.busy:
            finished += [event for event in self._step() if isinstance(event, Finished)]
        return finished

    def _step(self) -> list[Event]:
        events = self._engine.step()
        for event in events:
            if isinstance(event, Failed):
                if "memory" in event.message:
                    raise Skipped("The device ran out of memory in a step. Ask for a smaller --batch or --context.")
                raise KodkodError(event.message)
        return events
