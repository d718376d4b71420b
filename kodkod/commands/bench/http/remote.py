"""A whole run against a server: learn what it accepts and how it counts tokens, then time it."""

import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from kodkod.commands.bench.cells import Skipped, measure_cells
from kodkod.commands.bench.http.endpoint import Endpoint, HttpError, RequestStyle
from kodkod.commands.bench.http.streams import TimedReply, joint_rate
from kodkod.commands.bench.plan import PlanOverrides
from kodkod.commands.bench.report import BenchReport, ModelFacts
from kodkod.errors import KodkodError
from kodkod.version import __version__

# Each is one token in the common vocabularies, so that a prompt's length can be chosen without the tokenizer.
_WORDS = (
    "time year people way day man thing woman life child world school state family group country problem hand part "
    "place case week company system program question work night point home water room mother area money story fact "
    "month book eye job word side kind head house friend father power hour game line end law car city name team idea"
)
_ENDING = ". Write a long story with these words. Once upon a time"
_PROBES = (16, 80)  # words
_UNSEEN = "The format, the hardware, memory, the bandwidth share and the baselines cannot be known over HTTP."


def measure_remote(endpoint: Endpoint, model: str | None, overrides: PlanOverrides) -> BenchReport:
    plan = overrides.plan(on_cpu=False)
    try:
        server = Server(endpoint, model, 16 if plan.quick else plan.reply)
    except Skipped as cause:
        raise KodkodError(str(cause)) from cause
    prefill, decode = measure_cells(server, plan)
    facts = ModelFacts(server.style.model, endpoint.url)
    return BenchReport(__version__, plan.quick, facts, decode=decode, prefill=prefill, notes=tuple(server.notes))


class Server:
    def __init__(self, endpoint: Endpoint, model: str | None, reply_tokens: int) -> None:
        self.notes = dict.fromkeys([_UNSEEN])  # an ordered set
        self._endpoint = endpoint
        self._reply_tokens = reply_tokens
        self._random = random.Random()  # unseeded, or a second run would find its prompts cached
        self._prompts: dict[int, list[str]] = {}  # of the batches so far, by context
        self.style = self._negotiate(model or self._first_model())
        self._overhead, self._tokens_per_word = self._calibrate()

    def check_room(self, context: int, batch: int) -> None:
        """Nothing can be checked ahead, since a server's limits show only in its answers."""

    def first_token(self, context: int) -> tuple[int, float]:
        reply = self._endpoint.complete(self.style, self._prompt(context), 1)
        tokens = reply.prompt_tokens or context
        if abs(tokens - context) > max(0.1 * context, 32):
            self._note(f"The server counted about {round(tokens, -1)} tokens in the prompts meant to have {context}.")
        return max(tokens - reply.cached_tokens, 1), reply.first - reply.sent

    def decode_rate(self, context: int, batch: int) -> float:
        prompts = self._prompts.setdefault(context, [])
        fresh = [self._prompt(context) for _ in range(batch - len(prompts))]
        prompts += fresh
        if batch > 1 and fresh:  # where there is a prefix cache, this lets the replies begin together
            self._together(fresh, 1)
        replies = self._together(prompts[:batch], self._reply_tokens)
        if not all(reply.counted for reply in replies):
            self._note("The server gave no token counts for some replies, so their rates count chunks and may be low.")
        if any(reply.stopped_early for reply in replies):
            self._note("The server ended some replies early, so their rates rest on fewer tokens.")
        return joint_rate(replies)

    def _together(self, prompts: Sequence[str], max_tokens: int) -> list[TimedReply]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self._endpoint.complete(self.style, prompt, max_tokens), prompts))

    def _first_model(self) -> str:
        advice = f"Check the URL, or name the model: kodkod bench NAME --url {self._endpoint.url}"
        try:
            names = self._endpoint.models()
        except HttpError as error:
            raise KodkodError(
                f"{self._endpoint.url}/models gave no list. {str(error).rstrip('.')}. {advice}"
            ) from error
        if not names:
            raise KodkodError(f"The server lists no model. {advice}")
        if len(names) > 1:
            self._note(f"The server lists {len(names)} models, and the first was asked for. Give MODEL for another.")
        return names[0]

    def _negotiate(self, model: str) -> RequestStyle:
        """Find what the server accepts: text completions with every optional field, or the nearest to that."""
        style = RequestStyle(model)
        while True:
            try:
                self._endpoint.complete(style, self._text(_PROBES[0]), 2)
            except HttpError as error:
                if error.status in (404, 405, 501) and not style.chat:
                    style = replace(style, chat=True)
                elif error.status in (400, 422) and style.usage_option:
                    style = replace(style, ignore_eos=False, usage_option=style.ignore_eos)
                else:
                    raise
            else:
                return style

    def _calibrate(self) -> tuple[float, float]:
        """The tokens that a prompt has besides its words, and those for each word."""
        for stream in (True, False):  # some servers count only in whole replies
            with suppress(Skipped):
                short, long = (
                    self._endpoint.complete(self.style, self._text(words), 1, stream=stream).prompt_tokens
                    for words in _PROBES
                )
                if short and long and long > short:
                    per_word = (long - short) / (_PROBES[1] - _PROBES[0])
                    return short - per_word * _PROBES[0], per_word
        self._note("The server does not count a prompt's tokens, so each word was taken for one.")
        return len(_ENDING.split()) + 1, 1.0

    def _prompt(self, tokens: int) -> str:
        return self._text(max(round((tokens - self._overhead) / self._tokens_per_word), 4))

    def _text(self, words: int) -> str:
        return " ".join(self._random.choices(_WORDS.split(), k=words)) + _ENDING

    def _note(self, text: str) -> None:
        self.notes[text] = None
