"""Plans a draft model beside the model, before any weight of either is read."""

import logging
import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Context, Placement, whole_pages
from kodkod.engine.planning.choice import allowed_contexts, choose, grows_unasked
from kodkod.engine.planning.defaults import settle
from kodkod.engine.planning.planner import Device, Planner, demand_of
from kodkod.errors import KodkodError
from kodkod.protocol.types import LoadOptions
from kodkod.system.units import size_text

logger = logging.getLogger(__name__)

FindDevices = Callable[[LoadOptions], list[Device]]


@dataclass(frozen=True)
class DraftPlan:
    checkpoint: Checkpoint
    options: LoadOptions  # that load the draft model as planned
    placement: Placement  # the draft model's
    rest: Planner  # the model's, in the memory that is left and with its unset options decided
    given_up: tuple[str, ...] = ()  # the notes of those decisions

    @property
    def note(self) -> str:
        held = zip(self.placement.loads, self.placement.usages, strict=True)
        sizes = " and ".join(f"{size_text(used.total)} on {load.name}" for load, used in held if used.total)
        return (
            f"The draft model {self.options.folder.name} takes {sizes}, with {self.placement.context.cache_size} "
            f"tokens of {self.options.cache_mode} cache."
        )

    @property
    def advice(self) -> str:
        mode = self.options.cache_mode
        coarser = "set draft_cache_mode to Q4, " if mode.key_bits + mode.value_bits > 8 else ""
        return f"To make it take less, {coarser}choose a smaller one, or set draft_mode to ngram, which needs no model."


def plan_draft(planner: Planner, find_devices: FindDevices, free_bytes: Callable[[str], int]) -> DraftPlan:
    """Plan the draft model in `planner.options`. Its cache follows the model's, so both shrink if the model's may.

    Raises `KodkodError` if the draft model does not fit even alone. Whether the model then fits is for `rest` to say.
    """
    options = _draft_options(planner)
    try:
        checkpoint = Checkpoint(options.folder)
        draft = Planner(checkpoint, options, find_devices(options))
    except KodkodError as error:
        cause = str(error).replace("gpu_split", "draft_gpu_split")
        cause = re.sub(r"\brope_(?=scale|alpha|yarn)", "draft_rope_", cause)
        raise KodkodError(f"The draft model {options.folder.name} cannot be used. {cause}") from error
    used = {device.name for device in draft.devices}
    # What gpu_split leaves unclaimed goes to the draft model first.
    spare = {d.name: max(free_bytes(d.name) - d.budget, 0) for d in planner.devices if d.claim and d.name in used}

    @cache
    def stepping(chunk_size: int, batch_slots: int) -> Planner:
        return draft.varied(replace(options, chunk_size=chunk_size, max_batch_size=batch_slots))

    def plan_for(main: Planner, context: Context) -> DraftPlan:
        small = stepping(main.options.chunk_size, demand_of(main.architecture, main.options).batch_slots)
        length = min(context.max_seq_len, draft.architecture.positions)
        own = Context(length, min(context.cache_size, whole_pages(length) * small.options.batch_size))
        placement = small.place(own)
        sized = replace(small.options, max_seq_len=own.max_seq_len, cache_size=own.cache_size)
        return DraftPlan(checkpoint, sized, placement, _without(main, placement, spare))

    def both_fit(main: Planner, context: Context) -> bool:
        return (both := plan_for(main, context)).placement.fits and both.rest.fits(context)

    settled = settle(planner, both_fit)
    planner = settled.planner

    def fits(context: Context) -> bool:
        surplus = grows_unasked(planner.options) and context.cache_size > context.positions
        return both_fit(planner.leaving_spare() if surplus else planner, context)

    contexts = allowed_contexts(planner.options, choose(planner).placement.context)
    index = len(contexts) if fits(contexts[-1]) else bisect_left(contexts, True, key=lambda each: not fits(each))
    if not (found := plan_for(planner, contexts[max(index - 1, 0)])).placement.fits:
        budgets = ", ".join(f"{size_text(device.budget)} on {device.name}" for device in draft.devices)
        more = "raise draft_gpu_split" if options.gpu_split else "give it room elsewhere with draft_gpu_split"
        raise KodkodError(
            f"Not enough memory. {found.note} It may use {budgets}. Lower max_seq_len and cache_size, or {more}. "
            f"{found.advice}"
        )
    return replace(found, given_up=settled.notes)


def _draft_options(planner: Planner) -> LoadOptions:
    options, draft = planner.options, planner.options.draft
    assert draft is not None and draft.folder is not None
    split = draft.gpu_split
    if split and planner.sharded:
        logger.warning("draft_gpu_split is ignored, since with tensor_parallel the draft model is on the first device.")
        split = ()
    elif split and not (options.devices or planner.devices[0].costs.on_gpu):
        logger.warning("draft_gpu_split is ignored, since there is no GPU.")
        split = ()
    return LoadOptions(
        draft.folder,
        max_seq_len=options.max_seq_len or planner.architecture.positions,  # as far as its rope settings may reach
        cache_mode=draft.cache_mode,
        devices=options.devices if split else (planner.devices[0].name,),
        gpu_split=split,
        autosplit_reserve=options.autosplit_reserve,
        kernels=options.kernels,
        draft=replace(draft, folder=None),  # for the rows in which it catches up
        rope_scale=draft.rope_scale,
        rope_alpha=draft.rope_alpha,
        rope_yarn=draft.rope_yarn,
    )


def _without(planner: Planner, draft: Placement, spare: dict[str, int]) -> Planner:
    taken = {load.name: -spare.get(load.name, 0) for load in draft.loads}
    for load, used in zip(draft.loads, draft.usages, strict=True):
        taken[load.name] += used.total
    left = [replace(d, budget=max(d.budget - max(taken.pop(d.name, 0), 0), 0)) for d in planner.devices]
    left = [replace(d, margin=min(d.margin, d.budget)) for d in left]
    return planner.varied(planner.options, left)
