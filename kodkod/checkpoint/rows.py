"""Reads single rows of a table that is too large to load. The system's page cache keeps those that recur."""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kodkod.checkpoint.headers import Entry
from kodkod.errors import KodkodError


class RowReader:
    """The rows of these matrices, one after another. Their files stay open, so they may be replaced meanwhile."""

    def __init__(self, shards: Sequence[Entry]) -> None:
        assert all(shard.make is None for shard in shards)
        self._paths, self._row_bytes = [shard.path for shard in shards], shards[0].nbytes // shards[0].shape[0]
        files = {path: self._open(path) for path in dict.fromkeys(self._paths)}
        self._files = np.array([files[path] for path in self._paths])
        self._starts = np.cumsum([0, *(shard.shape[0] for shard in shards)])
        self._origins = np.array([shard.offset for shard in shards]) - self._starts[:-1] * self._row_bytes

    def __call__(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        """The bytes [rows, bytes of one]. All are asked for before any is awaited, so the disk seeks them together."""
        shards, size = np.searchsorted(self._starts, rows, "right") - 1, self._row_bytes
        places = list(zip(self._files[shards].tolist(), (self._origins[shards] + rows * size).tolist(), strict=True))
        try:
            for file, offset in places if hasattr(os, "posix_fadvise") else ():
                os.posix_fadvise(file, offset, size, os.POSIX_FADV_WILLNEED)
            data = bytearray().join([os.pread(file, size, offset) for file, offset in places])
        except OSError as error:
            raise _unreadable(self._paths[0].parent, error) from error
        if len(data) != len(rows) * size:
            raise KodkodError(f"A file in {self._paths[0].parent} changed while it was in use. Load the model again.")
        return np.frombuffer(data, np.uint8).reshape(len(rows), size)

    def _open(self, path: Path) -> int:
        try:
            file = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise _unreadable(path, error) from error
        weakref.finalize(self, os.close, file)
        return file


def _unreadable(path: Path, error: OSError) -> KodkodError:
    return KodkodError(f"{path} cannot be read: {error.strerror}. Check the disk.")
