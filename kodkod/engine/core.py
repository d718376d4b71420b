"""The engine: requests in, events out, a step at a time. It is synchronous, but compiles grammars on a thread."""

import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kodkod.engine.devices.budgets import spare_bytes
from kodkod.engine.devices.copies import upload
from kodkod.engine.devices.oom import ADVICE, is_out_of_memory
from kodkod.engine.draft.drafter import ANY_ROWS, Drafter
from kodkod.engine.draft.head import DraftHead
from kodkod.engine.draft.model import DraftModel
from kodkod.engine.draft.mtp.head import mtp_head
from kodkod.engine.draft.proposer import Proposer
from kodkod.engine.draft.verify import StepRows
from kodkod.engine.layers.model import Transformer
from kodkod.engine.output.reply import Reply
from kodkod.engine.runner.prefill_contest import triton_chooser
from kodkod.engine.runner.runner import Runner
from kodkod.engine.sampling.contest import choose_sampling
from kodkod.engine.sampling.guidance import Guidance
from kodkod.engine.sampling.params import is_greedy
from kodkod.engine.sampling.readout import Readout, SampledRows
from kodkod.engine.sampling.sampler import Sampler
from kodkod.engine.sampling.warmup import warm_up_sampler
from kodkod.engine.schedule.plan import Span, StepPlan
from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.engine.schedule.sequence import Negative, Sequence
from kodkod.engine.tier.second_tier import SecondTier
from kodkod.errors import KodkodError
from kodkod.protocol.types import (
    PAGE_SIZE,
    EngineStats,
    Event,
    Failed,
    Finished,
    LoadOptions,
    ModelInfo,
    PromptScored,
    Request,
)
from kodkod.protocol.validate import check_batch_slots, check_request, guided_room
from kodkod.text.grammar import DeadEnd, Grammars, Matcher
from kodkod.text.tokenizer import Tokenizer
from kodkod.text.vocabulary import Mask, Vocabulary

logger = logging.getLogger(__name__)

_NOT_FINITE = (
    "The model produced logits that are not finite. Its weights may be damaged, or its activations may overflow "
    "FP16. Download it again, or try another quantization or cache_mode."
)

_PATIENCE = 0.005
"""Seconds that a step with nothing else to do waits for a grammar, before it lets the caller submit and cancel."""

_CPU_PROMPT_SHARE = 64
"""Prompt tokens that a CPU reads between two tokens of a reply. A whole chunk would stop the reply for many seconds,
and a CPU is nearly as efficient on these few. A GPU is not, so it always takes a whole chunk."""

_CPU_DRAFT_CHUNK = 256
"""Prompt tokens that a draft model on a CPU reads in a step. It is much smaller, and reads only while a reply waits."""


