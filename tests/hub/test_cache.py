"""Downloads through the real client, from a small hub on loopback."""

import json
import threading
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load, save

from kodkod.errors import KodkodError
from kodkod.hub.cache import fetch_config, fetch_headers, fetch_model
from kodkod.hub.repository import Repository
from tests import families, tiny
from tests.hub.fake_hub import REPO, Handler, busy_once, hub_with, point_client_at


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_with(tiny.dense(tmp_path / "source")) as server:
        point_client_at(server, tmp_path / "cache", monkeypatch)
        yield server


def test_only_needed_files_come_and_all_from_the_revision(hub):
    wanted = dict(hub.model)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "cal_data.safetensors", "modeling.py", "README.md"):
        hub.model[name] = name.encode()
    hub.model["onnx/model.safetensors"] = b"nested"
    hub.branches["main"]["config.json"] = b"{}"
    folder = fetch_model(Repository(REPO, "4.0bpw"))
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == wanted
    assert hub.fetched == {("4.0bpw", name) for name in wanted}


def test_the_embedding_table_does_not_count_against_a_cards_room(hub):
    bounds, tensors = [], load(hub.model["model.safetensors"])
    fetch_model(Repository(REPO, "4.0bpw"), bounds.append)
    on_card = sum(2 * tensor.numel() for name, tensor in tensors.items() if "embed_tokens" not in name)
    assert 0.8 * on_card < bounds[0] <= on_card


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "table", "sizes"),
    [
        ("qwen4-exp", "ngram_embedding", {"ngram_vocab_size_base": 5000}),
        ("gemma4-e", "embed_tokens_per_layer", {"vocab_size_per_layer_input": 5000}),
    ],
)
def test_nor_does_another_table_that_is_only_looked_up(hub, tmp_path, name, table, sizes):
    folder, bounds = families.build(tmp_path / "source", name, **sizes), []
    hub.model.update({file: (folder / file).read_bytes() for file in ("config.json", "model.safetensors")})
    fetch_model(Repository(REPO, "4.0bpw"), bounds.append)
    tensors = load(hub.model["model.safetensors"])
    on_card = sum(2 * x.numel() for key, x in tensors.items() if table not in key and "embed_tokens" not in key)
    assert 0.8 * on_card < bounds[0] <= on_card


def test_a_mirror_need_not_list_trees(hub):
    hub.lists_trees = False
    assert {path.name: path.read_bytes() for path in fetch_model(Repository(REPO, "4.0bpw")).iterdir()} == hub.model


def test_a_branch_that_moves_during_a_download_gives_one_commit(hub):
    weights = hub.model["model.safetensors"]

    def sender(name, body):
        if name == "model.safetensors":
            hub.model["second.safetensors"] = b"of a later commit"
        return [body]

    hub.model["second.safetensors"], hub.sender = (second := save({"extra": torch.zeros(1)})), sender
    folder = fetch_model(Repository(REPO, "4.0bpw"))
    assert [(folder / f"{name}.safetensors").read_bytes() for name in ("model", "second")] == [weights, second]


def test_a_cached_model_is_completed_and_follows_its_branch(hub):
    folder = fetch_model(Repository(REPO, "4.0bpw"))
    (folder / "generation_config.json").unlink()
    assert (fetch_model(Repository(REPO, "4.0bpw")) / "generation_config.json").exists()
    hub.model["generation_config.json"] = b'{"eos_token_id": 7}'
    assert (fetch_model(Repository(REPO, "4.0bpw")) / "generation_config.json").read_bytes() == b'{"eos_token_id": 7}'


