"""The command: it makes the models, runs the soak, and reports."""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path

from benchmarks import soak as package
from benchmarks.soak.judge import Judge
from benchmarks.soak.run import Outcome, Plan, soak
from benchmarks.soak.traffic import CONTEXT
from benchmarks.soak.vitals import WARM_UP, life
from tests import tiny


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=package.__doc__.partition("\n")[0])
    first = parser.add_mutually_exclusive_group()
    first.add_argument("--mtp", action="store_true", help="make the first model a recurrent one with an MTP head")
    first.add_argument("--model", type=Path, help="a chat model's folder, in place of the first tiny model")
    for item in fields(Plan):
        parser.add_argument(f"--{item.name}", type=item.type, default=item.default, help="%(default)s if not given")
    options = vars(parser.parse_args(arguments))
    model, mtp, plan = options.pop("model"), options.pop("mtp"), Plan(**options)
    if model is not None and not model.is_dir():
        parser.error(f"{model} is not a folder.")
    if min(plan.kills, plan.swaps, plan.clients - 1) < 0 or plan.patience <= 0:
        parser.error("--clients and --patience must be above 0, and --kills and --swaps 0 or more.")
    if plan.requests < (least := 3 * len(plan.faults())):
        parser.error(f"So many kills and swaps need at least {least} requests.")
    with tempfile.TemporaryDirectory() as scratch:
        _write_models(Path(scratch, "models"), model, mtp)
        outcome, judge = soak(Path(scratch), plan)
    print("\n".join(_report(plan, outcome, judge)))
    return int(bool(outcome.breaches))


def _write_models(folder: Path, given: Path | None, mtp: bool) -> None:
    shape = {"num_hidden_layers": 2, "max_position_embeddings": CONTEXT}
    tiny.exl3(folder / "second", **shape)
    if mtp:
        from tests.engine.draft.mtp.heads import right_head  # only now, as it imports transformers

        right_head(folder / "first")
    elif given is None:
        tiny.exl2(folder / "first", **shape)
    else:
        (folder / "first").symlink_to(given.resolve())


def _report(plan: Plan, outcome: Outcome, judge: Judge) -> Iterator[str]:
    ends = Counter("refused" if each.status == 400 else each.end for each in outcome.attempts)
    history = outcome.history
    yield f"Requests     {plan.requests} from {plan.clients} clients in {outcome.seconds:.0f} s, seed {plan.seed}"
    yield f"Ends         {ends['answer']} answered, {ends['left']} left by their clients, {ends['refused']} refused"
    yield f"Faults       {len(history.outages)} kills, {max(len(history.reigns) - 1, 0)} swaps"
    yield f"Errors       {ends['error']}, each sent again"
    yield f"Preemptions  at least {outcome.preemptions}"
    yield f"Tokens       {outcome.accepted} drafted and accepted, {outcome.restored} saved by the second tier"
    yield f"Choices      {judge.choices} compared, {judge.ties} at a near tie; logprobs within {judge.drift:.1e}"
    for last in outcome.samples[-1].usages[:3] if outcome.samples else ():
        if len(settled := life(outcome.samples, last.pid, WARM_UP)) < 2:
            yield f"{last.role.title():13}memory and threads not judged, as its first {WARM_UP} requests are warm-up"
            continue
        a, b = settled[0], settled[-1]
        yield (
            f"{last.role.title():13}{a.megabytes:.1f} to {b.megabytes:.1f} MB, {a.threads} to {b.threads} threads, "
            f"{a.descriptors} to {b.descriptors} descriptors"
        )
    yield from (f"BREACH: {breach}" for breach in outcome.breaches)
    yield "Failed" if outcome.breaches else "Passed"


if __name__ == "__main__":
    sys.exit(main())
