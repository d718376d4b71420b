"""Several runs of a matrix's outputs as one matrix, for a rank's share of fused queries, keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kodkod.engine import formats
from kodkod.engine.formats import StoredLinear
from kodkod.engine.formats.cut import Cut, Scattered, listed
from kodkod.engine.formats.stored import StoredQuantized, round_up
from kodkod.kernels.ops.projection import Product, Projection, Ready
from kodkod.kernels.ops.weights import HADAMARD_BLOCK, TrellisWeights


@dataclass(frozen=True, eq=False)
class Picked:
    """A projection with only some of its first matrix's outputs."""

    whole: Projection
    columns: Tensor  # int64

    def start(self, x: Tensor) -> Product:
        first, *others = self.whole.start(x).values()
        return Ready((first.index_select(1, self.columns), *others))


def cut_runs(linear: StoredLinear, runs: Sequence[range]) -> tuple[StoredLinear, list[range]]:
    """EXL3 is read in whole Hadamard blocks. If the runs do not fill theirs, the second result says where they lie
    among the outputs, for `Picked`. Otherwise it is empty."""
    inputs = range(linear.layer.in_features)
    cut = Cut(inputs, Scattered(sum(map(len, runs)), lambda: torch.cat([listed(run) for run in runs])))
    if not (isinstance(linear, StoredQuantized) and linear.format == "EXL3"):
        return formats.cut_linear(linear, cut), []
    parts, places, width = list[StoredQuantized](), [], 0
    for run in runs:
        part = formats.cut_linear(linear, Cut(inputs, run))
        assert isinstance(part, StoredQuantized)
        parts.append(part)
        places.append(range(width + part.margins[1], width + part.shape[1]))
        width = round_up(places[-1].stop, HADAMARD_BLOCK)

    def read(device: torch.device) -> TrellisWeights:
        return _side_by_side([w for part in parts if isinstance(w := part.read(device), TrellisWeights)])

    size = sum(part.packed_bytes for part in parts) - 2 * (len(parts) - 1) * round_up(len(inputs), HADAMARD_BLOCK)
    joined = StoredQuantized("EXL3", replace(linear.layer, cut=cut), size, read)
    return joined, places if places[-1].stop != len(cut.outputs) else []


def _side_by_side(parts: list[TrellisWeights]) -> TrellisWeights:
    width = sum(part.columns for part in parts[:-1]) + parts[-1].out_features
    biases = [torch.nn.functional.pad(p.bias, (0, p.columns - p.out_features)) for p in parts if p.bias is not None]
    return replace(
        parts[0],
        tiles=torch.cat([part.tiles for part in parts], 1),
        output_scales=torch.cat([part.output_scales for part in parts]),
        bias=torch.cat(biases)[:width] if biases else None,
        out_features=width,
    )
