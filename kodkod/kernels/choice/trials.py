"""The steps on which the ways of attention and of a recurrent layer are checked and timed.

Each trial is a `Prepare`, given a function that makes a layer of the candidate's way and one for the standard way.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kodkod.kernels.ops.attention import AttentionSpec, Cache, PagedStep, Prefill, Rotary, paged_step
from kodkod.kernels.ops.recording.dry_run import is_dry
from kodkod.kernels.ops.recording.graph_break import Work
from kodkod.kernels.ops.recurrent import Recurrence, Run, state_step
from kodkod.system.units import ceil_div

MakeCache = Callable[[AttentionSpec, int, Rotary], Cache]
MakeRecurrence = Callable[[int], Recurrence]
"""Takes the count of slots."""

_CONTEXT, _WINDOW = 2048, 1024
_FEW_ROWS, _MANY_ROWS = 8, 24
_CHECKED_CONTEXT, _CHECKED_WINDOW = 540, 520  # long enough to be split. The tokens that no step brings are zero


class AttentionTrial:
    """A layer's contests. Its window is replaced by one that hides some of a trial's tokens."""

    def __init__(self, spec: AttentionSpec, rotary: Rotary, standard: MakeCache) -> None:
        self._spec, self.standard = spec, standard
        self._device, self._gains = rotary.cos.device, rotary.query_gains is not None

    @property
    def shape(self) -> str:
        spec = self._spec
        extras = {"window": spec.window, "cap": spec.softcap, "sinks": spec.sinks, "gates": spec.gated}
        heads = f"{spec.heads} heads of {spec.head_dim} on {spec.kv_heads}, {spec.key_bits},{spec.value_bits} bits"
        return ", ".join([heads, *(name for name, value in extras.items() if value)])

    def prefill(self, make: MakeCache) -> Work:
        """Times a chunk of a long prompt, and a short turn of a chat."""
        self._check(make, [([Prefill(37, 37)], 0), ([Prefill(33, 70)], 0), ([Prefill(9, _CHECKED_CONTEXT)], 0)])
        steps = [([Prefill(count, _CONTEXT)], 0) for count in (512, 32)]
        return self._work(make, _CONTEXT, steps)

    def decode(self, make: MakeCache, rows: range) -> Work:
        """Times sequences that have twice `_CONTEXT` tokens between them. If `rows` begin with 1, that is one sequence,
        its draft, and a small batch."""
        fewest = rows[0]  # so that the candidate serves each step
        runs = [_run(fewest + 4, 65 + fewest), _run(fewest, 65 + 2 * fewest), _run(fewest + 3, _CHECKED_CONTEXT)]
        self._check(make, [([Prefill(61, 61)], 0), *runs])
        count = max(min(rows[-1], _FEW_ROWS if 1 in rows else _MANY_ROWS), rows[0])
        context = 2 * _CONTEXT // count
        batch = self._work(make, context, [([Prefill(1, context)] * count, count)], count)
        if 1 not in rows:
            return batch
        lone = self._work(make, 2 * _CONTEXT, [_run(each, 2 * _CONTEXT) for each in (1, count)])

        def both() -> None:
            batch()
            lone()

        return both

    def _check(self, make: MakeCache, steps: Sequence[tuple[Sequence[Prefill], int]]) -> None:
        if make is self.standard:
            return
        got, expected = (
            [call() for call in self._calls(each, _CHECKED_CONTEXT, _CHECKED_WINDOW, steps, 1)]
            for each in (make, self.standard)
        )
        # A value on the edge between two codes may take either.
        _require_close(
            torch.cat(got), torch.cat(expected), 0.5 / (1 << min(self._spec.key_bits, self._spec.value_bits))
        )

    def _work(
        self, make: MakeCache, context: int, steps: Sequence[tuple[Sequence[Prefill], int]], sequences: int = 1
    ) -> Work:
        calls = self._calls(make, context, _WINDOW, steps, sequences)

        def work() -> None:
            for call in calls:
                call()

        return work

    def _calls(
        self, make: MakeCache, context: int, window: int, steps: Sequence[tuple[Sequence[Prefill], int]], sequences: int
    ) -> list[Callable[[], Tensor]]:
        """A call for each step, on one new cache. A step is its spans and its count of decodes."""
        # A layer that reads another's cache is tried as that one is, on a cache of its own.
        projected = 3 if self._spec.projected == 1 else self._spec.projected
        spec, device = replace(self._spec, window=self._spec.window and window, projected=projected), self._device
        angles = torch.outer(torch.arange(context), torch.linspace(0, 1, spec.head_dim // 2)).to(device)
        gains = torch.linspace(1, 1.5, context, device=device) if self._gains else None
        pages = sequences * ceil_div(context, spec.page_size)
        cache = make(spec, pages, Rotary(angles.cos(), angles.sin(), gains))
        tables = torch.arange(pages - 1, -1, -1, dtype=torch.int32, device=device).view(sequences, -1)

        def call_of(spans: Sequence[Prefill], decodes: int) -> Callable[[], Tensor]:
            step = paged_step(tuple(spans), decodes, tables.expand(len(spans), -1).contiguous(), spec.page_size)
            qkv = _noise(len(step.slots), spec.widths, device)
            return lambda: cache.unprojected(qkv, step)

        return [call_of(*step) for step in steps]


def _run(rows: int, length: int) -> tuple[list[Prefill], int]:
    """The step in which one sequence's `rows` decodes bring it to `length`."""
    return [Prefill(1, length - back) for back in reversed(range(rows))], rows


