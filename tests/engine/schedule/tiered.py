"""The simulation with a second tier, whose copies run as late as the scheduler allows."""

from collections import deque

from kodkod.engine.schedule.host_pages import CopyAction, HostPages, PageKind
from kodkod.protocol.types import PAGE_SIZE
from tests.engine.schedule.simulation import Simulation

SIZES = 2, 3, 5


class TieredSimulation(Simulation):
    """`speed` copies are reported as over in each step. They run only once a step awaits them, as on a slower rank."""

    def __init__(self, *args, page_bytes=10_000, snapshot_bytes=10_000, speed=1000, **options):
        super().__init__(*args, **options)
        self.tier, self.speed = HostPages(SIZES, page_bytes, snapshot_bytes), speed
        self.scheduler.attach(self.tier)
        self.pending, self.records, self.ran = deque(), {}, 0
        self.copies = []  # all that have been queued
        self.stalls = 0  # steps in which a reply under way has waited for a copy

    def step(self, fail=False):
        self.tier.finished = min(max(self.tier.finished, self.tier.awaited) + self.speed, len(self.copies))
        return super().step(fail)

    def finish(self):
        super().finish()
        self._run_copies(self.tier.queued)
        for kind, backing in zip(PageKind, self.tier.backings, strict=True):
            assert len(backing) == sum(own == kind for own, _ in self.records.values())
        assert self._held() == [budget.held for budget in self.tier.budgets]

    def _check_plan(self, plan):
        super()._check_plan(plan)
        self._run_copies(self.tier.awaited)
        replies = any(self.scheduler.owner(span).generated for span in plan.spans)
        self.stalls += replies and self.tier.awaited > self.tier.finished
        loading = {(copy.kind, copy.page) for copy in self.pending if copy.action == CopyAction.LOAD}
        moving = {(copy.kind, copy.page) for copy in self.pending if copy.action != CopyAction.DROP}
        for span in plan.spans:
            for kind, table in ((PageKind.PAGE, span.pages), (PageKind.WINDOW_PAGE, span.window_pages or ())):
                written = table[span.start // PAGE_SIZE : (span.end - 1) // PAGE_SIZE + 1]
                assert loading.isdisjoint((kind, page) for page in table)
                assert moving.isdisjoint((kind, page) for page in written)
            assert loading.isdisjoint((PageKind.SNAPSHOT, slot) for slot in span.states)
            assert moving.isdisjoint((PageKind.SNAPSHOT, slot) for slot in span.states[1:])

    def _check_progress(self, plan, generating):
        """A sequence that awaits copies is owed nothing, but they cannot all wait."""
        running = self.scheduler.running
        assert not running or not all(each.awaits for each in running)
        for each in running:
            if each.awaits:
                self.passed_over[each] = -1
        super()._check_progress(plan, generating)

    def _run_copies(self, until):
        self.copies += (fresh := self.tier.take())
        self.pending += fresh
        while self.ran < until:
            self._run_copy(self.pending.popleft())
            self.ran += 1
            assert all(held <= each.capacity for held, each in zip(self._held(), self.tier.budgets, strict=True))

    def _run_copy(self, copy):
        store = self.cells, self.window_cells, self.slots
        store, cells = store[copy.kind], [(copy.page, at) for at in range(PAGE_SIZE)]
        cells = [copy.page] if copy.kind == PageKind.SNAPSHOT else cells
        if copy.action == CopyAction.SAVE:
            self.records[copy.entry] = copy.kind, [store[cell] for cell in cells]
            return
        kind, values = self.records.pop(copy.entry) if copy.action == CopyAction.DROP else self.records[copy.entry]
        assert kind == copy.kind
        if copy.action == CopyAction.LOAD:
            store.update(zip(cells, values, strict=True))

    def _held(self):
        sizes = [(kind == PageKind.SNAPSHOT, SIZES[kind]) for kind, _ in self.records.values()]
        return [sum(size for snapshot, size in sizes if snapshot == wanted) for wanted in (False, True)]
