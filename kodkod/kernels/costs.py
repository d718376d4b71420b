"""What a device's kernels mean for its memory. Plain numbers, so it can describe a card that is not here."""

from collections.abc import Sequence
from dataclasses import dataclass

from kodkod.kernels.tuning import Tuning
from kodkod.kernels.weights import BLOCK_WEIGHTS, MAX_SPLITS, TILE_WEIGHTS


@dataclass(frozen=True)
class Costs:
    """The defaults are those of a GPU."""

    on_gpu: bool = True
    packed: bool = True  # weights stay packed and activations are FP16; otherwise both are FP32
    fused: bool = True  # the Triton tiers, and not the reference
    direct_rows: int = Tuning.direct_rows

    @property
    def item(self) -> int:
        """The bytes of an activation, or of a plain weight."""
        return 2 if self.packed else 4

    def product_bytes(self, in_features: int, widths: Sequence[int], rows: int) -> int:
        """An upper estimate of the temporaries of multiplying up to `rows` rows by quantized matrices."""
        columns, direct, largest = sum(widths), min(rows, self.direct_rows), in_features * max(widths)
        if not self.packed:
            return 0
        if not self.fused:
            return unpacking_bytes(largest) + 4 * rows * (in_features + 3 * max(widths))
        split_sums = 4 * direct * columns * min(MAX_SPLITS, -(-in_features // 256))
        need = split_sums + 8 * direct * len(widths) * in_features
        if rows > direct:
            need = max(need, 2 * min(largest, TILE_WEIGHTS) + 2 * rows * ((1 + len(widths)) * in_features + columns))
        return need


def unpacking_bytes(weights: int) -> int:
    """The temporaries of decoding or repacking a matrix, a block of columns at a time."""
    return 48 * min(weights, BLOCK_WEIGHTS)
