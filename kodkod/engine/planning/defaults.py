"""The settings that the user left unset, which give way to the context.

First steps get smaller, then the cache is quantized to Q8, and only then is an open context cut. Drafts that nobody
asked for are kept if they leave most of that context, and move few layers to the CPU.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from kodkod.engine.devices.placement import Context, whole_pages
from kodkod.engine.planning.choice import SHORTEST_USEFUL, USEFUL_CONTEXT, is_asked, wanted_context
from kodkod.engine.planning.planner import Planner, largest_context
from kodkod.protocol.types import CacheMode, LoadOptions
from kodkod.system.units import counted

Fits = Callable[[Planner, Context], bool]

# Pairs of max_batch_size and chunk_size. Each takes less memory than the one before.
_STEPS = ((32, 2048), (24, 2048), (16, 2048), (16, 1024), (12, 1024), (8, 1024), (8, 512), (6, 512), (4, 512))
_CRAMPED_STEPS = ((4, 256), (2, 256), (2, 128), (1, 128))  # too slow to pay for more than a useful context
_Q8 = CacheMode(8, 8)
_NEARLY = 0.98  # steps do not shrink for the last 2% of a context that is cut anyway
_LEFT_BY_DRAFTS = 0.5
# Of the layers on the CPU, as many more may join them for drafts. Those set the pace, and lookup often gains nothing.
_MOVED_FOR_LOOKUP, _MOVED_FOR_HEAD = 0.03, 0.25
_UNMISSED = 0.9  # drafts that leave less of the context get a note


@dataclass(frozen=True)
class Settled:
    planner: Planner  # whose options leave only the context and the cache's size open
    notes: tuple[str, ...]


class _Strain(IntEnum):
    """What a plan takes beyond the usual concessions."""

    NONE = 0
    MARGIN = 1  # the desktop's
    CRAMPED = 2  # that, and `_CRAMPED_STEPS`


class _Outcome(NamedTuple):
    options: LoadOptions
    tokens: int  # of cache, or 0 if the model does not fit
    strain: _Strain = _Strain.NONE
    cpu_layers: int = 0  # that `gpu_layers: auto` leaves there


def settle(planner: Planner, fits: Fits = Planner.fits) -> Settled:
    """Decides the unset settings. If the model cannot fit, they are those that advice should start from."""
    given = planner.options
    outcome = _Search(planner, fits).run()
    whole = outcome.tokens == wanted_context(given, planner.architecture.positions).cache_size
    costly = outcome.strain or outcome.cpu_layers or not whole or outcome.options.cache_mode != given.cache_mode
    notes = []
    if given.draft is not None and given.draft.head == "auto" and costly:
        plain = _Search(planner.varied(replace(given, draft=None)), fits).run()
        has_head = planner.whole.mtp is not None
        if not _leaves_enough(outcome, plain, _MOVED_FOR_HEAD if has_head else _MOVED_FOR_LOOKUP):
            lookup = outcome
            if has_head:
                lookup = _Search(planner.varied(replace(given, draft=replace(given.draft, head="off"))), fits).run()
            keeps_lookup = _leaves_enough(lookup, plain, _MOVED_FOR_LOOKUP)
            dropped, outcome = (outcome, lookup) if keeps_lookup else (lookup, plain)
            notes += [_draft_note(dropped, outcome, has_head)] if outcome.tokens else []
        notes += _price_of_drafts(outcome, plain)
    options = outcome.options
    options = replace(options, max_batch_size=options.batch_size, unset=options.unset & {"cache_size"})
    return Settled(planner.varied(options), (*_given_up(given, outcome), *notes))


def longest_allowed(planner: Planner, given: LoadOptions) -> int:
    """The longest `max_seq_len` that could be set beside the `given` options, as their steps give way. 0 if none."""
    lean = _leanest(given)
    found = planner.varied(lean).largest()
    if found is None or found.max_seq_len < USEFUL_CONTEXT:
        cramped = _ladder(lean, _CRAMPED_STEPS, given)[-1]
        found = planner.varied(cramped).largest(USEFUL_CONTEXT, USEFUL_CONTEXT)
    return 0 if found is None else found.max_seq_len


def _leanest(options: LoadOptions) -> LoadOptions:
    """The options with the smallest steps that a long context may bring about."""
    return _ladder(options, _STEPS)[-1]


class _Search:
    def __init__(self, planner: Planner, fits: Fits) -> None:
        self._planner, self._fits = planner, fits
        self._wanted = wanted_context(planner.options, planner.architecture.positions)
        self._needed = self._wanted if is_asked(planner.options) else self._wanted.capped(USEFUL_CONTEXT)

    def run(self) -> _Outcome:
        planner, options = self._planner, self._planner.options
        if not (planner.offloads and options.gpu_layers == "auto"):
            return self._from(options)
        on_gpus = self._from(replace(options, gpu_layers=planner.whole.layers))
        if on_gpus.tokens >= self._needed.cache_size and on_gpus.strain < _Strain.CRAMPED:
            return on_gpus._replace(options=replace(on_gpus.options, gpu_layers="auto"))
        # Memory now buys layers. The chunk stays, since the CPU's layers travel to a GPU once for each.
        lean = _leanest(_modes(options)[-1])
        found = self._from(replace(lean, chunk_size=options.chunk_size))
        cpu_layers = planner.whole.layers - self._with(found.options, margins=True).gpu_layers(self._needed)
        return found._replace(tokens=min(found.tokens, self._needed.cache_size), cpu_layers=cpu_layers)

    def _from(self, given: LoadOptions) -> _Outcome:
        wanted, needed = self._wanted, self._needed
        for options in _modes(given):
            steps = _ladder(options, _STEPS)
            if (found := self._best(steps, wanted, margins=True)) is not None:
                return _Outcome(found, wanted.cache_size)
            if needed == wanted and self._fits(self._with(steps[-1], margins=False), wanted):
                return _Outcome(steps[-1], wanted.cache_size, _Strain.MARGIN)
        if needed != wanted and (tokens := self._most(steps[-1], wanted, margins=True)) >= needed.cache_size:
            nearly = wanted.capped(max(whole_pages(int(_NEARLY * tokens)), needed.cache_size))
            return _Outcome(self._best(steps, nearly, margins=True) or steps[-1], tokens)
        if needed.cache_size <= USEFUL_CONTEXT:
            cramped = _ladder(steps[-1], _CRAMPED_STEPS, given)
            tokens = self._most(cramped[-1], needed, margins=False)
            if tokens >= (needed if is_asked(given) else needed.capped(SHORTEST_USEFUL)).cache_size:
                nearly = needed if tokens == needed.cache_size else needed.capped(whole_pages(int(_NEARLY * tokens)))
                found = self._best(cramped, nearly, margins=False) or cramped[-1]
                return _Outcome(found, tokens, _Strain.MARGIN if found == steps[-1] else _Strain.CRAMPED)
        return _Outcome(steps[-1], 0)

    def _best(self, steps: list[LoadOptions], context: Context, *, margins: bool) -> LoadOptions | None:
        """The first of `steps` that fits, with its chunk and then its batch restored as far as there is room."""

        def fits(options: LoadOptions) -> bool:
            return self._fits(self._with(options, margins=margins), context)

        def first(candidates: list[LoadOptions]) -> LoadOptions:
            distinct = list(dict.fromkeys(candidates))
            return distinct[bisect_left(distinct, True, hi=len(distinct) - 1, key=fits)]

        if fits(steps[0]):
            return steps[0]
        if len(steps) == 1 or not fits(steps[-1]):
            return None
        found = first(steps[1:])
        larger = steps[: steps.index(found) + 1]
        found = first([replace(found, chunk_size=each.chunk_size) for each in larger])
        return first([replace(found, max_batch_size=each.max_batch_size) for each in larger])

    def _most(self, options: LoadOptions, limit: Context, *, margins: bool) -> int:
        planner = self._with(options, margins=margins)
        found = largest_context(lambda context: self._fits(planner, context), limit.max_seq_len, limit.cache_size)
        return 0 if found is None else found.cache_size

    def _with(self, options: LoadOptions, *, margins: bool) -> Planner:
        planner = self._planner.varied(options)
        return planner.within_margins() if margins else planner


def _modes(options: LoadOptions) -> list[LoadOptions]:
    return [options, replace(options, cache_mode=_Q8)] if "cache_mode" in options.unset else [options]


def _ladder(
    options: LoadOptions, steps: Sequence[tuple[int, int]], given: LoadOptions | None = None
) -> list[LoadOptions]:
    """`options`, and then those with each of `steps`, as far as the user's `given` options leave them open."""
    ladder = [options]
    for batch, chunk in steps:
        last = ladder[-1]
        if (given or options).max_batch_size is None and batch < last.batch_size:
            last = replace(last, max_batch_size=batch)
        if "chunk_size" in options.unset:  # a chunk below the batch size would limit the batch
            last = replace(last, chunk_size=min(max(chunk, last.batch_size), last.chunk_size))
        ladder.append(last)
    return list(dict.fromkeys(ladder))


