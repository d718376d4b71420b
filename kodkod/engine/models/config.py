"""Typed access to config.json, with errors that name the key."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kodkod.errors import KodkodError


@dataclass(frozen=True)
class Config:
    """A null value counts as absent. A key without a default is required."""

    values: Mapping[str, Any]
    where: str  # for messages

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def count(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        value = self._get(key, default)
        if not is_number(value) or value != int(value) or value < minimum:
            raise self.wrong(key, f"a whole number, at least {minimum}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not is_number(value) or value <= 0:
            raise self.wrong(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            raise self.wrong(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self.wrong(key, "a string")
        return value

    def texts(self, key: str) -> list[str]:
        value = self._get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self.wrong(key, "a list of strings")
        return value

    def section(self, key: str) -> "Config":
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.wrong(key, "an object")
        return Config(value, f"{self.where}, under '{key}',")

    def wrong(self, key: str, expected: str) -> KodkodError:
        return KodkodError(
            f"{self.where} sets '{key}' to {self.values.get(key)!r}, but it must be {expected}. "
            "Restore the model's own config.json."
        )

    def _get(self, key: str, default: object) -> Any:
        if self.has(key):
            return self.values[key]
        if default is None:
            raise KodkodError(f"{self.where} lacks '{key}'. Restore the model's own config.json.")
        return default


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
