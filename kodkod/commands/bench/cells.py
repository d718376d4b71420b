"""The order in which prefill and decode are timed, and what is skipped, for an engine and a server alike."""

import logging
import statistics
from typing import Protocol

from kodkod.commands.bench.plan import BenchPlan
from kodkod.commands.bench.report import Decode, PrefillTiming

logger = logging.getLogger(__name__)

_SHORTER_CONTEXTS = (7936, 3840, 1792, 768)  # each leaves room for a reply under a common limit


class Skipped(Exception):
    """A figure cannot be had. The message gives the cause, and the fix if there is one."""


class PromptRefused(Skipped):
    """The prompt may be longer than a server allows."""


class BenchSubject(Protocol):
    def check_room(self, context: int, batch: int) -> None:
        """Raises `Skipped` if so many sequences are known not to fit."""

    def first_token(self, context: int) -> tuple[int, float]:
        """Sends a prompt that is not cached. Returns the tokens that were read, and the seconds to the reply."""

    def decode_rate(self, context: int, batch: int) -> float:
        """Tokens per second over a batch of sequences. The prompts of an earlier batch are used again."""


def measure_cells(subject: BenchSubject, plan: BenchPlan) -> tuple[list[PrefillTiming], list[Decode]]:
    standard, _ = _prefill(subject, plan, plan.prefill, None)
    prefills, decodes = {plan.prefill: standard}, []
    contexts = list(plan.contexts)
    for context in contexts:
        if context not in prefills:
            known = standard.tokens_per_second or _best_rate(list(prefills.values()))
            prefills[context], refused = _prefill(subject, plan, context, known)
            if refused and plan.adapts and context == contexts[-1]:
                contexts += [length for length in _SHORTER_CONTEXTS if contexts[0] < length < context][:1]
                if contexts[-1] != context:
                    continue
        own = prefills[context]
        # Short prompts share steps, so one of them alone understates their rate.
        rate = _best_rate([own, standard] if context < plan.prefill else [own])
        decodes += _decodes(subject, plan, own, rate)
    return [prefills[context] for context in sorted(prefills)], decodes


def median_sample(seconds: list[float]) -> float:
    """The median time without the first run, a warm-up, unless there was time for no other."""
    return statistics.median(seconds[1:] or seconds)


def _best_rate(cells: list[PrefillTiming]) -> float | None:
    return max((cell.tokens_per_second for cell in cells if cell.tokens_per_second), default=None)


def _prefill(subject: BenchSubject, plan: BenchPlan, context: int, rate: float | None) -> tuple[PrefillTiming, bool]:
    """Time a prefill. Returns its cell, and whether the prompt was refused."""
    runs: list[tuple[int, float]] = []
    try:
        subject.check_room(context, 1)
        _check_time(plan, context, rate)
        logger.info("Timing a prompt of %d tokens", context)
        while len(runs) < (1 if plan.quick else 1 + plan.samples) and sum(s for _, s in runs) < plan.patience:
            runs.append(subject.first_token(context))
    except Skipped as cause:
        return PrefillTiming(context, skipped=str(cause)), isinstance(cause, PromptRefused)
    per_token = median_sample([seconds / tokens for tokens, seconds in runs])
    return PrefillTiming(context, 1 / per_token, median_sample([seconds for _, seconds in runs])), False


def _decodes(subject: BenchSubject, plan: BenchPlan, prefill: PrefillTiming, rate: float | None) -> list[Decode]:
    context, cells, cached = prefill.context, [], 0
    for batch in plan.batches:
        try:
            if prefill.skipped:
                raise Skipped(prefill.skipped)
            subject.check_room(context, batch)
            _check_time(plan, (batch - cached) * context, rate)
            logger.info("Timing a batch of %d after %d tokens", batch, context)
            cells.append(Decode(context, batch, subject.decode_rate(context, batch)))
            cached = batch
        except Skipped as cause:
            cells.append(Decode(context, batch, skipped=str(cause)))
    return cells


def _check_time(plan: BenchPlan, tokens: int, rate: float | None) -> None:
    if rate is not None and tokens / rate > plan.time_limit:
        raise Skipped(
            f"Reading {tokens} tokens of prompt would take about {tokens / rate:.0f} s. "
            f"Raise --time-limit from {plan.time_limit:g} to wait for it."
        )
