"""Downloads into a folder, through the real client, from a small hub on loopback."""

import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest

from kodkod.checkpoint.folder import check_folder
from kodkod.errors import KodkodError
from kodkod.hub import transfer
from kodkod.hub.download import Download, download
from kodkod.hub.waiting import patiently
from kodkod.server.hosting.catalog import model_names
from tests.hub.fake_hub import REPO, busy_once, entry, hub_with, point_client_at

ROOT = Path(__file__).parents[2]
WEIGHTS = "model.safetensors"
FILES = {"config.json": b"{}", "tokenizer.json": b'{"a": 1}', "empty": b"", WEIGHTS: random.Random(0).randbytes(50_000)}
FIRST = 20_000  # bytes of the weights that come before a stall or a cut


@pytest.fixture
def hub(tmp_path, monkeypatch):
    source = tmp_path / "source"
    source.mkdir()
    with hub_with(source) as server:
        server.model.update(FILES)
        server.released = threading.Event()
        point_client_at(server, tmp_path / "cache", monkeypatch)
        monkeypatch.setattr(transfer, "RETRY_SECONDS", (0, 0))
        yield server
        server.released.set()


@pytest.fixture
def models(tmp_path):
    return tmp_path / "models"


def get(models, progress=None, cancelled=None, repo_id=REPO, revision="4.0bpw", **more):
    return download(Download(repo_id, revision, **more), models, progress, cancelled or threading.Event())


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stall(hub):
    """The next request for the weights hangs after their first bytes."""
    usual = hub.sender

    def sender(name, body):
        if name == WEIGHTS:
            hub.sender = usual
            yield body[:FIRST]
            hub.released.wait(60)
            body = body[FIRST:]
        yield body

    hub.sender = sender


def when_stalled(hub, action):
    """A progress callback that acts once all that a stalled hub will send is on disk."""
    stall(hub)
    return lambda done, total: done == total - len(hub.model[WEIGHTS]) + FIRST and action()


def interrupt(hub, models):
    cancelled = threading.Event()
    with pytest.raises(KodkodError, match="cancelled"):
        get(models, when_stalled(hub, cancelled.set), cancelled)


def test_a_revision_arrives_whole_under_the_repositorys_name(hub, models):
    hub.model["1_Pooling/my config #1.json"] = b"nested"
    reports = []
    assert get(models, lambda *report: reports.append(report), repo_id=f"{REPO}@4.0bpw") == models / "model"
    assert contents(models / "model") == hub.model and os.listdir(models) == ["model"]
    total = sum(map(len, hub.model.values()))
    assert reports[0] == (0, total) and reports[-1] == (total, total) and reports == sorted(reports)


def test_p36_every_file_comes_from_one_commit_while_the_branch_moves(hub, models):
    get(models, lambda *_: hub.model.update({"config.json": b"[]", WEIGHTS: b"newer"}))
    assert contents(models / "model") == FILES


@pytest.mark.parametrize(
    ("repo_id", "revision", "message"),
    [
        (REPO, None, "no weights.*branches are: 4.0bpw, main"),
        (REPO, "4bpw", "revision 4bpw.*does not exist.*branches are: 4.0bpw, main"),
        (f"{REPO}@a", "b", "Two revisions"),
        ("owner/other", None, "no such model"),
        ("../model", None, "not a Hugging Face id"),
    ],
)
def test_p36_wrong_names_say_what_exists(hub, models, repo_id, revision, message):
    with pytest.raises(KodkodError, match=message):
        get(models, repo_id=repo_id, revision=revision)
    assert not hub.fetched and not models.exists()


def test_which_files_come(hub, models):
    unused = ["onnx/model.onnx", "runs/events.1", "pytorch_model.bin", "tf_model.h5", "cal_data.safetensors"]
    used = {*FILES, "README.md", "2_Dense/pytorch_model.bin"}
    hub.model.update({name: name.encode() for name in {*unused, *used} - set(FILES)})

    def names(folder_name, **patterns):
        return set(contents(get(models, folder_name=folder_name, **patterns)))

    assert names("usual") == names("blank", include=("",), exclude=("",)) == used
    assert names("all", include=("**",)) == {*used, *unused}
    assert names("fewer", exclude=("*.md", "2_Dense/")) == set(FILES)
    assert names("a/b", include=("*.json", "onnx/*"), exclude=("tok*",)) == {"config.json", "onnx/model.onnx"}
    with pytest.raises(KodkodError, match=r"No file.*config\.json"):
        names("none", include=("*.exe",))


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "..\\outside", "{tmp}/outside"])
def test_p43_neither_a_folder_nor_a_listed_file_leaves_the_parent(hub, models, tmp_path, name):
    name = name.format(tmp=tmp_path)
    with pytest.raises(KodkodError, match="folder name"):
        get(models, folder_name=name)
    hub.model[name] = b"x"
    with pytest.raises(KodkodError, match="listed file name"):
        get(models)
    assert not hub.fetched and os.listdir(tmp_path) == ["source"]


