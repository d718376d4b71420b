"""Lets the card choose which steps with prompts are replayed.

A graph saves the host's launches, but computes its spare rows too, and attends with the packed kernel at any length. So
each bucket is timed against an eager step at the fewest tokens and the longest context that it would take, and is
narrowed until it wins. Two blocks of each kind stand for a segment, since both ways cost the same in each block.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor

from kodkod.engine.batch import StepShape
from kodkod.engine.layers.block import Block
from kodkod.engine.layers.interface import Layer, TokenMixer
from kodkod.engine.layers.model import Segment
from kodkod.engine.layers.moe import Moe
from kodkod.engine.runner.inputs import StepInputs
from kodkod.engine.runner.prefill_buckets import MOST_ROWS, PrefillBucket, made_up_step, trial_step
from kodkod.engine.schedule.plan import StepPlan
from kodkod.engine.sharding.exchange import Gathered, Join, LoneCollectives, alone, summed
from kodkod.kernels.checks.comparison import Tolerance, check_results
from kodkod.kernels.choice.chooser import STANDARD, Chooser, Prepare
from kodkod.kernels.ops.attention import Cache
from kodkod.kernels.ops.recording.capture import CudaRecorder
from kodkod.kernels.ops.recording.graph_break import Work, diverted
from kodkod.protocol.types import ModelInfo

PREFILL_GRAPHS = "prefill-graphs"

_SHORT, _MIDDLING = 2048, 16384  # contexts
_TOLERANCE = Tolerance(worst=None, median=0.05, if_finite=True)  # rounding may change a row's experts or cached codes

_AnyLayer = TypeVar("_AnyLayer", bound=Layer)


def triton_chooser(segment: Segment) -> Chooser | None:
    """The chooser of a segment's card, or None unless it has blocks or a head on Triton's kernels on a GPU."""
    if segment.device.type != "cuda":
        return None
    norms = [block.mlp_norm for block in segment.blocks[:1]] + ([] if segment.head is None else [segment.head.norm])
    return norms[0].kernels.chooser if norms and norms[0].kernels.costs.fused else None


class PrefillContest:
    """The contests of one segment. They overwrite the cache's first pages, and call no collective."""

    def __init__(self, segment: Segment, info: ModelInfo, inputs: StepInputs) -> None:
        self._segment, self._info, self._inputs = segment, info, inputs
        self.has_captured = False  # which empties torch's memory cache

    @property
    def is_possible(self) -> bool:
        """Whether a graph could hold the segment's whole step, whatever its prompts."""
        if self._segment.device.type != "cuda":
            return False
        if not (blocks := self._segment.blocks):
            return True
        if triton_chooser(self._segment) is None or not all(block.attention.reads_bounds for block in blocks):
            return False
        return not (any(isinstance(block.mlp, Moe) for block in blocks) and self._has_host_work())

    def narrowed(self, bucket: PrefillBucket) -> PrefillBucket | None:
        """The bucket for those of its steps that it is faster on, if there are any."""
        if not self._segment.blocks:
            return bucket
        wins = partial(self._wins, bucket, cache(partial(self._checked_graph, bucket)))
        # A power of two, so that a load with a little more or less room finds the same contests in the record.
        whole = 1 << (self._info.max_seq_len.bit_length() - 1)
        short, counts = min(_SHORT, whole), (bucket.fewest, (bucket.fewest + bucket.most) // 2)
        if (fewest := next((count for count in counts if wins(max(count, 2), short)), None)) is None:
            return None
        lengths = dict.fromkeys((whole, min(_MIDDLING, whole)))
        longest = next((length for length in lengths if wins(max(fewest, 2), length)), short)
        return replace(bucket, fewest=fewest, longest=min(bucket.longest, 2 * whole if longest == whole else longest))

    def _wins(self, bucket: PrefillBucket, graph: Callable[[], Work], count: int, length: int) -> bool:
        shape, chooser = bucket.shape, triton_chooser(self._segment)
        assert chooser is not None
        plan = made_up_step(self._info, min(shape.decodes, 1), [count], length)
        candidates: dict[str, Prepare] = {
            STANDARD: lambda: self._staged(plan, StepShape.of(plan), partial(self._run_eagerly, plan)),
            PREFILL_GRAPHS: lambda: self._staged(plan, shape, graph()),
        }
        step = f"{count} tokens in {shape.tokens} rows with {shape.decodes} decodes, at {length}"
        return chooser.choose("short prefill", f"{self._description}; {step}", candidates, eager=True) != STANDARD

    def _staged(self, plan: StepPlan, shape: StepShape, run: Callable[[], object]) -> Work:
        staged = self._inputs.stage(plan, shape)

        def work() -> None:
            self._inputs.upload(staged)
            run()

        return work

    def _checked_graph(self, bucket: PrefillBucket) -> Work:
        """Captures the blocks at the bucket's shape, and holds what their replay adds to what an eager step does."""
        while self._unchecked:  # the step below has no earlier context
            self._unchecked[-1].check_bounds()
            self._unchecked.pop()
        shape, plan, device = bucket.shape, trial_step(self._info, bucket), self._segment.device
        step = StepShape.of(plan)
        hidden, spare = self._noise[: shape.tokens].clone(), shape.decodes - step.decodes
        hidden[: shape.decodes] = self._noise[0]  # spare decodes share a slot, so they must store the same
        given, result = hidden[spare : spare + step.tokens], torch.empty_like(hidden)

        def work() -> None:
            torch.sub(self._blocks(hidden, self._inputs.batch(device, shape)), hidden, out=result)

        self._inputs.upload(self._inputs.stage(plan, step))
        sizes = [step.decodes, *(prefill.count for prefill in step.prefills)]
        expected = (self._blocks(given, self._inputs.batch(device, step)) - given).split_with_sizes(sizes)
        self._inputs.upload(self._inputs.stage(plan, shape))
        self.has_captured = True
        graph = _Graph(CudaRecorder(device).capture(work), work)
        result.zero_()
        graph()
        decoded, _, *read, _ = result.split_with_sizes([sizes[0], spare, *sizes[1:], shape.tokens - sum(sizes) - spare])
        check_results(lambda: list(filter(len, (decoded, *read))), list(filter(len, expected)), _TOLERANCE)
        return graph

    def _run_eagerly(self, plan: StepPlan) -> Tensor:
        shape = StepShape.of(plan)
        return self._blocks(self._noise[: shape.tokens], self._inputs.batch(self._segment.device, shape))

    def _has_host_work(self) -> bool:
        """Whether any experts are offloaded. A CPU would pay in full for the spare rows."""
        plan, found = made_up_step(self._info, 1, []), list[Work]()

        def take(work: Work) -> None:
            found.append(work)
            work()

        self._inputs.upload(self._inputs.stage(plan, StepShape.of(plan)))
        with diverted(take):
            self._run_eagerly(plan)
        return bool(found)

    @cached_property
    def _unchecked(self) -> list[Cache]:
        """A cache of each kind, until it has passed its check."""
        caches = (block.attention.cache for block in self._blocks.blocks)
        return list({cache.spec: cache for cache in caches if isinstance(cache, Cache)}.values())

    @cached_property
    def _noise(self) -> Tensor:
        noise = torch.randn(MOST_ROWS, self._segment.width, generator=torch.Generator().manual_seed(0))
        return noise.to(self._segment.device)

    @cached_property
    def _blocks(self) -> Segment:
        blocks = self._segment.abridged().blocks
        own = (replace(block, attention=_unjoined(block.attention), mlp=_unjoined(block.mlp)) for block in blocks)
        return replace(self._segment, embedding=None, head=None, blocks=tuple(own))

    @cached_property
    def _description(self) -> str:
        blocks, width = self._segment.blocks, len(self._segment.blocks[0].mlp_norm.weights.weight)
        kinds = dict.fromkeys(map(_describe, blocks))
        return f"{self._info.summary.partition(';')[0]}, hidden {width}, {' and '.join(kinds)}"


@dataclass(frozen=True)
class _Graph:
    replay: Work
    work: Work  # keeps alive the tensors that the graph reads and writes

    def __call__(self) -> None:
        self.replay()


def _describe(block: Block) -> str:
    """What sets a block's costs apart in the record: its heads and cache, and the kinds of its projections."""
    mixer, heads = block.attention, "recurrent"
    if isinstance(mixer.cache, Cache):
        spec = mixer.cache.spec
        heads = f"{spec.heads}/{spec.kv_heads} x {spec.head_dim} at {spec.key_bits},{spec.value_bits} bits"
    parts = mixer.entry, mixer.output, block.mlp, block.mlp.entry
    return f"{heads} ({', '.join(dict.fromkeys(type(part).__name__ for part in parts))})"


def _unjoined(layer: _AnyLayer) -> _AnyLayer:
    """A rank's layer without the other ranks. It runs the same kernels, on the same shapes."""

    def local(join: Join) -> Join:
        if isinstance(join, Gathered):
            return replace(join, collectives=LoneCollectives(len(join.runs)))
        return join if join is alone else summed(LoneCollectives(1))

    if isinstance(layer, TokenMixer) and layer.join_heads is not None:
        return replace(layer, join=local(layer.join), join_heads=local(layer.join_heads))
    return replace(layer, join=local(layer.join))
