"""The work behind one HTTP request: checked when it is built, then run as a stream of deltas."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from kodkod.engine.types import Failed, Finished, Output, Request
from kodkod.server.chat.deltas import Choice, Delta
from kodkod.server.errors import ApiError
from kodkod.server.host import Model


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    echo: str = ""  # text to put in front of each of its choices


class Generation:
    """`copies` choices for each prompt, numbered prompt by prompt. `pattern` supplies all but id and prompt."""

    def __init__(self, model: Model, prompts: Sequence[Prompt], pattern: Request, copies: int, param: str) -> None:
        for prompt in prompts:
            _check_length(len(prompt.tokens), pattern.max_tokens, model.engine.info.max_seq_len, param)
        self.model = model
        self.choice_count = len(prompts) * copies
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self.cached_tokens = 0
        self.scored = pattern.logprobs is not None
        self._prompts, self._pattern, self._copies = prompts, pattern, copies
        self._generated = [0] * self.choice_count
        self._started = time.monotonic()
        self._first_output: float | None = None
        self._outcome = "cancelled"

    @property
    def completion_tokens(self) -> int:
        return sum(self._generated)

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """Closing this cancels what is unfinished, and so does the failure of any one choice."""
        engine = self.model.engine
        requests = [self._request(index) for index in range(self.choice_count)]
        choices = {}
        for index, request in enumerate(requests):
            echo = self._prompts[index // self._copies].echo
            choices[request.id] = index, Choice(index, self.model.tokenizer, request.prompt, echo)
        reasons = set()
        async with aclosing(engine.generate(requests)) as events:
            async for event in events:
                index, choice = choices[event.id]
                if isinstance(event, Failed):
                    self._outcome = f"failed: {event.message}"
                    raise ApiError(500 if engine.alive else 503, event.message, code="generation_failed")
                if isinstance(event, Output):
                    self._first_output = self._first_output or time.monotonic()
                    self._generated[index] += len(event.tokens)
                elif isinstance(event, Finished):
                    reasons.add(event.reason)
                    self._generated[index] = event.completion_tokens
                    self.cached_tokens += event.cached_tokens if index % self._copies == 0 else 0
                for delta in choice.deltas(event):
                    yield delta
        self._outcome = "/".join(sorted(reasons))

    def _request(self, index: int) -> Request:
        number, copy = divmod(index, self._copies)
        sampling = self._pattern.sampling
        if sampling.seed is not None:
            sampling = replace(sampling, seed=(sampling.seed + copy) % 2**63)  # or the copies would all be the same
        prompt = self._prompts[number].tokens
        return replace(self._pattern, id=self.model.engine.next_id(), prompt=prompt, sampling=sampling)

    def __str__(self) -> str:
        """For the request's line in the log."""
        parts = [f"{self.prompt_tokens} tokens in ({self.cached_tokens} cached)", f"{self.completion_tokens} out"]
        if self._first_output is not None:
            parts.append(f"first after {self._first_output - self._started:.2f} s")
        return ", ".join([*parts, self._outcome])


def _check_length(length: int, max_tokens: int | None, limit: int, param: str) -> None:
    if length == 0:
        raise ApiError(400, "The prompt is empty, so there is nothing to continue. Send some text.", param=param)
    if length + (max_tokens != 0) > limit:
        raise ApiError(
            400,
            f"The prompt has {length} tokens, which leaves no room for a reply in the maximum context length of "
            f"{limit} tokens. Shorten the prompt, or start the server with a larger --max-seq-len.",
            param=param,
            code="context_length_exceeded",
        )