def test_a_cancelled_download_is_hidden_and_goes_on_from_its_bytes(hub, models):
    interrupt(hub, models)  # returns although the connection still hangs
    assert [name[0] for name in os.listdir(models)] == ["."]
    assert not [name for name in contents(models) if name.endswith((".json", ".safetensors"))]
    assert contents(get(models)) == FILES and os.listdir(models) == ["model"]
    assert hub.ranges == {"config.json": [None], "tokenizer.json": [None], WEIGHTS: [None, f"bytes={FIRST}-"]}


def test_a_timeout_ends_a_stalled_download(hub, models):
    stall(hub)
    with pytest.raises(KodkodError, match="timeout"):
        get(models, timeout=0.2)
    assert not (models / "model").exists()


def test_a_server_without_ranges_sends_the_file_again(hub, models):
    interrupt(hub, models)
    hub.honours_ranges = False
    assert contents(get(models)) == FILES and len(hub.ranges[WEIGHTS]) == 2


def test_the_bytes_of_a_file_that_has_since_changed_are_not_used(hub, models):
    interrupt(hub, models)
    hub.model[WEIGHTS] = FILES[WEIGHTS][::-1]
    assert contents(get(models)) == hub.model and os.listdir(models) == ["model"]
    assert hub.ranges[WEIGHTS] == [None, None] and hub.ranges["config.json"] == [None]


def test_spoilt_bytes_of_an_earlier_attempt_are_fetched_again(hub, models):
    interrupt(hub, models)
    max(models.rglob("*.part"), key=lambda part: part.stat().st_size).write_bytes(bytes(FIRST))
    assert contents(get(models)) == FILES and hub.ranges[WEIGHTS] == [None, f"bytes={FIRST}-", None]


def test_a_dropped_connection_is_taken_up_again(hub, models):
    hub.sender = lambda name, body: [body[:FIRST]]
    assert contents(get(models)) == FILES
    assert hub.ranges[WEIGHTS] == [None, f"bytes={FIRST}-", f"bytes={2 * FIRST}-"]


def test_a_very_large_file_comes_in_ranges(hub, models, monkeypatch):
    monkeypatch.setattr("kodkod.hub.transfer._LONGEST_RANGE", 20_000)
    assert contents(get(models)) == FILES
    assert hub.ranges[WEIGHTS] == ["bytes=0-19999", "bytes=20000-39999", "bytes=40000-"]


def test_failures_without_progress_end_the_download(hub, models):
    hub.sender = lambda name, body: [] if name == WEIGHTS else [body]
    with pytest.raises(KodkodError, match="could not be downloaded"):
        get(models)
    assert len(hub.ranges[WEIGHTS]) == 3
    hub.withheld = {WEIGHTS}
    with pytest.raises(KodkodError, match=r"gated.*token"):
        get(models)


@pytest.mark.parametrize("spoilt", [[WEIGHTS], ["config.json"], ["config.json", "tokenizer.json"]])
def test_a_file_with_the_wrong_hash_is_never_delivered(hub, models, spoilt):
    hub.sender = lambda name, body: [body[::-1] if name in spoilt else body]
    with pytest.raises(KodkodError, match=f"{spoilt[0]} arrived twice with another hash"):
        get(models)
    assert not (models / "model").exists()


@pytest.mark.parametrize(("change", "message"), [(-1, "more of config.json"), (1, "ends before its listed size")])
def test_a_file_with_the_wrong_size_is_never_delivered(hub, models, change, message):
    hub.entry = lambda name, data: entry(name, data) | ({"size": len(data) + change} if name == "config.json" else {})
    with pytest.raises(KodkodError, match=message):
        get(models)
    assert not (models / "model").exists()


def test_a_mirror_may_have_ids_of_its_own(hub, models, caplog):
    hub.entry = lambda name, data: entry(name, data) | {"oid": "0" * 40}
    assert contents(get(models)) == FILES and "checked by size only" in caplog.text


