"""The three launches, over memory that never moves, so that a graph can hold them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kodkod.kernels.gpu.runtime.launch import launch
from kodkod.kernels.gpu.sampling.cut import bracket_cuts
from kodkod.kernels.gpu.sampling.draw import draw_tokens
from kodkod.kernels.gpu.sampling.scores import adjust_scores
from kodkod.kernels.gpu.sampling.table import Row, pack, table_words
from kodkod.kernels.gpu.sampling.workspace import MOST_TOKENS, TILE, Workspace
from kodkod.system.units import ceil_div

_WARPS = 8


class SamplingLaunches:
    """Samples up to `rows` rows of `known` logits. The results are valid until the next run."""

    def __init__(self, rows: int, known: int, counts: Tensor) -> None:
        """`counts`, int32 [any rows, at least known], is what `Row.counts` points into."""
        assert known <= MOST_TOKENS
        self._known, self._counts, device = known, counts, counts.device
        self._table = torch.zeros(table_words(rows, known), dtype=torch.int32, device=device)
        self._work = Workspace.new(rows, known, device)
        self.tokens = torch.zeros(rows, dtype=torch.int32, device=device)
        self.sums = torch.zeros(rows, dtype=torch.float32, device=device)  # of each row's logits

    def stage(self, rows: Sequence[Row], padded: int) -> None:
        """Uploads the parameters for logits of `padded` rows, in one copy."""
        words = torch.frombuffer(pack(rows, padded, self._known), dtype=torch.int32)
        self._table[: len(words)].copy_(words.pin_memory() if self._table.is_cuda else words, non_blocking=True)

    def run(self, logits: Tensor) -> None:
        """Samples from float32 `logits` [padded, at least known], which stay as they are."""
        assert logits.dtype == torch.float32 and logits.stride(1) == 1 and len(logits) <= len(self.tokens)
        grid, shared = (ceil_div(self._known, TILE.value), len(logits)), (self._table, self._work)
        sizes = self._known, logits.stride(0), self._counts.stride(0)
        launch(adjust_scores, grid, logits, self._counts, *shared, *sizes, num_warps=_WARPS)
        launch(bracket_cuts, grid, *shared, num_warps=_WARPS)
        launch(draw_tokens, grid, *shared, self.tokens, self.sums, num_warps=_WARPS)
