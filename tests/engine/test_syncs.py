"""A step waits for its device once at most, and the first step launches nothing that start-up has not.

Without a GPU, torch's meta device stands in for one. Its tensors have no values, so whatever would read one raises.
"""

import itertools
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kodkod.engine.core import Engine
from kodkod.engine.devices.copies import HostCopy
from kodkod.engine.draft.head import DraftHead
from kodkod.engine.layers.model import Transformer
from kodkod.engine.sampling import filters
from kodkod.engine.sampling.sampler import Sampler
from kodkod.engine.sampling.warmup import warm_up_sampler
from kodkod.protocol.types import Drafting, Failed, LoadOptions, ModelInfo, Request, Sampling
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.scripted import GREEDY, Reply, drain
from tests.kernels.device import WIDE, marked

BATCH_SLOTS, VOCAB_SIZE = 4, tiny.VOCAB_SIZE + 16
SETTINGS = [
    GREEDY,
    Sampling(),
    Sampling(temperature=0.7, top_k=40),
    Sampling(top_p=0.9),
    Sampling(min_p=0.05, logit_bias=((7, 2.0),)),
    Sampling(temperature=0.0, repetition_penalty=1.2),
    Sampling(0.8, 20, 0.9, 0.05, repetition_penalty=1.1, presence_penalty=0.5, frequency_penalty=0.5),
    Sampling(0.7, repetition_penalty=1.1, penalty_range=4, penalty_decay=4, temperature_last=True, banned_tokens=(9,)),
    Sampling(dry_multiplier=0.8, dry_sequence_breakers=("\n",), xtc_probability=0.7, allowed_tokens=(1, 40)),
    Sampling(top_n_sigma=1.0, smoothing_factor=0.3, max_temp=2.0, top_a=0.2, tfs=0.9, typical=0.9, skew=0.5),
    Sampling(mirostat=True, adaptive_target=0.4),
]


class FlatSegment:
    capturable = on_cpu_backend = False
    blocks, head, mtp = (), None, None

    def __init__(self, device):
        self.device = torch.device(device)

    def __call__(self, hidden, batch):
        return torch.zeros(len(batch.logit_rows), VOCAB_SIZE, device=self.device)

    def abridged(self):
        return self


class FlatHead(DraftHead):
    depths = (2,)

    def cost(self, depth):
        return 0.0

    def guess(self, step, depth):
        return step.tokens.index_select(0, step.last_rows).unsqueeze(1).repeat(1, depth)


def start(device, overlap=True, drafts=False):
    model = Transformer(ModelInfo(256, 1024, VOCAB_SIZE, "flat"), (FlatSegment(device),))
    options = LoadOptions(tiny.TOKENIZER, chunk_size=16, max_batch_size=BATCH_SLOTS)
    options = replace(options, draft=Drafting(dynamic=False) if drafts else None)
    return Engine(model, Tokenizer(tiny.TOKENIZER), options, overlap=overlap, head=FlatHead() if drafts else None)


def serve_mixed_traffic(engine, after_step=lambda: None, settings=SETTINGS):
    """Requests join and leave at different steps, so prefill, scoring and decoding share them. Returns the failures."""
    cases = zip(itertools.cycle([(None, False), (3, False), (1, True)]), 2 * settings)
    for key, ((logprobs, score), sampling) in enumerate(cases):
        options = {"stop_strings": ("never",), "ignore_eos": True, "logprobs": logprobs, "score_prompt": score}
        engine.submit(Request(key, (40,) * (1 + key), 2 + key % 5, sampling, **options))
    replies = defaultdict(Reply)
    while engine.busy:
        for event in engine.step():
            replies[event.id].add(event)
        after_step()
    assert len(replies) == 2 * len(settings)
    return [reply.end.message for reply in replies.values() if isinstance(reply.end, Failed)]


