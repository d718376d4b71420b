"""Turning what people write for a setting into its value. Only the standard library is used."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kodkod.errors import KodkodError
from kodkod.protocol.types import LONGEST_DRAFT, CacheMode

TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)

_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def is_unset(given: object) -> bool:
    return given is None or (isinstance(given, str) and given.strip().lower() in ("", "none", "null"))


def flag_text(given: object) -> str:
    """A JSON value as it would be written in a flag. A list is joined, as in `cache_mode: [8, 4]`."""
    items = given if isinstance(given, list | tuple) else [given]
    if any(isinstance(item, Mapping | list | tuple) for item in items):
        raise KodkodError("expected a plain value here, with nothing nested in it.")
    return ",".join(item if isinstance(item, str) else json.dumps(item) for item in items)


def words(given: object) -> list[str]:
    """The items of a list whose items hold no spaces."""
    return [word for word in re.findall(r"[^\s,\[\]'\"]+", flag_text(given)) if not is_unset(word)]


def names(given: object) -> list[str]:
    """The items of a list whose items may hold spaces."""
    if not isinstance(given, list | tuple):
        text = flag_text(given).strip()
        inner = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        given = [item.strip().strip("'\"") for item in inner.split(",")]
    return [flag_text(item).strip() for item in given if not is_unset(item)]


def number(text: str) -> float | None:
    return float(text) if _NUMBER.fullmatch(text) and math.isfinite(float(text)) else None


def _whole(text: str) -> int | None:
    value = number(text)
    return int(value) if value is not None and value.is_integer() and abs(value) < 1e12 else None


def switch(text: str) -> bool:
    if text.lower() not in TRUTH:
        raise KodkodError(f"'{text}' is neither true nor false.")
    return TRUTH[text.lower()]


def switch_or_auto(text: str) -> bool | None:
    if text.lower() not in (*TRUTH, "auto"):
        raise KodkodError(f"'{text}' is not true, false or auto.")
    return TRUTH.get(text.lower())


def amount(text: str) -> float:
    if (value := number(text)) is None or value < 0:
        raise KodkodError(f"'{text}' is not a number of 0 or more. Write it without a unit, such as 23.5.")
    return value


def factor(text: str) -> float:
    if (value := number(text)) is None or value <= 0:
        raise KodkodError(f"'{text}' is not a number above 0. Use a factor such as 2.5, or 1 for no change.")
    return value


def factor_or_auto(text: str) -> float | str:
    return "auto" if text.lower() == "auto" else factor(text)


def yarn_factor(text: str) -> float:
    if (value := number(text)) is None or value < 1:
        raise KodkodError(f"'{text}' is not a number of 1 or more. Use 4 for four times the context, or 1 for no YaRN.")
    return value


@dataclass(frozen=True)
class Integers:
    """A parser of the whole numbers in a range, and of a few `special` words or numbers with a meaning of their own."""

    least: int
    advice: str
    most: float = math.inf
    special: Mapping[str | int, str | None] = field(default_factory=dict, hash=False)
    noun: str = "a positive whole number"

    def __call__(self, text: str) -> Any:
        value = _whole(text)
        if (word := text.lower() if value is None else value) in self.special:
            return self.special[word]
        if value is None or not self.least <= value <= self.most:
            raise KodkodError(f"'{text}' is not {self.noun}. {self.advice}")
        return value


_AUTO_OR_DEFAULT: Mapping[str | int, str | None] = {"auto": "auto", -1: None}  # llama.cpp's users write -1 for all

count = Integers(1, "Use 1 or more, in digits only.")
whole = Integers(0, "Use 0 or more, in digits only.")
length = Integers(1, "Use a number of tokens such as 8192, or -1 for the default.", special={-1: None})
cache_size = Integers(1, "Use a number of tokens such as 8192, auto, or -1 for the default.", special=_AUTO_OR_DEFAULT)
layers = Integers(0, "Use a number of layers such as 20, auto, or -1 for all.", special=_AUTO_OR_DEFAULT)
port = Integers(0, "Use 1 to 65535, or 0 for any free one.", most=65535, noun="a port")
draft_length = Integers(
    0, f"Use 1 to {LONGEST_DRAFT} tokens, or 0 for no drafts.", most=LONGEST_DRAFT, noun="a draft's length"
)


def draft_mode(text: str) -> str:
    return "disabled" if TRUTH.get(text.lower()) is False else choice("model", "ngram", "disabled", "mtp")(text)


def address(text: str) -> str:
    host, _, number = text.rpartition(":")
    if not re.fullmatch(r"[\w.-]+", host) or not port(number):
        raise KodkodError(f"'{text}' is not an address with a port. Write it as 192.168.1.10:29500.")
    return text


def budget(text: str) -> int | None:
    if (value := _whole(text)) is None:
        raise KodkodError(f"'{text}' is not a whole number. Use a number of tokens such as 1024, or -1 for no limit.")
    return None if value < 0 else value


def path(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError as error:
        raise KodkodError(f"'{text}' starts with a home directory that does not exist. Give the full path.") from error


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text.lower()):
        raise KodkodError(f"'{text}' is not a device. Use cpu, cuda:0, cuda:1 and so on.")
    return text.lower()


def origin(text: str) -> str:
    """A web origin as a browser sends it: in lower case, without a final slash or the scheme's own port."""
    if text != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/?#*@]+/?", text.lower()):
        raise KodkodError(f"'{text}' is not a web origin. Give a scheme, host and port only: http://localhost:8000.")
    return re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", text.lower().rstrip("/"))


def cache_mode(text: str) -> CacheMode:
    return CacheMode.parse("Q8" if text.upper() == "FP8" else text.strip("[]"))  # TabbyAPI's first 8-bit mode


def key_name(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def log_level(text: str) -> str:
    known = {"trace": "debug", "success": "info", "warn": "warning"}.get(text.lower(), text)
    return choice("debug", "info", "warning", "error", "critical")(known).upper()


def choice(*options: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in options:
            raise KodkodError(f"'{text}' is not one of {', '.join(options)}.")
        return text.lower()

    return parse


def variables(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping) and given != []:
        raise KodkodError("expected names with values, such as {enable_thinking: true}, with a space after each colon.")
    return dict(given) if isinstance(given, Mapping) else {}


def adapters(given: object) -> tuple[tuple[str, float], ...]:
    """LoRAs, from mappings of name and scaling or from text such as `one,two:0.5`."""
    items = [given] if isinstance(given, Mapping) else given if isinstance(given, list) else names(given)
    return tuple(adapter for item in items if (adapter := _adapter(item)))


def _adapter(item: object) -> tuple[str, float] | None:
    if isinstance(item, Mapping):
        parts = {key_name(str(key)): value for key, value in item.items() if not is_unset(value)}
        if other := sorted(parts.keys() - {"name", "scaling"}):
            raise KodkodError(f"a LoRA has a name and a scaling, but no '{other[0]}'.")
        name, scaling = flag_text(parts.get("name", "")), flag_text(parts.get("scaling", 1))
    else:
        name, colon, scaling = flag_text(item).rpartition(":")
        if not colon or number(scaling.strip()) is None:
            name, scaling = flag_text(item), "1"
    return None if is_unset(name) else (name.strip(), amount(scaling.strip()))
