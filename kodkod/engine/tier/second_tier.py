"""Joins a scheduler to the stores of all ranks."""

import logging
import time

from kodkod.engine.layers.model import Transformer
from kodkod.engine.schedule.host_pages import HostPages
from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.engine.tier.sizes import TierSizes, margin, tier_sizes, wanted_sizes
from kodkod.engine.tier.store import PageStore
from kodkod.errors import KodkodError
from kodkod.protocol.types import LoadOptions, TierStats
from kodkod.system.ram import available_ram
from kodkod.system.units import size_text

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0  # between two looks at the system's free memory


class SecondTier:
    """Keeps what a scheduler evicts, if the options ask for that. Like the prefix index, it belongs to one engine, so
    nothing in it outlives a change of adapters. Make it once all else is loaded, since it sizes itself by what is free.
    """

    def __init__(self, model: Transformer, options: LoadOptions, scheduler: Scheduler) -> None:
        self.sizes = TierSizes()
        self._rank_group = model.rank_group
        self._open: tuple[PageStore, HostPages] | None = None
        self._awaited, self._next_look, self._margin = 0, 0.0, 0
        free, recurrent = available_ram(), model.info.pools.states > 0
        if not wanted_sizes(options, free, recurrent).total:
            return
        store = PageStore(model)
        with model.rank_group.in_step():
            ranks = [(store.sizes, free), *model.rank_group.open_tier()]
        entry_sizes = [sum(each) for each in zip(*(sizes for sizes, _ in ranks), strict=True)]
        least = min(free for _, free in ranks)
        self.sizes, self._margin = tier_sizes(options, least, recurrent), margin(free)
        if self.sizes != (wanted := wanted_sizes(options, least, recurrent)):
            logger.warning(
                f"The second tier takes at most {size_text(self.sizes.total)} and not {size_text(wanted.total)}, since "
                f"only {size_text(least)} of system memory is free. Lower sysmem_kv_cache or sysmem_recurrent_cache."
            )
        if self.sizes.total:
            self._open = store, HostPages(entry_sizes, self.sizes.pages, self.sizes.snapshots)
            scheduler.attach(self._open[1])

    def run(self) -> None:
        """Start the copies of the step that has just been planned, and wait for those that it must follow. If this
        raises, the engine cannot go on."""
        if self._open is None:
            return
        store, index = self._open
        copies = index.take()
        if store.started + len(copies) != index.queued:  # Ctrl-C can cut a step of the library anywhere
            raise KodkodError("An interruption has left the cache's second tier incomplete. Load the model again.")
        if copies or index.awaited > self._awaited:
            self._rank_group.transfer(copies, index.awaited)
            store.start(copies, index.awaited)
            self._awaited = index.awaited  # only now, since the wait may be interrupted

    def poll(self) -> None:
        """Before a step is planned, learn which copies are over, and whether other programs have taken the memory."""
        if self._open is None:
            return
        store, index = self._open
        index.finished = store.finished()
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            index.allow(available_ram() - self._margin)

    def stats(self) -> TierStats:
        if self._open is None:
            return TierStats()
        index = self._open[1]
        pages, window_pages, snapshots = map(len, index.backings)
        held = sum(budget.held for budget in index.budgets)
        return TierStats(self.sizes.total, held, pages, window_pages, snapshots)

    def close(self) -> None:
        """End the copies, before the cache is put to another use."""
        if self._open is not None:
            self._open[0].close()
