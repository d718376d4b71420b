"""The outcomes as text, with the figures beside the project's targets for an H100."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.on_gpu.plan import Host
from benchmarks.on_gpu.schedule import Outcome
from kodkod.commands.doctor.findings import Finding
from kodkod.commands.doctor.report import as_table
from kodkod.kernels.choice.results import NAMES, STANDARD
from kodkod.system.units import counted

REHEARSAL = "This is a rehearsal on the CPU, with tiny shapes. Its figures mean nothing."
_FAILURES_SHOWN = 10


@dataclass(frozen=True)
class Goal:
    name: str
    least: float
    measured: float | None


def goals(reports: Mapping[str, Any], host: Host) -> list[Goal]:
    def decode(stage: str, batch: int, context: int = host.short) -> float | None:
        cells = (reports.get(stage) or {}).get("decode") or ()
        return next((c["tokens_per_second"] for c in cells if (c["context"], c["batch"]) == (context, batch)), None)

    def prefill(stage: str) -> float | None:
        return ((reports.get(stage) or {}).get("baseline") or {}).get("ratio")

    q4, plain = decode("exl3-q4", 1, host.long), decode("exl3", 1, host.long)
    return [
        Goal("Llama-2-7B, EXL2 4.0 bpw, tokens/s", 500, decode("exl2", 1)),
        Goal("Llama-3.1-8B, EXL3 4.0 bpw, tokens/s", 420, decode("exl3", 1)),
        Goal("Qwen3.5-27B, EXL3 4.0 bpw, tokens/s", 140, decode("27b", 1)),
        Goal("Batch 8 over batch 1, EXL2", 6.5, _ratio(decode("exl2", 8), decode("exl2", 1))),
        Goal("Batch 8 over batch 1, EXL3", 6.5, _ratio(decode("exl3", 8), decode("exl3", 1))),
        Goal("Prefill, EXL2 over FP16", 0.9, prefill("exl2")),
        Goal("Prefill, EXL3 over FP16", 0.9, prefill("exl3")),
        Goal("Decode at 16k, Q4 over FP16 cache", 1, _ratio(q4, plain)),
        Goal("27B at 32k, plain over 7 drafts' time", 1 / 1.25, _ratio(1, (reports.get("verify") or {}).get("ratio"))),
    ]


def candidate_times(reports: Mapping[str, Any]) -> dict[str, list[float]]:
    """Each candidate's time over the standard way's, in every contest that timed both with the card to itself."""
    ratios: dict[str, list[float]] = {name: [] for name in NAMES}
    for stage, report in reports.items():
        for contest in () if stage.startswith("compile") else (report or {}).get("choices") or ():
            times = {each["name"]: each["seconds"] for each in contest["candidates"] if each["seconds"]}
            if standard := times.pop(STANDARD, None):
                for name, seconds in times.items():
                    ratios.setdefault(name, []).append(seconds / standard)
    return ratios


def summary(outcomes: Sequence[Outcome], host: Host) -> str:
    reports = {outcome.stage.name: outcome.report for outcome in outcomes if outcome.report}
    parts = [[f"{o.status:8}{o.seconds:4.0f} s  {o.stage.name:16} {o.stage.log}" for o in outcomes]]
    for outcome in outcomes:
        if outcome.report and not outcome.stage.name.startswith("compile"):
            parts.append(list(_details(outcome)))
    parts.append(list(_candidates(candidate_times(reports))))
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
        elif name == "verify":
            plain, drafted = (1e3 * report[key] for key in ("plain_seconds", "verify_seconds"))
            yield f"verify: a step takes {plain:.2f} ms, and {drafted:.2f} with {report['drafted']} drafted tokens"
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
    if baseline := report["baseline"]:
        ratio = f"skipped. {baseline['skipped']}" if baseline["skipped"] else f"{baseline['ratio']:.2f}"
        yield f"  prefill over FP16 through cuBLAS, on {counted(baseline['layers'], 'layer')}: {ratio}"
    for cell in report["products"] or ():
        if cell["kernel"] == "kodkod" and cell["tensor_share"]:
            shares = f"{cell['bandwidth_share']:.0%} of the memory's rate, {cell['tensor_share']:.0%} of the tensors'"
            yield f"  {cell['matrix']} at {counted(cell['rows'], 'row')}: {1e6 * cell['seconds']:.1f} us, {shares}"
    for contest in report["choices"] or ():
        times = "; ".join(f"{each['name']} {_time(each)}" for each in contest["candidates"])
        yield f"  {contest['operation']}, {contest['shape']}: {contest['winner']} ({times or 'not timed'})"
    if report["sweep"]:
        yield f"  best: {', '.join(f'{key} {value}' for key, value in report['sweep']['best'].items())}"
    yield from (f"  Note: {note}" for note in report["notes"])


def _rate(cell: Mapping[str, Any]) -> str:
    return f"skipped. {cell['skipped']}" if cell["skipped"] else f"{cell['tokens_per_second']:.0f} tokens/s"


def _time(candidate: Mapping[str, Any]) -> str:
    return f"is out: {candidate['skipped']}" if candidate["skipped"] else f"{1e6 * candidate['seconds']:.1f} us"


def _candidates(ratios: Mapping[str, Sequence[float]]) -> Iterator[str]:
    yield f"{'Time over the standard way':38}{'Contests':>9}{'Least':>10}{'Most':>10}"
    for name, own in ratios.items():
        yield f"{name:38}{len(own):9}" + (f"{min(own):10.2f}{max(own):10.2f}" if own else "  not timed")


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
