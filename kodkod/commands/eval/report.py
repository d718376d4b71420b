"""An evaluation, in the form that `--json` prints. Programs rely on these names: add fields, and change none."""

from dataclasses import dataclass

from kodkod.system.units import counted, size_text


@dataclass(frozen=True)
class EvalReport:
    perplexity: float
    kl: float | None  # nats. None without a reference, as are the other comparisons
    top1_agreement: float | None
    bpw: float
    head_bpw: float
    file_bytes: int
    kl_median: float | None
    kl_p99: float | None
    reference_perplexity: float | None
    model: str
    reference: str | None
    formats: list[str]
    cache_mode: str
    rows: int
    length: int
    candidates: list[str]  # those that a GPU has chosen over the standard kernels


def render_eval(report: EvalReport) -> str:
    weights = f"{report.bpw:.2f} bits per weight, head {report.head_bpw:.2f}, {size_text(report.file_bytes)}"
    lines = {
        "Model": f"{report.model}: {' + '.join(report.formats)}, {weights}",
        "Cache": report.cache_mode,
        "Text": f"{counted(report.rows, 'row')} of {report.length} tokens",
        "Perplexity": f"{report.perplexity:.6g}",
    }
    if report.candidates:
        lines["Candidates"] = ", ".join(report.candidates)
    if report.reference is not None:
        lines |= {
            "Reference": f"{report.reference}: perplexity {report.reference_perplexity:.6g}",
            "KL divergence": f"{report.kl:.4g} (median {report.kl_median:.3g}, 99th percentile {report.kl_p99:.3g})",
            "Top-1 agreement": f"{report.top1_agreement:.1%}",
        }
    return "\n".join(f"{label:<17}{value}" for label, value in lines.items())
