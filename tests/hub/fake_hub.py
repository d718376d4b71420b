"""A small Hugging Face Hub on loopback, for the real client."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "owner/model"


def digest(data):
    return hashlib.sha1(data).hexdigest()


def git_id(data):
    return digest(b"blob %d\0" % len(data) + data)


def entry(name, data):
    """Weights are in LFS, where the Git id is that of a pointer."""
    listed = {"type": "file", "path": name, "size": len(data), "oid": git_id(data)}
    if name.endswith(".safetensors"):
        lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
        listed |= {"oid": git_id(b"pointer to " + data), "lfs": lfs}
    return listed


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.tokens.add(self.headers["Authorization"])
        match [unquote(part) for part in urlsplit(self.path).path.strip("/").split("/")]:
            case _ if refusal := hub.refusal(self):
                self.reply(b"{}", *refusal)
            case _ if hub.failure:
                self.reply(b"{}", *hub.failure)
            case ["api", "models", "owner", "model", "refs"]:
                refs = [{"name": name, "ref": name, "targetCommit": hub.commit(name)} for name in hub.branches]
                self.reply_json({"branches": refs, "tags": [], "converts": []})
            case ["api", "models", "owner", "model"]:
                self.serve_branch("main", "revision")
            case ["api", "models", "owner", "model", kind, revision]:
                self.serve_branch(revision, kind)
            case ["owner", "model", "resolve", revision, *name]:
                self.serve_branch(revision, "resolve", "/".join(name))
            case _:
                self.reply(b"{}", 404, {"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def serve_branch(self, revision, kind, name=None):
        hub = self.server
        if revision in hub.branches:
            revision = hub.commit(revision)
        elif revision not in hub.history:
            for branch in hub.branches:
                hub.commit(branch)
        if revision not in hub.history:
            return self.reply(b"{}", 404, {"X-Error-Code": "RevisionNotFound"})
        branch, files = hub.history[revision]
        if kind == "revision":
            return self.reply_json({"id": REPO, "sha": revision, "siblings": [{"rfilename": name} for name in files]})
        if kind == "tree" and not hub.lists_trees:
            return self.reply(b"{}", 404, {})
        if kind == "tree":
            return self.reply_json([hub.entry(name, data) for name, data in files.items()])
        if name not in files:
            return self.reply(b"{}", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": revision})
        if name in hub.withheld:
            return self.reply(b"{}", 403, {"X-Error-Code": "GatedRepo"})
        if hub.file_server:
            return self.reply(b"", 302, {"Location": hub.file_server + self.path})
        listed = entry(name, files[name])
        headers = {"X-Repo-Commit": revision, "ETag": f'"{listed.get("lfs", listed)["oid"]}"'}
        if self.command == "HEAD":
            return self.reply(files[name], 200, headers)
        hub.fetched.add((branch, name))
        return self.serve_bytes(name, files[name], headers)

    def serve_bytes(self, name, data, headers):
        hub, status, body = self.server, 200, data
        hub.ranges.setdefault(name, []).append(self.headers["Range"])
        if hub.honours_ranges and self.headers["Range"]:
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            first, last = int(first), int(last or len(data) - 1)
            status, body = 206, data[first : last + 1]
            headers |= {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
        self.reply(b"", status, headers, len(body))
        with suppress(ConnectionError):
            for piece in hub.sender(name, body):
                self.wfile.write(piece)

    def reply_json(self, content):
        self.reply(json.dumps(content).encode(), 200, {"Content-Type": "application/json"})

    def reply(self, body, status, headers, length=None):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": length or len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def hub_with(folder):
    """An EXL-style repository: a bare main branch, and the folder's model on the branch 4.0bpw."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    model = {path.name: path.read_bytes() for path in folder.iterdir()}
    server.branches = {"main": {"README.md": b"", "measurement.json": b"{}"}, "4.0bpw": model}
    server.model, server.fetched, server.withheld, server.failure = model, set(), set(), None
    server.history, server.ranges, server.tokens = {}, {}, set()
    server.entry, server.honours_ranges, server.lists_trees, server.file_server = entry, True, True, None
    server.refusal = lambda request: None  # a status and headers to answer one request with
    server.sender = lambda name, body: [body]  # the pieces to write, through which a test can cut, stall or spoil

    def commit(branch):
        files = dict(server.branches[branch])
        sha = digest(b"".join([branch.encode(), *map(str.encode, files), *files.values()]))
        server.history[sha] = branch, files
        return sha

    server.commit = commit
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


def point_client_at(server, cache, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)


def busy_once(server, part, status=429, headers=None):
    """The first request whose path holds `part` is told to wait. Returns a list that is empty once that happened."""
    left = [(status, headers or {"Retry-After": "25"})]
    server.refusal = lambda request: left.pop() if left and part in request.path else None
    return left
