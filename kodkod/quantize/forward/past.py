"""What a block remembers of earlier tokens while the model writes text."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_STORED = torch.bfloat16


@dataclass(frozen=True)
class Past:
    """One block's KV cache or recurrent state. It is kept in files, since that of all blocks grows with the model."""

    stem: Path

    def extend(self, name: str, new: Tensor) -> Tensor:
        """Adds `new` [tokens, ...], and returns it behind the earlier ones."""
        self._write(name, new, "ab")
        return self._read(name, new.device).view(-1, *new.shape[1:])

    def keep(self, name: str, state: Tensor) -> None:
        self._write(name, state, "wb")

    def recall(self, name: str, first: Tensor) -> Tensor:
        """The state that was last kept under `name`, or else `first`, which has the same shape."""
        return self._read(name, first.device).view_as(first) if self._path(name).exists() else first

    def _path(self, name: str) -> Path:
        return self.stem.with_suffix(f".{name}")

    def _write(self, name: str, values: Tensor, mode: str) -> None:
        with self._path(name).open(mode) as file:
            file.write(values.to("cpu", _STORED).contiguous().flatten().view(torch.uint8).numpy().data)

    def _read(self, name: str, device: torch.device) -> Tensor:
        return torch.from_numpy(np.fromfile(self._path(name), np.uint8)).view(_STORED).to(device).float()
