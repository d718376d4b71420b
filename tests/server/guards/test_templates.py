"""Chat templates that reach for Python, or for all the time or memory there is."""

import enum
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from http import HTTPStatus
from pathlib import Path
from types import MappingProxyType

import pytest

from tests.server.fake_engines import replace_file
from tests.server.guards.clients import HANG, HELLO, hosting, refusal
from tests.server.running import ROOT, environment, wait_for  # isort: split

from kodkod.chat import renderers
from kodkod.chat.prompt import Writer
from kodkod.chat.template import ChatTemplate
from kodkod.errors import KodkodError
from kodkod.protocol import limits

psutil = pytest.importorskip("psutil")

NESTED_LOOPS = "{% for a in range(1000) %}{% for b in range(1000) %}{% for c in range(1000) %}" + "{% endfor %}" * 3
DOUBLED = "{% set n = namespace(v=START) %}{% for _ in range(99) %}{% set n.v = TWICE %}{% endfor %}{{ n.v }}"
COSTLY = {
    "a huge string": "{{ 'x' * 10**10 }}",
    "a huge list": "{{ [0] * 10**10 }}",
    "a wide field": "{{ 'x' | center(9999999999) }}{{ 'x'.ljust(10**10) }}",
    "a wide format": "{{ '%9999999999d' % 1 }}",
    "a huge prompt": "{{ 'x' * 17 * 2**20 }}",
    "a power": "{{ 9 ** (9 ** 9) }}",
}
SLOWER = {
    "nested loops": NESTED_LOOPS,
    "forking recursion": "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "a doubling string": DOUBLED.replace("START", "'x'").replace("TWICE", "n.v ~ n.v"),
    "a doubling list": DOUBLED.replace("START", "[]").replace("TWICE", "[n.v, n.v]"),
    "a doubling number": DOUBLED.replace("START", "9").replace("TWICE", "n.v * n.v"),
    "endless output": "{% for a in range(99999) %}{% for b in range(99999) %}{{ 'x' * b }}{% endfor %}{% endfor %}",
    "a slow search": "{{ ('a' * 10**7).rfind('ab' + 'a' * 10**6) }}",
    "a slow sum": "{{ ([[0]] * 10**6) | sum(start=[]) | length }}",
    "a slow setting": "{% autoescape 9 ** (9 ** 9) %}{% endautoescape %}",
}


def render(source):
    return ChatTemplate(source, {}).render(HELLO)


def sandboxes(parent=None):
    found = []
    for child in psutil.Process(parent).children():
        with suppress(psutil.Error):
            found += [child] * ("kodkod.chat.sandbox" in child.cmdline())
    return found


@pytest.fixture
def own_renderers(monkeypatch):
    """New processes, which read the limits as they start."""
    monkeypatch.setattr(renderers, "_renderers", cache(renderers._renderers.__wrapped__))
    yield
    for renderer in renderers._renderers(os.getpid()).queue:
        renderer.stop()


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ messages['__class__']['__base__'] }}",
        "{{ (messages | attr('__class__')).__name__ }}",
        "{{ cycler.__init__.__globals__ }}",
        "{{ raise_exception.__globals__.sys }}",
        "{{ '{0.__class__.__mro__}'.format(messages) }}",
        "{{ ('{0.__class__.__mro__}' | attr('format'))(messages) }}",
        "{{ (messages | select).gi_frame.f_globals }}",
        "{{ messages.clear() }}",
    ],
)
def test_p42_no_python_object_is_reached(source):
    with pytest.raises(KodkodError, match=r"unsafe|no attribute '__class__'"):
        render(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{% for i in range(10**9) %}{% endfor %}", "Range too big"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for m in messages recursive %}{{ loop(messages) }}{% endfor %}", "recursion"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "not valid Jinja"),
        ("{% for m in messages %}" * 30 + "{% endfor %}" * 30, "not valid Jinja"),
        ("{{ raise_exception('x' * 10**6) }}", "^.{100,2000}$"),
    ],
    ids=range(7),
)
def test_p42_files_recursion_and_deep_nesting_are_errors(source, message):
    with pytest.raises(KodkodError, match=message):
        render(source)


@pytest.mark.parametrize("table", [COSTLY, pytest.param(SLOWER, marks=pytest.mark.slow)], ids=["quick", "slower"])
def test_p42_time_and_memory_are_bounded(own_renderers, monkeypatch, table):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.3)
    for name, source in table.items():
        assert ChatTemplate(source, {}).syntax_fault() is None, name  # which runs in this process
        with pytest.raises(renderers.TooCostly, match=r"seconds|memory"):
            render(source)
    assert render("{{ messages[0].content }}") == "Hello"


