"""A batch's sampling parameters on the device, and which stages any of its rows needs."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from kodkod.engine.devices.copies import upload
from kodkod.engine.sampling.filters import COLDEST
from kodkod.engine.sampling.penalties import window
from kodkod.engine.sampling.stage import NEUTRAL, Transform, clamp, stage
from kodkod.engine.sampling.table import PENALTIES, SAMPLERS, SKEW
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import Sampling
from kodkod.text.vocabulary import Mask

_UNUSED_ROW = Sampling(temperature=0.0, seed=0)
_RARE = [each for each in (*SAMPLERS, SKEW) if isinstance(each, Transform) and "temperature" not in each.fields]
_Kept = TypeVar("_Kept")


class Ahead(NamedTuple):
    """What a row of a draft supposes. It draws just what its sequence would draw after `guesses`, under `mask`."""

    guesses: tuple[int, ...] = ()
    mask: Mask | None = None


class ByBatchSlot(Generic[_Kept]):
    """An object for each batch slot, built anew when its sequence changes or has tokens taken back."""

    def __init__(self, build: Callable[[Sequence], _Kept]) -> None:
        self._build = build
        self._kept: dict[int | None, tuple[int, _Kept]] = {}

    def __getitem__(self, sequence: Sequence) -> _Kept:
        kept = self._kept.get(sequence.batch_slot)
        if kept is None or kept[0] != sequence.epoch:
            kept = self._kept[sequence.batch_slot] = sequence.epoch, self._build(sequence)
        return kept[1]


class SamplingParams:
    """A batch's stages, kept while the batch stays the same. One that no row needs is None, or is left out."""

    def __init__(self, sequences: list[Sequence | None], known: int, device: torch.device) -> None:
        rows = [_UNUSED_ROW if sequence is None else sequence.request.sampling for sequence in sequences]
        present = {index: sequence for index, sequence in enumerate(sequences) if sequence is not None}
        self.seeds = [row.seed or 0 for row in rows]
        self.batch_slots = upload(
            [(sequence and sequence.batch_slot) or 0 for sequence in sequences], torch.int64, device
        )
        self.bias = _bias(rows, known, device)
        self.dry = {at: each for at, each in present.items() if rows[at].dry_multiplier}

        penalized = {at: each for at, each in present.items() if is_penalized(rows[at])}
        self.windowed = {at: each for at, each in penalized.items() if is_windowed(each)}
        self.window = stage(window.penalize, {at: penalties_of(rows[at]) for at in self.windowed}, len(rows), device)
        self.counted = [each for at, each in penalized.items() if at not in self.windowed]
        whole = [NEUTRAL if at in self.windowed else row for at, row in enumerate(rows)]
        self.penalties = list(filter(None, (penalty.stage(whole, known, device) for penalty in PENALTIES)))

        noise = [[float(not is_greedy(row))] for row in rows]
        self.noise = None if all(map(is_greedy, rows)) else upload(noise, torch.float32, device)
        drawn = [NEUTRAL if is_greedy(row) else row for row in rows]
        self.stages = list(filter(None, (sampler.stage(drawn, known, device) for sampler in SAMPLERS)))
        self.xtc = {at: each for at, each in present.items() if drawn[at].xtc_probability}
        self.steered = {at: each for at, each in present.items() if is_steered(drawn[at])}
        self.skew = SKEW.stage(drawn, known, device)


def is_rare(row: Sampling) -> bool:
    """Whether it draws with a sampler beyond temperature, top-k, top-p and min-p. Those add up floats along a row."""
    rare = row.top_a or row.xtc_probability or is_steered(row) or any(each.applies(row) for each in _RARE)
    return bool(rare) and not is_greedy(row)


def is_greedy(row: Sampling) -> bool:
    return row.temperature < COLDEST or row.top_k == 1 or row.top_p == 0


def is_penalized(row: Sampling) -> bool:
    return (row.repetition_penalty, row.presence_penalty, row.frequency_penalty) != (1, 0, 0)


def is_windowed(sequence: Sequence) -> bool:
    """Whether its penalties see only some of its tokens."""
    return is_penalized(row := sequence.request.sampling) and 0 < row.penalty_range < sequence.limit


def is_steered(row: Sampling) -> bool:
    return row.mirostat or row.adaptive_target is not None


def penalties_of(row: Sampling) -> tuple[float, ...]:
    return tuple(value for penalty in PENALTIES for value in penalty.parameters_of(row))


def _bias(rows: list[Sampling], known: int, device: torch.device) -> tuple[Tensor, Tensor] | None:
    """The logit bias: cells of the flattened scores, and what to add to them."""
    cells = {
        index * known + token: clamp(bias)
        for index, row in enumerate(rows)
        for token, bias in row.logit_bias
        if token < known
    }
    if not cells:
        return None
    return upload(list(cells), torch.int64, device), upload(list(cells.values()), torch.float32, device)
