"""The tokens that a conversion is calibrated on: the user's text, or text that the model writes itself."""

import hashlib
import itertools
import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from kodkod.errors import KodkodError
from kodkod.quantize.forward.attention import Positions
from kodkod.quantize.forward.block import PlainBlock, PlainHead, draw
from kodkod.quantize.forward.past import Past
from kodkod.quantize.source import SourceModel
from kodkod.system.progress import Progress
from kodkod.system.units import ceil_div
from kodkod.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_SAMPLED_LENGTH = 256  # every token of a row costs a reading of the whole model
_TEXT_LENGTH = 512
_FEWEST_TOKENS = 32
_WIDE_TOKEN = 8  # characters


class Calibration(Protocol):
    name: str  # for config.json and messages
    identity: str  # a stopped conversion resumes only with the same

    def rows(self, device: torch.device, scratch: Path, progress: Progress) -> Tensor:
        """The calibration tokens, as int64 [rows, length]."""


def tokens_wanted(source: SourceModel) -> int:
    """How many tokens it takes to estimate the covariance of the widest input, or an expert's from its share."""
    widths = [matrix.in_features for matrix in source.matrices]
    for block in source.architecture.blocks:
        if (mlp := block.mlp).experts:
            widths.append(mlp.experts[0].down.in_features * len(mlp.experts) // mlp.active)
    return min(max(10 * max(widths), 4096), 65536)


class UserText:
    """Calibration rows taken from all over the user's text."""

    def __init__(self, source: SourceModel, tokenizer: Tokenizer, name: str, text: str) -> None:
        self.name, self.identity = name, hashlib.sha256(text.encode()).hexdigest()
        wanted, model = tokens_wanted(source), source.architecture
        count, span = ceil_div(wanted, _TEXT_LENGTH), _TEXT_LENGTH * _WIDE_TOKEN
        if len(text) > count * span:
            text = "\n\n".join(text[index * len(text) // count :][:span] for index in range(count))
        ids = [token for token in tokenizer.encode(text, add_bos=False) if token < model.vocab_size]
        if len(ids) < _FEWEST_TOKENS:
            raise KodkodError(
                f"The calibration text {name} has only {len(ids)} tokens, and this model wants about {wanted:,}. "
                "Give a longer text, or leave out -c to let the model write its own."
            )
        if len(ids) < wanted // 2:
            logger.warning(
                f"The calibration text {name} has {len(ids):,} tokens, and this model wants about {wanted:,}. "
                "A longer text, or leaving out -c, will probably give a better result."
            )
        start = tokenizer.encode("")  # a BOS token, if that is the tokenizer's habit
        length = min(min(_TEXT_LENGTH, model.positions) - len(start), len(ids))
        count = ceil_div(min(wanted, len(ids)), length + len(start))
        firsts = torch.linspace(0, len(ids) - length, count).long().tolist()
        self._rows = torch.tensor([start + ids[first : first + length] for first in firsts])

    def rows(self, device: torch.device, scratch: Path, progress: Progress) -> Tensor:
        return self._rows


@dataclass(frozen=True)
class SampledText:
    """Calibration rows that the model samples. Each continues one of `openings`, and the next one after an EOS."""

    source: SourceModel
    tokenizer: Tokenizer
    openings: Sequence[Sequence[int]]
    name = identity = "sampled by the model"

    def rows(self, device: torch.device, scratch: Path, progress: Progress) -> Tensor:
        model = self.source.architecture
        length = min(_SAMPLED_LENGTH, model.positions)
        tokens = torch.empty(ceil_div(tokens_wanted(self.source), length), length, dtype=torch.int64)
        head = PlainHead(self.source, device)
        generator, openings = torch.Generator().manual_seed(0), itertools.cycle(self.openings)
        queues = [deque(next(openings)) for _ in tokens]
        for step in range(length):
            progress(step, length)
            tokens[:, step] = torch.tensor([queue.popleft() for queue in queues])
            x = self.source.embed(tokens[:, step : step + 1]).to(device)
            for index, spec in enumerate(model.blocks):
                block = PlainBlock.read(self.source, spec, device)
                x = block(x, Positions(length, step), Past(scratch / f"past-{index}")).result
            drawn = draw(head.logits(x[:, 0]).softmax(-1)[:, : self.tokenizer.size], generator)
            for queue, token in zip(queues, drawn.tolist(), strict=True):
                if not queue:
                    queue.extend([token, *next(openings)] if token in self.tokenizer.eos_ids else [token])
        progress(length, length)
        return tokens
