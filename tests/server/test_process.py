"""`kodkod serve` as a process: refusing to start, the first run, losing its worker, and stopping."""

import json
import os
import signal
import socket
import subprocess

import pytest

from tests import tiny
from tests.hub.fake_hub import REPO, hub_with
from tests.server.running import KODKOD, PATIENCE, environment, events, serving, starting, wait_for

psutil = pytest.importorskip("psutil")

ENDLESS = {"prompt": "Hello", "ignore_eos": True}


@pytest.fixture
def folder(tmp_path):
    return tiny.dense(tmp_path / "model", max_position_embeddings=100_000)


@pytest.fixture
def hub(tmp_path):
    """Variables for an offline Hugging Face cache, in which a tiny model stands for the default one."""
    repository = tmp_path / "hub/models--HuggingFaceTB--SmolLM2-360M-Instruct"
    tiny.dense(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    for branch in ("main", "4.0bpw"):
        (repository / "refs" / branch).write_text("a" * 40)
    return {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}


def refusal(cwd, *arguments):
    command = [*KODKOD, "serve", "--port", "0", *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment(), capture_output=True, text=True, timeout=PATIENCE)
    *log, message = result.stderr.splitlines()
    assert result.returncode == 1 and all(" INFO " in line for line in log), result.stderr
    return message


def children(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def is_converting(process):
    try:
        return "convert" in process.cmdline()
    except psutil.NoSuchProcess:  # an earlier child that has just ended
        return False


def stop_cleanly(server, number):
    """Like a terminal, Ctrl-C goes to the whole group; like a service manager, SIGTERM goes to the server alone."""
    others = children(server)
    (os.killpg if number == signal.SIGINT else os.kill)(server.process.pid, number)
    assert server.process.wait(PATIENCE) == 0
    assert others and not any(process.is_running() for process in others)
    assert "Traceback" not in server.output(), server.output()


def cut(path):
    path.write_bytes(path.read_bytes()[:-1000])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: folder.rename(folder.with_name("elsewhere")), "was not found"),
        (lambda folder: [path.unlink() for path in folder.iterdir()], "is empty"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "model.gguf"), "GGUF"),
        (lambda folder: tiny.edit_config(folder, quantization_config={"quant_method": "hqq"}), "HQQ"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
        (lambda folder: cut(folder / "model.safetensors"), "model.safetensors"),
        (lambda folder: tiny.edit_config(folder, model_type="mamba", architectures=["Mamba"]), "amba"),
        (lambda folder: folder.with_name("config.yml").write_text("model:\n  a: [1\n"), "config.yml, line 2"),
    ],
    ids=["missing", "empty", "gguf", "hqq", "lfs", "cut", "architecture", "yaml"],
)
def test_bad_input_gets_one_message(tmp_path, folder, damage, message):
    damage(folder)
    assert message in refusal(tmp_path, folder)


def test_too_little_memory(tmp_path, folder):
    assert "Not enough memory" in refusal(tmp_path, folder, "--devices", "cpu", "--gpu-split", "0.00001")


@pytest.mark.slow
def test_a_model_is_downloaded_only_if_it_could_fit(tmp_path, folder):
    with hub_with(folder) as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        arguments = f"{REPO}@4.0bpw", "--devices", "cpu", "--max-seq-len", "64"
        with starting(*arguments, "--gpu-split", "0.00001", env=variables) as server:
            server.expect("kodkod: Not enough memory.*not downloaded.*raise gpu_split")
        assert ("4.0bpw", "model.safetensors") not in hub.fetched
        with serving(*arguments, env=variables) as server:
            assert server.complete(prompt="Hello", max_tokens=1)["model"] == REPO


def test_a_missing_device_is_found_before_the_default_model_is_prepared(tmp_path, hub):
    with starting("--devices", "cuda:99", env=hub, cwd=tmp_path) as server:
        server.expect("kodkod: .*cuda:99")
        assert "Fetching" not in server.output()


def test_a_busy_port_is_found_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(tmp_path, "absent", "--port", taken.getsockname()[1])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_load(folder, number):
    with starting("--disable-auth", folder) as server:
        assert server.http.get("/health").status_code == 503
        wait_for(lambda: children(server))
        stop_cleanly(server, number)


