"""Restarting a dead engine."""

import asyncio
from types import SimpleNamespace

import pytest

pytest.importorskip("starlette")

from kodkod.errors import KodkodError
from kodkod.server.host import Host


class DoomedEngine:
    alive = True
    closed = False

    async def wait_dead(self):
        self.alive = False
        return "It crashed."

    async def close(self):
        self.closed = True


def test_restarts_back_off_and_outlast_failed_loads(monkeypatch):
    host, delays, engines, announced = Host(), [], [], []

    async def load():
        if len(delays) in (2, 3):
            raise KodkodError("No memory.")
        engines.append(DoomedEngine())
        return SimpleNamespace(engine=engines[-1])

    async def sleep(seconds):
        assert "restarted" in host.problem
        delays.append(seconds)
        if len(delays) == 8:
            raise asyncio.CancelledError

    monkeypatch.setattr(asyncio, "sleep", sleep)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(host.run(load, announced.append))
    assert delays == [1, 2, 4, 8, 16, 32, 60, 60]
    assert len(announced) == 1 and [engine.closed for engine in engines] == [True] * 6