class Engine:
    """Serves many requests at once on one model.

    `graphs=None` replays decode steps on GPUs and on the CPU kernels, and short prefills where a GPU gains. With
    `overlap`, a step is launched before the host looks at the one before, so its events come one call later; `None`
    turns it on if every part is on a GPU. Neither changes the tokens, and nor does drafting. `draft` is the model that
    `options.draft` names, if it names one, and `head` guesses in place of the model's own. `clock` times the steps that
    a draft's length follows. Without `paced`, even a CPU reads whole chunks of prompts while a reply is under way.
    Without `prefill_graphs`, prompts are read eagerly, and the engine takes only the memory that its plan counts.
    """

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        options: LoadOptions,
        *,
        graphs: bool | None = None,
        overlap: bool | None = None,
        draft: Transformer | None = None,
        head: DraftHead | None = None,
        clock: Callable[[], float] = time.perf_counter,
        paced: bool = True,
        prefill_graphs: bool = True,
    ) -> None:
        self.info = info = model.info
        self.passes = 0  # forward passes so far
        self._rank_group = model.rank_group
        device = model.segments[-1].device
        self._known = min(tokenizer.size, info.vocab_size)
        self._overlap = all(each.device.type == "cuda" for each in model.segments) if overlap is None else overlap
        options = options.as_loaded(info)
        batch_slots = options.batch_size
        share = _CPU_PROMPT_SHARE if paced and _on_cpu_kernels(model) else 0
        self._scheduler = scheduler = _scheduler_for(info, options, batch_slots, share)
        self._drafter: Drafter | None = None
        with torch.inference_mode():
            spare = partial(spare_bytes, options) if prefill_graphs else None
            mtp = head is None and options.draft is not None and options.draft.head != "off"
            mtp_slots = scheduler.batch_slots if mtp else 0
            self._runner = Runner(model, scheduler.rows, options.chunk_size, graphs, spare, mtp_slots=mtp_slots)
            head = head or mtp_head(model, self._runner, self._known, graphs)
            draft_runner = None if draft is None else Runner(draft, scheduler.rows, options.chunk_size, graphs)
            self._sampler = Sampler(scheduler.batch_slots, info.vocab_size, self._known, device, tokenizer)
            if (chooser := triton_chooser(model.segments[-1])) is not None:
                choose_sampling(self._sampler, scheduler.rows, self._runner.replayed_logits, chooser)
            for runner in filter(None, (self._runner, draft_runner)):
                runner.rehearse()
            if device.type == "cuda":  # after the captures, which empty torch's memory cache
                warm_up_sampler(scheduler.rows, info.vocab_size, self._known, device, tokenizer)
        if options.draft is not None:
            assert (draft is None) == (options.draft.folder is None)
            source: Proposer | DraftHead | None = head
            if draft is not None and draft_runner is not None:
                most = max(_CPU_DRAFT_CHUNK, batch_slots) if _on_cpu_kernels(draft) else options.chunk_size
                own = _scheduler_for(
                    draft.info, replace(options, chunk_size=min(options.chunk_size, most)), batch_slots
                )
                source = DraftModel(draft.info, own, draft_runner, self._sampler)
            alike, offloaded = _alike_rows(model), options.cpu_moe_offload_layers > 0
            self._drafter = Drafter(source, options.draft, scheduler, alike, self._overlap, clock, offloaded=offloaded)
        self._guidance = Guidance()
        self._grammars = Grammars(tokenizer, self._known)
        self._compiler = ThreadPoolExecutor(1, "grammars")  # one thread, so that copies of a request compile once
        self._compiling: dict[int, tuple[Request, Future[Matcher]]] = {}  # oldest first
        self.tier = SecondTier(model, options, scheduler)
        self._replies: dict[int, Reply] = {}
        self._events: list[Event] = []
        self._in_flight: tuple[StepRows, Readout | None] | None = None

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return bool(self._replies or self._events or self._compiling)

    def stats(self) -> EngineStats:
        scheduler, pool = self._scheduler, self._scheduler.pool
        running = sum(sequence.lead is sequence for sequence in scheduler.running)
        waiting = len(self._replies) - running + len(self._compiling)
        return EngineStats(running, waiting, pool.free, pool.total, scheduler.preemptions, pool.idle, self.tier.stats())

    def submit(self, request: Request) -> None:
        """Queue a request, whose id no open request has. One that cannot be served gets `Failed` from the next step."""
        assert request.id not in self._replies and request.id not in self._compiling
        request = _with_bans(request, self._grammars.vocabulary)
        try:
            check_request(request, self.info)
            check_batch_slots(request, self._scheduler.batch_slots)
        except KodkodError as error:
            self._events.append(Failed(request.id, str(error)))
            return
        if request.constraints:
            self._compiling[request.id] = request, self._compiler.submit(self._grammars.matcher, request.constraints)
        else:
            self._start(request, None)

    def cancel(self, request_id: int) -> None:
        """Drop a request and free its pages. It gets no more events. An id that is not open is ignored."""
        if request_id in self._replies:
            self._drop(request_id)
        elif request_id in self._compiling:
            self._compiling.pop(request_id)[1].cancel()
        self._events = [event for event in self._events if event.id != request_id]

    @torch.inference_mode()
    def step(self) -> list[Event]:
        """Advance the open requests. It raises only if the engine cannot go on."""
        if self._compiling:
            self._start_compiled()
        with self._rank_group.in_step(timed=True):
            self._advance_all()
        events, self._events = self._events, []
        return events

    def _advance_all(self) -> None:
        if self._drafter is not None:
            self._drafter.begin(None if self._in_flight is None else self._digest)
        self.tier.poll()
        plan = self._scheduler.plan()
        self.tier.run()
        logits = None
        if plan.spans:
            self.passes += 1
            try:
                logits = self._runner.forward(plan)
            except Exception as error:
                if self._rank_group.shared:  # the other ranks are somewhere in this step
                    raise
                self._recover(plan, error)
        # Between forward and sampling, so that the device is busy and the sampler knows every earlier token.
        self._digest()
        if logits is not None:
            try:
                step = StepRows(plan, [self._scheduler.owner(span) for span in plan.spans], self._masks_ahead)
                self._in_flight = step, self._sample(step, logits[:, : self._known])
            except Exception as error:
                self._recover(plan, error)
        if not self._overlap or plan.decode_rows > plan.decodes:  # the next plan depends on what a draft comes to
            self._digest()
        if self._drafter is not None:
            self._drafter.end(plan)

    def _start_compiled(self) -> None:
        for request, matcher in list(self._compiling.values()):
            if not self._replies:
                wait([matcher], _PATIENCE)
            if not matcher.done():
                return
            del self._compiling[request.id]
            self._start(request, matcher)

    def _start(self, request: Request, matcher: Future[Matcher] | None) -> None:
        if not (seeded := request.sampling.seed not in (None, -1)):
            request = replace(request, sampling=replace(request.sampling, seed=secrets.randbits(64)))
        try:
            compiled = None if matcher is None else matcher.result()
            room = guided_room(request, self.info) if request.guided else self.info.max_seq_len - len(request.prompt)
            reply = Reply(request, len(request.prompt) + room, self._grammars.vocabulary, compiled)
            if request.guided:
                reply.sequence.negative = Negative(reply.sequence)
        except Exception as error:
            self._events.append(_failure(request.id, error))
        else:
            self._replies[request.id] = reply
            self._scheduler.add(reply.sequence)
            if self._drafter is not None:
                self._drafter.add(reply.sequence, repeatable=seeded or is_greedy(request.sampling))

    def _masks_ahead(self, sequence: Sequence, guesses: list[int]) -> list[Mask | None]:
        return self._replies[sequence.request.id].masks_ahead(guesses)

    def _sample(self, step: StepRows, logits: Tensor) -> Readout | None:
        """Launch the work on a step's logits. Rows whose sequence has just ended keep their place, and are ignored."""
        if not len(logits) or not any(step.owners):
            return None
        parts, states, sums, guesses, drafter = [], None, None, None, self._drafter
        if step.sequences:
            scores, sampled = self._guidance.apply(own := logits[: len(step.sequences)], step.sequences)
            singly = drafter is not None and step.ahead is not None and drafter.is_lone(sampled)
            tokens, states, sums = self._sampler.sample(scores, sampled, step.ahead, singly=singly)
            if scores is not own or len(own) < len(logits):  # they are not the sums of these logits
                sums = None
            parts.append(tokens)
            self._runner.carry(tokens)
            guesses = None if drafter is None else drafter.guess(step, tokens)
        targets: list[int] = []
        wanted: list[int] = []
        for span, sequence in zip(step.plan.spans, step.owners, strict=True):
            if sequence is None:
                targets += [0] * len(span.scored)
            elif span.scored or (span.samples and sequence.request.logprobs is not None):
                targets += [sequence.tokens[position + 1] for position in span.scored]
                wanted.append(sequence.request.logprobs or 0)
        if targets:
            parts.append(upload(targets, torch.int32, logits.device))
        tokens = parts[0] if len(parts) == 1 else torch.cat(parts)
        return Readout(logits, tokens, max(wanted, default=None), states, sums, guesses)

    def _digest(self) -> None:
        """Wait for the step in flight, and turn its results into events."""
        if self._in_flight is None:
            return
        (step, readout), self._in_flight = self._in_flight, None
        rows = SampledRows([], [], []) if readout is None else readout.wait()
        sampled, scored, blocks = 0, len(step.sequences), iter(rows.guesses)
        for span in step.plan.spans:
            block = next(blocks, None) if span.samples else None
            if (sequence := self._scheduler.owner(span)) is not None:
                try:
                    if span.drafted:
                        foreseen = self._verify(sequence, span, rows, sampled, step)
                    else:
                        self._advance(sequence, span, rows, sampled, range(scored, scored + len(span.scored)))
                        foreseen = True
                except Exception as error:
                    self._end(_failure(sequence.request.id, error))
                else:
                    if block and foreseen and self._drafter and self._scheduler.owner(span) is not None:
                        self._drafter.receive(sequence, block)
            sampled += span.sampled_rows
            scored += len(span.scored)

    def _verify(self, sequence: Sequence, span: Span, rows: SampledRows, first: int, step: StepRows) -> bool:
        """Take a drafted span's tokens, from row `first` up to the first wrong guess. False if a right one had to be
        the last, since the next row was drawn under another mask than its own."""
        assert self._drafter is not None
        reply, accepted, foreseen = self._replies[sequence.request.id], 0, True
        for row, guess in enumerate([*span.tokens[1:], None], first):
            if not (kept := self._take(reply, rows, row)) or rows.tokens[row] != guess:
                break
            accepted += 1
            if reply.finished is not None or not (foreseen := step.foresaw(row + 1, sequence)):
                break
        reply.count_draft(span.drafted, accepted)
        self._drafter.proposer.learn(sequence, span.drafted, accepted)
        self._scheduler.settle(span)
        self._conclude(reply, span, kept)
        return foreseen

    def _advance(self, sequence: Sequence, span: Span, rows: SampledRows, sampled: int, scored: range) -> None:
        """Apply one span's results: row `sampled` if it samples, and the rows `scored`."""
        reply, request = self._replies[sequence.request.id], sequence.request
        if (span.samples and not rows.finite[sampled]) or not all(rows.finite[scored.start : scored.stop]):
            raise KodkodError(_NOT_FINITE)
        self._scheduler.settle(span)
        if sequence is not reply.sequence:
            return
        if reply.prompt_logprobs is not None:
            reply.prompt_logprobs += [rows.logprob(row, request.logprobs or 0) for row in scored]
            if span.end == len(request.prompt):
                self._events.append(PromptScored(request.id, tuple(reply.prompt_logprobs)))
                reply.prompt_logprobs = None
        kept = self._take(reply, rows, sampled) if span.samples else True
        if not span.samples and span.end == sequence.limit:
            self._events += reply.close()
        self._conclude(reply, span, kept)

    def _take(self, reply: Reply, rows: SampledRows, row: int) -> bool:
        """Give a row's token to the reply. False if the reply took it back, and perhaps earlier ones."""
        sequence, alternatives = reply.sequence, reply.sequence.request.logprobs
        if not rows.finite[row]:
            raise KodkodError(_NOT_FINITE)
        sequence.tokens.append(rows.tokens[row])
        length = len(sequence.tokens)
        if rows.states:
            sequence.states[length] = rows.states[row]
        reply.times = (reply.times or (rows.ready,))[0], rows.ready
        self._events += reply.take(rows.tokens[row], None if alternatives is None else rows.logprob(row, alternatives))
        if sequence.negative is not None:
            sequence.negative.follow()
        return len(sequence.tokens) == length

    def _conclude(self, reply: Reply, span: Span, kept: bool) -> None:
        """Rewind or end a reply as needed, after its span is settled and its tokens are taken."""
        if not kept:
            self._scheduler.rewind(reply.sequence, span.end)
            if self._drafter is not None:
                self._drafter.forget(reply.sequence)
        if reply.finished is not None:
            self._end(reply.finished if self._drafter is None else replace(reply.finished, drafts=reply.drafts))

    def _end(self, event: Finished | Failed) -> None:
        self._drop(event.id)
        self._events.append(event)

    def _drop(self, request_id: int) -> None:
        sequence = self._replies.pop(request_id).sequence
        self._scheduler.remove(sequence)
        self._guidance.forget(request_id)
        if self._drafter is not None:
            self._drafter.remove(sequence)

    def _recover(self, plan: StepPlan, error: Exception) -> None:
        """Deal with a step that raised. A request fails only if it was alone in it, and had no draft."""
        self._runner.synchronize()
        owners = [self._scheduler.owner(span) for span in plan.spans]
        self._digest()
        if (drafted := plan.decode_rows > plan.decodes) and self._drafter is not None:
            self._drafter.rest()
        if len({index if each is None else each.lead for index, each in enumerate(owners)}) > 1 or drafted:
            logger.warning("A step failed, so its requests will be tried one by one: %s", error)
            self._scheduler.retry_alone(plan)
        elif (sequence := self._scheduler.owner(plan.spans[0])) is not None:
            self._end(_failure(sequence.request.id, error))


