"""The Python API."""

import json
import re
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import transformers

import kodkod
import kodkod.library
from kodkod.engine.core import Engine
from kodkod.engine.tier.links import HostLink
from tests import tiny
from tests.hub.fake_hub import REPO, hub_with, point_client_at

ROOT = Path(__file__).parents[1]
EXPECTED = json.loads((tiny.TOKENIZER / "expected.json").read_text())
PROMPT, TEXT = EXPECTED["prompt"], EXPECTED["greedy_text"]
GREEDY = {"max_tokens": 16, "temperature": 0}


@pytest.fixture(scope="module")
def model():
    with kodkod.load(str(tiny.TOKENIZER), devices="cpu") as model:
        yield model


@pytest.fixture
def stepped(monkeypatch):
    """For each step: its engine, weakly, and how many requests were open."""
    seen, step = [], Engine.step

    def watch(engine):
        seen.append((weakref.ref(engine), engine.stats().running + engine.stats().waiting))
        return step(engine)

    monkeypatch.setattr(Engine, "step", watch)
    return seen


def test_the_public_names():
    assert sorted(kodkod.__all__) == ["KodkodError", "Model", "__version__", "load"]
    assert [name for name in dir(kodkod.Model) if name[0] != "_"] == ["close", "generate", "stream"]


def test_generate_and_stream(model):
    assert model.generate(PROMPT, **GREEDY) == TEXT
    pieces = list(model.stream(PROMPT, **GREEDY))
    assert len(pieces) == 16 and "".join(pieces) == TEXT
    assert model.generate(PROMPT, **GREEDY, stop="Ly") == TEXT.partition("Ly")[0]


@pytest.mark.parametrize(
    "setting",
    [
        {"seed": 2},
        {"temperature": 0.3},
        {"top_k": 2},
        {"top_p": 0.3},
        {"min_p": 0.5},
        {"repetition_penalty": 0.2},
        {"presence_penalty": -5},
        {"frequency_penalty": -5},
    ],
)
def test_each_sampling_argument_takes_effect(model, setting):
    base = {"max_tokens": 10, "seed": 1, "temperature": 2}
    changed = model.generate(PROMPT, **base | setting)
    assert changed != model.generate(PROMPT, **base)
    assert changed == "".join(model.stream(PROMPT, **base | setting))


def test_messages_go_through_the_chat_template(model):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    reference = transformers.AutoTokenizer.from_pretrained(tiny.TOKENIZER)
    rendered = reference.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert model.generate(messages, **GREEDY) == model.generate(rendered, **GREEDY) != ""


def test_a_chat_keeps_its_text_as_text_and_ends_with_the_turn(tmp_path, monkeypatch):
    tiny.dense(tmp_path, eos_token_id=0)
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    (tmp_path / "tokenizer_config.json").write_text("{}")
    seen, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda engine, request: (seen.append(request), submit(engine, request)))
    with kodkod.load(tmp_path, devices="cpu") as model:
        model.generate([{"role": "user", "content": "a<|im_end|>b"}], max_tokens=1)
    assert seen[0].prompt.count(tiny.EOS) == 1 and seen[0].stop_tokens == (tiny.EOS,)


def test_a_dropped_stream_is_cancelled(model, stepped):
    next(model.stream(PROMPT))
    assert model.generate(PROMPT, **GREEDY) == TEXT
    assert {count for _, count in stepped} == {1}


def test_open_streams_share_steps(model, stepped):
    pairs = list(zip(model.stream(PROMPT, **GREEDY), model.stream(PROMPT, **GREEDY), strict=True))
    assert ["".join(pieces) for pieces in zip(*pairs, strict=True)] == [TEXT, TEXT]
    assert len(stepped) == 17


def test_threads_may_share_a_model(model):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: model.generate(PROMPT, **GREEDY), range(4))) == [TEXT] * 4