def recurrent_trial(make: MakeRecurrence, standard: MakeRecurrence) -> Work:
    """Times a lone token, a token with a draft, one that follows a half-accepted draft, and a few sequences."""
    slots, drafted = 4, 7
    recurrence = make(slots)
    recurrence.allocate_records(drafted)
    shape, on = recurrence.weights.shape, recurrence.states
    inputs = _noise(1 + drafted, [shape.channels, shape.width, shape.value_heads, shape.value_heads], on.device)
    runs = [Run(1, 1), Run(1, 1, 1, recorded=range(drafted)), Run(1, 1, 5, applied=range(3))]
    batch = [Run(slot, slot) for slot in range(1, slots + 1)]
    steps = [state_step(decodes, [], on) for decodes in (*([each] for each in runs), batch)]

    def run(layer: Recurrence, step: PagedStep) -> Tensor:
        qkv, gate, strength, decay = (x[: step.decodes] for x in inputs)
        return layer(qkv, gate, strength, decay, step)

    if make is not standard:
        layers = recurrence, standard(slots)
        layers[1].allocate_records(drafted)
        got, expected = (torch.cat([run(layer, step) for step in steps]) for layer in layers)
        _require_close(got, expected, 0.04)  # the norm magnifies the rounding of a faint head
        _require_close(recurrence.states.flatten(1), layers[1].states.flatten(1))
        _require_close(recurrence.history.flatten(1), layers[1].history.flatten(1))

    def work() -> None:
        for step in steps:
            run(recurrence, step)

    return work


def describe_rows(rows: range) -> str:
    return "1 row" if rows[-1] == 1 else f"{rows[0]} to {rows[-1]} rows"


def _noise(rows: int, widths: Sequence[int], device: torch.device) -> list[Tensor]:
    generator = torch.Generator().manual_seed(rows)
    return [torch.randn(rows, width, generator=generator).half().to(device) for width in widths]


def _require_close(got: Tensor, expected: Tensor, allowance: float = 0.0) -> None:
    """Each row may be off by 1% of its largest value, and the allowance."""
    if is_dry():
        return
    errors = (got.float() - expected).abs().amax(-1) / expected.float().abs().amax(-1).clamp(min=1e-4)
    if not (error := float(errors.max())) <= 0.01 + allowance:  # so written that NaN fails
        raise ArithmeticError(f"its result is off by {error:.1%}")
