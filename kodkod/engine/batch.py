"""One step's input to a model, on one device."""

from dataclasses import dataclass, field

from torch import Tensor

from kodkod.engine.schedule.plan import StepPlan
from kodkod.kernels.ops.attention import PagedStep, Prefill


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # int32 [T]
    paged: PagedStep
    logit_rows: Tensor  # int32 [R]: the tokens that need logits; may be empty
    windowed: PagedStep | None = None  # for window layers, if they have pages of their own


@dataclass(frozen=True)
class StepShape:
    """All that the host knows of a step while it runs. Steps of one shape can share a graph."""

    decodes: int
    prefills: tuple[Prefill, ...]
    logit_rows: int
    short: bool = field(default=False, compare=False)  # LongRoPE's short factors, which change only the rotary tables
    prompts: int = 0  # places for prefills that are read on the device, in place of `prefills`
    prompt_rows: int = 0  # the rows that those share

    @property
    def tokens(self) -> int:
        return self.decodes + self.prompt_rows + sum(prefill.count for prefill in self.prefills)

    @property
    def sequences(self) -> int:
        return self.decodes + self.prompts + len(self.prefills)

    @property
    def stops(self) -> int:
        return sum(len(prefill.stops) for prefill in self.prefills)

    @classmethod
    def of(cls, plan: StepPlan) -> "StepShape":
        spans = plan.spans[plan.decodes :]
        prefills = tuple(Prefill(span.end - span.start, span.end, span.state_extras.stops) for span in spans)
        rows = sum(span.sampled_rows + len(span.scored) for span in plan.spans)
        return cls(plan.decode_rows, prefills, rows, plan.short)

    @classmethod
    def bucket(cls, size: int, short: bool = False) -> "StepShape":
        return cls(size, (), size, short)

    @classmethod
    def bounded(cls, decodes: int, prompts: int, tokens: int) -> "StepShape":
        """The shape of a graph for steps with prefills. It has a row of logits for each sequence."""
        return cls(decodes, (), decodes + prompts, prompts=prompts, prompt_rows=tokens - decodes)
