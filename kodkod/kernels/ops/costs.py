"""The memory costs of a device's kernels. They are plain numbers, so they can describe a card that is not here."""

from collections.abc import Sequence
from dataclasses import dataclass

from kodkod.kernels.ops.alike import ALIKE_ROWS
from kodkod.kernels.ops.tuning import Tuning
from kodkod.kernels.ops.weights import BLOCK_WEIGHTS, MAX_SPLITS, TILE_WEIGHTS
from kodkod.system.units import ceil_div

SPLIT_HEADS = 32
"""The most KV heads, over all the sequences of a decode step, whose contexts the CPU kernels share out to threads."""

MAX_KV_SPLITS = 64
"""The most parts into which a GPU cuts a decode row's context."""

CAPPED_ROWS = 64
"""Queries of a prefill whose scores are held at once, in a layer that caps them."""

BATCH_ROWS = 128
"""The most rows that are multiplied with FP16 sums straight from packed weights. More take decoded tiles."""

STREAMED_ROWS = 128
"""From this many tokens in a step, an offloaded layer's products run on a GPU. Sending a 4-bit weight at 8 GB/s takes
as long as eight cores need to multiply it by about 60 rows, and the activations have to travel too."""


@dataclass(frozen=True)
class Costs:
    """The facts about a device's backend that planning needs. The defaults are those of a GPU."""

    on_gpu: bool = True
    packed: bool = True  # otherwise weights are FP32
    fused: bool = True  # not the reference
    direct_rows: int = Tuning.direct_rows
    on_cpu_backend: bool = False

    @property
    def item(self) -> int:
        """The bytes of an activation, or of an adapter's weight."""
        return 2 if self.packed and not self.on_cpu_backend else 4

    def plain_item(self, stored: int) -> int:
        """The bytes of an unquantized weight that takes `stored` in its file."""
        return stored if self.on_cpu_backend else self.item

    def product_bytes(self, in_features: int, widths: Sequence[int], rows: int) -> int:
        """An upper estimate of the temporaries of multiplying up to `rows` rows by quantized matrices."""
        columns, direct, largest = sum(widths), min(rows, self.direct_rows), in_features * max(widths)
        if not self.packed:
            return 0
        if self.on_cpu_backend:
            return 4 * rows * len(widths) * in_features
        if not self.fused:
            return unpacking_bytes(largest) + 4 * rows * (in_features + 3 * max(widths))
        split_sums = 4 * direct * columns * min(MAX_SPLITS, ceil_div(in_features, 256))
        need = split_sums + 8 * direct * len(widths) * in_features + self._spare_bytes(in_features + columns, rows)
        if rows > direct:
            # Tiles take one scaled copy of the inputs at a time, and a batch one for each matrix.
            tiles = 2 * min(largest, TILE_WEIGHTS) + 2 * rows * ((1 + len(widths)) * in_features + columns + 2)
            batch = 2 * min(rows, BATCH_ROWS) * (2 * len(widths) * (in_features + 1) + columns)
            need = max(need, tiles, batch)
        return need

    def dense_bytes(self, in_features: int, widths: Sequence[int], rows: int) -> int:
        """The temporaries of multiplying by unquantized matrices: spare rows, or scaled inputs for FP16 sums."""
        scales = self.on_gpu and self.fused and rows > BATCH_ROWS and fits_tiles(in_features, sum(widths))
        return rows * (2 * in_features + 4) if scales else self._spare_bytes(in_features + sum(widths), rows)

    def _spare_bytes(self, width: int, rows: int) -> int:
        """The rows that `reference.padded` adds."""
        return 2 * width * max(ALIKE_ROWS - rows, 0) if self.on_gpu else 0


def fits_tiles(depth: int, columns: int) -> bool:
    """Whether an unquantized matrix is offered FP16 sums. Scaling the rows would outweigh a smaller one's gain."""
    return min(depth, columns) >= 512 and depth % 16 == columns % 16 == 0


def unpacking_bytes(weights: int) -> int:
    """The temporaries of decoding or repacking a matrix, a block of columns at a time."""
    return 48 * min(weights, BLOCK_WEIGHTS)
