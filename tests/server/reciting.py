"""A served model that says what a test tells it to, through the real engine, so that stops and grammars act on it."""

import asyncio
import json
from pathlib import Path

from tests.chat.chatting import SPECIAL, TINY, public_template
from tests.server.embedded import ScriptedEngine  # isort: split

import torch

from kodkod.chat.template import ChatTemplate, load_template
from kodkod.protocol.types import Finished, ModelInfo
from kodkod.server.hosting.served import ServedModel
from kodkod.settings.schema import Settings
from kodkod.text.tokenizer import Tokenizer
from tests.engine.scripted import scripted_engine

CHATS = Path(__file__).parents[1] / "data/chats"


def base_vocabulary(folder):
    """The tiny tokenizer as a base model has it: `<|im_end|>` is special, but only `<|endoftext|>` is an end token."""
    (folder / "tokenizer.json").write_bytes((TINY / "tokenizer.json").read_bytes())
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    return folder


def template_named(name):
    """`trl:NAME`, a file in data/chats, a built-in template, or None."""
    if name is None:
        return None
    if name.startswith("trl:"):
        return public_template(name.removeprefix("trl:"))
    if name.endswith(".jinja"):
        return ChatTemplate((CHATS / name).read_text("utf-8"), SPECIAL)
    return load_template(TINY, SPECIAL, name)


class Reciter:
    """Puts models into an embedded `server`. They have the vocabulary in `folder`."""

    def __init__(self, server, folder, context=8192, cache_size=None):
        self.server, self.tokenizer = server, Tokenizer(folder)
        self._info = ModelInfo(context, cache_size or context, self.tokenizer.size, "")
        sizes = {"max_seq_len": context, "cache_size": self._info.cache_size}
        self._engine, _ = scripted_engine(self._logits, folder=folder, **sizes)
        self.requests, self.cached = [], {}  # the latter has the cached tokens of each, by id
        self._turn = asyncio.Lock()

    def load(self, template, reply="", name="scripted", **settings):
        """Serve a model that wishes to say `reply` and then to end. It may be a function of the prompt's text."""
        self._answer = reply if callable(reply) else lambda prompt: reply
        client = ScriptedEngine(self._generate)
        client.info = self._info
        self.requests = client.requests
        self.server.host.model = ServedModel(name, self.tokenizer, template, client, 0, Settings(**settings))

    @property
    def prompt(self):
        """The text of the latest prompt."""
        return self.tokenizer.decode(self.requests[-1].prompt)

    def ask(self, body, route="/v1/chat/completions"):
        """The reply's `finish_reason`, `text`, `content`, `reasoning_content` and finished `calls`. They must be the
        same whole and streamed. A refusal gives its `status` and `error`."""
        whole, streamed = (self._post(route, {**body, "stream": stream}) for stream in (False, True))
        assert whole.status_code == streamed.status_code
        if whole.status_code != 200:
            return {"status": whole.status_code, "error": whole.json()["error"]["message"]}
        events = [line[6:] for line in streamed.text.splitlines() if line.startswith("data: ")]
        assert events.pop() == "[DONE]"
        reply = _folded(whole.json()["choices"])
        assert _folded([choice for event in events for choice in json.loads(event)["choices"]]) == reply
        return reply

    def _post(self, route, body):
        # httpx's own encoder cannot write half of a surrogate pair.
        return self.server.http.post(route, content=json.dumps(body), headers={"Content-Type": "application/json"})

    async def _generate(self, request):
        async with self._turn:
            self._start = len(request.prompt)
            self._reply = self.tokenizer.encode(self._answer(self.tokenizer.decode(request.prompt)), add_bos=False)
            self._engine.submit(request)
            try:
                while self._engine.busy:
                    for event in self._engine.step():
                        if isinstance(event, Finished):
                            self.cached[event.id] = event.cached_tokens
                        yield event
            finally:
                self._engine.cancel(request.id)

    def _logits(self, context):
        said, logits = len(context) - self._start, torch.zeros(self.tokenizer.size)
        logits[list(self.tokenizer.eos_ids)] = 50
        if 0 <= said < len(self._reply):
            logits[self._reply[said]] = 100
        return logits


def _folded(choices):
    """One reply, from a whole choice or from the choices of a stream's chunks."""
    parts = [choice.get("message") or choice.get("delta") or choice for choice in choices]
    reply = {key: "".join(part.get(key) or "" for part in parts) for key in ("text", "content", "reasoning_content")}
    fragments = {}
    for part in parts:
        for place, call in enumerate(part.get("tool_calls") or ()):
            fragments.setdefault(call.get("index", place), []).append(call["function"])
    calls = []
    for functions in fragments.values():
        try:
            arguments = json.loads("".join(function.get("arguments", "") for function in functions))
        except json.JSONDecodeError:  # a stream may have begun a call that was never finished
            continue
        calls.append({"name": functions[0]["name"], "arguments": arguments})
    return {"status": 200, **reply, "calls": calls, "finish_reason": choices[-1]["finish_reason"]}
