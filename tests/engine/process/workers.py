"""Fixtures for tests that start real worker processes."""

import asyncio

import pytest

PATIENCE = 300  # seconds after which a test counts as hung


@pytest.fixture(scope="module")
def wait():
    with asyncio.Runner() as runner:
        yield lambda coroutine: runner.run(asyncio.wait_for(coroutine, PATIENCE))


@pytest.fixture
def processes(monkeypatch):
    """The workers that a test starts."""
    started, spawn = [], asyncio.create_subprocess_exec

    async def watch(*arguments, **options):
        started.append(await spawn(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(asyncio, "create_subprocess_exec", watch)
    return started
