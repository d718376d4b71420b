"""Draws KL divergence against size, from the bitrate table in docs/guide/quality.md.

python -m benchmarks.quality_plot
"""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_PAGE = Path(__file__).parents[1] / "docs/guide/quality.md"


def _rows(page: str) -> list[dict[str, str]]:
    table = page[page.index("| Format |") :].split("\n\n")[0]
    header, _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    rows, figure = _rows(_PAGE.read_text(encoding="utf-8")), Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(row["Format"] for row in rows):
        points = {
            row["Bitrate"]: (float(row["Matrices (MB)"]), float(row["KL"])) for row in rows if row["Format"] == name
        }
        (line,) = axes.plot(*zip(*points.values(), strict=True), marker="o", label=name)
        offset = (-24, -11) if name == "EXL3" else (5, 3)  # its points lie on EXL2's
        for bits, point in points.items():
            axes.annotate(bits, point, xytext=offset, textcoords="offset points", color=line.get_color())
    axes.set(xlabel="The blocks' matrices (MB)", ylabel="KL divergence (nats)", yscale="log")
    axes.set_title("SmolLM2-135M-Instruct, with each point's bitrate")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kodkod"}):  # small, and the same every time
        figure.savefig(_PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