def test_a_cached_model_needs_no_hub(hub, monkeypatch, caplog):
    folder = fetch_model(Repository(REPO, "4.0bpw"))
    hub.failure = (503, {})
    assert fetch_model(Repository(REPO, "4.0bpw")) == folder
    assert "cached copy" in caplog.text
    with pytest.raises(KodkodError, match=r"could not be downloaded.*503.*finished files are kept"):
        fetch_model(Repository(REPO, "main"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_model(Repository(REPO, "4.0bpw")) == folder


def test_an_unfinished_download_is_not_taken_for_a_model(hub, monkeypatch):
    hub.withheld = {"model.safetensors"}
    with pytest.raises(KodkodError, match=r"gated.*HF_TOKEN"):
        fetch_model(Repository(REPO, "4.0bpw"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(KodkodError, match="not fully downloaded, and HF_HUB_OFFLINE"):
        fetch_model(Repository(REPO, "4.0bpw"))


@pytest.mark.parametrize(
    ("repo", "revision", "message"),
    [
        (REPO, None, "no weights.*branches are: 4.0bpw, main"),
        (REPO, "4bpw", "revision 4bpw.*does not exist.*branches are: 4.0bpw, main"),
        ("owner/other", None, "no such model"),
        ("not/an/id", None, "neither a folder nor a Hugging Face id"),
    ],
)
def test_wrong_names_say_what_exists(hub, repo, revision, message):
    with pytest.raises(KodkodError, match=message):
        fetch_model(Repository(repo, revision))
    assert not hub.fetched


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"quantization_config": {"quant_method": "hqq"}}, "HQQ"), ({"architectures": ["MambaForCausalLM"]}, "Mamba")],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights(hub, changes, message):
    hub.model["config.json"] = json.dumps(json.loads(hub.model["config.json"]) | changes).encode()
    with pytest.raises(KodkodError, match=message):
        fetch_model(Repository(REPO, "4.0bpw"))
    assert ("4.0bpw", "model.safetensors") not in hub.fetched


@pytest.mark.parametrize(("dtype", "share"), [("bfloat16", 1), ("float32", 0.5)])
def test_the_size_is_offered_for_refusal_before_the_weights_come(hub, dtype, share):
    def refuse(weight_bytes):
        table = 2 * load(file := hub.model["model.safetensors"])["model.embed_tokens.weight"].numel()
        assert 0.8 < weight_bytes / (share * len(file) - table) <= 1
        raise KodkodError("Too large.")

    hub.model["config.json"] = json.dumps(json.loads(hub.model["config.json"]) | {"torch_dtype": dtype}).encode()
    with pytest.raises(KodkodError, match="Too large"):
        fetch_model(Repository(REPO, "4.0bpw"), refuse)
    assert ("4.0bpw", "model.safetensors") not in hub.fetched


def test_every_chat_template_comes(hub):
    names = ["additional_chat_templates/tool_use.jinja", "tabby_template.jinja"]
    hub.model |= {name: name.encode() for name in names}
    folder = fetch_model(Repository(REPO, "4.0bpw"))
    assert [(folder / name).read_text() for name in names] == names


def test_the_cause_that_the_client_wraps_is_given(hub, monkeypatch):
    hub.failure = (403, {})
    with pytest.raises(KodkodError, match=r"denies access \(HTTP 403\).*HF_TOKEN"):
        fetch_config(Repository(REPO, "4.0bpw"))
    hub.failure = (429, {})
    with pytest.raises(KodkodError, match=r"too many requests.*Wait"):
        fetch_model(Repository(REPO, "4.0bpw"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(KodkodError, match="HF_HUB_OFFLINE is set"):
        fetch_config(Repository(REPO, "4.0bpw"))


def test_a_silent_list_of_branches_is_not_waited_for(hub, monkeypatch):
    answer, released = Handler.do_GET, threading.Event()
    monkeypatch.setattr(Handler, "do_GET", lambda self: released.wait() if "/refs" in self.path else answer(self))
    monkeypatch.setattr("kodkod.hub.client._STALL_SECONDS", 0.05)
    with pytest.raises(KodkodError, match=r"Check the revision's spelling\.$"):
        fetch_model(Repository(REPO, "4bpw"))
    released.set()


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_headers_are_read_without_the_weights(hub, honours_ranges):
    released = threading.Event()

    def sender(name, body):
        yield body[:20_000]
        if len(body) > 20_000:
            released.wait()

    hub.sender, hub.honours_ranges = sender, honours_ranges
    _, (header,) = fetch_headers(Repository(REPO, "4.0bpw"))
    released.set()
    tensors = load(hub.model["model.safetensors"])
    assert {name: entry.shape for name, entry in header.items()} == {name: x.shape for name, x in tensors.items()}


def test_a_damaged_header_on_the_hub_is_refused(hub):
    hub.model["model.safetensors"] = hub.model["model.safetensors"].replace(b"[384,64]", b'["a",64]')
    with pytest.raises(KodkodError, match=r"owner/model/model\.safetensors is damaged"):
        fetch_headers(Repository(REPO, "4.0bpw"))


@pytest.mark.parametrize("shared", [(), ("tokenizer.json",), ("config.json", "tokenizer.json")])
def test_one_folder_of_a_repository_is_planned_fetched_and_cached(hub, monkeypatch, shared):
    models = {
        f"exl2/{rate}": hub.model | {"model.safetensors": save({rate: torch.zeros(1)})} for rate in ("4.0", "6.0")
    }
    hub.branches["main"] = {
        name if name in shared else f"{folder}/{name}": data
        for folder in models
        for name, data in models[folder].items()
    }
    assert fetch_config(Repository(REPO, None, "exl2/6.0")).read_bytes() == hub.model["config.json"]
    assert list(fetch_headers(Repository(REPO, None, "exl2/6.0"))[1][0]) == ["6.0"]
    fetch_model(Repository(REPO, None, folder="exl2/6.0"))
    assert not [name for _, name in hub.fetched if "4.0" in name]
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        for folder, files in models.items():
            assert {
                path.name: path.read_bytes() for path in fetch_model(Repository(REPO, None, folder=folder)).iterdir()
            } == files


@pytest.mark.parametrize("fetch", [fetch_model, fetch_headers, fetch_config])
def test_a_missing_folder_is_refused_with_the_names_that_work(hub, fetch):
    with pytest.raises(KodkodError, match=r"no folder '4\.0bpw'.*@BRANCH.*branches are: 4\.0bpw"):
        fetch(Repository(REPO, None, folder="4.0bpw"))
    hub.branches["next"] = {f"{rate}/{name}": data for rate in ("4.0", "6.0") for name, data in hub.model.items()}
    for folder in ("", "5.0"):
        with pytest.raises(KodkodError, match=f"{REPO}/4.0@next, {REPO}/6.0@next"):
            fetch(Repository(REPO, "next", folder=folder))


@pytest.mark.parametrize("fetch", [fetch_model, fetch_headers])
def test_a_busy_hub_is_waited_for(hub, monkeypatch, fetch):
    pauses = []
    monkeypatch.setattr("kodkod.hub.waiting.time", SimpleNamespace(sleep=pauses.append))
    busy_once(hub, "/revision/")
    assert fetch(Repository(REPO, "4.0bpw")) and pauses == [26]
