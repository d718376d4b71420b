"""A model whose files are replaced while it is served: whatever loads it next reads one whole version."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers

from tests.server.fake_engines import model_folder, replace_file
from tests.server.hosting.test_host import hosting  # isort: split

from tests.server.hosting.test_host import load  # isort: split

from tests.server.hosting.test_host import signal  # isort: split

from kodkod.checkpoint.versions import has_changed, version_of
from tests import tiny
from tests.server.running import starting, wait_for

CHAT = [{"role": "user", "content": "a"}]


def publish(folder):
    """Put a version there with other token ids, another template and other settings. Returns the ids of "ba"."""
    new = model_folder(Path("new"))
    content = json.loads((new / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    replace_file(new / "tokenizer.json", json.dumps(content))
    replace_file(new / "chat_template.jinja", "b{{ messages[0].content }}")
    replace_file(new / "generation_config.json", '{"top_k": 7}')
    replace_file(new / "tabby_config.yml", "model: {chunk_size: 64}")
    shutil.rmtree(folder)
    new.rename(folder)
    return tuple(tokenizers.Tokenizer.from_str(json.dumps(content)).encode("ba", add_special_tokens=False).ids)


def check_serves(server, engines, ids):
    server.complete(messages=CHAT)
    engine = engines.started[-1]
    assert (engine.requests[-1].prompt, engine.requests[-1].sampling.top_k) == (ids, 7)
    assert (engine.options.chunk_size, engine.options.max_batch_size) == (64, None)


@pytest.mark.parametrize("event", ["load by name", "restart", "idle wake", "failed swap"])
def test_whatever_starts_the_engine_reads_the_new_version_whole(engines, monkeypatch, event):
    monkeypatch.setattr("kodkod.server.hosting.host.FIRST_DELAY", 0)
    replace_file(Path("models/a/tabby_config.yml"), "model: {max_batch_size: 3}")
    Path("loras/style").mkdir(parents=True)
    with hosting(idle_unload_seconds=0.05 * (event == "idle wake")) as server:
        server.http.post("/v1/lora/load", json={"loras": [{"name": "style"}]})
        first = engines.started[-1]
        if event == "idle wake":
            wait_for(lambda: not first.alive)
        ids = publish(Path("models/a"))
        if event == "restart":
            server.call(first.close("It crashed."))
            wait_for(lambda: server.http.get("/health").is_success)
        elif event != "idle wake":
            load(server, "a" if event == "load by name" else "huge")
        check_serves(server, engines, ids)
        assert [adapter.folder.name for adapter in engines.started[-1].adapters] == ["style"]


def test_files_that_change_during_a_load_are_read_again(engines):
    with hosting() as server, ThreadPoolExecutor(1) as pool:
        engines.gate.clear()
        loading = pool.submit(load, server, "b")
        wait_for(lambda: engines.loading)
        ids = publish(Path("models/b"))
        signal(server, engines.gate)
        assert loading.result()[-1]["status"] == "finished"
        check_serves(server, engines, ids)
        assert len(load(server, "b")) == 1 and engines.names == ["a", "b", "b"]


def test_files_that_keep_changing_fail_the_load(engines):
    def grow(options):
        if options.folder.name == "b":
            (options.folder / f"{len(engines.started)}.jinja").touch()

    with hosting() as server:
        engines.refuse = grow
        assert "keep changing" in load(server, "b")[-1]["error"]["message"]
        assert server.complete(prompt="Hi")["model"] == "a"


@pytest.mark.parametrize("file", ["models/b/config.json", "loras/style/adapter_config.json", "templates/mine.jinja"])
def test_a_load_by_name_reads_a_changed_draft_adapter_or_template(engines, file):
    for folder in ("loras/style", "templates"):
        Path(folder).mkdir(parents=True)
    Path("templates/mine.jinja").touch()
    with hosting(draft_model_name="b", loras=(("style", 1.0),), prompt_template="mine") as server:
        for unread in ("notes.md", "log.txt", "log.json", "api_tokens.yml"):
            Path("models/a", unread).touch()
        load(server, "a")
        assert len(engines.started) == 1
        replace_file(Path(file), Path("models/a/config.json").read_text() + " ")
        load(server, "a")
        assert len(engines.started) == 2


def test_a_broken_new_version_leaves_the_running_one(engines):
    with hosting() as server:
        replace_file(Path("models/a/tokenizer.json"), "{")
        assert "tokenizer.json" in load(server, "a")[-1]["error"]["message"]
        assert server.complete(prompt="Hi")["model"] == "a" and len(engines.started) == 1
        assert "have changed" in server.http.post("/v1/template/switch", json={"name": "default"}).text


def test_a_moved_link_and_a_copy_of_the_same_size_and_time_are_changes(tmp_path):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_text(name)
        os.utime(tmp_path / name / "model.safetensors", ns=(0, 0))
    (link := tmp_path / "current").symlink_to("one")
    linked, plain = version_of(link), version_of(tmp_path / "one")
    link.unlink()
    link.symlink_to("two")
    assert has_changed(linked) and not has_changed(plain)
    wait_for(lambda: shutil.copy2(tmp_path / "two/model.safetensors", tmp_path / "one") and has_changed(plain), 60)


@pytest.mark.slow
def test_a_real_server_answers_as_the_new_version_does(tmp_path):
    body = {"prompt": tiny.PROMPT, "max_tokens": 8, "temperature": 0}
    old, new = tiny.dense(tmp_path / "models/m"), tiny.dense(tmp_path / "models/new", seed=1)
    with starting(old, "--disable-auth", cwd=tmp_path) as server:
        server.expect("Serving ")
        load(server, "new")
        wanted = server.complete(**body)["choices"]
        load(server, "m")
        assert server.complete(**body)["choices"] != wanted
        shutil.copy2(new / "model.safetensors", old)
        load(server, "m")
        assert server.complete(**body)["choices"] == wanted
