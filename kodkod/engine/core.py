"""The engine: requests in, events out, a step at a time. It is synchronous and has no threads."""

import logging
import secrets
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kodkod.engine.checks import check_request
from kodkod.engine.models.model import Model
from kodkod.engine.runner import Runner
from kodkod.engine.sampling.readout import Readout, Rows
from kodkod.engine.sampling.sampler import Sampler
from kodkod.engine.sampling.warmup import warm_up
from kodkod.engine.schedule.plan import Plan, Span
from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.engine.schedule.sequence import Sequence
from kodkod.engine.text import TextStream
from kodkod.engine.tokenizer import Tokenizer
from kodkod.engine.transfer import upload
from kodkod.engine.types import (
    PAGE_SIZE,
    EngineStats,
    Event,
    Failed,
    Finished,
    FinishReason,
    LoadOptions,
    PromptScored,
    Request,
    TokenLogprob,
)
from kodkod.errors import KodkodError

logger = logging.getLogger(__name__)

_NOT_FINITE = (
    "The model produced logits that are not finite. Its weights may be damaged, or its activations may overflow "
    "FP16. Download it again, or try another quantization or cache_mode."
)


@dataclass
class _Job:
    """An open request."""

    sequence: Sequence
    text: TextStream
    end_tokens: frozenset[int]
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)