def test_a_repeat_fetches_nothing_and_another_revision_overwrites_nothing(hub, models):
    (models / "model").mkdir(parents=True)  # an empty folder is not in the way
    folder = get(models)
    (folder / "tabby_config.yml").write_text("model:")
    before = contents(models)
    hub.fetched.clear()
    assert get(models) == folder
    hub.branches["6.0bpw"] = FILES | {WEIGHTS: FILES[WEIGHTS][::-1]}
    with pytest.raises(KodkodError, match=r"already exists, but has another model\.safetensors.*another folder name"):
        get(models, revision="6.0bpw", folder_name="model")
    assert not hub.fetched and contents(models) == before and os.listdir(models) == ["model"]


def at(bitrate):
    return FILES | {WEIGHTS: bitrate.encode()}


def test_further_branches_go_beside_the_first(hub, models):
    hub.branches |= {"6.0bpw": at("6.0"), "exl3/8.0": at("8.0"), "main": at("16.")}
    folders = {"4.0bpw": "model", "6.0bpw": "model-6.0bpw", "exl3/8.0": "model-exl3-8.0", None: "model-main"}
    for _ in range(2):
        hub.fetched.clear()
        for revision, name in folders.items():
            assert get(models, revision=revision) == models / name
            assert contents(models / name) == hub.branches[revision or "main"]
    assert not hub.fetched and model_names(models) == list(folders.values())
    shutil.rmtree(models / "model")
    assert get(models, revision="6.0bpw") == models / "model-6.0bpw" and not hub.fetched


def test_the_only_branch_is_not_fetched_twice_when_it_has_moved(hub, models):
    hub.branches = {"main": dict(FILES)}
    get(models, revision=None)
    hub.branches["main"] = at("4.1")
    with pytest.raises(KodkodError, match="already exists"):
        get(models, revision=None)


@pytest.fixture
def bitrates(hub):
    """The main branch has a folder for each."""
    inner = {f"{rate}bpw/{name}": data for rate in ("4.0", "6.0") for name, data in at(rate).items()}
    hub.branches = {"main": {"README.md": b"Two of them."} | inner}
    return hub


def test_one_bitrate_of_a_repository_comes_alone_and_beside_another(bitrates, models):
    assert contents(get(models, repo_id=f"{REPO}/6.0bpw", revision=None)) == at("6.0")
    assert all(name.startswith("6.0bpw/") for _, name in bitrates.fetched)
    assert contents(get(models, repo_id=f"https://huggingface.co/{REPO}/tree/main/4.0bpw", revision=None)) == at("4.0")
    for rate in ("6.0", "4.0"):
        assert contents(get(models, revision=None, include=(f"{rate}bpw/*",))) == at(rate)
    assert model_names(models) == ["model/4.0bpw", "model/6.0bpw", "model-4.0bpw", "model-6.0bpw"]


@pytest.mark.parametrize("name", [REPO, f"{REPO}/5.0bpw"])
def test_a_repository_of_several_models_asks_which(bitrates, models, name):
    with pytest.raises(KodkodError, match=f"{REPO}/4.0bpw, {REPO}/6.0bpw"):
        get(models, repo_id=name, revision=None)
    assert not bitrates.fetched
    assert contents(get(models, revision=None, include=("**",))) == bitrates.branches["main"]


def test_a_model_at_the_top_comes_without_those_in_folders_but_with_its_own_parts(bitrates, models):
    bitrates.branches["main"] |= FILES
    assert set(contents(get(models, revision=None))) == {*FILES, "README.md"}
    bitrates.branches["main"]["modules.json"] = b"[]"
    assert contents(get(models, revision=None, folder_name="embedder")) == bitrates.branches["main"]


@pytest.fixture
def pauses(monkeypatch):
    """The waits for the Hub, which take no time."""
    asked = []
    monkeypatch.setattr(transfer, "patiently", lambda question, _: patiently(question, asked.append))
    return asked


@pytest.mark.parametrize(
    ("part", "status", "headers"),
    [
        (WEIGHTS, 429, {"Retry-After": "25"}),
        (WEIGHTS, 503, {"Retry-After": "25"}),
        (WEIGHTS, 429, {"RateLimit": '"resolvers";r=0;t=25'}),
        (WEIGHTS, 429, {"Retry-After": formatdate(1_000_025, usegmt=True)}),
        ("/revision/", 429, {"Retry-After": "25"}),
    ],
)
def test_a_download_waits_as_long_as_the_hub_asks(hub, models, pauses, monkeypatch, part, status, headers):
    monkeypatch.setattr("kodkod.hub.waiting.time", SimpleNamespace(time=lambda: 1_000_000))
    busy_once(hub, part, status, headers)
    assert contents(get(models)) == FILES and pauses == [26]


