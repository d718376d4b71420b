"""Moves rows of one device's cache to and from records in system memory. Every call returns when its bytes are there.

A record holds one row of each of a list of tensors, end to end. Records are ordinary memory, so they cost nothing until
they are written, and cannot use up what the system allows to be pinned, which is little under WSL.
"""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kodkod.errors import root_cause
from kodkod.system.units import MB

logger = logging.getLogger(__name__)

Record = NDArray[np.uint8]

_BUFFER_BYTES = 16 * MB


class Column(NamedTuple):
    """A tensor of the cache, and where its row lies in a record."""

    rows: Tensor  # uint8 [pages, width]
    place: slice


class HostLink:
    """For layers on the CPU, whose steps are over by the time that a copy is handed over."""

    def mark(self) -> torch.cuda.Event | None:
        """The point that the device's work has reached, which later copies must follow. For the engine's thread."""
        return None

    def follow(self, mark: torch.cuda.Event | None) -> None:
        return

    def save(self, columns: Sequence[Column], records: dict[int, Record]) -> None:
        """Fill each record from the row that is its key."""
        for column in columns:
            rows = column.rows.numpy()
            for row, record in records.items():
                record[column.place] = rows[row]

    def load(self, columns: Sequence[Column], records: dict[int, Record]) -> None:
        for column in columns:
            rows = column.rows.numpy()
            for row, record in records.items():
                rows[row] = record[column.place]


class _Piece(NamedTuple):
    """Consecutive rows of one tensor, which travel in one copy."""

    card: Tensor  # uint8 [rows, width]
    buffer: Tensor  # the same, on the host
    parts: list[Record]  # of the records, one for each row


class CardLink(HostLink):
    """Copies on a stream of its own, through one pinned buffer. It launches no kernel, and takes no GPU memory."""

    def __init__(self, device: torch.device, widest: int) -> None:
        """`widest` is the size of the largest row."""
        self._device, self._size = device, max(_BUFFER_BYTES, widest)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._buffer: Tensor | None = None

    def mark(self) -> torch.cuda.Event | None:
        event: torch.cuda.Event = torch.cuda.current_stream(self._device).record_event()
        return event

    def follow(self, mark: torch.cuda.Event | None) -> None:
        assert mark is not None
        with torch.cuda.device(self._device):
            self._stream.wait_event(mark)

    def save(self, columns: Sequence[Column], records: dict[int, Record]) -> None:
        for pieces in self._loads(columns, records):
            self._copy([(piece.buffer, piece.card) for piece in pieces])
            for piece in pieces:
                for part, row in zip(piece.parts, piece.buffer.numpy(), strict=True):
                    part[:] = row

    def load(self, columns: Sequence[Column], records: dict[int, Record]) -> None:
        for pieces in self._loads(columns, records):
            for piece in pieces:
                for part, row in zip(piece.parts, piece.buffer.numpy(), strict=True):
                    row[:] = part
            self._copy([(piece.card, piece.buffer) for piece in pieces])

    def _copy(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
            over = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]  # so the thread sleeps meanwhile
            over.record(self._stream)
            over.synchronize()

    def _loads(self, columns: Sequence[Column], records: dict[int, Record]) -> Iterator[list[_Piece]]:
        """The copies, a bufferful at a time."""
        buffer, pieces, used = self._host_buffer(), list[_Piece](), 0
        runs = _runs(sorted(records))
        for (rows, place), run in itertools.product(columns, runs):
            width = rows.shape[1]
            while run:
                if not (count := min(len(run), (len(buffer) - used) // width)):
                    yield pieces
                    pieces, used = [], 0
                    continue
                room = buffer[used : used + count * width].view(count, width)
                parts = [records[row][place] for row in run[:count]]
                pieces.append(_Piece(rows[run.start : run.start + count], room, parts))
                run, used = run[count:], used + count * width
        if pieces:
            yield pieces

    def _host_buffer(self) -> Tensor:
        if self._buffer is None:
            try:
                with torch.cuda.device(self._device):
                    self._buffer = torch.empty(self._size, dtype=torch.uint8, pin_memory=True)
            except RuntimeError as error:
                logger.info("The second tier copies more slowly, since no memory can be pinned: %s", root_cause(error))
                self._buffer = torch.empty(self._size, dtype=torch.uint8)
        return self._buffer


def _runs(rows: list[int]) -> list[range]:
    runs: list[range] = []
    for row in rows:
        start = runs.pop().start if runs and runs[-1].stop == row else row
        runs.append(range(start, row + 1))
    return runs
