"""A batch's sampling parameters on the device, and which stages any of its rows needs."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from kodkod.engine.devices.copies import upload
from kodkod.engine.sampling import transforms
from kodkod.engine.sampling.filters import COLDEST
from kodkod.engine.sampling.penalties import window
from kodkod.engine.sampling.stage import Stage, stage
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import Sampling

_LARGEST = 1e9
"""Settings are clamped to this magnitude, which keeps float32 scores finite."""

_STEEPEST_CURVE = 1e3
_STRONGEST_SKEW = 10.0

_NEUTRAL = Sampling()
_UNUSED_ROW = Sampling(temperature=0.0, seed=0)


def clamp(value: float, low: float = -_LARGEST, high: float = _LARGEST) -> float:
    return min(max(value, low), high)


class SamplingParams:
    """Kept while the batch stays the same. A stage that no row needs is None, or has no rows."""

    def __init__(self, sequences: list[Sequence | None], known: int, device: torch.device) -> None:
        self._batch, self._device = len(sequences), device
        rows = [_UNUSED_ROW if sequence is None else sequence.request.sampling for sequence in sequences]
        present = {index: sequence for index, sequence in enumerate(sequences) if sequence is not None}
        self.seeds = [row.seed or 0 for row in rows]
        self.batch_slots = upload(
            [(sequence and sequence.batch_slot) or 0 for sequence in sequences], torch.int64, device
        )
        self.bias = _bias(rows, known, device)
        self.banning = {at: each for at, each in present.items() if rows[at].banned_tokens or rows[at].allowed_tokens}
        self.dry = {at: each for at, each in present.items() if rows[at].dry_multiplier}

        penalized = {at: each for at, each in present.items() if _is_penalized(rows[at])}
        self.windowed = {at: each for at, each in penalized.items() if 0 < rows[at].penalty_range < each.limit}
        self.window = self._stage(window.penalize, {at: _penalties(rows[at]) for at in self.windowed})
        self.counted = [each for at, each in penalized.items() if at not in self.windowed]
        whole = [_penalties(_NEUTRAL if at in self.windowed else row) for at, row in enumerate(rows)]

        drawn = [_NEUTRAL if _is_greedy(row) else row for row in rows]
        fixed = [1 if _is_dynamic(row) else clamp(row.temperature) for row in drawn]
        columns = _columns(
            device,
            *(([each[which] for each in whole], neutral) for which, neutral in enumerate(_penalties(_NEUTRAL))),
            ([1 if row.temperature_last else value for row, value in zip(drawn, fixed, strict=True)], 1),
            ([value if row.temperature_last else 1 for row, value in zip(drawn, fixed, strict=True)], 1),
            ([row.top_p for row in drawn], 1),
            ([row.min_p for row in drawn], 0),
            ([float(not _is_greedy(row)) for row in rows], 0),
        )
        self.repetition, self.frequency, self.presence, self.temperature, self.last_temperature = columns[:5]
        top_p, min_p, self.noise = columns[5:]
        self.log_min_p = None if min_p is None else min_p.log()
        self.top_p = None if top_p is None else (top_p, top_p >= 1)  # with the rows that are exempt
        # How many of its best tokens a row can need.
        self.depth = max((min(row.top_k or known, known) for row in drawn if row.top_k or row.top_p < 1), default=0)
        self.top_k: tuple[Tensor, Tensor] | None = None  # the last rank kept, and the rows that are exempt
        if any(row.top_k for row in drawn):
            top_k = upload([[min(row.top_k, known)] for row in drawn], torch.int64, device)
            self.top_k = (top_k - 1).clamp_(min=0), top_k == 0

        self.xtc = {at: each for at, each in present.items() if drawn[at].xtc_probability}
        self.steered = {at: each for at, each in present.items() if _is_steered(drawn[at])}
        self._choose_stages(list(enumerate(drawn)))

    def _choose_stages(self, rows: list[tuple[int, Sampling]]) -> None:
        dynamic = [(at, row) for at, row in rows if _is_dynamic(row)]
        early = (
            self._stage(transforms.top_n_sigma, {at: (clamp(row.top_n_sigma),) for at, row in rows if row.top_n_sigma}),
            self._stage(transforms.smooth, {at: _smoothing(row) for at, row in rows if row.smoothing_factor}),
            self._dynamic([(at, row) for at, row in dynamic if not row.temperature_last]),
        )
        late = (
            self._stage(transforms.tail_free, {at: (row.tfs,) for at, row in rows if row.tfs < 1}),
            self._stage(transforms.typical, {at: (row.typical,) for at, row in rows if row.typical < 1}),
            self._dynamic([(at, row) for at, row in dynamic if row.temperature_last]),
        )
        self.before_top_k = [each for each in early if each is not None]
        self.after_min_p = [each for each in late if each is not None]
        self.top_a = self._stage(transforms.top_a, {at: (clamp(row.top_a),) for at, row in rows if row.top_a})
        powers = {at: (math.exp(clamp(row.skew, -_STRONGEST_SKEW, _STRONGEST_SKEW)),) for at, row in rows if row.skew}
        self.skew = self._stage(transforms.skew, powers)

    def _dynamic(self, rows: list[tuple[int, Sampling]]) -> Stage | None:
        parameters = {at: (row.min_temp, row.max_temp - row.min_temp, row.temp_exponent) for at, row in rows}
        return self._stage(
            transforms.dynamic_temperature, {at: (*map(clamp, each),) for at, each in parameters.items()}
        )

    def _stage(self, function: Callable[..., Tensor], parameters: Mapping[int, tuple[float, ...]]) -> Stage | None:
        return stage(function, parameters, self._batch, self._device)


def has_memory(row: Sampling) -> bool:
    """Whether a draw depends on the tokens before it, other than through the logits and their number."""
    return _is_penalized(row) or _is_steered(row) or bool(row.dry_multiplier)


def _is_greedy(row: Sampling) -> bool:
    return row.temperature < COLDEST or row.top_k == 1 or row.top_p == 0


def _is_penalized(row: Sampling) -> bool:
    return (row.repetition_penalty, row.presence_penalty, row.frequency_penalty) != (1, 0, 0)


def _is_dynamic(row: Sampling) -> bool:
    return row.max_temp > row.min_temp


def _is_steered(row: Sampling) -> bool:
    return row.mirostat or row.adaptive_target is not None


def _penalties(row: Sampling) -> tuple[float, ...]:
    return clamp(row.repetition_penalty, 1 / _LARGEST), clamp(row.frequency_penalty), clamp(row.presence_penalty)


def _smoothing(row: Sampling) -> tuple[float, ...]:
    """The coefficients of the square and the cube of a score."""
    factor, curve = clamp(row.smoothing_factor), min(row.smoothing_curve, _STEEPEST_CURVE)
    return factor * (curve - 3) / 2, factor * (curve - 1) / 2


def _bias(rows: list[Sampling], known: int, device: torch.device) -> tuple[Tensor, Tensor] | None:
    """Cells of the flattened scores, and what to add to them."""
    cells = {
        index * known + token: clamp(bias)
        for index, row in enumerate(rows)
        for token, bias in row.logit_bias
        if token < known
    }
    if not cells:
        return None
    return upload(list(cells), torch.int64, device), upload(list(cells.values()), torch.float32, device)


def _columns(device: torch.device, *stages: tuple[list[float], float]) -> list[Tensor | None]:
    """For each stage's values and its neutral one: float32 [rows, 1], or None if no row needs the stage."""
    table = upload([values for values, _ in stages], torch.float32, device).unsqueeze(2)
    return [None if set(values) == {neutral} else table[index] for index, (values, neutral) in enumerate(stages)]
