"""The work behind one HTTP request: checked when it is built, then run as a stream of deltas."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import MISSING, dataclass, fields, replace
from typing import Literal

from kodkod.chat.deltas import Choice, Delta, SplitChoice
from kodkod.chat.splitter import Markup
from kodkod.protocol.types import Constraint, Failed, Finished, Output, PromptScored, Request, Sampling
from kodkod.protocol.validate import check_request
from kodkod.server.hosting.constraint_trials import Trials
from kodkod.server.hosting.served import ServedModel
from kodkod.server.http.errors import ApiError, PromptTooLong, as_api_error

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EncodedPrompt:
    tokens: tuple[int, ...]
    echo: str = ""  # text to put in front of each of its choices


class Generation:
    """`copies` choices for each prompt, numbered prompt by prompt. Each is `template` with an id and a prompt.

    `fallback` replaces the constraints of `template` if one of those does not compile.
    """

    def __init__(
        self,
        model: ServedModel,
        prompts: Sequence[EncodedPrompt],
        template: Request,
        copies: int,
        param: str,
        markup: Markup | None = None,
        fallback: tuple[Constraint, ...] = (),
    ) -> None:
        for prompt in prompts:
            _check_length(len(prompt.tokens), template.max_tokens, model.engine.info.max_seq_len, param)
            if template.guided:
                with as_api_error(400, param, code="context_length_exceeded"):
                    check_request(replace(template, prompt=prompt.tokens), model.engine.info)
        self.model = model
        self.choice_count = len(prompts) * copies
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self.cached_tokens = 0
        self.restored_tokens = 0  # those of them that the second tier supplied
        self.drafts: tuple[int, int] | None = None  # with drafting, the tokens that were accepted and rejected
        self.outcome: Literal["finished", "cancelled", "failed"] = "cancelled"
        self.scored = template.logprobs is not None
        self._prompts, self._template, self._copies, self._markup = prompts, template, copies, markup
        self._fallback = fallback
        self._generated = [0] * self.choice_count
        self._thought = [0] * self.choice_count  # tokens, up to the last that was a thought
        self._started = time.monotonic()
        self._times: dict[int, tuple[float, float]] = {}  # by choice: of its first token and of its latest
        self._admitted: float | None = None  # when the engine began to read the first prompt
        self._finished = 0  # choices
        self._ending: str = self.outcome  # for the log
        if model.settings.log_generation_params:
            logger.info("Parameters: %s", ", ".join(_changes(template)) or "the defaults")
        if model.settings.log_prompt:
            for prompt in prompts:
                logger.info("Prompt: %r", model.tokenizer.decode(prompt.tokens))

    @property
    def completion_tokens(self) -> int:
        return sum(self._generated)

    @property
    def thought_tokens(self) -> int:
        return sum(self._thought)

    @property
    def prompt_time(self) -> float:
        """Seconds to the first token, with any wait in the queue."""
        return self._span[0] - self._started

    @property
    def completion_time(self) -> float:
        return self._span[1] - self._span[0]

    @property
    def prompt_rate(self) -> float:
        """Uncached prompt tokens a second, until every prompt had been read. 0 unless the reply is finished."""
        return _rate(self.prompt_tokens - self.cached_tokens, self._seconds_to_read(self._started))

    @property
    def queue_time(self) -> float | None:
        """Seconds until the engine began on the request. It says so only at the end."""
        return None if self._admitted is None else max(self._admitted - self._started, 0)

    @property
    def prefill_time(self) -> float:
        """Seconds from then until every prompt had been read. 0 unless the reply is finished."""
        return 0 if self._admitted is None else self._seconds_to_read(self._admitted)

    @property
    def prefill_rate(self) -> float:
        """The `prompt_rate` without the wait in the queue."""
        return _rate(self.prompt_tokens - self.cached_tokens, self.prefill_time)

    def _seconds_to_read(self, since: float) -> float:
        if self._finished < self.choice_count:
            return 0
        return max(max(self._times[index][0] for index in range(0, self.choice_count, self._copies)) - since, 0)

    @property
    def completion_rate(self) -> float:
        """Generated tokens a second, without each choice's first, from prefill. 0 unless the reply is finished."""
        later = sum(max(count - 1, 0) for count in self._generated)
        return _rate(later, self.completion_time) if self._finished == self.choice_count else 0

    @property
    def _span(self) -> tuple[float, float]:
        """The times of the first token and the latest, over all choices."""
        times = self._times.values() or [(self._started, self._started)]
        return min(first for first, _ in times), max(latest for _, latest in times)

    @property
    def constrained(self) -> bool:
        return bool(self._template.constraints)

    async def try_constraints(self, trials: Trials) -> None:
        """Raise `ApiError` unless the constraints compile within the limits. Call this before `deltas`."""
        spellings = await asyncio.to_thread(lambda: self.model.spellings)
        try:
            passed = [await trials.passed(constraint, spellings) for constraint in self._template.constraints]
        except ApiError as error:
            if error.status != 400 or not self._fallback:
                raise
            passed = [await trials.passed(constraint, spellings) for constraint in self._fallback]
        self._template = replace(self._template, constraints=tuple(passed))

    async def deltas(self, with_thoughts: bool) -> AsyncGenerator[Delta, None]:
        """Run the requests. Closing the generator cancels the unfinished ones, and so does the failure of any."""
        engine = self.model.engine
        requests = [self._request(index) for index in range(self.choice_count)]
        choices = {request.id: (index, self._choice(index)) for index, request in enumerate(requests)}
        texts: list[list[str]] = [[] for _ in requests] if self.model.settings.log_prompt else []
        reasons: set[str] = set()
        try:
            async with aclosing(engine.generate(requests)) as events:
                async for event in events:
                    index, choice = choices[event.id]
                    if isinstance(event, Failed):
                        status = 400 if event.own_fault else 500 if engine.alive else 503
                        raise ApiError(status, event.message, code="generation_failed")
                    if not isinstance(event, PromptScored):
                        self._count(index, event)
                    if texts and isinstance(event, Output):
                        texts[index].append(event.text)
                    for delta in choice.deltas(event):
                        if delta.ending:
                            reasons.add(delta.ending.reason)
                        if delta.thought:
                            self._thought[index] = self._generated[index]
                        if with_thoughts or not delta.thought:
                            yield delta
            self.outcome, self._ending = "finished", "/".join(sorted(reasons))
        except Exception as error:
            self.fail(error)
            raise
        finally:
            for parts in texts:
                logger.info("Reply: %r", "".join(parts))

    def fail(self, error: Exception) -> None:
        """Note for the log and the metrics that the reply ends in an error."""
        cause = str(error) if isinstance(error, ApiError) else type(error).__name__
        self.outcome, self._ending = "failed", f"failed: {cause}"

    def _count(self, index: int, event: Output | Finished) -> None:
        now = time.monotonic()
        self._times[index] = self._times.get(index, (now, now))[0], now
        if isinstance(event, Output):
            self._generated[index] += len(event.tokens)
            return
        self._finished += 1
        self._generated[index] = event.completion_tokens
        self._times[index] = event.times or self._times[index]  # text may be held back, and then come in a burst
        if index % self._copies == 0:
            self.cached_tokens += event.cached_tokens
            self.restored_tokens += event.restored_tokens
        if event.admitted is not None:
            self._admitted = min(event.admitted, self._admitted or event.admitted)
        if event.drafts is not None:
            accepted, rejected = self.drafts or (0, 0)
            self.drafts = accepted + event.drafts[0], rejected + event.drafts[1]

    def _choice(self, index: int) -> Choice:
        if self._markup is not None:
            return SplitChoice(index, self.model.tokenizer, self._markup, self.scored)
        prompt = self._prompts[index // self._copies]
        return Choice(index, self.model.tokenizer, prompt.tokens, prompt.echo)

    def _request(self, index: int) -> Request:
        number, copy = divmod(index, self._copies)
        sampling = self._template.sampling
        if sampling.seed is not None:
            sampling = replace(sampling, seed=(sampling.seed + copy) % 2**63)  # or the copies would all be the same
        prompt = self._prompts[number].tokens
        return replace(self._template, id=self.model.engine.next_id(), prompt=prompt, sampling=sampling)

    def figures(self) -> dict[str, str | float | None]:
        """The fields of the request's record in a JSON log."""
        return {
            "model": self.model.name,
            "outcome": self.outcome,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens if self._finished else None,
            "restored_tokens": self.restored_tokens if self._finished else None,
            "queued_seconds": None if self.queue_time is None else round(self.queue_time, 4),
            "prefill_tokens_per_second": round(self.prefill_rate, 1) or None,
            "completion_tokens": self.completion_tokens,
            "time_to_first_token": round(self.prompt_time, 4) or None,
            "tokens_per_second": round(self.completion_rate, 1) or None,
        }

    def __str__(self) -> str:
        """The summary in the request's line of the log."""
        restored = f", {self.restored_tokens} of them from system memory" if self.restored_tokens else ""
        cached = f" ({self.cached_tokens} cached{restored})" if self._finished else ""  # known only at the end
        parts = [f"{self.prompt_tokens} tokens in{cached}", f"{self.completion_tokens} out"]
        if self.queue_time is not None:
            parts.append(f"queued {self.queue_time:.2f} s")
        if rate := self.prefill_rate:
            parts.append(f"prefill {rate:.0f} tokens/s")
        if self._times:
            parts.append(f"first after {self.prompt_time:.2f} s")
        if rate := self.completion_rate:
            parts.append(f"{rate:.1f} tokens/s")
        if self.drafts is not None:
            accepted, drafted = self.drafts[0], sum(self.drafts)
            percent = f" ({accepted / drafted:.0%})" if drafted else ""
            parts.append(f"{accepted} of {drafted} drafted tokens accepted{percent}")
        return ", ".join([*parts, self._ending])


def _rate(tokens: int, seconds: float) -> float:
    return tokens / seconds if seconds > 0 else 0


def _changes(settings: Request | Sampling) -> Iterator[str]:
    """The fields that are not at their defaults."""
    for item in fields(settings):
        value = getattr(settings, item.name)
        if isinstance(value, Sampling):
            yield from _changes(value)
        elif item.repr and item.default is not MISSING and value != item.default:
            yield f"{item.name}={value!r}"


def _check_length(length: int, max_tokens: int | None, limit: int, param: str) -> None:
    if length == 0:
        raise ApiError(400, "The prompt is empty, so there is nothing to continue. Send some text.", param=param)
    if length > (limit if max_tokens == 0 else limit - 1):
        # Agents and their libraries look for "prompt is too long" or "maximum context length", and then compact.
        message = (
            f"The prompt is too long: its {length} tokens leave no room for a reply in the maximum context length of "
            f"{limit} tokens. Shorten the prompt, or start the server with a larger --max-seq-len."
        )
        raise PromptTooLong(400, message, param=param, tokens=length, context=limit)