class NoBlockingCopies(TorchFunctionMode):
    """Refuses the ways to move data to a device that make CUDA wait, which the meta device would let pass."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            mixed = any(tensor.is_cpu and tensor.dim() for tensor in tensors)
            assert not mixed or (kwargs or {}).get("non_blocking"), f"{func.__name__} copies and waits"
            assert func.__name__ not in ("tensor", "as_tensor", "new_tensor"), f"{func.__name__} copies and waits"
            if func.__name__ in ("__getitem__", "__setitem__"):
                indices = args[1] if isinstance(args[1], tuple) else [args[1]]
                assert not any(isinstance(index, list | np.ndarray) for index in indices), "the index is copied"
        return result


@pytest.fixture
def waits(monkeypatch):
    """The downloads waited for. They arrive as ones."""
    waited = []

    def wait(download):
        waited.append(download)
        return [torch.ones(tensor.shape, dtype=tensor.dtype).numpy() for tensor in download._tensors]

    monkeypatch.setattr(HostCopy, "wait", wait)
    return waited


@pytest.mark.parametrize("overlap", [False, True])
def test_a_step_waits_once_and_reads_nothing_else(waits, overlap):
    engine, totals = start("meta", overlap), [0]
    with NoBlockingCopies():
        assert serve_mixed_traffic(engine, lambda: totals.append(len(waits))) == []
    assert max(np.diff(totals)) == 1


def test_a_step_with_drafts_waits_once_and_reads_nothing_else(waits):
    engine = start("meta", drafts=True)
    with NoBlockingCopies():
        for key, sampling in enumerate(SETTINGS):
            engine.submit(Request(key, (1, 1, 1), 6, sampling, ignore_eos=True, logprobs=key % 2 or None))
        replies = drain(engine).values()
    assert [reply.end.drafts for reply in replies] == [(4, 0)] * len(SETTINGS)
    assert len(waits) == engine.passes


@pytest.mark.parametrize(
    "sync",
    [
        lambda scores: scores.max().item(),
        lambda scores: bool(scores.any()),
        lambda scores: scores.tolist(),
        lambda scores: scores.numpy(),
        lambda scores: scores.cpu(),
        lambda scores: scores.nonzero(),
        lambda scores: scores[scores > 0],
        lambda scores: scores[:, [0, 1]],
        lambda scores: scores[torch.tensor([0])],
        lambda scores: scores.new_tensor([1.0]),
        lambda scores: torch.tensor([1.0], device=scores.device),
        lambda scores: torch.ones(1).to(scores.device),
    ],
)
def test_a_planted_sync_is_caught(waits, monkeypatch, sync):
    subtract_max, engine = filters.subtract_max, start("meta")
    monkeypatch.setattr(filters, "subtract_max", lambda scores: (sync(scores), subtract_max(scores))[1])
    sync(torch.ones(1, 2))  # it is the device that makes it a fault
    with NoBlockingCopies():
        assert serve_mixed_traffic(engine, settings=[Sampling()])


@marked(WIDE)
@pytest.mark.parametrize("drafts", [False, True])
def test_mixed_traffic_on_a_gpu_has_no_implicit_sync(drafts):
    engine = start("cuda:0", drafts=drafts)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert serve_mixed_traffic(engine) == []
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Launches(TorchDispatchMode):
    """Collects each operation that computes on the device, with the types of its tensors."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if tensors and all(tensor.is_meta for tensor in tensors) and not func.is_view:
            self.seen.add((str(func), *(tensor.dtype for tensor in tensors)))
        return func(*args, **(kwargs or {}))


def test_the_warm_up_launches_all_that_sampling_does(waits, monkeypatch):
    engine, served, warmed = start("meta"), Launches(), Launches()
    sample = engine._sample

    def watched(plan, logits):
        with served:
            return sample(plan, logits)

    monkeypatch.setattr(engine, "_sample", watched)
    assert serve_mixed_traffic(engine) == []
    with torch.inference_mode(), warmed:
        warm_up_sampler(BATCH_SLOTS, VOCAB_SIZE, tiny.VOCAB_SIZE, torch.device("meta"), Tokenizer(tiny.TOKENIZER))
    assert served.seen and served.seen - warmed.seen == set()


@pytest.mark.parametrize(("batch_slots", "known"), [(1, 1), (3, 50)])
def test_the_warm_up_runs_on_any_size(batch_slots, known):
    warm_up_sampler(batch_slots, known + 2, known, torch.device("cpu"), Tokenizer(tiny.TOKENIZER))


def test_a_warm_up_that_runs_out_of_memory_fails_the_load(monkeypatch):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Sampler, "sample", exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        warm_up_sampler(1, 8, 8, torch.device("cpu"), Tokenizer(tiny.TOKENIZER))