def _on_cpu_kernels(model: Transformer) -> bool:
    return all(segment.on_cpu_backend for segment in model.segments)


def _alike_rows(model: Transformer) -> int:
    return ANY_ROWS if model.alike_rows > 1 and _on_cpu_kernels(model) else model.alike_rows


def _scheduler_for(info: ModelInfo, options: LoadOptions, batch_slots: int, share: int = 0) -> Scheduler:
    pages = info.cache_size // PAGE_SIZE
    return Scheduler(pages, options.chunk_size, batch_slots, options.draft_rows, info.pools, share, info.short_length)


def _failure(request_id: int, error: Exception) -> Failed:
    if isinstance(error, KodkodError):
        return Failed(request_id, str(error), own_fault=isinstance(error, DeadEnd))
    if is_out_of_memory(error):
        return Failed(request_id, f"The device ran out of memory. {ADVICE}")
    logger.error("A request failed", exc_info=error)
    return Failed(request_id, f"Generation failed: {type(error).__name__}: {error}")


def _with_bans(request: Request, vocabulary: Vocabulary) -> Request:
    """The request, with the tokens that the model suppresses banned too, unless it lists those that it allows."""
    sampling = request.sampling
    if not (suppressed := vocabulary.tokenizer.suppressed_ids) or sampling.allowed_tokens:
        return request
    banned = (*sampling.banned_tokens, *(token for token in suppressed if token < vocabulary.size))
    return replace(request, sampling=replace(sampling, banned_tokens=banned))
