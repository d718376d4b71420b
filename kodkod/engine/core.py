"""The engine: requests in, events out, a step at a time. It is synchronous, but compiles grammars on a thread."""

import logging
import secrets
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

import torch
from torch import Tensor

from kodkod.engine.checks import check_request
from kodkod.engine.grammar import DeadEnd, Grammars, Matcher
from kodkod.engine.models.model import Model
from kodkod.engine.reply import Reply
from kodkod.engine.runner import Runner
from kodkod.engine.sampling.readout import Readout, Rows
from kodkod.engine.sampling.sampler import Sampler
from kodkod.engine.sampling.warmup import warm_up
from kodkod.engine.schedule.plan import Plan, Span
from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.engine.shortage import ADVICE, is_out_of_memory
from kodkod.engine.tokenizer import Tokenizer
from kodkod.engine.transfer import upload
from kodkod.engine.types import (
    PAGE_SIZE,
    EngineStats,
    Event,
    Failed,
    Finished,
    LoadOptions,
    PromptScored,
    Request,
)
from kodkod.errors import KodkodError

logger = logging.getLogger(__name__)

_NOT_FINITE = (
    "The model produced logits that are not finite. Its weights may be damaged, or its activations may overflow "
    "FP16. Download it again, or try another quantization or cache_mode."
)

_PATIENCE = 0.005
"""Seconds that a step with nothing else to do waits for a grammar, before it lets the caller submit and cancel."""


