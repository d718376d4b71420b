"""The projection to logits, divided for drafting into likely and rare tokens.

A BPE tokenizer numbers its tokens in the order of their merges, so the first ids are the likeliest. Their part of the
matrix is loaded again as a projection of its own. Packed weights cannot be read a token at a time, so the rare tokens
are kept as int8 rows in system memory, from which a sequence fetches those in its context.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.cut import Cut
from kodkod.engine.formats.projection import load_projection
from kodkod.engine.formats.registry import find_linear, has_linear
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.projection import Projection
from kodkod.kernels.ops.weights import HADAMARD_BLOCK, column_blocks
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.models.specs import Architecture
from kodkod.system.units import round_up

OWN_TOKENS = 256
"""The rare tokens that a sequence's draft vocabulary has."""

_LIKELY_SHARE = 5  # one id in so many


class RareRows(NamedTuple):
    """The rows of the tokens after the likely ones, in system memory."""

    codes: Tensor  # int8 [tokens, hidden]
    scales: Tensor  # float32 [tokens, 1]


@dataclass(frozen=True)
class DraftVocabulary:
    likely: int  # the ids below this
    projection: Projection  # to their logits
    rare_rows: Callable[[], RareRows]  # reads them on its first call


class StoredVocabulary:
    def __init__(self, checkpoint: Checkpoint, architecture: Architecture) -> None:
        hidden, size = architecture.hidden_size, architecture.vocab_size
        name = architecture.head.name if has_linear(checkpoint, architecture.head.name) else architecture.embedding
        self.whole = find_linear(checkpoint, name, hidden, size)
        self._rare = range(min(round_up(size // _LIKELY_SHARE, HADAMARD_BLOCK), size), size)
        self.likely = self.whole.cut(Cut(range(hidden), range(self._rare.start)))
        self.host_bytes = len(self._rare) * (hidden + 4)

    def load(self, kernels: Kernels) -> DraftVocabulary:
        rare_rows = cache(partial(self._read_rare, kernels))
        return DraftVocabulary(self._rare.start, load_projection([self.likely], kernels), rare_rows)

    def _read_rare(self, kernels: Kernels) -> RareRows:
        hidden, count = self.whole.layer.in_features, len(self._rare)
        rare = RareRows(torch.empty(count, hidden, dtype=torch.int8), torch.empty(count, 1))
        for block in column_blocks(hidden, count):
            part = self.whole.cut(Cut(range(hidden), self._rare[block]))
            rows = dequantize(part.read(kernels.device)) if part.format.quantized else part.read_dense(kernels)[0]
            scales = rows.abs().amax(dim=1, keepdim=True).float().clamp_(min=1e-20) / 127
            rare.codes[block], rare.scales[block] = (rows / scales).round_().to(torch.int8).cpu(), scales.cpu()
        return rare
