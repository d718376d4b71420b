"""Downloads through the real client, from a small hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from kodkod.engine.hub import fetch_model
from kodkod.errors import KodkodError
from tests import tiny

REPO = "owner/model"


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        match unquote(urlsplit(self.path).path).strip("/").split("/"):
            case _ if hub.failure:
                self.reply(b"{}", *hub.failure)
            case ["api", "models", "owner", "model", "refs"]:
                refs = [{"name": name, "ref": name, "targetCommit": hub.commit(name)} for name in hub.branches]
                self.reply_json({"branches": refs, "tags": [], "converts": []})
            case ["api", "models", "owner", "model"]:
                self.serve_branch("main", "revision")
            case ["api", "models", "owner", "model", kind, revision] | ["owner", "model", kind, revision, _]:
                self.serve_branch(revision, kind)
            case _:
                self.reply(b"{}", 404, {"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def serve_branch(self, revision, kind):
        hub = self.server
        branch = next((name for name in hub.branches if revision in (name, hub.commit(name))), None)
        if branch is None:
            return self.reply(b"{}", 404, {"X-Error-Code": "RevisionNotFound"})
        files, commit = hub.branches[branch], hub.commit(branch)
        if kind == "revision":
            return self.reply_json({"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        if kind == "tree":
            tree = [{"type": "file", "path": k, "size": len(v), "oid": digest(v)} for k, v in files.items()]
            return self.reply_json(tree)
        name = urlsplit(self.path).path.split("/")[-1]
        if name in hub.withheld:
            return self.reply(b"{}", 403, {"X-Error-Code": "GatedRepo"})
        hub.fetched.add((branch, name))
        return self.reply(files[name], 200, {"X-Repo-Commit": commit, "ETag": f'"{digest(files[name])}"'})

    def reply_json(self, content):
        self.reply(json.dumps(content).encode(), 200, {"Content-Type": "application/json"})

    def reply(self, body, status, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An EXL-style repository: a bare main branch, and the model on the branch 4.0bpw."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    model = {path.name: path.read_bytes() for path in tiny.dense(tmp_path / "source").iterdir()}
    server.branches = {"main": {"README.md": b"", "measurement.json": b"{}"}, "4.0bpw": model}
    server.model, server.fetched, server.withheld, server.failure = model, set(), set(), None
    server.commit = lambda branch: digest(b"".join([branch.encode(), *server.branches[branch].values()]))
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_needed_files_come_and_all_from_the_revision(hub):
    wanted = dict(hub.model)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "cal_data.safetensors", "modeling.py", "README.md"):
        hub.model[name] = name.encode()
    hub.model["onnx/model.safetensors"] = b"nested"
    hub.branches["main"]["config.json"] = b"{}"
    folder = fetch_model(REPO, "4.0bpw")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == wanted
    assert hub.fetched == {("4.0bpw", name) for name in wanted}


def test_a_cached_model_is_completed_and_follows_its_branch(hub):
    folder = fetch_model(REPO, "4.0bpw")
    (folder / "generation_config.json").unlink()
    assert (fetch_model(REPO, "4.0bpw") / "generation_config.json").exists()
    hub.model["generation_config.json"] = b'{"eos_token_id": 7}'
    assert (fetch_model(REPO, "4.0bpw") / "generation_config.json").read_bytes() == b'{"eos_token_id": 7}'


def test_a_cached_model_needs_no_hub(hub, monkeypatch, caplog):
    folder = fetch_model(REPO, "4.0bpw")
    hub.failure = (503, {})
    assert fetch_model(REPO, "4.0bpw") == folder
    assert "cached copy" in caplog.text
    with pytest.raises(KodkodError, match=r"could not be downloaded.*503"):
        fetch_model(REPO, "main")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_model(REPO, "4.0bpw") == folder


def test_an_unfinished_download_is_not_taken_for_a_model(hub, monkeypatch):
    hub.withheld = {"model.safetensors"}
    with pytest.raises(KodkodError, match=r"gated.*HF_TOKEN"):
        fetch_model(REPO, "4.0bpw")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(KodkodError, match="not fully downloaded, and HF_HUB_OFFLINE"):
        fetch_model(REPO, "4.0bpw")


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
        fetch_model(repo, revision)
    assert not hub.fetched


def test_gguf_is_refused_from_the_listing(hub):
    hub.branches = {"main": {"Q4_K_M/model.gguf": b"GGUF", "config.json": b"{}"}}
    with pytest.raises(KodkodError, match=r"GGUF.*Download an EXL3"):
        fetch_model(REPO, None)
    assert not hub.fetched


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"quantization_config": {"quant_method": "awq"}}, "AWQ"), ({"architectures": ["MambaForCausalLM"]}, "Mamba")],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights(hub, changes, message):
    hub.model["config.json"] = json.dumps(json.loads(hub.model["config.json"]) | changes).encode()
    with pytest.raises(KodkodError, match=message):
        fetch_model(REPO, "4.0bpw")
    assert ("4.0bpw", "model.safetensors") not in hub.fetched
