"""Typed access to a GGUF's keys. It notes which were read, so that one which no reader knows can be refused."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kodkod.checkpoint.gguf.data import read_values
from kodkod.checkpoint.gguf.header import StoredTensor, Texts, Value, damaged
from kodkod.errors import KodkodError

_MOST_LISTED = 4096  # numbers in a list by layer or by rotated pair


class Keys:
    """The keys under one `prefix`, such as `llama.`. A key without a default is required."""

    def __init__(self, path: Path, values: Mapping[str, Value], prefix: str) -> None:
        self.path, self._prefix = path, prefix
        self._values = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        self._read: set[str] = set()

    def under(self, prefix: str) -> "Keys":
        """Those that go on with `prefix`."""
        return Keys(
            self.path, {self._prefix + key: value for key, value in self._values.items()}, self._prefix + prefix
        )

    def has(self, key: str) -> bool:
        return key in self._values

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(key), np.ndarray)

    def ignore(self, *keys: str) -> None:
        """Accepts keys that do not change the result. One that ends in a dot stands for all that start so."""
        starts = tuple(key for key in keys if key.endswith("."))
        self._read.update(keys, (key for key in self._values if key.startswith(starts)))

    def count(self, key: str, default: int | None = None, minimum: int = 1, most: int = 2**31 - 1) -> int:
        """A whole number. A list by layer will do if all its entries are equal."""
        value = self._get(key, default)
        if isinstance(value, np.ndarray) and len(value) and (value == value[0]).all():
            value = value[0].item()
        if isinstance(value, np.ndarray):
            raise self.unsupported(key, "which differs by layer")
        if type(value) is not int or not minimum <= value <= most:
            raise self.wrong(key, f"a whole number from {minimum} to {most}")
        return value

    def counts(self, key: str, length: int, default: int | None = None) -> list[int]:
        """A whole number or a flag for each of the first `length` layers. A single one stands for all."""
        value = self._get(key, default)
        if isinstance(value, int):
            return [int(value)] * length
        if not isinstance(value, np.ndarray) or value.dtype.kind == "f" or len(value) < length:
            raise self.wrong(key, f"a whole number for each of {length} layers")
        return list(map(int, value[:length]))

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            raise self.wrong(key, "a number")
        return float(value)

    def numbers(self, key: str, most: int = _MOST_LISTED) -> list[Any]:
        """A list of numbers, which is empty if the key is absent."""
        value = self._get(key, np.empty(0))
        if not isinstance(value, np.ndarray) or len(value) > most:
            raise self.wrong(key, f"a list of at most {most} numbers")
        return list(value.tolist())

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self._get(key, default), bool):
            raise self.wrong(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self._get(key, default), str):
            raise self.wrong(key, "a string")
        return value

    def texts(self, key: str) -> list[str]:
        if not isinstance(value := self._get(key, None), Texts):
            raise self.wrong(key, "a list of strings")
        return value.decoded()

    def only(self, key: str, *allowed: float | str) -> None:
        """Refuses the key unless it is absent or has one of these values."""
        value = self._get(key, allowed[0])
        if isinstance(value, np.ndarray) or value not in allowed:
            raise self.unsupported(key)

    def refuse_unread(self) -> None:
        """Refuses a key that was not read, unless it is zero or false: it may ask for other mathematics."""
        for key, value in self._values.items():
            if key not in self._read and (value.any() if isinstance(value, np.ndarray) else value):
                raise self.unsupported(key)

    def unsupported(self, key: str, reason: str = "") -> KodkodError:
        return KodkodError(
            f"{self._setting(key)}, {f'{reason}, and ' if reason else ''}which kodkod does not support in this family. "
            "Use another model, or another format of this one."
        )

    def wrong(self, key: str, expected: str) -> KodkodError:
        return KodkodError(f"{self._setting(key)}, but it must be {expected}. Download it again.")

    def _setting(self, key: str) -> str:
        value = self._values.get(key)
        shown = value[:64].tolist() if isinstance(value, np.ndarray) else value
        return f"{self.path} sets '{self._prefix}{key}' to {shown!r:.100}"

    def _get(self, key: str, default: Value | None) -> Value:
        self._read.add(key)
        if (value := self._values.get(key, default)) is None:
            raise KodkodError(
                f"{self.path} lacks the key '{self._prefix}{key}'. It is damaged, or was written by another converter "
                "than llama.cpp's, as some of Ollama's models are. Download another conversion of the model."
            )
        return value


class ModelKeys(Keys):
    """The keys under a model's architecture, and what its tensors say of it."""

    def __init__(
        self, path: Path, values: Mapping[str, Value], tensors: Mapping[str, StoredTensor], *, readable: bool
    ) -> None:
        self.file = Keys(path, values, "")  # all of its keys
        self.architecture = self.file.text("general.architecture")
        super().__init__(path, values, f"{self.architecture}.")
        self.tensors, self._readable = tensors, readable
        self.used_tensors: set[str] = set()  # those that went into the config

    @property
    def layers(self) -> int:
        """The blocks of the model itself. Any MTP head's follow them."""
        blocks = self.count("block_count", most=1024)
        return blocks - self.count("nextn_predict_layers", 0, minimum=0, most=blocks - 1)

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise damaged(self.path, f"it lacks the tensor '{name}'")
        return self.tensors[name]

    def factors(self, name: str) -> list[float]:
        """The values of a short vector. Where only the header is at hand, as for a plan, they are ones."""
        self.used_tensors.add(name)
        if len(shape := self.tensor(name).shape) != 1 or shape[0] > _MOST_LISTED:
            raise damaged(self.path, f"'{name}' has the shape {list(shape)}")
        return list(map(float, read_values(self.tensors[name]))) if self._readable else [1.0] * shape[0]
