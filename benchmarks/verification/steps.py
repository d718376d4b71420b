"""The model and the two steps that are compared."""

from array import array
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

from kodkod.engine.layers.model import Transformer
from kodkod.engine.loading.loader import load_checkpoint
from kodkod.engine.schedule.plan import Span, StateExtras, StepPlan
from kodkod.engine.synthetic.checkpoint import synthetic_checkpoint
from kodkod.models.shapes import SHAPES
from kodkod.protocol.types import CacheMode, Drafting, KernelChoice, LoadOptions, pages_for

DRAFTED = 7


@dataclass(frozen=True)
class Subject:
    shape: str = "qwen3.5-27b"
    context: int = 32768

    def load(self, device: str, kernels: KernelChoice, **sizes: Any) -> Transformer:
        """The whole model, made of four layers that repeat. `sizes` replace entries of its config. If they leave
        fewer layers, the first stands in for those before it."""
        whole = SHAPES[self.shape]
        with mock.patch.dict(SHAPES, {self.shape: whole | sizes}):
            checkpoint = synthetic_checkpoint(self.shape, "exl3", 4.0)
        options = LoadOptions(checkpoint.folder, self.context, self.context, CacheMode(4, 4), 64, 1, (device,))
        model = load_checkpoint(checkpoint, replace(options, kernels=kernels, draft=Drafting(tokens=DRAFTED)))
        (segment,) = model.segments
        period = [*[segment.blocks[0]] * (4 - len(segment.blocks)), *segment.blocks]
        blocks = tuple(period[layer % 4] for layer in range(whole["num_hidden_layers"]))
        return replace(model, segments=(replace(segment, blocks=blocks),))

    def step(self, model: Transformer, drafted: int) -> StepPlan:
        """One sequence's step near the end of the context. Before a draft, as long a one has been accepted whole."""
        start, pages = self.context - DRAFTED - 2, array("i", range(1, pages_for(self.context) + 1))
        span = Span(0, 0, start, start + 1 + drafted, [0] * (1 + drafted), None, pages, range(0), True, drafted)
        if model.info.pools.states:
            span.states = (1, 1, *[0] * drafted)
            span.state_extras = StateExtras(applied=range(drafted), recorded=range(drafted, 2 * drafted))
        return StepPlan([span], decodes=1)
