"""A run: rounds of requests with a fault in the middle of some, and then the judgement."""

import math
import random
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from http.client import HTTPException
from itertools import islice
from pathlib import Path

import psutil

from benchmarks.soak.client import Attempt, attempt
from benchmarks.soak.judge import History, Judge, Period
from benchmarks.soak.quiet import Quiet
from benchmarks.soak.server import Breach, Server, Settings, serving
from benchmarks.soak.traffic import CONTEXT, BadCase, Case, traffic
from benchmarks.soak.vitals import Sample, leaks

_TIER_MB = 2  # soon full, so that it also drops pages, and cannot pass for a leak
_SHARED: Settings = {"max_seq_len": CONTEXT, "cache_size": CONTEXT, "chunk_size": 256, "reasoning": "false"}
MODELS: Mapping[str, Settings] = {
    "first": {"model_name": "first", **_SHARED},  # drafts as by default
    "second": {"model_name": "second", **_SHARED, "dynamic_draft": "false", "ngram_match_min": 1},
}
_FEW = 200  # requests, among which no evicted prefix may happen to come again
_TRIES = 3
_MOST_FAULTS = 20  # a wrong answer takes many quiet runs to confirm
_SWAP_LEAD = 0.2  # seconds from asking for a swap to a kill that meets it


@dataclass(frozen=True)
class Plan:
    requests: int = 2000
    clients: int = 32
    kills: int = 5
    swaps: int = 4
    seed: int = 0
    patience: float = 300.0

    def faults(self) -> list[str]:
        """One for each round. The later half has none, so that one engine lives long enough to show a leak."""
        both = int(self.kills > 1 and self.swaps > 1)
        faults = ["kill"] * (self.kills - both) + ["swap"] * (self.swaps - both) + ["kill in a swap"] * both
        random.Random(self.seed).shuffle(faults)
        return ["", *faults] + [""] * (len(faults) + 1)


@dataclass
class Outcome:
    attempts: list[Attempt] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    history: History = field(default_factory=History)
    breaches: list[str] = field(default_factory=list)
    seconds: float = 0.0  # of the loaded run
    accepted: int = 0  # drafted tokens
    restored: int = 0  # prompt tokens that the second tier saved

    @property
    def preemptions(self) -> int:
        """At least: an engine's count is lost with it."""
        return sum({sample.engine.pid: sample.preemptions for sample in self.samples}.values())


def soak(folder: Path, plan: Plan) -> tuple[Outcome, Judge]:
    """`folder` has the two of `MODELS` under models/."""
    outcome, started = Outcome(), time.monotonic()
    try:
        with serving(folder, {**MODELS["first"], "sysmem_kv_cache": _TIER_MB}, plan.patience) as server:
            _Driver(server, plan, outcome).drive()
            outcome.breaches += server.stop()
        outcome.breaches += leaks(outcome.samples, plan.clients)
        needed = {
            "No request was preempted": outcome.preemptions,
            "No drafted token was accepted": outcome.accepted,
            "The second tier saved no token": outcome.restored or plan.requests < _FEW,
        }
        lacks = (lack for lack, count in needed.items() if not count)
        outcome.breaches += [f"{lack}, so the run proves too little. Use more requests." for lack in lacks]
    except (Breach, OSError, HTTPException, psutil.Error) as error:
        outcome.breaches.append(str(error) if isinstance(error, Breach) else f"The server did not answer: {error!r}")
    outcome.seconds = time.monotonic() - started
    judge = Judge({name: Quiet(folder / "models" / name).answer for name in MODELS}, outcome.history)
    faults = (f"{fault}: {each.case}" for each in outcome.attempts if (fault := judge.fault(each)))
    outcome.breaches += [f"A request failed, as {fault}" for fault in islice(faults, _MOST_FAULTS)]
    return outcome, judge


class _Driver:
    def __init__(self, server: Server, plan: Plan, outcome: Outcome) -> None:
        self._server, self._plan, self._outcome = server, plan, outcome
        self._stopped = threading.Event()
        outcome.history.reigns.append(("first", Period(0, math.inf)))

    def drive(self) -> None:
        cases, faults = traffic(self._plan.requests, self._plan.seed), self._plan.faults()
        ends = [len(cases) * count // len(faults) for count in range(len(faults) + 1)]
        with ThreadPoolExecutor(self._plan.clients) as clients:
            try:
                for start, end, fault in zip(ends, ends[1:], faults, strict=False):
                    self._round(clients, cases[start:end], fault)
                    self._outcome.samples.append(self._server.sample(end))
            finally:
                self._stopped.set()
        restarts, self._outcome.accepted, self._outcome.restored = self._server.metric(
            "engine_restarts_total", 'draft_tokens_total{outcome="accepted"}', 'cache_saved_tokens_total{tier="system"}'
        )
        if restarts > self._plan.kills:
            raise Breach(f"The engine was restarted {restarts} times, but killed only {self._plan.kills} times.")

    def _round(self, clients: ThreadPoolExecutor, cases: Sequence[Case | BadCase], fault: str) -> None:
        engine = self._server.engine()
        for count, sent in enumerate(as_completed([clients.submit(self._send, case) for case in cases])):
            sent.result()
            if count != len(cases) // 3 or not fault:
                continue
            with ThreadPoolExecutor(1) as admin:
                swap = admin.submit(self._swap) if "swap" in fault else None
                if "kill" in fault:
                    time.sleep(_SWAP_LEAD * (swap is not None))
                    outages, killed = self._outcome.history.outages, time.monotonic()
                    outages.append(Period(killed, math.inf))
                    self._server.kill_engine(engine)
                    outages[-1] = Period(killed, time.monotonic())
            if swap is not None:
                swap.result()

    def _swap(self) -> None:
        reigns = self._outcome.history.reigns
        old, period = reigns[-1]
        (new,) = MODELS.keys() - {old}
        reigns.append((new, Period(time.monotonic(), math.inf)))
        self._server.load(MODELS[new])
        reigns[-2] = old, Period(period.start, time.monotonic())

    def _send(self, case: Case | BadCase) -> None:
        """As a good client does, it tries again once the server is ready."""
        for _ in range(_TRIES):
            if self._stopped.is_set():
                return
            self._outcome.attempts.append(record := attempt(self._server.endpoint, case))
            if record.end == "hung":
                raise Breach("The run was stopped at the first request that hung.")
            if record.end != "error" or record.status not in (200, 503):
                return
            self._server.wait_until_ready()
        raise Breach(f"A request was refused {_TRIES} times by a server that said it was ready: {record.message}")
