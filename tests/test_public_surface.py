"""The names that users' programs and files may rely on. A line of data/public_surface.txt is there for good."""

import argparse
import inspect
from pathlib import Path

import pytest

import kodkod
from kodkod import cli
from kodkod.settings.schema import KEYS, Settings

RECORD = Path(__file__).parent / "data/public_surface.txt"


def flags():
    (commands,) = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        yield from (f"{name} {flag}" for action in command._actions for flag in action.option_strings)


def keys():
    return (f"{key.section}.{name}" for name, key in KEYS.items())


def python():
    yield from kodkod.__all__
    methods = {f"Model.{name}": value for name, value in vars(kodkod.Model).items() if not name.startswith("_")}
    for name, function in {"load": kodkod.load, **methods}.items():
        for each in inspect.signature(function).parameters.values():
            yield f"{name}({each.name}{'' if each.default is each.empty else f'={each.default!r}'})"


def routes():
    pytest.importorskip("fastapi")
    from kodkod.server.app import create_app
    from kodkod.server.services import Services

    paths = create_app(Services(Settings()), None).openapi()["paths"]
    return (f"{method.upper()} {path}" for path, methods in paths.items() for method in methods)


KINDS = {"flag": flags, "key": keys, "python": python, "route": routes}


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_lost_and_nothing_slips_in(kind):
    now = {f"{kind} {name}" for name in KINDS[kind]()}
    recorded = {line for line in RECORD.read_text().splitlines() if line.startswith(f"{kind} ")}
    assert not recorded - now, "These were released, and must keep working."
    assert not now - recorded, f"If these are meant to stay for good, add them to {RECORD.name}."