class Engine:
    """Serves many requests at once on one model.

    `graphs=None` replays decode steps on GPUs and on the CPU kernels. With `overlap`, a step is launched before the
    host looks at the one before, so its events come one call later; `None` turns it on if every part is on a GPU.
    Neither changes the tokens.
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
        self._team = model.team
        device = model.segments[-1].device
        self._known = min(tokenizer.size, info.vocab_size)
        self._overlap = all(each.device.type == "cuda" for each in model.segments) if overlap is None else overlap
        self._scheduler = Scheduler(info.cache_size // PAGE_SIZE, options.chunk_size, options.max_batch_size)
        with torch.inference_mode():
            self._runner = Runner(model, self._scheduler.seats, options.chunk_size, graphs)
            if device.type == "cuda":
                # After the captures, which empty torch's memory cache, and before the sampler takes its own memory.
                warm_up(self._scheduler.seats, info.vocab_size, self._known, device, tokenizer)
            self._sampler = Sampler(self._scheduler.seats, info.vocab_size, self._known, device, tokenizer)
        self._grammars = Grammars(tokenizer, self._known)
        self._compiler = ThreadPoolExecutor(1, "grammars")  # one thread, so that copies of a request compile once
        self._compiling: dict[int, tuple[Request, Future[Matcher]]] = {}  # oldest first
        self._replies: dict[int, Reply] = {}
        self._events: list[Event] = []
        self._in_flight: tuple[Plan, Readout | None] | None = None

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return bool(self._replies or self._events or self._compiling)

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        waiting = len(scheduler.waiting) + len(self._compiling)
        return EngineStats(len(scheduler.running), waiting, scheduler.pool.free, scheduler.pool.total)

    def submit(self, request: Request) -> None:
        """Queue a request, whose id no open request has. One that cannot be served gets `Failed` from the next step."""
        assert request.id not in self._replies and request.id not in self._compiling
        try:
            check_request(request, self.info)
        except KodkodError as error:
            self._events.append(Failed(request.id, str(error)))
            return
        if request.sampling.seed is None or request.sampling.seed == -1:
            request = replace(request, sampling=replace(request.sampling, seed=secrets.randbits(64)))
        if request.constraints:
            self._compiling[request.id] = request, self._compiler.submit(self._grammars.matcher, request.constraints)
        else:
            self._start(request, None)

    def cancel(self, request_id: int) -> None:
        """Drop a request and free its pages. It gets no more events. An id that is not open is ignored."""
        if (reply := self._replies.pop(request_id, None)) is not None:
            self._scheduler.remove(reply.sequence)
        elif request_id in self._compiling:
            self._compiling.pop(request_id)[1].cancel()
        self._events = [event for event in self._events if event.id != request_id]

    @torch.inference_mode()
    def step(self) -> list[Event]:
        """Advance the open requests. It raises only if the engine cannot go on."""
        if self._compiling:
            self._start_compiled()
        with self._team.in_step(timed=True):
            self._advance_all()
        events, self._events = self._events, []
        return events

    def _advance_all(self) -> None:
        plan = self._scheduler.plan()
        logits = None
        if plan.spans:
            try:
                logits = self._runner.forward(plan)
            except Exception as error:
                if self._team.shared:  # the other ranks are somewhere in this step
                    raise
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

    def _start_compiled(self) -> None:
        for request, matcher in list(self._compiling.values()):
            if not self._replies:
                wait([matcher], _PATIENCE)
            if not matcher.done():
                return
            del self._compiling[request.id]
            self._start(request, matcher)

    def _start(self, request: Request, matcher: Future[Matcher] | None) -> None:
        try:
            compiled = None if matcher is None else matcher.result()
            reply = Reply(request, self.info.max_seq_len, self._grammars.vocabulary, compiled)
        except Exception as error:
            self._events.append(_failure(request.id, error))
        else:
            self._replies[request.id] = reply
            self._scheduler.add(reply.sequence)

    def _sample(self, plan: Plan, logits: Tensor) -> Readout | None:
        """Launch the work on a step's logits. Rows whose sequence has just ended keep their place, and are ignored."""
        owned = [(span, self._scheduler.owner(span)) for span in plan.spans]
        if not len(logits) or all(sequence is None for _, sequence in owned):
            return None
        parts, states = [], None
        if sampled := [sequence for span, sequence in owned if span.samples]:
            tokens, states = self._sampler.sample(logits[: len(sampled)], sampled)
            parts.append(tokens)
            self._runner.carry(tokens)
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
        return Readout(logits, parts[0] if len(parts) == 1 else torch.cat(parts), max(wanted, default=None), states)

    def _digest(self) -> None:
        """Wait for the step in flight, and turn its results into events."""
        if self._in_flight is None:
            return
        (plan, readout), self._in_flight = self._in_flight, None
        rows = Rows([], [], []) if readout is None else readout.wait()
        sampled, scored = 0, sum(span.samples for span in plan.spans)
        for span in plan.spans:
            if (sequence := self._scheduler.owner(span)) is not None:
                reply = self._replies[sequence.request.id]
                try:
                    self._advance(reply, span, rows, sampled, range(scored, scored + len(span.scored)))
                except Exception as error:
                    self._end(_failure(sequence.request.id, error))
            sampled += span.samples
            scored += len(span.scored)

    def _advance(self, reply: Reply, span: Span, rows: Rows, sampled: int, scored: range) -> None:
        """Apply one span's results: row `sampled` if it samples, and the rows `scored`."""
        sequence, request = reply.sequence, reply.sequence.request
        if (span.samples and not rows.finite[sampled]) or not all(rows.finite[scored.start : scored.stop]):
            raise KodkodError(_NOT_FINITE)
        self._scheduler.settle(span)
        if reply.prompt_logprobs is not None:
            reply.prompt_logprobs += [rows.logprob(row, request.logprobs or 0) for row in scored]
            if span.end == len(request.prompt):
                self._events.append(PromptScored(request.id, tuple(reply.prompt_logprobs)))
                reply.prompt_logprobs = None
        if span.samples:
            sequence.tokens.append(rows.tokens[sampled])
            if rows.states:
                sequence.states[len(sequence.tokens)] = rows.states[sampled]
            logprob = None if request.logprobs is None else rows.logprob(sampled, request.logprobs)
            self._events += reply.take(rows.tokens[sampled], logprob)
            if len(sequence.tokens) <= span.end:  # tokens were taken back
                self._scheduler.rewind(sequence, span.end)
        elif span.end == sequence.limit:
            self._events += reply.close()
        if reply.finished is not None:
            self._end(reply.finished)

    def _end(self, event: Finished | Failed) -> None:
        self._scheduler.remove(self._replies.pop(event.id).sequence)
        self._events.append(event)

    def _recover(self, plan: Plan, error: Exception) -> None:
        """Deal with a step that raised. A request fails only if it was alone in it."""
        self._runner.synchronize()
        self._digest()
        if len(plan.spans) > 1:
            logger.warning("A step failed, so its requests will be tried one by one: %s", error)
            self._scheduler.retry_alone(plan)
        elif (sequence := self._scheduler.owner(plan.spans[0])) is not None:
            self._end(_failure(sequence.request.id, error))


def _failure(request_id: int, error: Exception) -> Failed:
    if isinstance(error, KodkodError):
        return Failed(request_id, str(error), own_fault=isinstance(error, DeadEnd))
    if is_out_of_memory(error):
        return Failed(request_id, f"The device ran out of memory. {ADVICE}")
    logger.error("A request failed", exc_info=error)
    return Failed(request_id, f"Generation failed: {type(error).__name__}: {error}")