@pytest.mark.parametrize(("seconds", "waits", "advice"), [(25, 5, "Wait 1 min"), (7200, 0, "Wait 120 min")])
def test_waiting_for_the_hub_has_limits(hub, models, pauses, seconds, waits, advice):
    hub.refusal = lambda request: (429, {"Retry-After": seconds}) if WEIGHTS in request.path else None
    with pytest.raises(KodkodError, match=f"too many requests.*{advice}"):
        get(models)
    assert len(pauses) == waits


def test_a_wait_for_the_hub_can_be_cancelled(hub, models):
    left, cancelled = busy_once(hub, WEIGHTS, headers={"Retry-After": "500"}), threading.Event()
    with pytest.raises(KodkodError, match="cancelled"):
        get(models, lambda *_: left or cancelled.set(), cancelled)


def test_a_folder_that_appears_meanwhile_is_kept_and_so_is_the_download(hub, models):
    def occupy(*_):
        (models / "model").mkdir(exist_ok=True)
        (models / "model/config.json").write_text("mine")

    with pytest.raises(KodkodError, match="cannot be saved"):
        get(models, occupy)
    assert contents(models / "model") == {"config.json": b"mine"}
    shutil.rmtree(models / "model")
    hub.fetched.clear()
    assert contents(get(models)) == FILES and not hub.fetched


def test_a_second_download_of_one_target_is_refused(hub, models):
    def try_again():
        with pytest.raises(KodkodError, match="already being downloaded"):
            get(models)
        hub.released.set()

    assert contents(get(models, when_stalled(hub, try_again))) == FILES and hub.ranges[WEIGHTS] == [None]


def test_lack_of_space_is_said_first_and_counts_only_missing_bytes(hub, models, monkeypatch):
    interrupt(hub, models)
    hub.fetched.clear()
    missing = len(FILES[WEIGHTS]) - FIRST
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=missing - 1))
    with pytest.raises(KodkodError, match=r"needs .* more, but the disk of .*models has .* free"):
        get(models)
    assert not hub.fetched
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=missing))
    assert contents(get(models)) == FILES


def test_the_token_goes_to_the_hub_alone(hub, models, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    with hub_with(tmp_path / "source") as other:
        other.model.update(FILES)
        hub.file_server = other.url
        assert contents(get(models, token=" hf_secret\n")) == FILES
    assert hub.tokens == {"Bearer hf_secret"} and other.tokens == {None} and "hf_secret" not in caplog.text
    hub.failure = (500, {"X-Error-Message": "hf_secret is odd"})
    for token in ("hf_secret", "hf_secret\nx"):
        with pytest.raises(KodkodError) as refusal:
            get(models, token=token)
        assert "hf_secret" not in str(refusal.value) + repr(Download(REPO, token=token))


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_the_command_goes_on_after_it_is_stopped(hub, tmp_path, stop):
    (tmp_path / "config.yml").write_text("model:\n  model_dir: mine\n  vision: true\n")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "TABBY_"))}
    environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "kodkod", "download", "--exclude", "*.md", "x", f"{REPO}@4.0bpw"]
    options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    stall(hub)
    with subprocess.Popen(command, **options) as first:
        while first.poll() is None and FIRST not in [part.stat().st_size for part in tmp_path.rglob("*.part")]:
            time.sleep(0.01)
        first.send_signal(stop)
        errors = first.communicate()[1]
    assert first.returncode == {signal.SIGKILL: -9, signal.SIGINT: 130}[stop] and "Traceback" not in errors
    second = subprocess.run(command, **options)
    assert second.stdout == "mine/model\n" and "50.0k/50.0k" in second.stderr and "vision" not in second.stderr
    assert contents(tmp_path / "mine/model") == FILES and hub.ranges[WEIGHTS] == [None, f"bytes={FIRST}-"]


@pytest.mark.slow
def test_real_repositories(models):
    check_folder(get(models, repo_id="HuggingFaceTB/SmolLM2-135M-Instruct", revision=None))
    folder = get(models, repo_id="sentence-transformers/all-MiniLM-L6-v2", revision=None)
    assert (folder / "1_Pooling/config.json").is_file() and (folder / WEIGHTS).stat().st_size == 90_868_376
    assert not list(models.glob("*/onnx"))
