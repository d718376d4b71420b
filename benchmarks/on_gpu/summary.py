"""The outcomes as text, with the figures beside the project's targets for an H100."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.on_gpu.plan import Host
from benchmarks.on_gpu.schedule import Outcome
from kodkod.commands.doctor.findings import Finding
from kodkod.commands.doctor.report import as_table

REHEARSAL = "This is a rehearsal on the CPU, with tiny shapes. Its figures mean nothing."
_FAILURES_SHOWN = 10


@dataclass(frozen=True)
class Goal:
    name: str
    least: float
    measured: float | None


def goals(reports: Mapping[str, Any], host: Host) -> list[Goal]:
    def rates(stage: str, kind: str) -> list[dict[str, Any]]:
        return [cell for cell in (reports.get(stage) or {}).get(kind) or () if cell["tokens_per_second"]]

    def decode(stage: str, batch: int, context: int = host.short) -> float | None:
        cells = (cell for cell in rates(stage, "decode") if (cell["context"], cell["batch"]) == (context, batch))
        return next((cell["tokens_per_second"] for cell in cells), None)

    ours, fp16 = ({c["context"]: c["tokens_per_second"] for c in rates(name, "prefill")} for name in ("exl3", "fp16"))
    prompt = max(fp16, default=0)
    q4, plain = decode("exl3-q4", 1, host.long), decode("exl3", 1, host.long)
    return [
        Goal("Llama-2-7B, EXL2 4.0 bpw, tokens/s", 400, decode("exl2", 1)),
        Goal("Llama-3.1-8B, EXL3 4.0 bpw, tokens/s", 330, decode("exl3", 1)),
        Goal("Batch 8 over batch 1, EXL2", 6, _ratio(decode("exl2", 8), decode("exl2", 1))),
        Goal("Batch 8 over batch 1, EXL3", 6, _ratio(decode("exl3", 8), decode("exl3", 1))),
        Goal("Prefill, EXL3 over FP16", 0.85, _ratio(ours.get(prompt), fp16.get(prompt))),
        Goal("Decode at 16k, Q4 over FP16 cache", 1, _ratio(q4, plain)),
    ]


def summary(outcomes: Sequence[Outcome], host: Host) -> str:
    reports = {outcome.stage.name: outcome.report for outcome in outcomes if outcome.report}
    parts = [[f"{o.status:8}{o.seconds:4.0f} s  {o.stage.name:16} {o.stage.log}" for o in outcomes]]
    for outcome in outcomes:
        if outcome.report and not outcome.stage.name.startswith("compile"):
            parts.append(list(_details(outcome)))
    parts.append(list(_verdicts(goals(reports, host), host)))
    return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"


def _details(outcome: Outcome) -> Iterator[str]:
    name, report = outcome.stage.name, outcome.report
    try:
        if name == "doctor":
            yield as_table([Finding(**check) for check in report["checks"]], complete=outcome.status != "late")
        elif name == "tests":
            selected, passed, skipped, failed = (report[key] for key in ("selected", "passed", "skipped", "failed"))
            yield f"tests: {selected} selected, {passed} passed, {skipped} skipped, {len(failed)} failed"
            yield from (f"  {test}" for test in failed[:_FAILURES_SHOWN])
        else:
            yield from _bench(name, report)
    except (KeyError, TypeError) as error:  # the other stages' figures must not be lost to this
        yield f"{name}: its report has an unexpected form ({error!r}). See results.json."


def _bench(name: str, report: Mapping[str, Any]) -> Iterator[str]:
    yield f"{name}: {report['model']['name']}, on the {' and '.join(report['model']['kernels'])} kernels"
    for cell in report["decode"] or ():
        share = f", {cell['bandwidth_share']:.0%} of the copy bandwidth" if cell["bandwidth_share"] else ""
        yield f"  batch {cell['batch']} after {cell['context']} tokens: {_rate(cell)}{share}"
    for cell in report["prefill"] or ():
        yield f"  prefill of {cell['context']} tokens: {_rate(cell)}"
    if report["sweep"]:
        yield f"  best: {', '.join(f'{key} {value}' for key, value in report['sweep']['best'].items())}"
    yield from (f"  Note: {note}" for note in report["notes"])


def _rate(cell: Mapping[str, Any]) -> str:
    return f"skipped. {cell['skipped']}" if cell["skipped"] else f"{cell['tokens_per_second']:.0f} tokens/s"


def _verdicts(targets: Sequence[Goal], host: Host) -> Iterator[str]:
    yield f"{'Target on an H100':38}{'At least':>9}{'Measured':>10}"
    for goal in targets:
        if goal.measured is None:
            yield f"{goal.name:38}{goal.least:9g}{'-':>10}  not measured"
        else:
            verdict = "" if not host.card else "  met" if goal.measured >= goal.least else "  MISSED"
            yield f"{goal.name:38}{goal.least:9g}{goal.measured:10.2f}{verdict}"
    if not host.card:
        yield REHEARSAL
    else:
        yield f"Measured on {host.card}{'' if 'H100' in host.card else ', which is not an H100'}."


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None
