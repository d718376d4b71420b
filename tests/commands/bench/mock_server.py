"""An OpenAI-compatible server on a loopback port, with the habits of several real ones. A word is two tokens."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Habits:
    key: str | None = None
    models: tuple[str, ...] | None = ("mock",)
    chat_only: bool = False
    unknown_fields: tuple[str, ...] = ()
    usage: str = "always"  # or "whole", for replies that are not streamed, or "never"
    per_chunk: int = 1
    stops_after: int | None = None
    context: int = 100_000
    bodies: list[dict] = field(default_factory=list)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def do_GET(self):
        habits = self.server.habits
        if habits.key and self.headers["Authorization"] != f"Bearer {habits.key}":
            return self._send(401, {"detail": "No key"})
        if self.path != "/v1/models" or habits.models is None:
            return self._send(404, {"detail": "Not Found"})
        self._send(200, {"data": [{"id": name} for name in habits.models]})

    def do_POST(self):
        habits = self.server.habits
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != ("/v1/chat/completions" if habits.chat_only else "/v1/completions"):
            return self._send(404, {"detail": "Not Found"})
        if set(habits.unknown_fields) & set(body):
            return self._send(422, {"detail": "Extra inputs are not permitted"})
        prompt_tokens = 7 + 2 * len((body["messages"][0]["content"] if habits.chat_only else body["prompt"]).split())
        if prompt_tokens + body["max_tokens"] > habits.context:
            return self._send(400, {"error": {"message": f"The context holds {habits.context} tokens."}})
        habits.bodies.append(body | {"prompt_tokens": prompt_tokens})
        count = min(body["max_tokens"], habits.stops_after or body["max_tokens"])
        ending = {"finish_reason": "length" if count == body["max_tokens"] else "stop"}
        usage = {"usage": {"prompt_tokens": prompt_tokens, "completion_tokens": count}}
        if not body["stream"]:
            return self._send(200, {"choices": [ending]} | ({} if habits.usage == "never" else usage))
        texts = [" la" * min(habits.per_chunk, count - done) for done in range(0, count, habits.per_chunk)]
        choices = [{"delta": {"content": text}} if habits.chat_only else {"text": text} for text in texts]
        events = [{"choices": [choice]} for choice in (*choices, ending)]
        if habits.usage == "always" and "stream_options" in body:
            events.append({"choices": []} | usage)
        stream = "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events)
        self._send(200, f": ping\r\n\r\n{stream}data: [DONE]\r\n\r\n", "text/event-stream")


@contextmanager
def serving(habits):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.habits = habits
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
