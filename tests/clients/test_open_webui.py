"""The real Open WebUI, through an OpenAI connection."""

import json
import re

import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from tests.clients import programs
from tests.clients.backend import ADMIN_KEY, API_KEY, FIRST, SECOND, tokens_out
from tests.clients.open_webui import OpenWebUI

pytestmark = pytest.mark.slow

QUESTION = "Explain in detail how a rainbow forms."


@pytest.fixture(scope="module")
def program(server, tmp_path_factory):
    with programs.open_webui(tmp_path_factory.mktemp("open-webui"), server.url, API_KEY) as url:
        yield url


@pytest.fixture
def webui(program, backend, page, screenshots):
    webui = OpenWebUI(page, program, screenshots)
    webui.sign_in()
    webui.set_connections({f"{backend.url}/v1": API_KEY})
    return webui


def test_a_session(webui, backend):
    webui.set_connections({})
    webui.add_connection(f"{backend.url}/v1", ADMIN_KEY)
    webui.prefer(max_tokens=32, temperature=0)
    webui.open()
    assert webui.choose(FIRST) == {FIRST, SECOND}

    whole = webui.send(QUESTION)
    webui.photograph("stream")
    assert tokens_out(backend.next_generation()) == 32
    assert webui.growth() >= 4

    webui.prefer(max_tokens=16, temperature=0)
    webui.reload()
    half = webui.regenerate()
    webui.photograph("regenerate")
    assert tokens_out(backend.next_generation()) == 16
    expect(webui.page.get_by_text("2/2")).to_be_visible()
    assert whole.startswith(half) and 5 < len(half.split()) < len(whole.split())

    # Greedy text is the same in two halves as in one piece, unless Continue starts a new turn or mangles the seam.
    continued = webui.continue_()
    webui.photograph("continue")
    assert tokens_out(backend.next_generation()) == 16
    assert continued == whole

    webui.prefer(max_tokens=1000, temperature=0)
    webui.reload()
    stopped = webui.send_and_stop("Now explain in detail how a volcano forms.", words=4)
    line = backend.next_generation()
    webui.photograph("stop")
    assert "cancelled" in line and 4 <= len(stopped.split()) <= tokens_out(line) < 1000

    webui.prefer(max_tokens=16, temperature=0)
    webui.reload()
    webui.choose(SECOND)
    assert backend.loaded() == FIRST
    answer = webui.send("What is the capital of France?")
    webui.photograph("switch")
    backend.next_generation()
    assert "Paris" in answer
    expect(webui.page.locator("#response-message-model-name").last).to_have_text(SECOND)
    backend.assert_swapped()

    assert webui.faults() + backend.faults() == []


def test_the_tooltip_shows_the_usage_that_the_log_does(webui, backend):
    model = {"id": FIRST, "name": FIRST, "params": {}, "meta": {"capabilities": {"usage": True}}}
    webui.api("POST", "/api/v1/models/create", model)
    webui.prefer(max_tokens=8, temperature=0)
    webui.open()
    webui.send(QUESTION)
    prompt_tokens = re.search(r"(\d+) tokens in", backend.next_generation())[1]
    webui.page.hover("[id^=info-]")
    tooltip = webui.page.locator(".tippy-content")
    expect(tooltip).to_contain_text("completion_tokens: 8")
    webui.photograph("usage")
    for entry in (f"prompt_tokens: {prompt_tokens}", "cached_tokens", "completion_tokens_per_sec"):
        assert entry in tooltip.text_content()
    assert webui.faults() + backend.faults() == []


def test_an_image_is_refused_in_words(webui, backend):
    webui.prefer(max_tokens=8)
    webui.open()
    image = {"name": "page.png", "mimeType": "image/png", "buffer": webui.page.locator("#chat-input").screenshot()}
    with webui.page.expect_response(re.compile(r"/api/v1/files/(\?|$)")):
        webui.page.set_input_files("input[type=file][multiple]", image)
    webui.send("What is in this picture?")
    webui.photograph("refusal")
    assert " 400 " in backend.next_generation()
    assert "vision is not supported" in webui.reply()
    assert [toast.strip() for toast in webui.faults()] == [webui.reply()]
    assert len(backend.faults()) == 1


def test_background_tasks_name_the_chat(webui, backend):
    # Left alone, so small a model neither writes the JSON that a task asks for nor stops.
    title = {"type": "string", "pattern": "^[A-Z][a-z]{2,9} [A-Z][a-z]{2,9}$"}
    schema = {"type": "object", "properties": {"title": title}, "required": ["title"], "additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"name": "title", "schema": schema}}
    params = {"max_tokens": 40, "temperature": 0, "custom_params": {"response_format": json.dumps(shape)}}
    tasks = webui.api("GET", "/api/v1/tasks/config") | {"TASK_MODEL_PARAMS": params}
    webui.api("POST", "/api/v1/tasks/config/update", tasks)
    webui.prefer(tasks=True, max_tokens=8, temperature=0)
    webui.open()
    webui.send(QUESTION)
    endings = sorted(backend.next_generation().split()[-1] for _ in ("title", "reply", "follow-ups", "tags"))
    assert endings == ["length", "stop", "stop", "stop"]
    heading = webui.page.get_by_role("heading", level=1)
    expect(heading).not_to_have_text("New Chat")
    assert re.match(title["pattern"], heading.inner_text())
    webui.photograph("title")
    assert webui.faults() + backend.faults() == []
