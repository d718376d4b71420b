"""Gives tests that are marked `gpu` their cards: the machine's own if it has any, and otherwise virtual ones.

Other tests see no virtual card. A fault that the virtual GPU finds fails the test, in whichever process it happens.
"""

import contextlib
import gc
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.virtual_gpu import environment
from tests.virtual_gpu.cards import parse_cards

_REAL_CARDS = pytest.StashKey[int]()
_OBSTACLE = pytest.StashKey[str | None]()
_FAULTS = pytest.StashKey[Path]()
_PLUGGED = pytest.StashKey[contextlib.ExitStack]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("virtual GPU").addoption
    add("--cards", help="the virtual cards for `gpu` tests that name none (default: 3090)")
    add("--require-gpu", action="store_true", help="stop, and do not skip, if there is no card and no virtual one")


def pytest_configure(config: pytest.Config) -> None:
    """Torch's autograd counts the devices once, so the backend goes in before any test."""
    config.option.cards = config.option.cards or os.environ.get("VIRTUAL_GPU") or "3090"
    inherited = os.environ.pop("VIRTUAL_GPU", None)  # under python -m tests.virtual_gpu
    config.stash[_REAL_CARDS] = real = 0 if inherited else torch.cuda.device_count()
    config.stash[_OBSTACLE] = obstacle = "this machine has a real card" if real else _install()
    if obstacle and not real and config.option.require_gpu:
        raise pytest.UsageError(f"There is no GPU, and {obstacle}.")
    try:
        parse_cards(config.option.cards)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from error
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    config.stash[_FAULTS] = Path(folder.name, "faults")


def _install() -> str | None:
    if obstacle := environment.obstacle():
        return obstacle
    import triton  # noqa: F401  under python -m tests.virtual_gpu, this imports the driver, which cannot be half done

    from tests.virtual_gpu.cuda import driver, machine, native

    try:
        machine.install()
    except native.Unbuildable as error:
        return str(error)
    driver.install()
    torch.cuda.is_available()  # lets the driver start now, with no card
    return None


def pytest_report_header(config: pytest.Config) -> str:
    if config.stash[_REAL_CARDS]:
        return f"gpu tests run on {torch.cuda.get_device_name()}"
    obstacle = config.stash[_OBSTACLE]
    return f"gpu tests are skipped: {obstacle}" if obstacle else f"gpu tests run on a virtual {config.option.cards}"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if not (marks := list(item.iter_markers("gpu"))):
        return
    wanted = {name: value for mark in reversed(marks) for name, value in mark.kwargs.items()}
    stash, cards = item.config.stash, wanted.get("cards", item.config.option.cards)
    if (real := stash[_REAL_CARDS]) and not wanted.get("virtual"):
        if real < (count := len(parse_cards(wanted.get("cards", "3090")))):
            pytest.skip(f"needs {count} GPUs")
        return
    if wanted.get("real"):
        pytest.skip("needs a real GPU")
    if obstacle := stash[_OBSTACLE]:
        pytest.skip(f"needs the virtual GPU, but {obstacle}" if real else f"needs an NVIDIA GPU, and {obstacle}")
    from tests.virtual_gpu.cuda import driver, machine

    item.stash[_PLUGGED] = stack = contextlib.ExitStack()
    stash[_FAULTS].write_text("")
    stack.callback(machine.plug, [])
    stack.enter_context(mock.patch.dict(os.environ, environment.variables(cards, stash[_FAULTS])))
    stack.enter_context(mock.patch.object(sys, "path", [str(environment.SITE), *sys.path]))  # kodkod's children get it
    if ":" in cards:  # a test that sets a card's size counts on all of it
        gc.collect()
    machine.plug(parse_cards(cards))
    driver.order.seed(item.nodeid)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item):
    result = yield
    if _PLUGGED in item.stash:
        for index in range(torch.cuda.device_count()):
            torch.cuda.synchronize(index)
        _fail_on_faults(item)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item):
    if _PLUGGED not in item.stash:
        return (yield)
    item.config.stash[_FAULTS].write_text("")  # a test that has failed already is not reported twice
    with item.stash[_PLUGGED]:
        result = yield
    _fail_on_faults(item)
    return result


def _fail_on_faults(item: pytest.Item) -> None:
    if found := item.config.stash[_FAULTS].read_text():
        pytest.fail(f"The virtual GPU found faults:\n{found}", pytrace=False)
