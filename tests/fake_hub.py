"""A small Hugging Face Hub on loopback, for the real client."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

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
        if self.command == "GET":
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


@contextmanager
def hub_with(folder):
    """An EXL-style repository: a bare main branch, and the folder's model on the branch 4.0bpw."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    model = {path.name: path.read_bytes() for path in folder.iterdir()}
    server.branches = {"main": {"README.md": b"", "measurement.json": b"{}"}, "4.0bpw": model}
    server.model, server.fetched, server.withheld, server.failure = model, set(), set(), None
    server.commit = lambda branch: digest(b"".join([branch.encode(), *server.branches[branch].values()]))
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()
