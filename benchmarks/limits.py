"""Measures how a request's cost grows with each thing that a client can make larger.

python -m benchmarks.limits FOLDER [--turns N] [--only TEXT]

Each row is sent at a usual size and at ten times that, with the tokenizer and the chat template of a model folder.
The server's share is the whole application and its template process, over an engine that costs nothing. The engine's
share is all but the model: unpickling and checking the requests, compiling grammars, and sampling and screening each
reply from fixed logits. Time is the least CPU time of the turns. Memory is the peak of Python's and numpy's
allocations, so it leaves out those of the tokenizer, llguidance, torch and the template process.
"""

import argparse
import asyncio
import gc
import itertools
import json
import logging
import pickle
import random
import time
import tracemalloc
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
import torch

from benchmarks.turns import parse_with_turns
from kodkod.chat.template import load_template
from kodkod.embeddings.messages import Embedded
from kodkod.engine.output.phrases import phrases
from kodkod.engine.output.reply import Reply
from kodkod.engine.sampling.sampler import Sampler
from kodkod.protocol import types
from kodkod.protocol.validate import check_request
from kodkod.server.app import create_app
from kodkod.server.hosting.embedding_host import EmbeddingModel
from kodkod.server.hosting.served import ServedModel
from kodkod.server.services import Services
from kodkod.settings.schema import Settings
from kodkod.text.grammar import Grammars
from kodkod.text.tokenizer import Tokenizer

Json = dict[str, Any]

_CONTEXT = 131_072
_SENTENCE = "The kodkod is the smallest cat in the Americas. "  # about 12 tokens
_HELLO = [{"role": "user", "content": "Hello"}]
_salts = itertools.count()  # so that no cache has seen a request


def _words(count: int) -> list[str]:
    draw = random.Random(next(_salts))
    return ["".join(draw.choices("etaoinshrdlu ", k=12)) + "." for _ in range(count)]


def _object(count: int) -> Json:
    return {"type": "object", "properties": {name: {"type": "string"} for name in _words(count)}}


def _tools(count: int) -> list[Json]:
    return [{"function": {"name": f"tool{n}", "parameters": _object(3)}} for n in range(count)]


def _results(count: int) -> list[Json]:
    calls = [{"id": str(n), "function": {"name": "find", "arguments": "{}"}} for n in range(count)]
    results = [{"role": "tool", "tool_call_id": str(n), "content": _SENTENCE} for n in range(count)]
    return [*_HELLO, {"role": "assistant", "tool_calls": calls}, *results]


def _nested(depth: int) -> Any:
    return json.loads("[" * depth + "]" * depth)


def _only(token: int, field: str, length: int) -> Json:
    """A reply that keeps beginning one long string."""
    return {"allowed_tokens": [token], "max_tokens": length, "loop_detect_window": 0, field: ["a" * length + "b"]}


def dimensions(tokenizer: Tokenizer) -> list[tuple[str, int, Callable[[int], Json]]]:
    """A name, the usual size, and the body for a size."""
    (letter,) = tokenizer.encode("a", add_bos=False)
    return [
        ("Prompt, sentences", 700, lambda n: {"prompt": _SENTENCE * n}),
        ("Prompt, token ids", 8000, lambda n: {"prompt": [letter] * n}),
        ("Prompt that is refused, sentences", 100_000, lambda n: {"prompt": _SENTENCE * n}),
        ("Prompts in a list", 16, lambda n: {"prompt": [_SENTENCE * 20] * n}),
        ("`n`", 12, lambda n: {"prompt": _SENTENCE * 100, "n": n}),
        ("Messages", 200, lambda n: {"messages": [{"role": "user", "content": _SENTENCE}] * n}),
        ("Tool calls and results", 100, lambda n: {"messages": _results(n)}),
        ("Body, KB", 1000, lambda n: {"user": "x" * 1000 * n}),
        ("JSON depth, of 1000 values", 19, lambda n: {"metadata": [_nested(n)] * 1000}),
        ("Stop strings", 100, lambda n: {"stop": _words(n)}),
        ("Stop string that keeps matching, characters", 100, lambda n: _only(letter, "stop", n)),
        ("Banned strings", 1500, lambda n: {"banned_strings": _words(n)}),
        ("Banned string that keeps matching, characters", 100, lambda n: _only(letter, "banned_strings", n)),
        ("Banned tokens", 2000, lambda n: {"banned_tokens": list(range(n))}),
        ("`logit_bias` entries", 2000, lambda n: {"logit_bias": dict.fromkeys(range(n), -1)}),
        ("DRY breakers", 25, lambda n: {"dry_multiplier": 0.8, "dry_sequence_breakers": _words(n)}),
        ("DRY context, sentences", 700, lambda n: {"dry_multiplier": 0.8, "prompt": _SENTENCE * n}),
        ("Schema properties", 50, lambda n: {"json_schema": _object(n)}),
        ("Regex alternatives", 200, lambda n: {"regex_pattern": "|".join(_words(n))}),
        ("GBNF alternatives", 200, lambda n: {"grammar": "root ::= " + " | ".join(map(json.dumps, _words(n)))}),
        ("Tools, with a call required", 20, lambda n: {"messages": _HELLO, "tools": _tools(n), "tool_choice": "any"}),
        ("Whole reply with 20 logprobs, tokens", 200, lambda n: {"max_tokens": n, "logprobs": 20}),
        ("Stream with 20 logprobs, tokens", 200, lambda n: {"max_tokens": n, "logprobs": 20, "stream": True}),
        ("Embedding inputs", 64, lambda n: {"input": [_SENTENCE * 20] * n}),
        ("Requests at once", 32, lambda n: {"at_once": n, "max_tokens": 2}),
    ]


