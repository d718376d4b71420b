"""The real SillyTavern, set to KoboldAI Classic and to KoboldCpp."""

import re

import pytest

pytest.importorskip("playwright")

from tests.clients import programs
from tests.clients.backend import API_KEY, FIRST, tokens_out
from tests.clients.sillytavern import KoboldClassic, KoboldCpp
from tests.clients.test_sillytavern import KEYLESS, QUESTION

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def program(server, tmp_path_factory):
    """One of its own, since the key in its configuration replaces any that is typed."""
    data = tmp_path_factory.mktemp("sillytavern")
    with programs.sillytavern(data, server.url, API_KEY) as url:
        yield url, data


@pytest.mark.parametrize("api", [KoboldClassic, KoboldCpp], ids=["classic", "koboldcpp"])
def test_a_session(api, program, backend, page, screenshots):
    url, data = program
    programs.reset_sillytavern(data, backend.url)
    tavern = api(page, url, screenshots)
    tavern.open()
    tavern.connect(backend.url, API_KEY, FIRST)
    backend.excuse(KEYLESS)

    tavern.sample(32)
    whole = tavern.send(QUESTION)
    tavern.photograph("stream")
    assert tokens_out(backend.next_generation()) == 32
    assert tavern.growth() >= 4

    tavern.stream(False)
    tavern.sample(16)
    half = tavern.swipe()
    tavern.photograph("whole")
    assert tokens_out(backend.next_generation()) == 16
    assert whole.startswith(half) and 5 < len(half.split()) < len(whole.split())

    tavern.stream(True)
    assert tavern.continue_() == whole
    assert tokens_out(backend.next_generation()) == 16

    tavern.sample(1000)
    stopped = tavern.send_and_stop("Now explain in detail how a volcano forms.", words=4)
    line = backend.next_generation()
    tavern.photograph("stop")
    assert "cancelled" in line and 4 <= len(stopped.split()) <= tokens_out(line) < 1000

    tavern.constrain('root ::= ("Aye" | "Nay") ", " [0-9] [0-9]')
    reply = tavern.send("Is Paris in France?")
    tavern.photograph("grammar")
    assert re.fullmatch(r"(Aye|Nay), \d\d", reply)

    backend.excuse("POST /api/extra/tokencount 401 ")  # Classic never sends it a key, and then counts by itself
    assert tavern.faults() + backend.faults() == []
