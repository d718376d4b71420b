"""The three launches against torch's operations on the CPU, and against cuts that are found by sorting."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kodkod.engine.core import Engine
from kodkod.engine.loading.loader import load_model
from kodkod.engine.sampling.contest import FUSED, choose_sampling
from kodkod.engine.sampling.fused import FusedDraws
from kodkod.engine.sampling.noise import Noise
from kodkod.engine.sampling.params import Ahead
from kodkod.engine.sampling.readout import Readout
from kodkod.engine.sampling.sampler import Sampler
from kodkod.kernels.checks.comparison import Disagreement
from kodkod.kernels.choice.chooser import PIN_VARIABLE, Chooser
from kodkod.kernels.gpu.sampling.launches import SamplingLaunches
from kodkod.protocol.types import Constraint, Drafting, LoadOptions, Request, Sampling
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.sampling.bare_sampler import CPU, Letters, running
from tests.engine.scripted import GREEDY, run
from tests.kernels.device import DEVICE, WIDE

pytestmark = WIDE
KNOWN = 4500  # three tiles, of which the last is short


def samplers(rows, known=KNOWN):
    """One with the launches, and one with torch's operations on the CPU."""
    fused, plain = (Sampler(rows, known + 5, known, device, Letters()) for device in (DEVICE, CPU))
    fused.fused = FusedDraws(rows, known, fused.counts, None)
    return fused, plain


