"""Checking the arguments of the Python API. An option of `kodkod.load` has the type and the range of its setting."""

import difflib
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, get_args, get_origin, get_type_hints

from kodkod.errors import KodkodError
from kodkod.protocol.types import CacheMode
from kodkod.settings.schema import KEYS, Settings
from kodkod.settings.values import Integers

_TYPES = get_type_hints(Settings)

_Item = TypeVar("_Item")
_Arguments = ParamSpec("_Arguments")


def checked_call(function: Callable[_Arguments, _Item]) -> Callable[_Arguments, _Item]:
    """Make a call that does not fit the signature raise a `KodkodError`, as a bad value does."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Item:
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            names = [name for name in signature.parameters if name != "self"]
            close = [near for name in keywords if name not in names for near in difflib.get_close_matches(name, names)]
            advice = (
                f"Did you mean {close[0]}?" if close else f"It takes {names[0]}, and by name {', '.join(names[1:])}."
            )
            raise KodkodError(f"{function.__name__}: {error}. {advice}") from None
        return function(*arguments, **keywords)

    return call


def as_settings(arguments: Mapping[str, object]) -> Settings:
    return Settings(**{name: _setting(name, value) for name, value in arguments.items()})


def _setting(name: str, value: Any) -> Any:
    """Unlike a file, a program must give the right type: no text is read as a number or a switch."""
    kind, parse = _TYPES[name], KEYS[name].parse_item
    if value is None and type(None) in get_args(kind):
        return None
    if isinstance(parse, Integers):
        return _in_range(name, value, parse)
    if kind is bool:
        if not isinstance(value, bool):
            raise wrong_value(name, value, "True or False")
        return value
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise wrong_value(name, value, f"one of {', '.join(get_args(kind))}")
        return value
    if CacheMode in (kind, *get_args(kind)):
        if not isinstance(value, str):
            raise wrong_value(name, value, "a string such as 'Q4' or '8,4'")
        return CacheMode.parse(value)
    if kind == tuple[float, ...]:
        return tuple(map(float, as_tuple(name, value, numbers.Real, "a list of sizes in GB")))
    if kind == tuple[str, ...]:
        names = [each.strip() for each in value.split(",")] if isinstance(value, str) else value
        return as_tuple(name, names, str, "a list of names such as 'cuda:0'")
    text = "auto" if value == "auto" else repr(as_number(name, value))
    try:
        return parse(text)
    except KodkodError as error:
        raise KodkodError(f"{name}: {error}") from error


def _in_range(name: str, value: object, allowed: Integers) -> object:
    takes_auto = "auto" in allowed.special
    if takes_auto and value == "auto":
        return value
    if not allowed.least <= (number := as_integer(name, value)) <= allowed.most:
        span = f"{allowed.least} or more" if allowed.most == math.inf else f"from {allowed.least} to {allowed.most}"
        raise wrong_value(name, value, f"{span}, or auto" if takes_auto else span)
    return number


def wrong_value(name: str, value: object, wanted: str) -> KodkodError:
    return KodkodError(f"{name} is {value!r:.80}, but it must be {wanted}.")


def as_integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise wrong_value(name, value, "a whole number")
    return int(value)


def as_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_value(name, value, "a number")
    return float(value)


def as_tuple(name: str, values: Sequence[_Item], kind: type, wanted: str) -> tuple[_Item, ...]:
    if not isinstance(values, Sequence) or not all(isinstance(value, kind) for value in values):
        raise wrong_value(name, values, wanted)
    return tuple(values)
