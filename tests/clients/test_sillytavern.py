"""The real SillyTavern, through both of the APIs that it can use with kodkod."""

import json
import re

import pytest

pytest.importorskip("playwright")

import jsonschema
from playwright.sync_api import expect

from tests.clients import programs
from tests.clients.backend import ADMIN_KEY, API_KEY, FIRST, SECOND, tokens_out
from tests.clients.sillytavern import ChatCompletion, TextCompletion
from tests.server.running import wait_for

pytestmark = pytest.mark.slow

QUESTION = "Explain in detail how a rainbow forms."
KEYLESS = "GET /v1/(models|model/list) 401 "  # choosing an API connects at once, before the key is typed
both_apis = pytest.mark.parametrize("api", [TextCompletion, ChatCompletion], ids=["text", "chat"])


@pytest.fixture(scope="module")
def program(server, tmp_path_factory):
    data = tmp_path_factory.mktemp("sillytavern")
    with programs.sillytavern(data, server.url) as url:
        yield url, data


@pytest.fixture
def api():
    return TextCompletion


@pytest.fixture
def tavern(api, program, backend, page, screenshots):
    url, data = program
    programs.reset_sillytavern(data, backend.url)
    tavern = api(page, url, screenshots)
    tavern.open()
    return tavern


@both_apis
def test_a_session(tavern, backend):
    assert tavern.connect(backend.url, ADMIN_KEY, FIRST) == {FIRST, SECOND}
    backend.excuse(KEYLESS)

    tavern.sample(32)
    whole = tavern.send(QUESTION)
    tavern.photograph("stream")
    assert tokens_out(backend.next_generation()) == 32
    assert tavern.growth() >= 4

    tavern.sample(16)
    half = tavern.swipe()
    tavern.photograph("swipe")
    assert tokens_out(backend.next_generation()) == 16
    assert tavern.swipe_counter() == "2/2"
    assert whole.startswith(half) and 5 < len(half.split()) < len(whole.split())

    # Greedy text is the same in two halves as in one piece, unless Continue starts a new turn or mangles the seam.
    continued = tavern.continue_()
    tavern.photograph("continue")
    assert tokens_out(backend.next_generation()) == 16
    assert continued == whole

    tavern.sample(1000)
    stopped = tavern.send_and_stop("Now explain in detail how a volcano forms.", words=4)
    line = backend.next_generation()
    tavern.photograph("stop")
    assert "cancelled" in line and 4 <= len(stopped.split()) <= tokens_out(line) < 1000

    tavern.choose(SECOND)
    assert backend.loaded() == FIRST
    tavern.sample(16)
    answer = tavern.send("What is the capital of France?")
    tavern.photograph("switch")
    backend.next_generation()
    assert "Paris" in answer
    backend.assert_swapped()

    assert tavern.faults() + backend.faults() == []


@pytest.fixture
def connected(tavern, backend):
    """With the lesser key, which is offered only the loaded model."""
    assert tavern.connect(backend.url, API_KEY, FIRST) == {FIRST}
    backend.excuse(KEYLESS)
    yield tavern
    assert tavern.faults() + backend.faults() == []


@both_apis
@pytest.mark.parametrize("streaming", [True, False], ids=["streamed", "whole"])
def test_one_request_fills_several_swipes(connected, backend, streaming):
    connected.sample(16, temperature=1, seed=7)
    connected.set(n_textgenerationwebui=3, n_openai=3, streaming_textgenerationwebui=streaming, stream_toggle=streaming)
    shown = connected.send(QUESTION)
    assert tokens_out(backend.next_generation()) > 16
    swipes = {shown, connected.next_swipe("2/3"), connected.next_swipe("3/3")}
    connected.photograph("third")
    assert len(swipes) == 3 and all(swipes) and "undefined" not in "".join(swipes)
    assert backend.log().count("completions 200") == 2  # this one, and the fixture's


@both_apis
def test_token_probabilities(connected):
    connected.sample(16)
    connected.set(request_token_probabilities=True)
    reply = connected.send(QUESTION)
    page = connected.page
    page.click("#options_button")
    page.click("#option_toggle_logprobs")
    tokens = page.locator(".logprobs_output_token")
    expect(tokens).to_have_count(16)
    assert "".join(tokens.all_text_contents()).replace("·", " ").strip() == reply

    def shares():  # the panel redraws itself shortly after a reply, which drops the selection
        tokens.nth(3).click()
        return page.locator(".logprobs_top_candidate span:last-child").all_text_contents()

    *listed, others = [float(text.rstrip("%")) for text in wait_for(shares)]
    connected.photograph("candidates")
    assert len(listed) >= 5 and listed == sorted(listed, reverse=True)
    assert 0 <= others < 50  # what the page finds left over


def test_a_banned_string_is_avoided(connected):
    connected.sample(16)
    assert "capital of France" in connected.send("What is the capital of France?")
    connected.set(send_banned_tokens_textgenerationwebui=True, banned_tokens_textgenerationwebui='"capital of france"')
    reply = connected.swipe()
    connected.photograph("banned")
    assert reply and not any("capital of france" in text.lower() for text in connected.replies_seen())


def test_a_schema_and_a_grammar_shape_the_reply(connected):
    properties = {"city": {"enum": ["Paris", "Oslo"]}, "big": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    connected.sample(48)
    connected.set(tabby_json_schema=json.dumps(schema))
    reply = connected.send("What is the capital of France?")
    connected.photograph("schema")
    jsonschema.validate(json.loads(reply), schema)

    connected.set(tabby_json_schema="", grammar_string_textgenerationwebui='root ::= ("Aye" | "Nay") ", " [0-9] [0-9]')
    reply = connected.swipe()
    connected.photograph("grammar")
    assert re.fullmatch(r"(Aye|Nay), \d\d", reply)


def test_dry_breaks_a_loop_and_xtc_avoids_the_obvious(connected):
    connected.sample(32)
    loop = "la di da, "
    connected.set(instruct_enabled=False)  # its template would end the line after the reply's start
    connected.set(rep_pen_textgenerationwebui=1, start_reply_with=loop * 6 + "la")
    assert connected.send("Sing me a song.").count(loop) >= 12
    connected.set(dry_multiplier_textgenerationwebui=3)
    assert connected.swipe().count(loop) <= 7
    connected.photograph("dry")

    connected.set(dry_multiplier_textgenerationwebui=0, start_reply_with="", instruct_enabled=True)
    connected.sample(16, temperature=1, seed=7)
    plain = connected.send(QUESTION)
    assert connected.swipe() == plain
    connected.set(xtc_probability_textgenerationwebui=1, xtc_threshold_textgenerationwebui=0.02)
    assert connected.swipe() != plain
    connected.photograph("xtc")