class _FreeEngine:
    alive = True

    def __init__(self, size: int) -> None:
        self.info = types.ModelInfo(_CONTEXT, _CONTEXT, size, "")
        self.next_id = itertools.count().__next__
        self.requests: list[types.Request] = []

    async def generate(self, requests: list[types.Request]) -> AsyncIterator[types.Event]:
        self.requests += requests
        for request in requests:
            top = tuple((1000 + n, -1.5) for n in range(request.logprobs or 0))
            scores = () if request.logprobs is None else (types.TokenLogprob(1000, -1.5, top),)
            for _ in range(request.max_tokens or 0):
                await asyncio.sleep(0)
                yield types.Output(request.id, "word", (1000,), scores)
            yield types.Finished(request.id, "length", request.max_tokens or 0, 0)


class _FreeEmbedder:
    alive = True
    dimensions = 384

    async def embed(self, texts: list[str]) -> Embedded:
        return Embedded(np.full((len(texts), self.dimensions), 0.1, np.float32), len(texts))


class Sides:
    """Each side of a request, as a job to measure."""

    def __init__(self, folder: Path) -> None:
        self.tokenizer = tokenizer = Tokenizer(folder)
        self._engine, services = _FreeEngine(tokenizer.size), Services(Settings())
        template = load_template(folder, tokenizer.special_tokens)
        services.host.model = ServedModel("free", tokenizer, template, self._engine, 0)
        services.embeddings.model = EmbeddingModel("free", folder, "cpu", _FreeEmbedder(), created=0, version={})
        self._client = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(services, None)), base_url="http://x")
        self._loop = asyncio.new_event_loop()
        self._grammars = Grammars(tokenizer)
        self._sampler = Sampler(1, tokenizer.size, tokenizer.size, torch.device("cpu"), tokenizer)
        self._logits = torch.randn(1, tokenizer.size, generator=torch.Generator().manual_seed(0))
        self._epochs = itertools.count(1)

    def server(self, fields: Json) -> Callable[[], None]:
        chat, count = "messages" in fields, fields.pop("at_once", 1)
        data = json.dumps({"max_tokens": 8, "seed": 0, **({} if chat else {"prompt": "Hello"}), **fields}).encode()
        route = "/v1/chat/completions" if chat else "/v1/embeddings" if "input" in fields else "/v1/completions"

        async def send() -> None:
            self._engine.requests.clear()
            for reply in await asyncio.gather(*(self._client.post(route, content=data) for _ in range(count))):
                assert reply.is_success or reply.json()["error"]["code"] == "context_length_exceeded", reply.text

        return lambda: self._loop.run_until_complete(send())

    def engine(self) -> Callable[[], None] | None:
        """For what the server last passed on, if anything."""
        sent = pickle.dumps([replace(request, ignore_eos=True) for request in self._engine.requests])

        def run() -> None:
            phrases.cache_clear()
            for reply in [self._start(request) for request in pickle.loads(sent)]:
                self._finish(reply)

        return run if self._engine.requests else None

    def _start(self, request: types.Request) -> Reply:
        check_request(request, self._engine.info)
        matcher = self._grammars.matcher(request.constraints) if request.constraints else None
        return Reply(request, _CONTEXT, self._grammars.vocabulary, matcher)

    def _finish(self, reply: Reply) -> None:
        sequence = reply.sequence
        sequence.batch_slot, sequence.epoch = 0, next(self._epochs)
        while reply.finished is None:
            token, length = int(self._sampler.sample(self._logits, [sequence])[0]), len(sequence.tokens)
            sequence.tokens.append(token)
            reply.take(token, None)
            if len(sequence.tokens) <= length:
                sequence.epoch = next(self._epochs)


def _seconds(job: Callable[[], None]) -> float:
    def others() -> float:
        return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())

    gc.collect()
    before, start = others(), time.process_time()
    job()
    return time.process_time() - start + others() - before


def _peak(job: Callable[[], None]) -> float:
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def costs(sides: Sides, body: Callable[[], Json], turns: int) -> list[float]:
    """The server's seconds and bytes, and the engine's if it has a part."""

    def turn(measure: Callable[[Callable[[], None]], float]) -> list[float]:
        server = measure(sides.server(body()))
        return [server] if (engine := sides.engine()) is None else [server, measure(engine)]

    times = map(min, zip(*(turn(_seconds) for _ in range(turns)), strict=True))
    return [cost for side in zip(times, turn(_peak), strict=True) for cost in side]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="measure the rows that have this text in their name")
    options = parse_with_turns(parser, 3)
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    sides = Sides(options.folder)
    gc.freeze()  # as the worker does; and the server has no torch to walk
    print("| What grows | Usual size | Server time | Server memory | Engine time | Engine memory |")
    print("|---|---|---|---|---|---|")
    for name, usual, body in dimensions(sides.tokenizer):
        if options.only in name:
            small, large = (costs(sides, lambda n=n, make=body: make(n), options.turns) for n in (usual, 10 * usual))
            units = zip(small, large, itertools.cycle([(1e-3, "ms"), (2**20, "MB")]), strict=False)
            cells = [f"{one / scale:.3g} {unit}, x{ten / one:.1f}" for one, ten, (scale, unit) in units]
            print(f"| {name} | {usual:,} | {' | '.join([*cells, '', ''][:4])} |", flush=True)


if __name__ == "__main__":
    main()
