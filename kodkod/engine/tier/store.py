"""One rank's part of the second tier: its records, and the thread that runs the copies in their order."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import numpy as np
import torch

from kodkod.engine.layers.model import Transformer
from kodkod.engine.schedule.host_pages import CopyAction, PageCopy, PageKind
from kodkod.engine.tier.links import CardLink, Column, HostLink, Record
from kodkod.system.units import MB

_JOB_BYTES = 64 * MB  # so that a step which needs one copy does not wait for many after it

_Marks = dict[torch.device, torch.cuda.Event | None]


class PageStore:
    """Runs `PageCopy`s for a model's cache. Once a copy has failed, the cache cannot be trusted, and `start` raises."""

    def __init__(self, model: Transformer, worker: Executor | None = None) -> None:
        """A `worker` must run its jobs one at a time, in order."""
        self.sizes = [0] * len(PageKind)  # the bytes of a record
        self._columns: dict[torch.device, dict[PageKind, list[Column]]] = {}
        for cached in model.cached():
            paged = PageKind.WINDOW_PAGE if cached.windowed and model.info.pools.window else PageKind.PAGE
            for kind, tensors in ((paged, cached.by_page), (PageKind.SNAPSHOT, cached.by_slot)):
                for tensor in filter(torch.numel, tensors):
                    self._add(kind, tensor.view(len(tensor), -1).view(torch.uint8))
        self._links = {device: _link_to(device, kinds) for device, kinds in self._columns.items()}
        self._records: dict[int, Record] = {}  # by entry. Only the worker touches them
        self._worker = worker or ThreadPoolExecutor(1, "second tier")
        self._jobs: deque[tuple[int, Future[None]]] = deque()  # each with the number of its last copy
        self.started = 0  # the number of the latest copy that the worker has been given
        self._finished = 0

    def finished(self, awaited: int = 0) -> int:
        """The number of the latest copy that is over, after waiting for those up to `awaited`."""
        while self._jobs and (self._finished < awaited or self._jobs[0][1].done()):
            self._jobs[0][1].result()
            self._finished = self._jobs.popleft()[0]
        return self._finished

    def start(self, copies: Sequence[PageCopy], awaited: int) -> None:
        """Queue copies behind the work that has been launched, and wait for those up to the number `awaited`."""
        if copies:
            marks = {device: link.mark() for device, link in self._links.items()}
            for job in self._jobs_of(copies):
                self._jobs.append((self.started + len(job), self._worker.submit(self._run, job, marks)))
                self.started += len(job)
        self.finished(awaited)

    def close(self) -> None:
        """Give up the copies that have not begun, wait for the one that has, and free the records."""
        self._worker.shutdown(cancel_futures=True)
        self._records.clear()

    def _add(self, kind: PageKind, rows: torch.Tensor) -> None:
        start = self.sizes[kind]
        self.sizes[kind] += rows.shape[1]
        column = Column(rows, slice(start, self.sizes[kind]))
        self._columns.setdefault(rows.device, {}).setdefault(kind, []).append(column)

    def _jobs_of(self, copies: Sequence[PageCopy]) -> Iterator[list[PageCopy]]:
        """Runs of copies that have one kind and direction, and no page twice, with the drops among them."""
        job, pages, way = list[PageCopy](), set[int](), None
        for copy in copies:
            if copy.action != CopyAction.DROP:
                full = len(pages) * self.sizes[copy.kind] >= _JOB_BYTES
                if pages and (full or copy.page in pages or way != (copy.action, copy.kind)):
                    yield job
                    job, pages = [], set()
                pages.add(copy.page)
                way = copy.action, copy.kind
            job.append(copy)
        yield job

    @torch.inference_mode()
    def _run(self, job: list[PageCopy], marks: _Marks) -> None:
        records: dict[int, Record] = {}
        last = job[0]
        for copy in job:
            if copy.action == CopyAction.DROP:
                del self._records[copy.entry]
                continue
            if copy.action == CopyAction.SAVE:
                self._records[copy.entry] = np.empty(self.sizes[copy.kind], np.uint8)
            row = copy.page - 1 if copy.kind == PageKind.SNAPSHOT else copy.page
            records[row], last = self._records[copy.entry], copy
        for device, link in self._links.items():
            if records and (columns := self._columns[device].get(last.kind)):
                link.follow(marks[device])
                (link.save if last.action == CopyAction.SAVE else link.load)(columns, records)


def _link_to(device: torch.device, kinds: dict[PageKind, list[Column]]) -> HostLink:
    if device.type == "cpu":
        return HostLink()
    return CardLink(device, max(column.rows.shape[1] for columns in kinds.values() for column in columns))
