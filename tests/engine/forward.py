"""Runs one sequence through a loaded model without the scheduler."""

import torch
from torch.utils._pytree import tree_map_only

from kodkod.engine.batch import Batch
from kodkod.engine.loading.loader import load_model
from kodkod.kernels.ops.attention import PagedStep, Prefill
from kodkod.protocol.types import PAGE_SIZE, LoadOptions


def load(folder, **options):
    return load_model(LoadOptions(folder, **{"devices": ("cpu",), "kernels": "reference"} | options))


def make_batch(model, tokens, start, logit_rows=None):
    """`tokens` at positions from `start`, on the cache's pages in reverse, so that the last page is in use."""
    assert not model.info.pools.window, "only the scheduler hands out window pages"
    count, end = len(tokens), start + len(tokens)
    table = torch.arange(model.info.cache_size // PAGE_SIZE, 0, -1, dtype=torch.int32)
    positions = torch.arange(start, end, dtype=torch.int32)
    paged = PagedStep(
        positions=positions,
        slots=table[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE,
        tables=table[None],
        lengths=torch.tensor([end], dtype=torch.int32),
        decodes=int(count == 1),
        prefills=() if count == 1 else (Prefill(count, end),),
        states=(torch.tensor([min(start, 1)], dtype=torch.int32), torch.ones(1, dtype=torch.int32)),
    )
    rows = list(range(count)) if logit_rows is None else logit_rows
    return Batch(torch.tensor(tokens, dtype=torch.int32), paged, torch.tensor(rows, dtype=torch.int32))


def step(model, tokens, start=0, logit_rows=None):
    batch, hidden = make_batch(model, tokens, start, logit_rows), None
    for segment in model.segments:
        moved = tree_map_only(torch.Tensor, lambda x, to=segment.device: x.to(to), vars(batch.paged))
        own = Batch(batch.tokens.to(segment.device), PagedStep(**moved), batch.logit_rows.to(segment.device))
        hidden = segment(None if hidden is None else hidden.to(segment.device), own)
    return hidden


def logits(model, tokens, chunk=37, decodes=4):
    """Logits [len(tokens), vocab], by prefill in chunks and then a token at a time."""
    prefilled = len(tokens) - decodes
    starts = [*range(0, prefilled, chunk), *range(prefilled, len(tokens))]
    ends = [*starts[1:], len(tokens)]
    return torch.cat([step(model, tokens[start:end], start) for start, end in zip(starts, ends, strict=True)])


def greedy(model, prompt, count):
    """The next tokens, and the least by which one of them led."""
    tokens, margins = list(prompt), []
    for index in range(count):
        start = len(tokens) - 1 if index else 0
        best = step(model, tokens[start:], start)[-1].topk(2)
        tokens.append(int(best.indices[0]))
        margins.append(float(best.values[0] - best.values[1]))
    return tokens[len(prompt) :], min(margins)