def test_a_signal_during_a_stalled_download(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(PATIENCE)
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        variables = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        with starting("org/name", env=variables) as server, silent.accept()[0]:
            assert server.http.head("/health").status_code == 503
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(60) == 0 and "Traceback" not in server.output()


def test_p28_a_dead_worker_fails_its_requests_and_is_restarted(folder):
    with serving(folder) as server:
        before = server.complete(prompt="Hello", temperature=0, max_tokens=8)["choices"]
        with server.open_stream(**ENDLESS) as response:
            chunks = events(response)
            next(chunks)
            children(server)[0].kill()
            assert "killed" in list(chunks)[-1]["error"]["message"]
        assert server.http.get("/health").status_code == server.post(prompt="Hello").status_code == 503
        wait_for(lambda: server.http.get("/health").status_code == 200)
        assert server.complete(prompt="Hello", temperature=0, max_tokens=8)["choices"] == before

        with server.open_stream(**ENDLESS) as response:
            chunks = events(response)
            next(chunks)
            stop_cleanly(server, signal.SIGINT)
            assert "error" in list(chunks)[-1]


def test_a_frozen_worker_is_replaced_and_sigterm_lets_a_reply_finish(folder, tmp_path):
    (tmp_path / "config.yml").write_text("modle: {}\n")
    with starting(folder, "--log-format", "json", "--stall-timeout", "5", cwd=tmp_path) as server:
        server.expect("Serving model")
        key = (tmp_path / "api_tokens.yml").read_text().split("'")[1]
        server.http.headers["Authorization"] = f"Bearer {key}"
        with server.open_stream(**ENDLESS) as response:
            chunks = events(response)
            next(chunks)
            wait_for(lambda: "kodkod_requests_running 1.0" in server.http.get("/metrics").text)
            children(server)[0].suspend()
            assert "raise stall_timeout" in list(chunks)[-1]["error"]["message"]
        wait_for(lambda: server.http.get("/health/ready").status_code == 200)
        assert "kodkod_engine_restarts_total 1.0" in server.http.get("/metrics").text

        with server.open_stream(**ENDLESS, max_tokens=300, stream_options={"include_usage": True}) as response:
            chunks, (worker,) = events(response), children(server)
            next(chunks)
            worker.suspend()  # so that the reply is still open when the signal has been handled
            server.process.terminate(), worker.terminate()  # as systemd does
            server.expect("Stopping once 1 open")
            worker.resume()
            *_, usage, last = chunks
        assert (usage["usage"]["completion_tokens"], last) == (300, "[DONE]")
        assert server.process.wait(PATIENCE) == 0 and not worker.is_running()
        records = [json.loads(line) for line in server.output().splitlines()]
        assert "modle" in records[0]["message"] and key not in server.output()


def test_the_first_run_converts_the_default_model_once(tmp_path, hub):
    with starting(env=hub, cwd=tmp_path) as server:
        wait_for(lambda: any(map(is_converting, children(server))))
        stop_cleanly(server, signal.SIGTERM)
    assert not list(tmp_path.glob("models/*"))

    with serving(env=hub, cwd=tmp_path) as server:
        assert "Converting: 100%" in server.output()
        reply = server.complete(prompt="Hello", max_tokens=1)
    settings = json.loads((tmp_path / "models" / reply["model"] / "config.json").read_text())["quantization_config"]
    assert settings["quant_method"] == "exl2"

    with starting(env=hub, cwd=tmp_path) as server:
        server.expect("Loading SmolLM2")
        assert "Fetching" not in server.output()


@pytest.mark.slow
def test_one_bitrate_is_served_from_the_hub_and_from_model_dir(tmp_path):
    folder = tiny.dense(tmp_path / "models/mine/4.0bpw")
    with hub_with(folder) as hub:
        hub.branches["main"] = {f"{rate}bpw/{name}": data for rate in (4.0, 6.0) for name, data in hub.model.items()}
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        for name in (f"{REPO}/6.0bpw", "mine/4.0bpw"):
            with serving(name, env=variables, cwd=tmp_path) as server:
                assert server.complete(prompt="Hi", max_tokens=1)["model"] == name
        assert all(name.startswith("6.0bpw/") for _, name in hub.fetched)


def test_a_hugging_face_id_with_a_branch(hub):
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    with starting(f"{name}@4.0bpw", env=hub) as server:
        server.expect(f"Loading {name}")
    with starting(name, "--revision", "9.0bpw", env=hub) as server:
        server.expect(r"kodkod: .*9\.0bpw")


@pytest.mark.slow
def test_the_default_model_streams_paris_with_a_q4_cache():
    with serving("--cache-mode", "Q4") as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = server.stream(messages=question, temperature=0, max_tokens=20)
        assert "Q4 cache" in server.output()
    assert "Paris" in "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