def random_sampling(rng, known):
    def some(count):
        return rng.sample(range(known + 5), min(count, known))

    choices = {
        "temperature": [0.0, 0.02, 0.7, 1.5, 4.0, 30.0, 1e30],
        "top_k": [1, 2, 3, 5, 40, 1500, known, 10**12],
        "top_p": [0.0, 1e-9, 0.1, 0.3, 0.5, 0.9, 0.999],
        "min_p": [1e-4, 0.05, 0.5, 1.0],
        "temperature_last": [True],
        "repetition_penalty": [0.6, 1.3, 1e30],
        "frequency_penalty": [-1.5, 0.7],
        "presence_penalty": [-3.0, 2.0],
        "logit_bias": [tuple((token, rng.uniform(-9, 9)) for token in some(count)) for count in (3, 1024)],
        "banned_tokens": [tuple(some(known // 2))],
    }
    chosen = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5}
    return Sampling(seed=rng.getrandbits(64), **chosen)


def random_rows(rng, rows, known):
    """Peaked and flat rows. Half have FP16's ties, as a model's do."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    logits = torch.randn(rows, known + 5, generator=generator)
    for row in logits:
        row.mul_(rng.choice([0.001, 1.0, 3.0, 3.0, 200.0])).add_(rng.choice([-20, 0, 5]))
        row.copy_(row.half() if rng.random() < 0.5 else row)
    return logits


def assert_same_draws(seed, rows, known, steps, changed=lambda sampling, step: sampling):
    rng, (fused, plain) = random.Random(seed), samplers(rows, known)
    prompts = [tuple(rng.choices(range(known + 5), k=known // 3 + 1)) for _ in range(rows)]
    batch = [running(at, changed(random_sampling(rng, known), at), (), prompts[at]) for at in range(rows)]
    logits = random_rows(rng, rows, known)  # the same in each step, so that the penalties decide
    on_gpu = logits.to(DEVICE)[:, :known]
    for _ in range(steps):
        for sequence in batch:
            words = np.frombuffer(rng.randbytes(4 * (known // 32 + 2)), dtype=np.int32)
            sequence.mask = words | 1 if rng.random() < 0.3 else None
        expected = plain.sample(logits[:, :known], batch).tokens.tolist()
        drawn = fused.sample(on_gpu, batch)
        assert drawn.tokens.tolist() == expected
        for sequence, token in zip(batch, expected, strict=True):
            sequence.tokens.append(token)
    assert torch.equal(on_gpu.cpu(), logits[:, :known]), "the logprobs need the logits"
    return drawn, logits[:, :known]


@pytest.mark.parametrize(
    ("rows", "known", "steps"),
    [(48, KNOWN, 3), (64, 37, 3), (2, 1, 1)]
    + [pytest.param(*case, marks=pytest.mark.slow) for case in ((256, KNOWN, 4), (12, 262_144, 2), (4, 300_001, 1))],
)
def test_rows_with_their_own_settings_draw_what_torch_draws(rows, known, steps):
    drawn, logits = assert_same_draws(rows, rows, known, steps)
    torch.testing.assert_close(drawn.sums.cpu(), logits.sum(1), rtol=1e-4, atol=1e-6 * float(logits.abs().sum(1).max()))


@pytest.mark.parametrize(
    ("fields", "launched"),
    [
        ({"dry_multiplier": 2.0, "dry_allowed_length": 0}, True),
        ({"penalty_range": 2, "presence_penalty": 9.0}, True),
        ({"logit_bias": tuple((token, token / 50) for token in range(1025))}, True),
        ({"temperature": 0.0, "typical": 0.2}, True),
        *(
            (fields, False)
            for fields in (
                {"typical": 0.2},
                {"top_a": 0.9},
                {"tfs": 0.5},
                {"top_n_sigma": 1.0},
                {"smoothing_factor": 1.0},
                {"max_temp": 3.0},
                {"skew": 1.0},
                {"xtc_probability": 1.0},
                {"mirostat": True},
                {"adaptive_target": 0.3},
            )
        ),
    ],
)
def test_a_row_with_a_rare_setting_changes_no_draw(fields, launched, monkeypatch):
    runs, launch = [], SamplingLaunches.run
    monkeypatch.setattr(SamplingLaunches, "run", lambda *arguments: runs.append(launch(*arguments)))
    rare = Sampling(**{"seed": 3} | fields)
    assert_same_draws(7, 3, 1100, 3 if launched else 1, lambda sampling, at: sampling if at else rare)
    assert bool(runs) == launched


def luckiest_seed(token, position, known):
    noise = Noise(known, CPU)
    noise._words = noise._words[token : token + 1]
    return int(noise.draw([(seed, position) for seed in range(40_000)]).argmax())


@pytest.mark.parametrize(
    ("spread", "top_k", "top_p"),
    [(3.0, 3, 1.0), (3.0, 700, 1.0), (1.0, 0, 0.6), (1.0, 2500, 0.5), (0, 2100, 1.0), (0, 0, 0.4), (0, 4000, 0.7)],
)
def test_the_cut_is_exact(spread, top_k, top_p):
    """A last temperature makes the kept tokens equal, and a seed then favours the last of them or the next."""
    generator = np.random.default_rng(top_k)
    ordered, ids = np.sort(spread * generator.normal(size=KNOWN))[::-1].astype(np.float32), generator.permutation(KNOWN)
    if not spread:  # all in one bin, but for the best
        ordered = np.append(2, 1 - np.arange(1, KNOWN) * 2.0**-21).astype(np.float32)
    odds = np.exp(ordered[: top_k or None].astype(np.float64))
    kept = int(np.searchsorted(odds.cumsum(), top_p * odds.sum())) + 1 if top_p < 1 else top_k
    logits = torch.zeros(2, KNOWN)
    logits[:, ids] = torch.from_numpy(ordered)
    seeds = [luckiest_seed(int(ids[rank]), 1, KNOWN) for rank in (kept - 1, kept)]
    noise = Noise(KNOWN, CPU).draw([(seed, 1) for seed in seeds])[:, ids]
    assert noise[:, : kept + 1].argmax(1).tolist() == [kept - 1, kept]
    sampling = Sampling(1e9, top_k, top_p, temperature_last=True)
    batch = [running(at, replace(sampling, seed=seed), (), (0,)) for at, seed in enumerate(seeds)]
    drawn = samplers(2)[0].sample(logits.to(DEVICE), batch).tokens.tolist()
    assert drawn == ids[noise[:, :kept].argmax(1)].tolist()


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(seed=1), Sampling(0.7, 5, 0.9, seed=1), Sampling(top_p=0.5)])
def test_spoilt_and_empty_rows_get_a_valid_id_and_leave_no_trace(sampling):
    fused, plain = samplers(7)
    logits = torch.randn(7, KNOWN, generator=torch.Generator().manual_seed(0))
    spoilt, batch = logits.clone(), [running(at, sampling) for at in range(7)]
    spoilt[0], spoilt[1, 4400], spoilt[2, 9], spoilt[3], spoilt[4] = math.nan, math.nan, math.inf, -math.inf, 0.0
    batch[5].mask = np.zeros(KNOWN // 32 + 1, dtype=np.int32)
    on_gpu = spoilt.to(DEVICE)
    tokens, _, sums = fused.sample(on_gpu, [*batch[:6], None])
    rows = Readout(on_gpu, tokens, None, sums=sums).wait()
    assert rows.finite == [False] * 4 + [True] * 3 and all(0 <= token < KNOWN for token in rows.tokens)
    assert rows.tokens[3:] == plain.sample(spoilt, [*batch[:6], None]).tokens.tolist()[3:]
    assert fused.sample(logits.to(DEVICE), batch).tokens.tolist() == plain.sample(logits, batch).tokens.tolist()


def test_rows_that_share_a_sequence_count_its_newest_token_once():
    fused, sequence = samplers(2, 37)[0], running(0, replace(GREEDY, frequency_penalty=1.0), (5,), (0,))
    logits = torch.zeros(2, 37)
    logits[:, 5], logits[:, 6] = 3.0, torch.tensor([1.5, 2.5])
    assert fused.sample(logits.to(DEVICE), [sequence] * 2, [Ahead(), Ahead((9,))]).tokens.tolist() == [5, 6]


@pytest.mark.parametrize("seed", [0, 1])
def test_a_drafts_rows_draw_what_steps_would(seed):
    rng, (fused, plain) = random.Random(seed), samplers(24)
    logits, rows, ahead, expected = random_rows(rng, 4, KNOWN)[:, :KNOWN], [], [], []
    for slot in range(4):
        sampling = replace(random_sampling(rng, KNOWN), frequency_penalty=2.0, repetition_penalty=1.5)
        stepped, drafted = running(slot, sampling, (7,)), running(slot, sampling, (7,))
        for _ in range(6):  # on the same logits, so that the penalties decide
            stepped.mask = np.frombuffer(rng.randbytes(4 * (KNOWN // 32 + 2)), dtype=np.int32) if slot else None
            rows.append(drafted)
            ahead.append(Ahead(tuple(stepped.tokens[len(drafted.tokens) :]), stepped.mask))
            stepped.tokens += plain.sample(logits[slot : slot + 1], [stepped]).tokens.tolist()
        expected += stepped.tokens[-6:]
    for _ in range(2):  # the guesses must leave no trace in the counts
        assert fused.sample(logits.repeat_interleave(6, dim=0).to(DEVICE), rows, ahead).tokens.tolist() == expected


@pytest.mark.parametrize("lost", [{"top_k": 0}, {"top_p": 1.0}, {"frequency": 0.0}])
def test_the_check_at_load_finds_a_lost_setting(lost, monkeypatch):
    stage = SamplingLaunches.stage

    def faulty(self, rows, padded):
        stage(self, [row._replace(settings=row.settings._replace(**lost)) for row in rows], padded)

    monkeypatch.setattr(SamplingLaunches, "stage", faulty)
    with pytest.raises(Disagreement):
        choose_sampling(Sampler(8, 500, 500, DEVICE, Letters()), 8, None, Chooser(DEVICE, [FUSED]))


def served(model, options, candidates, monkeypatch):
    chooser = model.segments[-1].head.norm.kernels.chooser
    monkeypatch.setattr(chooser, "choose", Chooser(DEVICE, candidates).choose)
    return Engine(model, Tokenizer(options.folder), options)


@pytest.mark.parametrize("draft", [None, Drafting(match_min=1)], ids=["plain", "drafted"])
def test_an_engine_replies_alike_either_way(tmp_path, draft, monkeypatch):
    options = LoadOptions(tiny.dense(tmp_path), 128, 512, devices=("cuda:0",), max_batch_size=4, draft=draft)
    model, hot, prompt = load_model(options), Sampling(2.0, 20, 0.8, seed=4), (40, 41, 40, 41, 40)
    requests = [
        Request(0, prompt, 6, replace(hot, repetition_penalty=1.5, frequency_penalty=1.0), logprobs=2),
        Request(1, prompt, 4, replace(hot, allowed_tokens=(40, 41)), logprobs=0, score_prompt=True),
        Request(2, prompt, 6, hot, constraints=(Constraint("regex", "[a-f]{9}"),)),
        Request(3, prompt, 2, replace(hot, typical=0.5)),
        Request(4, prompt, 3, hot, negative_prompt=(7,), guidance_scale=2.0),
    ]
    expected = run(served(model, options, [], monkeypatch), *requests)
    engine = served(model, options, [FUSED], monkeypatch)
    for reply, wanted in zip(run(engine, *requests), expected, strict=True):
        assert reply.tokens == wanted.tokens and reply.end.reason == wanted.end.reason
        assert [each.logprob for each in reply.logprobs] == pytest.approx(
            [e.logprob for e in wanted.logprobs], abs=0.02
        )
    assert engine._sampler.fused is not None


class Launches(TorchDispatchMode):
    """Collects torch's operations on the GPU's tensors."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and any(isinstance(each, torch.Tensor) and each.is_cuda for each in args):
            self.seen.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def test_a_decode_step_samples_by_one_replay(tmp_path, monkeypatch):
    monkeypatch.setenv(PIN_VARIABLE, FUSED)
    options = LoadOptions(tiny.dense(tmp_path), 128, 512, devices=("cuda:0",), max_batch_size=2)
    engine = Engine(load_model(options), Tokenizer(tmp_path), options)
    sampling = Sampling(0.7, 20, 0.9, 0.05, 1.1, 0.5, 0.5, ((7, 1.0),), banned_tokens=(9,))
    engine.submit(Request(0, (40, 41), 9, sampling, ignore_eos=True))
    engine.step()
    monkeypatch.setattr(SamplingLaunches, "run", None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with Launches() as operations:
            events = engine.step() + engine.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(event.tokens) for event in events] == [1, 1]
    assert operations.seen == {"copy_"}