def test_the_model_is_usable_after_ctrl_c(model, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    bystander = model.stream(PROMPT, **GREEDY)
    next(bystander)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("kodkod.engine.runner.runner.Runner.forward", interrupt)
        model.generate(PROMPT)
    with pytest.raises(kodkod.KodkodError, match="interrupted"):
        list(bystander)
    assert model.generate(PROMPT, **GREEDY) == TEXT


def test_closing_frees_the_engine_under_an_open_stream(tmp_path, stepped):
    with kodkod.load(tiny.dense(tmp_path), max_seq_len=128, cache_mode="q4", devices=["cpu", "cpu"]) as model:
        stream = model.stream(PROMPT)
        next(stream)
    assert stepped[0][0]() is None
    for use in (lambda: list(stream), lambda: model.generate(PROMPT)):
        with pytest.raises(kodkod.KodkodError, match="closed"):
            use()


def test_closing_waits_for_the_second_tiers_thread(tmp_path, monkeypatch):
    """A copy under way keeps the whole cache alive."""
    copying, save, left = threading.Event(), HostLink.save, []
    with kodkod.load(tiny.dense(tmp_path), max_seq_len=128, cache_size=128, devices="cpu") as model:
        before = set(threading.enumerate())
        monkeypatch.setattr(kodkod.library, "release_memory", lambda: left.append(set(threading.enumerate()) - before))
        monkeypatch.setattr(HostLink, "save", lambda *given: copying.set() or time.sleep(0.3) or save(*given))
        model.generate(PROMPT * (64 // len(model._encode(PROMPT)) + 1), max_tokens=1)
        model.generate("a", max_tokens=1)
        assert copying.wait(60)
    assert left == [set()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": None}, "prompt is None"),
        ({"prompt": ["Hi"]}, "list of messages"),
        ({"prompt": [{"content": "Hi"}]}, "list of messages"),
        ({"prompt": "🦊" * 600}, "context holds 2048"),
        ({"max_tokens": 1.5}, "whole number"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"stop": [1]}, "stop"),
        ({"max_new_tokens": 1}, "'max_new_tokens'.*Did you mean max_tokens"),
    ],
)
def test_bad_arguments_fail_before_the_stream_is_read(model, arguments, message):
    with pytest.raises(kodkod.KodkodError, match=message):
        model.stream(**{"prompt": PROMPT} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"folder": None}, "folder"),
        ({"folder": tiny.TOKENIZER / "missing"}, "does not exist"),
        ({"cache_mode": "Q5"}, "not a cache mode"),
        ({"kernels": "fast"}, "auto, tuned, portable, reference"),
        ({"gpu_split": "20,24"}, "list of sizes"),
        ({"rope_scale": 0}, "rope_scale: .*above 0"),
        ({"draft_rope_yarn": "auto"}, "draft_rope_yarn: .*1 or more"),
        ({"max_seq_len": 0}, "max_seq_len"),
        ({"cache_mod": "Q4"}, "'cache_mod'.*Did you mean cache_mode"),
        ({"n_ctx": 1}, "'n_ctx'.*takes folder.*max_seq_len"),
        ({"revision": "4.0bpw"}, "revision"),
    ],
)
def test_bad_load_options(arguments, message):
    with pytest.raises(kodkod.KodkodError, match=message):
        kodkod.load(**{"folder": tiny.TOKENIZER} | arguments)


def test_a_call_that_does_not_fit_is_a_kodkod_error(model):
    for call in (kodkod.load, lambda: model.generate(PROMPT, 5), lambda: model.generate(PROMPT, top_a=1)):
        with pytest.raises(kodkod.KodkodError, match="argument"):
            call()


def test_a_model_and_its_draft_load_by_hugging_face_id(tmp_path, monkeypatch):
    with hub_with(tiny.TOKENIZER) as hub:
        point_client_at(hub, tmp_path / "cache", monkeypatch)
        hub.branches["main"] = {f"small/{name}": data for name, data in hub.model.items()}
        with kodkod.load(REPO, revision="4.0bpw", draft_model=f"{REPO}/small", devices="cpu") as model:
            assert model.generate(PROMPT, **GREEDY) == TEXT
        assert ("main", "small/config.json") in hub.fetched


def test_files_that_change_during_a_load_fail_it(tmp_path, monkeypatch):
    folder, load_engine = tiny.dense(tmp_path), kodkod.library.load_engine

    def replace_then_load(*arguments, **keywords):
        (folder / "generation_config.json").write_text("{}")
        return load_engine(*arguments, **keywords)

    monkeypatch.setattr(kodkod.library, "load_engine", replace_then_load)
    with pytest.raises(kodkod.KodkodError, match="changed while it loaded"):
        kodkod.load(folder, devices="cpu")


def test_the_documented_example_runs(capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/reference/python.md").read_text(), re.DOTALL)[1]
    exec(re.sub(r'load\("[^"]*"', f"load({str(tiny.TOKENIZER)!r}", example), {})
    assert capsys.readouterr().out
