"""Reads the bytes of a GGUF tensor, for those that must be changed on the way."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kodkod.checkpoint.gguf.header import StoredTensor
from kodkod.errors import KodkodError

Floats = NDArray[np.float32]


def read_bytes(path: Path, offset: int, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(count)
    except OSError as error:
        raise KodkodError(f"{path} cannot be read: {error.strerror}. Check the file and its permissions.") from error


def read_rows(tensor: StoredTensor) -> NDArray[np.uint8]:
    """The tensor as uint8 [rows, bytes of a row]."""
    if len(data := read_bytes(tensor.path, tensor.offset, tensor.nbytes)) != tensor.nbytes:
        raise KodkodError(f"{tensor.path} changed while it was being read. Load the model again.")
    return np.frombuffer(data, np.uint8).reshape(tensor.rows, tensor.row_bytes)


def read_values(tensor: StoredTensor) -> NDArray[Any]:
    """The tensor in its own shape, as float32 unless it holds integers."""
    import gguf

    if tensor.type.name.startswith("I") and not tensor.type.quantized:
        return read_rows(tensor).view(f"<i{tensor.type.nbytes}").reshape(tensor.shape)
    values = gguf.dequantize(read_rows(tensor), gguf.GGMLQuantizationType[tensor.type.name])
    return np.asarray(values, np.float32).reshape(tensor.shape)
