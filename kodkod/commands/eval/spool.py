"""The reference's log-probabilities, on disk, so that it can be unloaded before the next model comes."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

import torch
from torch import Tensor

from kodkod.errors import KodkodError
from kodkod.system.units import size_text

_ITEM = 4
_FIX = "Set TMPDIR to a folder with more room, or lower --rows or --length."


class Spool:
    """A float32 [positions, width] matrix, written in order."""

    def __init__(self, file: IO[bytes], width: int) -> None:
        self._file, self._width = file, width

    def append(self, values: Tensor) -> None:
        """Append `values`, which is [n, width] on any device."""
        data = values.float().cpu().flatten().view(torch.uint8).numpy().data
        with _explaining():
            while data:  # the file is unbuffered, so a write may be partial
                data = data[self._file.write(data) :]

    def read(self, start: int, count: int) -> Tensor:
        """The rows from `start`, as float32 [count, width]."""
        self._file.seek(start * self._width * _ITEM)
        data = bytearray(self._file.read(count * self._width * _ITEM))
        return torch.frombuffer(data, dtype=torch.float32).view(count, self._width)


@contextmanager
def open_spool(positions: int, width: int) -> Iterator[Spool]:
    """A spool in a file without a name, which goes with the process however it ends."""
    with ExitStack() as stack:
        with _explaining():
            folder = tempfile.gettempdir()
            needed, free = positions * width * _ITEM, shutil.disk_usage(folder).free
            if needed > free:
                raise KodkodError(
                    f"The reference's log-probabilities need {size_text(needed)} in {folder}, which has "
                    f"{size_text(free)} free. {_FIX}"
                )
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
        yield Spool(file, width)


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KodkodError(
            f"The reference's log-probabilities cannot be written to a temporary file: {error.strerror}. {_FIX}"
        ) from error