class Engine:
    """Serves many requests at once on one model.

    `graphs=None` captures decode steps on GPUs only. With `overlap`, a step is launched before the host looks at the
    one before, so its events come one call later; `None` turns it on if the logits come from a GPU. Neither changes
    the tokens.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        options: LoadOptions,
        *,
        graphs: bool | None = None,
        overlap: bool | None = None,
    ) -> None:
        self.info = info = model.info
        device = model.segments[-1].device
        self._tokenizer = tokenizer
        self._known = min(tokenizer.size, info.vocab_size)
        self._overlap = device.type == "cuda" if overlap is None else overlap
        self._scheduler = Scheduler(info.cache_size // PAGE_SIZE, options.chunk_size, options.max_batch_size)
        with torch.inference_mode():
            self._runner = Runner(model, self._scheduler.seats, options.chunk_size, graphs)
            if device.type == "cuda":
                # After the captures, which empty torch's memory cache, and before the sampler takes its own memory.
                warm_up(self._scheduler.seats, info.vocab_size, self._known, device)
            self._sampler = Sampler(self._scheduler.seats, info.vocab_size, self._known, device)
        self._jobs: dict[int, _Job] = {}
        self._events: list[Event] = []
        self._in_flight: tuple[Plan, Readout | None] | None = None

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return bool(self._jobs or self._events)

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        return EngineStats(len(scheduler.running), len(scheduler.waiting), scheduler.pool.free, scheduler.pool.total)

    def submit(self, request: Request) -> None:
        """Queue a request, whose id no open request has. One that cannot be served gets `Failed` from the next step."""
        assert request.id not in self._jobs
        try:
            check_request(request, self.info)
        except KodkodError as error:
            self._events.append(Failed(request.id, str(error)))
            return
        if request.sampling.seed is None or request.sampling.seed == -1:
            request = replace(request, sampling=replace(request.sampling, seed=secrets.randbits(64)))
        end_tokens = frozenset(request.stop_tokens).union(() if request.ignore_eos else self._tokenizer.eos_ids)
        job = _Job(Sequence(request, self.info.max_seq_len), TextStream(self._tokenizer, request), end_tokens)
        self._jobs[request.id] = job
        self._scheduler.add(job.sequence)

    def cancel(self, request_id: int) -> None:
        """Drop a request and free its pages. It gets no more events. An id that is not open is ignored."""
        if (job := self._jobs.pop(request_id, None)) is not None:
            self._scheduler.remove(job.sequence)
        self._events = [event for event in self._events if event.id != request_id]

    @torch.inference_mode()
    def step(self) -> list[Event]:
        """Advance the open requests. It raises only if the engine cannot go on."""
        plan = self._scheduler.plan()
        logits = None
        if plan.spans:
            try:
                logits = self._runner.forward(plan)
            except Exception as error:
                self._recover(plan, error)
        # Between forward and sampling, so that the device is busy and the sampler knows every earlier token.
        self._digest()
        if logits is not None:
            try:
                self._in_flight = plan, self._sample(plan, logits[:, : self._known])
            except Exception as error:
                self._recover(plan, error)
        if not self._overlap:
            self._digest()
        events, self._events = self._events, []
        return events

    def _sample(self, plan: Plan, logits: Tensor) -> Readout | None:
        """Launch the work on a step's logits. Rows whose sequence has just ended keep their place, and are ignored."""
        owned = [(span, self._scheduler.owner(span)) for span in plan.spans]
        if not len(logits) or all(sequence is None for _, sequence in owned):
            return None
        parts = []
        if sampled := [sequence for span, sequence in owned if span.samples]:
            parts.append(self._sampler.sample(logits[: len(sampled)], sampled))
            self._runner.carry(parts[0])
        targets: list[int] = []
        wanted: list[int] = []
        for span, sequence in owned:
            if sequence is None:
                targets += [0] * len(span.scored)
            elif span.scored or (span.samples and sequence.request.logprobs is not None):
                targets += [sequence.tokens[position + 1] for position in span.scored]
                wanted.append(sequence.request.logprobs or 0)
        if targets:
            parts.append(upload(targets, torch.int32, logits.device))
        return Readout(logits, parts[0] if len(parts) == 1 else torch.cat(parts), max(wanted, default=None))

    def _digest(self) -> None:
        """Wait for the step in flight, and turn its results into events."""
        if self._in_flight is None:
            return
        (plan, readout), self._in_flight = self._in_flight, None
        rows = Rows([], [], []) if readout is None else readout.wait()
        sampled, scored = 0, sum(span.samples for span in plan.spans)
        for span in plan.spans:
            if (sequence := self._scheduler.owner(span)) is not None:
                job = self._jobs[sequence.request.id]
                try:
                    self._advance(job, span, rows, sampled, range(scored, scored + len(span.scored)))
                except Exception as error:
                    self._fail(job, error)
            sampled += span.samples
            scored += len(span.scored)

    def _advance(self, job: _Job, span: Span, rows: Rows, sampled: int, scored: range) -> None:
        """Apply one span's results: row `sampled` if it samples, and the rows `scored`."""
        sequence, request = job.sequence, job.sequence.request
        if (span.samples and not rows.finite[sampled]) or not all(rows.finite[scored.start : scored.stop]):
            raise KodkodError(_NOT_FINITE)
        self._scheduler.settle(span)
        if request.score_prompt and not sequence.generated:
            job.prompt_logprobs += [rows.logprob(row, request.logprobs or 0) for row in scored]
            if span.end == len(request.prompt):
                self._events.append(PromptScored(request.id, tuple(job.prompt_logprobs)))
        if span.samples:
            token = rows.tokens[sampled]
            sequence.tokens.append(token)
            if token in job.end_tokens:
                return self._finish(job, "stop")
            logprob = None if request.logprobs is None else rows.logprob(sampled, request.logprobs)
            self._events += job.text.push(token, logprob)
            if job.text.stopped:
                return self._finish(job, "stop")
        if span.end + span.samples == sequence.limit:
            self._finish(job, "length")

    def _finish(self, job: _Job, reason: FinishReason) -> None:
        sequence = job.sequence
        self._events += job.text.flush()
        self._end(job, Finished(sequence.request.id, reason, sequence.generated, sequence.cached_tokens or 0))

    def _fail(self, job: _Job, error: Exception) -> None:
        if isinstance(error, KodkodError):
            message = str(error)
        elif isinstance(error, torch.OutOfMemoryError):
            message = "The GPU ran out of memory. Load the model with a smaller chunk_size or cache_size."
        else:
            logger.error("A request failed", exc_info=error)
            message = f"Generation failed: {type(error).__name__}: {error}"
        self._end(job, Failed(job.sequence.request.id, message))

    def _end(self, job: _Job, event: Finished | Failed) -> None:
        del self._jobs[event.id]
        self._scheduler.remove(job.sequence)
        self._events.append(event)

    def _recover(self, plan: Plan, error: Exception) -> None:
        """Deal with a step that raised. A request fails only if it was alone in it."""
        self._runner.synchronize()
        self._digest()
        if len(plan.spans) > 1:
            logger.warning("A step failed, so its requests will be tried one by one: %s", error)
            self._scheduler.retry_alone(plan)
        elif (sequence := self._scheduler.owner(plan.spans[0])) is not None:
            self._fail(self._jobs[sequence.request.id], error)
