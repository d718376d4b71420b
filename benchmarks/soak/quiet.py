"""The right answers: from an engine in this process that serves one request at a time.

It has no HTTP, no drafts and no second tier.
"""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.soak.traffic import CONTEXT, Case
from kodkod.chat.template import load_template
from kodkod.engine.core import Engine
from kodkod.engine.loading.loader import load_model
from kodkod.errors import KodkodError
from kodkod.protocol.types import Constraint, Failed, Finished, LoadOptions, Output, Request, Sampling
from kodkod.text.tokenizer import Tokenizer

Nudges = tuple[tuple[int, float], ...]
"""Tokens, and what is added to their logits."""


@dataclass(frozen=True)
class Answer:
    text: str
    reason: str
    count: int  # of completion tokens
    tokens: tuple[int, ...]  # with those of a stop string, and an end token
    starts: tuple[int, ...]  # of each of them, in characters
    logprobs: tuple[float, ...]  # of those in the text


class Quiet:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = Tokenizer(folder)
        self._template = load_template(folder, self._tokenizer.special_tokens)
        options = LoadOptions(folder, max_seq_len=CONTEXT, cache_size=4 * CONTEXT, draft=None, sysmem_kv_cache=0)
        self._engine = Engine(load_model(options), self._tokenizer, options)
        self._answers: dict[tuple[Request, tuple[str, ...]], Answer] = {}

    def answer(self, case: Case, index: int, nudges: Nudges = ()) -> Answer:
        """Choice `index`."""
        request, stops = self._request(case, index, nudges), case.stop
        if case.chat and self._template is not None:
            stops += self._template.stop_strings
        if (request, stops) not in self._answers:
            self._answers[request, stops] = self._generate(request, stops)
        return self._answers[request, stops]

    def _generate(self, request: Request, stops: tuple[str, ...]) -> Answer:
        """Stop strings are found here, and not by the engine."""
        self._engine.submit(request)
        text, tokens, starts, logprobs = "", list[int](), list[int](), list[float]()
        while True:
            for event in self._engine.step():
                if isinstance(event, Failed):
                    raise KodkodError(f"The quiet engine failed: {event.message}")
                if isinstance(event, Finished):
                    ends = sorted(self._tokenizer.eos_ids) if event.reason == "stop" else []
                    places = (*starts, *[len(text)] * len(ends))
                    return Answer(text, event.reason, event.completion_tokens, (*tokens, *ends), places, (*logprobs,))
                assert isinstance(event, Output)
                tokens += event.tokens
                starts += [len(text)] * len(event.tokens)
                logprobs += [entry.logprob for entry in event.logprobs]
                text += event.text
                if found := [text.index(stop) for stop in stops if stop in text]:
                    self._engine.cancel(request.id)
                    kept = logprobs[: sum(start < min(found) for start in starts)]
                    return Answer(text[: min(found)], "stop", len(tokens), (*tokens,), (*starts,), (*kept,))

    def _request(self, case: Case, index: int, nudges: Nudges) -> Request:
        number, copy = divmod(index, case.n)
        if case.chat:
            assert self._template is not None
            prompt = self._tokenizer.encode(self._template.render(case.messages), add_bos=False)
        else:
            prompt = self._tokenizer.encode(case.prompts[number])
        seed = case.seed + copy if case.temperature else 0  # so that greedy copies are one request
        sampling = Sampling(case.temperature, repetition_penalty=case.repetition_penalty, logit_bias=nudges, seed=seed)
        constraints = Constraint("regex", case.regex), Constraint("json_schema", case.schema)
        given = tuple(constraint for constraint in constraints if constraint.source)
        return Request(0, tuple(prompt), case.max_tokens, sampling, logprobs=0, constraints=given)