def _leaves_enough(drafting: _Outcome, plain: _Outcome, moved: float) -> bool:
    least = max(_LEFT_BY_DRAFTS * plain.tokens, min(plain.tokens, USEFUL_CONTEXT), 1)
    few_moved = drafting.cpu_layers <= (1 + moved) * plain.cpu_layers
    return drafting.tokens >= least and drafting.strain <= plain.strain and few_moved


def _draft_note(before: _Outcome, after: _Outcome, has_head: bool) -> str:
    cause = f"leave only {before.tokens} of {after.tokens} tokens of context"
    if before.tokens in (0, after.tokens):
        cause = "leave too little memory"
    if before.tokens and before.cpu_layers > after.cpu_layers:
        cause = f"move {counted(before.cpu_layers - after.cpu_layers, 'more layer')} to the CPU"
    if after.options.draft is None:
        modes = "ngram or mtp" if has_head else "ngram"
        return f"Drafting is off, since it would {cause}. Set draft_mode to {modes} to have it anyway."
    return f"Drafts come from lookup alone, since the MTP head would {cause}. Set draft_mode to mtp to have it anyway."


def _price_of_drafts(drafting: _Outcome, plain: _Outcome) -> list[str]:
    if drafting.options.cache_mode != plain.options.cache_mode:
        gain = f"cache_mode would stay {plain.options.cache_mode}"
    elif drafting.tokens < _UNMISSED * plain.tokens:
        gain = f"about {plain.tokens} tokens of context would fit"
    else:
        return []
    return [f"With draft_mode set to disabled, replies may be slower, but {gain}."]


def _given_up(given: LoadOptions, outcome: _Outcome) -> list[str]:
    options = outcome.options
    values = (
        ("max_batch_size", given.batch_size, options.batch_size),
        ("chunk_size", given.chunk_size, options.chunk_size),
        ("cache_mode", given.cache_mode, options.cache_mode),
    )
    if not (changes := [f"{key} is {after} instead of {before}" for key, before, after in values if after != before]):
        return []
    *others, last = changes
    listed = f"{', '.join(others)} and {last}" if others else last
    if not outcome.tokens:
        return [f"This plan has already stepped down from the defaults: {listed}."]
    return [f"To make room for the context, {listed}. Set {'any of them' if others else 'it'} to choose for yourself."]
