"""A report as text for a terminal."""

from collections.abc import Iterable, Sequence

from kodkod.commands.bench.report import (
    Baseline,
    BenchReport,
    ContestResult,
    Decode,
    PrefillTiming,
    ProductTiming,
    Sweep,
)
from kodkod.system.units import counted, size_text


class _Causes:
    """Numbers the causes of skipped cells, which are listed under the tables."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def cell(self, figure: float | None, layout: str, cause: str | None = None, scale: float = 1.0) -> str:
        if cause is not None:
            return f"skipped [{self.numbers.setdefault(cause, len(self.numbers) + 1)}]"
        return "-" if figure is None else format(figure * scale, layout)


def render_bench(report: BenchReport) -> str:
    causes = _Causes()
    parts = [_heading(report)]
    if report.decode:
        parts.append(_decode(report.decode, causes))
    if report.prefill:
        parts.append(_prefill(report.prefill, causes))
    if report.baseline:
        parts.append(_baseline(report.baseline, causes))
    if report.products:
        parts.append(_products(report.products, causes))
    if report.choices:
        parts.append(_choices(report.choices, causes))
    if report.sweep:
        parts.append(_sweep(report.sweep, causes))
    parts.append([*(f"[{number}] {cause}" for cause, number in causes.numbers.items()), *report.notes])
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _heading(report: BenchReport) -> list[str]:
    model, machine, memory = report.model, report.machine, report.memory
    if machine is None:
        return [f"Model      {model.name} at {model.url}", f"Versions   kodkod {report.kodkod}, as the client"]
    versions = {"Python": machine.python, "torch": machine.torch, "Triton": machine.triton, "CUDA": machine.cuda}
    settings = ", ".join(f"{name}={_value(value)}" for name, value in (model.tuning or {}).items())
    lines = [
        f"Model      {model.name}: {model.format}, {model.bits:.2f} bits per weight, {model.cache_mode} cache",
        f"Devices    {', '.join(machine.devices)}",
        f"Versions   kodkod {report.kodkod}, {', '.join(f'{name} {text}' for name, text in versions.items() if text)}",
        f"Kernels    {' and '.join(model.kernels or ())} ({settings})",
    ]
    if machine.copy_bytes_per_second:
        lines.append(
            f"Bandwidth  {machine.copy_bytes_per_second / 1e9:.1f} billion bytes/s, read and written by a copy"
        )
    if machine.flops:
        lines.append(f"Tensors    {machine.flops / 1e12:.1f} TFLOP/s, by an FP16 product of cuBLAS's")
    if memory:
        peak, weights, cache = map(size_text, (memory.peak_bytes, memory.weight_bytes, memory.cache_bytes))
        lines.append(f"Memory     {peak} at the peak, with {weights} of weights and {cache} of cache")
    return lines


def _decode(cells: Sequence[Decode], causes: _Causes) -> list[str]:
    rows = [
        (
            str(cell.context),
            str(cell.batch),
            causes.cell(cell.tokens_per_second, ".1f", cell.skipped),
            causes.cell(cell.tokens_per_second, ".1f", scale=1 / cell.batch),
            causes.cell(cell.bandwidth_share, ".0%"),
        )
        for cell in cells
    ]
    return _table("Decode", ("context", "batch", "tokens/s", "each", "bandwidth"), rows)


def _prefill(cells: Sequence[PrefillTiming], causes: _Causes) -> list[str]:
    rows = [
        (
            str(cell.context),
            causes.cell(cell.tokens_per_second, ".0f", cell.skipped),
            causes.cell(cell.first_token_seconds, ".1f", scale=1e3),
        )
        for cell in cells
    ]
    return _table("Prefill", ("context", "tokens/s", "first token, ms"), rows)


def _baseline(cell: Baseline, causes: _Causes) -> list[str]:
    rates = causes.cell(cell.tokens_per_second, ".0f"), causes.cell(cell.fp16_tokens_per_second, ".0f", cell.skipped)
    row = str(cell.context), *rates, causes.cell(cell.ratio, ".2f")
    title = f"Prefill beside FP16 through cuBLAS, on {counted(cell.layers, 'layer')}"
    return _table(title, ("context", "tokens/s", "in FP16", "ratio"), [row])


def _choices(contests: Sequence[ContestResult], causes: _Causes) -> list[str]:
    lines = ["Choices, with each candidate's time in microseconds"]
    for contest in contests:
        times = (f"{each.name} {causes.cell(each.seconds, '.1f', each.skipped, 1e6)}" for each in contest.candidates)
        outcome = f"{contest.winner} ({', '.join(times) or 'not timed'})"
        lines.append(f"  {contest.device}, {contest.operation}, {contest.shape}: {outcome}")
    return lines


def _products(cells: Sequence[ProductTiming], causes: _Causes) -> list[str]:
    lines: dict[tuple[str, str, str], dict[str, ProductTiming]] = {}
    for cell in cells:
        key = (cell.matrix, f"{cell.in_features} x {cell.out_features}", str(cell.rows))
        lines.setdefault(key, {})[cell.kernel] = cell
    rows = [
        (
            *key,
            *(causes.cell(cell.seconds, ".1f", cell.skipped, 1e6) for cell in line.values()),
            causes.cell(line["kodkod"].bandwidth_share, ".0%"),
            causes.cell(line["kodkod"].tensor_share, ".0%"),
        )
        for key, line in lines.items()
    ]
    kernels = dict.fromkeys(cell.kernel for cell in cells)
    title = "Matrix products, in microseconds, and kodkod's share of the memory's and the tensor cores' rates"
    return _table(title, ("matrix", "in x out", "rows", *kernels, "memory", "tensors"), rows)


def _sweep(sweep: Sweep, causes: _Causes) -> list[str]:
    rows = [
        (
            trial.setting,
            _value(trial.value),
            causes.cell(trial.relative_time, ".3f", trial.skipped),
            f"{sweep.noise[trial.setting]:.1%}",
            "yes" if sweep.best[trial.setting] == trial.value else "",
        )
        for trial in sweep.trials
    ]
    title = f"Launch settings, on {counted(sweep.layers, 'layer')}"
    lines = _table(title, ("setting", "value", "relative time", "noise", "chosen"), rows)
    return [*lines, f"Saved to {sweep.saved_to}"] if sweep.saved_to else lines


def _value(value: int) -> str:
    return str(value).lower()


def _table(title: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = [head, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [title, *("".join(map(str.rjust, line, (width + 2 for width in widths))).rstrip() for line in lines)]