def test_p42_a_template_that_was_stopped_is_not_tried_with_the_turns_rearranged():
    source = "{{ 'x' * 10**10 if messages[0].role == 'assistant' else 'ok' }}"
    turns = [{"role": "assistant", "content": "Hi"}, *HELLO]
    with pytest.raises(renderers.TooCostly):
        Writer(ChatTemplate(source, {}), [], {}, print).write(turns)


def test_p42_a_billion_loops_stall_no_other_request(engines, own_renderers, monkeypatch):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 10 * HANG)
    source = f"{{% if messages[0].content == 'loop' %}}{NESTED_LOOPS}{{% endif %}}{{{{ messages }}}}"
    replace_file(Path("models/a/chat_template.jinja"), source)
    earlier = set(sandboxes())
    with hosting() as server, ThreadPoolExecutor(1) as pool:
        looping = pool.submit(server.post, messages=[{"content": "loop"}])
        (process,) = wait_for(lambda: set(sandboxes()) - earlier, HANG)
        assert server.post(prompt="Hi").is_success and server.post(messages=HELLO).is_success
        assert not looping.done()
        process.kill()
        assert refusal(looping.result(), 503)["code"] == "renderer_lost"
        assert server.post(messages=HELLO).is_success


@pytest.mark.parametrize("content", ["Hi", "x" * 2**18], ids=["short", "more than a pipe holds"])
def test_a_renderer_that_is_stopped_is_replaced(engines, own_renderers, monkeypatch, content):
    earlier = set(sandboxes())
    with hosting() as server:
        assert server.post(messages=HELLO).is_success
        (process,) = set(sandboxes()) - earlier
        process.suspend()
        with monkeypatch.context() as patch:
            patch.setattr(limits, "TEMPLATE_GRACE", 0.05 - limits.TEMPLATE_SECONDS)
            assert "no answer" in refusal(server.post(messages=[{"content": content}]), 503)["message"]
        assert not process.is_running() and server.post(messages=HELLO).is_success


def test_text_passes_through_a_template_unchanged():
    text = "a\r\n\0\u2028🦊\ud83e" * 20_000
    assert ChatTemplate("{{ messages[0].content }}", {}).render([{"content": text}]) == text


def test_a_callers_own_types_reach_a_template_as_plain_data():
    class Role(str, enum.Enum):  # noqa: UP042
        USER = "user"

    call = {"function": {"name": "f", "arguments": MappingProxyType({"at": [HTTPStatus.OK, Path("a")]})}}
    message = {"role": Role.USER, "content": "Hi", "tool_calls": [call], "unused": lambda: None}
    source = "{% set m = messages[0] %}{{ m.role + ': ' + m.content }} {{ m.tool_calls[0].function.arguments }}"
    assert ChatTemplate(source, {}).render([message]) == 'user: Hi {"at": [200, "a"]}'


@pytest.mark.parametrize("odd", [{"content": 5}, {"content": ["Hi"]}, {"tool_calls": [5]}, {"tool_calls": 5}])
def test_a_message_of_the_wrong_shape_is_refused(odd):
    with pytest.raises(KodkodError, match=next(iter(odd))):
        ChatTemplate("", {}).render([{"role": "user", **odd}])


def test_a_renderer_starts_after_a_change_of_folder_and_a_large_noisy_sitecustomize(tmp_path):
    """Monitoring agents enter every Python process in that way."""
    site = tmp_path / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text("import mmap; held = mmap.mmap(-1, 2**29); print('Agent on', flush=True)")
    (site / "kodkod.py").write_text("raise ImportError('Another copy')")
    (tmp_path / "jinja2.py").write_text("raise ImportError('Not the library')")
    code = f"import os, sys, {renderers.__name__} as r; os.chdir(sys.argv[1]); print(r.render('ok' * 9999, {{}})[:2])"
    command, variables = [sys.executable, "-c", code, tmp_path], environment({"PYTHONPATH": str(site)})
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=HANG)
    assert done.stdout == "Agent on\nok\n", done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "import os; os._exit(0)"], ids=["exit", "crash"])
def test_no_renderer_outlives_its_parent(ending):
    code = f"from kodkod.chat.renderers import render; print(render('ok', {{}}), flush=True); input(); {ending}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment()}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as parent:
        assert parent.stdout.readline() == b"ok\n"
        (child,) = sandboxes(parent.pid)
        parent.communicate(b"\n")

    def is_gone():
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    wait_for(is_gone, HANG)
