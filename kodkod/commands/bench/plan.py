"""What a run measures, and for how long."""

import math
from dataclasses import dataclass, replace

from kodkod.engine.devices.placement import whole_pages

_JOINING_STEPS = 24  # tokens that the first sequence of a batch may generate before the last has begun


@dataclass(frozen=True)
class BenchPlan:
    batches: tuple[int, ...] = (1, 8, 32)  # rising
    contexts: tuple[int, ...] = (128, 16384)  # tokens in each prompt, rising
    prefill: int = 2048  # the prompt that is always timed, and whose rate predicts the others
    warm_steps: int = 8
    steps: int = 32  # decode steps in a sample
    samples: int = 3  # a figure is their median
    time_limit: float = 20.0  # seconds that reading a cell's prompts may be expected to take
    adapts: bool = True  # whether contexts may be shortened to what the model allows
    quick: bool = False

    @property
    def reply(self) -> int:
        """The most tokens that a sequence generates, in whole pages."""
        return whole_pages(_JOINING_STEPS + self.warm_steps + self.steps * self.samples)

    @property
    def patience(self) -> float:
        """Seconds after which a figure is good enough without more samples."""
        return self.time_limit / 5

    def within(self, positions: int) -> "BenchPlan":
        """This plan, shortened for a model that was made for `positions` tokens."""
        longest = max(positions - self.reply, positions // 2)
        contexts = tuple(sorted({min(context, longest) for context in self.contexts})) if self.adapts else self.contexts
        return replace(self, contexts=contexts, prefill=min(self.prefill, longest))


@dataclass(frozen=True)
class PlanOverrides:
    """What the command line says about the plan."""

    batches: tuple[int, ...] | None = None
    contexts: tuple[int, ...] | None = None
    time_limit: float | None = None
    quick: bool = False

    def plan(self, *, on_cpu: bool) -> BenchPlan:
        plan = _QUICK if self.quick else _CPU if on_cpu else BenchPlan()
        return replace(
            plan,
            batches=self.batches or plan.batches,
            contexts=self.contexts or plan.contexts,
            time_limit=self.time_limit or plan.time_limit,
            adapts=self.contexts is None,
        )


_CPU = BenchPlan(contexts=(64, 1024), prefill=256, warm_steps=1, steps=4)
# 72 tokens fill a page and pass the prefill threshold, so that a rehearsal takes every path.
_QUICK = BenchPlan((1, 2), (4, 72), prefill=72, warm_steps=0, steps=1, samples=1, time_limit=math.inf, quick=True)
