import argparse
import json
import os
import signal
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from benchmarks import on_gpu
from benchmarks.on_gpu.plan import Host, waves
from benchmarks.on_gpu.schedule import ROOT, Outcome, run_waves
from benchmarks.on_gpu.summary import REHEARSAL, goals, summary
from kodkod.ipc.pool import Fault, Pool, PoolCall


def find_host() -> Host:
    """A child asks, so that this process holds no CUDA context, and outlives a driver that hangs."""
    if "VIRTUAL_GPU" in os.environ:  # which has no speed to measure
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with Pool(1, 90, os.environ) as pool:
        torch = pool.call(PoolCall("kodkod.commands.doctor.survey:read_torch"))
    if isinstance(torch, Fault):
        raise SystemExit(f"torch cannot be loaded: {torch.reason}. Run: python -m kodkod doctor")
    cores = len(os.sched_getaffinity(0))
    if not torch.cards:
        return Host(None, 0, cores)
    os.environ.pop("TRITON_INTERPRET", None)
    return Host(torch.cards[0].name, torch.cards[0].memory, cores)


def save(folder: Path, outcomes: list[Outcome], host: Host) -> None:
    stages = {o.stage.name: {"status": o.status, "seconds": round(o.seconds, 1), "report": o.report} for o in outcomes}
    targets = goals({outcome.stage.name: outcome.report for outcome in outcomes}, host)
    results = {"card": host.card, "targets": list(map(asdict, targets)), "stages": stages}
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (folder / "summary.txt").write_text(summary(outcomes, host))


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser("python -m benchmarks.on_gpu", description=on_gpu.__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "build/on_gpu", metavar="OUT_DIR")
    folder = parser.parse_args().folder
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the stages are in groups that these do not reach
        signal.signal(number, signal.default_int_handler)
    host = find_host()
    outcomes: list[Outcome] = []
    print(f"Running on {host.card}." if host.card else REHEARSAL, f"Results go to {folder}.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        plan = waves(host, Path(scratch))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for log in {stage.log for wave in plan for stage in wave.stages}:
                (folder / log).write_text("")
            save(folder, outcomes, host)
        except OSError as error:
            raise SystemExit(f"{folder} cannot be written: {error.strerror}. Name another folder.") from error
        try:
            with closing(run_waves(plan, folder, start)) as run:
                for outcome in run:
                    outcomes.append(outcome)
                    print(f"{time.monotonic() - start:4.0f} s  {outcome.stage.name}: {outcome.status}", flush=True)
                    save(folder, outcomes, host)
        except KeyboardInterrupt:
            print(f"\n{summary(outcomes, host)}Interrupted.")
            return 130
    print(f"\n{summary(outcomes, host)}", end="")
    return int(any(outcome.stage.required and outcome.status != "ok" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
