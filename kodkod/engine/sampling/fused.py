"""The common samplers as three Triton launches, in a graph where the logits lie in a graph's result. Importing this
imports Triton."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kodkod.engine.sampling.noise import salts
from kodkod.engine.sampling.params import (
    Ahead,
    ByBatchSlot,
    is_greedy,
    is_penalized,
    is_rare,
    is_windowed,
    penalties_of,
)
from kodkod.engine.sampling.penalties.counts import TokenCounts
from kodkod.engine.sampling.stage import clamp
from kodkod.engine.schedule.plan import bucket_sizes
from kodkod.engine.schedule.sequence import Sequence
from kodkod.kernels.gpu.sampling.launches import SamplingLaunches
from kodkod.kernels.gpu.sampling.table import MOST_BIASES, Row, Settings
from kodkod.kernels.ops.recording.capture import CudaRecorder
from kodkod.kernels.ops.recording.graph_break import Work
from kodkod.protocol.types import Sampling

_UNUSED = Row(Settings())


class _Request:
    """What the launches can do for a request, and its parameters as they take them."""

    def __init__(self, sequence: Sequence, known: int) -> None:
        row = sequence.request.sampling
        biases = {token: clamp(bias) for token, bias in row.logit_bias if token < known}
        self.draws = not is_rare(row)
        self.adjusts = not (row.dry_multiplier or is_windowed(sequence) or len(biases) > MOST_BIASES)
        self.penalized, self.seed = is_penalized(row), row.seed or 0
        self.settings = _settings(row, known)
        self.counts_row = (sequence.batch_slot or 0) if self.penalized else -1
        self.bias: NDArray[np.int32] | None = None
        if biases:
            amounts = np.array(list(biases.values()), dtype=np.float32).view(np.int32)
            self.bias = np.stack([np.array(list(biases), dtype=np.int32), amounts])


class FusedBatch(NamedTuple):
    rows: list[tuple[Sequence, _Request] | None]
    adjusts: bool  # whether the launches apply its bias and penalties. Otherwise its logits must come with them


def _settings(row: Sampling, known: int) -> Settings:
    repetition, frequency, presence = penalties_of(row)
    settings = Settings(repetition=repetition, frequency=frequency, presence=presence)
    if is_greedy(row):
        return settings
    settings = settings._replace(top_k=row.top_k if row.top_k < known else 0, top_p=row.top_p, min_p=row.min_p, noise=1)
    temperature = clamp(row.temperature)
    if row.temperature_last:
        return settings._replace(last_temperature=temperature)
    return settings._replace(temperature=temperature)


class FusedDraws:
    """Draws for up to `rows` rows. A step is one upload, and one replay or three launches."""

    def __init__(self, rows: int, known: int, counts: TokenCounts, resident: Tensor | None) -> None:
        """`resident`, float32 [rows, at least known], is where replays of the model leave their logits."""
        self._requests = ByBatchSlot(partial(_Request, known=known))
        self._launches = launches = SamplingLaunches(rows, known, counts.table)
        self._known, self._counts, self._resident = known, counts, resident
        self._replays: dict[int, Work] = {}  # by bucket, in rising order
        if resident is not None:
            recorder = CudaRecorder(resident.device)
            for size in bucket_sizes(rows):  # the table is all padding, so nothing is written
                self._replays[size] = recorder.capture(partial(launches.run, resident[:size]))

    def batch(self, sequences: list[Sequence | None]) -> FusedBatch | None:
        """None if a row has a sampler that the launches lack."""
        rows = [None if each is None else (each, self._requests[each]) for each in sequences]
        requests = [request for _, request in filter(None, rows)]
        if not all(request.draws for request in requests):
            return None
        return FusedBatch(rows, all(request.adjusts for request in requests))

    def draw(
        self, logits: Tensor, batch: FusedBatch, positions: list[int], ahead: list[Ahead]
    ) -> tuple[Tensor, Tensor]:
        """Each row's token, int32, and the sum of its `logits`. Both are valid until the next call."""
        counted = [sequence for sequence, request in filter(None, batch.rows) if batch.adjusts and request.penalized]
        newest = self._counts.update(counted, defer_below=self._known)
        keys = [(each[1].seed if each else 0, position) for each, position in zip(batch.rows, positions, strict=True)]
        rows = []
        for each, pair, (guesses, mask) in zip(batch.rows, salts(keys).tolist(), ahead, strict=True):
            if each is None:
                rows.append(_UNUSED)
            elif batch.adjusts:
                settings, slot = each[1].settings, each[1].counts_row
                rows.append(
                    Row(settings, pair, slot, newest.get(slot, -1), mask, each[1].bias, guesses if slot >= 0 else ())
                )
            else:
                rows.append(Row(each[1].settings, pair, mask=mask))
        self._run(logits, rows)
        return self._launches.tokens[: len(rows)], self._launches.sums[: len(rows)]

    def _run(self, logits: Tensor, rows: list[Row]) -> None:
        resident = self._resident
        if resident is not None and (logits.data_ptr(), logits.stride()) == (resident.data_ptr(), resident.stride()):
            size = next(size for size in self._replays if size >= len(rows))
            self._launches.stage(rows, size)
            self._replays[size]()
        else:
            self._launches.stage(rows, len(rows))
            self._launches.run(logits)
