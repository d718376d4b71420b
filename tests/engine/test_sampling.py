import itertools
import math
import random
from collections import Counter

import pytest
import torch
import transformers

from kodkod.engine.sampling.noise import Noise
from kodkod.engine.sampling.readout import Readout
from kodkod.engine.sampling.sampler import Sampler
from kodkod.engine.schedule.sequence import Sequence
from kodkod.engine.types import Request, Sampling

CPU = torch.device("cpu")
VOCAB = 50
PROMPT, COMPLETION = (1, 2, 3, 3), (3, 4, 4, 4, 5)
EPOCHS = itertools.count(1)


def seated(seat, sampling, completion=COMPLETION):
    sequence = Sequence(Request(seat, PROMPT, sampling=sampling), 1000)
    sequence.tokens += completion
    sequence.seat, sequence.epoch = seat, next(EPOCHS)
    return sequence


def reference_scores(logits, sampling, completion=COMPLETION):
    """transformers' processors, and OpenAI's formula for the two penalties that it lacks."""
    ids = torch.tensor([[*PROMPT, *completion]])
    scores = logits[None].double()
    for token, bias in sampling.logit_bias:
        scores[0, token] += bias
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(ids, scores)
    for token, count in Counter(completion).items():
        scores[0, token] -= count * sampling.frequency_penalty + sampling.presence_penalty
    scores = transformers.TemperatureLogitsWarper(float(sampling.temperature or 1))(ids, scores)
    scores = transformers.TopKLogitsWarper(sampling.top_k or VOCAB)(ids, scores)
    scores = transformers.TopPLogitsWarper(sampling.top_p)(ids, scores)
    return transformers.MinPLogitsWarper(sampling.min_p)(ids, scores)[0]


def random_sampling(rng, **fixed):
    choices = {
        "temperature": [0.0, 0.5, 1.0, 3.0],
        "top_k": [0, 1, 5, 20, 1000],
        "top_p": [1.0, 0.0, 0.5, 0.9],
        "min_p": [0.0, 0.1, 1.0],
        "repetition_penalty": [1.0, 0.7, 2.0],
        "presence_penalty": [0.0, 1.5],
        "frequency_penalty": [0.0, -0.5, 1.0],
        "logit_bias": [(), ((3, 2.0), (9, -100.0))],
    }
    chosen = {name: values[0] if rng.random() < 0.4 else rng.choice(values) for name, values in choices.items()}
    return Sampling(**chosen | {"seed": rng.randrange(2**70)} | fixed)


def random_logits(*shape, seed=0):
    return 2 * torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def test_mixed_batches_choose_as_transformers_scores_would_with_the_same_noise():
    rng, noise, sampler = random.Random(0), Noise(VOCAB, CPU), Sampler(4, VOCAB + 6, VOCAB, CPU)
    for round_ in range(100):
        sequences = [seated(seat, random_sampling(rng)) for seat in rng.sample(range(4), rng.randint(1, 4))]
        for step in range(5):
            logits = random_logits(len(sequences), VOCAB, seed=5 * round_ + step)
            logits[:, :6] += 2  # the penalized tokens must be in the race
            for row, sequence, token in zip(logits, sequences, sampler.sample(logits, sequences), strict=True):
                sampling = sequence.request.sampling
                scores = reference_scores(row, sampling, sequence.tokens[len(PROMPT) :])
                if sampling.temperature:
                    scores += noise.draw([(sampling.seed, len(sequence.tokens))])[0]
                assert token == scores.argmax(), sampling
                sequence.tokens.append(int(token))


def assert_distribution(counts, probabilities):
    """A chi-squared test, five standard deviations wide."""
    assert not counts[probabilities == 0].any()
    expected = probabilities * counts.sum()
    cells = expected > 5
    freedom = int(cells.sum())
    assert ((counts - expected)[cells] ** 2 / expected[cells]).sum() < freedom + 5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("settings", [{}, {"temperature": 2.0, "top_k": 30, "top_p": 0.9, "min_p": 0.05}])
def test_draws_follow_the_distribution(settings):
    draws, logits = 20_000, random_logits(VOCAB)
    sequences = [seated(0, Sampling(**settings, seed=seed)) for seed in range(draws)]
    tokens = Sampler(1, VOCAB, VOCAB, CPU).sample(logits.expand(draws, -1), sequences)
    assert_distribution(tokens.bincount(minlength=VOCAB), reference_scores(logits, Sampling(**settings)).softmax(0))


def test_consecutive_positions_draw_independently():
    tokens = Noise(8, CPU).draw([(7, position) for position in range(40_000)]).argmax(1).view(-1, 2)
    assert_distribution((8 * tokens[:, 0] + tokens[:, 1]).bincount(minlength=64), torch.full((64,), 1 / 64))


def test_a_long_tail_of_rare_tokens_gets_its_share():
    size, draws = 20_000, 2000
    logits = torch.zeros(size)
    logits[0] = math.log(size - 1)
    noise = Noise(size, CPU)
    tokens = torch.cat([(logits + noise.draw([(seed, 0)])).argmax(1) for seed in range(draws)])
    assert_distribution(((tokens + 1999) // 2000).bincount(), torch.tensor([0.5] + [0.05] * 10))


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"temperature": 1e-7}, {"temperature": 1e-4}, {"top_p": 0}, {"top_p": 1e-60}, {"min_p": 1}],
)
def test_cold_settings_are_greedy_at_the_edge_of_fp16(settings):
    logits = random_logits(20, VOCAB).mul(6000).clamp(-65504, 60000).half().float()
    logits[:, 17] = 65504
    sequences = [seated(0, Sampling(**settings, seed=seed)) for seed in range(20)]
    assert Sampler(1, VOCAB, VOCAB, CPU).sample(logits, sequences).tolist() == [17] * 20


def test_extreme_settings_do_not_overflow():
    sampling = Sampling(repetition_penalty=1e-300, frequency_penalty=1e300, logit_bias=((2, math.inf), (0, -math.inf)))
    assert Sampler(1, VOCAB, VOCAB, CPU).sample(random_logits(1, VOCAB), [seated(0, sampling)]).item() == 2


def test_logprobs_have_a_floor():
    rows = Readout(torch.tensor([[0.0, -60000.0, math.log(3)]]), torch.tensor([1]), alternatives=5).wait()
    logprob = rows.logprob(0, 5)
    assert logprob.logprob == -9999
    assert dict(logprob.top) == pytest.approx({2: math.log(0.75), 0: math.log(0.25), 1: -9999})


@pytest.mark.gpu
def test_a_gpu_samples_like_the_cpu_without_a_sync():
    rng, gpu = random.Random(0), torch.device("cuda:0")
    sequences = [seated(seat, random_sampling(rng)) for seat in range(32)]
    logits = random_logits(32, VOCAB)
    sampler, on_gpu = Sampler(32, VOCAB, VOCAB, gpu), logits.to(gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        readout = Readout(on_gpu, sampler.sample(on_gpu, sequences), alternatives=3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert readout.wait().tokens == Sampler(32, VOCAB, VOCAB, CPU).sample(logits, sequences).tolist()
