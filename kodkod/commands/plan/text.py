"""A plan for people: a bar for each device."""

from itertools import accumulate

from kodkod.commands.plan.report import DeviceReport, PlanReport
from kodkod.engine.planning.advice import too_short
from kodkod.protocol.types import PAGE_SIZE
from kodkod.system.units import counted, size_text
from kodkod.terminal import as_text

# Each has a sign of its own, so that the bars can be read without colour.
_KINDS = (("weights", "#", 34), ("cache", "=", 32), ("scratch", "+", 33), ("graphs", "%", 35), ("reserve", ":", 90))
_SOURCES = {"model": "a draft model", "mtp": "the MTP head", "ngram": "lookup"}
_FREE = "."
_WIDEST = 80


def render_plan(report: PlanReport, columns: int, *, colour: bool) -> str:
    tokens = f" of {report.cache_size:,}" if report.cache_size >= report.max_seq_len + PAGE_SIZE else ""
    parallel = ", tensor parallel" if report.tensor_parallel else ""
    drafts = f"drafts from {' and '.join(_SOURCES[name] for name in report.drafts)}" if report.drafts else "no drafts"
    lines = [
        f"{as_text(report.model)}: {report.family}, {' + '.join(report.formats)} at {report.bpw:.2f} bits per weight",
        f"Context {report.max_seq_len:,}, {report.cache_mode} cache{tokens}{parallel}",
        f"Up to {counted(report.max_batch_size, 'sequence')} at once, chunks of {report.chunk_size:,}, {drafts}",
    ]
    scale = max(max(device.size_bytes, sum(_sizes(device)), 1) for device in report.devices)
    for device in report.devices:
        legend = (
            f"{_paint(sign, code, colour)} {kind} {size_text(size)}"
            for (kind, sign, code), size in zip(_KINDS, _sizes(device), strict=True)
        )
        bar = _bar(device, scale / max(min(columns - 6, _WIDEST), 20), colour)
        lines += ["", _heading(device, report.tensor_parallel), f"  {bar}", f"  {'  '.join(legend)}"]
    held = {"the embedding table, {}": report.host_bytes, "the cache's second tier, up to {}": report.tier_bytes}
    if any(held.values()):
        lines += ["", f"In system memory: {'; '.join(text.format(size_text(n)) for text, n in held.items() if n)}."]
    contexts = ", ".join(f"{mode} {f'{size:,}' if size else 'none'}" for mode, size in report.largest_context.items())
    lines += ["", f"Largest context: {contexts}. The model was made for {report.model_seq_len:,}.", ""]
    if not report.fits:
        lines.append(f"{_paint('It does not fit.', 31, colour)} Any one of these would make it fit:")
    elif report.changes:
        lines.append(_paint(too_short(report.max_seq_len, report.model_seq_len), 33, colour))
    else:
        lines.append(_paint("It fits.", 32, colour))
    lines += [f"  - {as_text(change.text)}" for change in report.changes]
    return "\n".join([*lines, *map(as_text, report.notes)])


def _sizes(device: DeviceReport) -> tuple[int, ...]:
    return device.weight_bytes, device.cache_bytes, device.scratch_bytes, device.graph_bytes, device.reserve_bytes


def _heading(device: DeviceReport, shared: bool) -> str:
    held = (f"{device.share:.0%} of " if shared else "") + counted(device.layers, "layer")
    left = f"{size_text(abs(device.free_bytes))} {'free' if device.free_bytes >= 0 else 'too much'}"
    return f"{device.name}, {size_text(device.size_bytes)}: {held if device.weight_bytes else 'not used'}, {left}"


def _bar(device: DeviceReport, cell: float, colour: bool) -> str:
    """A device's bar. Its bracket closes where the device ends, so what does not fit lies outside it."""
    cells: list[str] = []
    for (_, sign, code), size, end in zip(_KINDS, _sizes(device), accumulate(_sizes(device)), strict=True):
        cells += [_paint(sign, code, colour)] * max(round(end / cell) - len(cells), 1 if size else 0)
    inside = round(device.size_bytes / cell)
    inside = max(inside, len(cells)) if device.free_bytes >= 0 else min(inside, len(cells) - 1)
    return f"[{''.join(cells[:inside])}{_FREE * (inside - len(cells))}]{''.join(cells[inside:])}"


def _paint(text: str, code: int, colour: bool) -> str:
    return f"\x1b[{code}m{text}\x1b[0m" if colour else text
