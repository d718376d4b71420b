"""Typed access to config.json, with errors that name the key."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kodkod.errors import KodkodError
from kodkod.protocol.types import RopeScaling

# Limits far above any real model's. Describing a model takes time and memory for each, before any tensor is read.
_MOST = dict.fromkeys(("num_hidden_layers", "num_experts", "num_local_experts", "n_routed_experts"), 1024)
_MOST["head_dim"] = 4096
_INT32 = 2**31 - 1
SMALLEST, LARGEST = 1e-15, 1e15
"""Bounds of a positive number. The product of two is still finite in FP32, and not zero."""


@dataclass(frozen=True)
class Config:
    """A config.json. Null counts as absent, and a key with no default from the family or caller is required."""

    values: Mapping[str, Any]
    where: str  # for messages
    defaults: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = "model"  # of the decoder's tensors
    head: str = "lm_head"
    rope: RopeScaling = field(default_factory=RopeScaling)  # from the settings

    def with_defaults(self, **defaults: Any) -> "Config":
        return replace(self, defaults={**self.defaults, **defaults})

    def over_defaults(self, **defaults: Any) -> "Config":
        """`with_defaults`, but those that are already set win, so that one family can build on another."""
        return replace(self, defaults={**defaults, **self.defaults})

    def varied(self, **values: Any) -> "Config":
        return replace(self, values={**self.values, **values})

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def count(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        value = self._get(key, default)
        if not is_number(value) or value != int(value) or value < minimum:
            raise self.wrong(key, f"a whole number, at least {minimum}")
        if value > (most := _MOST.get(key, _INT32)):
            raise self.wrong(key, f"at most {most}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not is_number(value) or value <= 0:
            raise self.wrong(key, "a positive number")
        if not SMALLEST <= value <= LARGEST:
            raise self.wrong(key, f"from {SMALLEST:g} to {LARGEST:g}")
        return float(value)

    def unless_null(self, key: str) -> float | None:
        """A number that null turns off, where absence gives the family's default."""
        return None if self.values.get(key, self.defaults.get(key)) is None else self.number(key)

    def numbers(self, key: str) -> list[float]:
        value = self._get(key, [])
        if not isinstance(value, list) or not all(map(is_number, value)):
            raise self.wrong(key, "a list of numbers")
        return value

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

    def sections(self, key: str) -> list["Config"]:
        value, most = self._get(key, []), _MOST["num_hidden_layers"]
        if not isinstance(value, list) or len(value) > most or not all(isinstance(each, dict) for each in value):
            raise self.wrong(key, "a list with an object for each layer")
        return [Config(each, f"{self.where}, under '{key}[{layer}]',") for layer, each in enumerate(value)]

    def only(self, key: str, *allowed: object) -> None:
        """Refuses a key that asks for mathematics that is not built, unless it is absent or has one of these values."""
        if self.has(key) and self.values[key] not in allowed:
            raise KodkodError(
                f"{self.where} sets '{key!s:.80}' to {self.values[key]!r:.200}, which kodkod does not support in this "
                "family. Use another model."
            )

    def with_default_scaling(self, theta: float, **scaling: Any) -> "Config":
        """For a family whose rope is scaled unless the config says otherwise, if only by a null."""
        if self.has("rope_parameters"):
            return self
        return replace(self, values={"rope_scaling": scaling, **self.values}).with_defaults(rope_theta=theta)

    def wrong(self, key: str, expected: str) -> KodkodError:
        return KodkodError(
            f"{self.where} sets '{key}' to {self.values.get(key)!r:.200}, but it must be {expected}. "
            "Restore the model's own config.json."
        )

    def _get(self, key: str, default: object) -> Any:
        if self.has(key):
            return self.values[key]
        if (default := self.defaults.get(key, default)) is None:
            raise KodkodError(f"{self.where} lacks '{key}'. Restore the model's own config.json.")
        return default


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max
