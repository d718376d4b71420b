import copy
import dataclasses
import math
import random

import pytest
import torch

from kodkod.engine.sampling.noise import Noise, chance
from kodkod.engine.sampling.readout import Readout
from kodkod.protocol.types import Sampling
from tests.engine.sampling.bare_sampler import (
    CPU,
    EPOCHS,
    PROMPT,
    VOCAB,
    Letters,
    noise,
    packed,
    random_logits,
    running,
    sampler,
    step,
)
from tests.engine.sampling.formulas import Expected

PENALTIES = {"repetition_penalty": 2.0, "presence_penalty": 1.5, "frequency_penalty": 1.0}
DRY = {"dry_multiplier": 0.8, "dry_allowed_length": 1}
COMPANIONS = {  # a field, values that each change the distribution, and the settings without which they would not
    "temperature": ([0.0, 0.5, 3.0], {}),
    "top_k": ([1, 5, 20], {}),
    "top_p": ([0.0, 0.5, 0.9], {}),
    "min_p": ([0.1, 1.0], {}),
    "repetition_penalty": ([0.7, 2.0], {}),
    "presence_penalty": ([-1.0, 1.5], {}),
    "frequency_penalty": ([-0.5, 1.0], {}),
    "logit_bias": ([((3, 2.0), (9, -100.0))], {}),
    "penalty_range": ([1, 4, 9], PENALTIES),
    "penalty_decay": ([2, 6, 500], PENALTIES | {"penalty_range": 2}),
    "banned_tokens": ([(3, 4, 31, 49)], {}),
    "allowed_tokens": ([(5, 32), tuple(range(2, 40, 3))], {}),
    "temperature_last": ([True], {"temperature": 2.0, "min_p": 0.05}),
    "typical": ([0.0, 0.3, 0.9], {}),
    "tfs": ([0.0, 0.6, 0.95], {}),
    "top_a": ([0.2, 1.0, 50.0], {}),
    "top_n_sigma": ([0.5, 2.0], {}),
    "min_temp": ([0.0, 0.5], {}),
    "max_temp": ([3.0], {"temperature": 0.3}),
    "temp_exponent": ([0.0, 2.5], {"min_temp": 0.3, "max_temp": 2.0}),
    "smoothing_factor": ([0.1, 2.0], {}),
    "smoothing_curve": ([1.5, 3.0, 10.0], {"smoothing_factor": 0.2}),
    "skew": ([-2.0, 0.7], {}),
    "xtc_probability": ([0.5, 1.0], {"xtc_threshold": 0.03}),
    "xtc_threshold": ([0.0, 0.02], {"xtc_probability": 1.0}),
    "dry_multiplier": ([0.8, 5.0], {}),
    "dry_base": ([0.0, 1.0, 4.0], DRY),
    "dry_allowed_length": ([0, 1, 3], {"dry_multiplier": 0.8}),
    "dry_range": ([1, 4], DRY),
    "dry_sequence_breakers": ([("d", ""), ("\n", "ee")], DRY),
    "mirostat": ([True], {}),
    "mirostat_tau": ([0.0, 3.0], {"mirostat": True}),
    "mirostat_eta": ([0.0, 1.0], {"mirostat": True}),
    "adaptive_target": ([0.0, 0.3, 1.0], {}),
    "adaptive_decay": ([0.0, 1.0], {"adaptive_target": 0.2, "min_p": 0.05}),
}


def random_sampling(rng):
    settings = {}
    for name in rng.sample(list(COMPANIONS), rng.choice([0, 1, 3, 6, 12])):
        values, companions = COMPANIONS[name]
        settings = companions | settings | {name: rng.choice(values)}
    return Sampling(**settings, seed=rng.randrange(2**70))


def racing_logits(rows, seed):
    logits = random_logits(rows, VOCAB, seed=seed)
    logits[:, :6] += 3  # the penalized and the spared tokens must be in the race
    return logits


def expect(expected, logits, sequence, mask=None):
    sampling = sequence.request.sampling
    excluding = chance(sampling.seed, len(sequence.tokens)) < sampling.xtc_probability
    return torch.tensor(expected.distribution(logits, sequence.tokens, mask, excluding), dtype=torch.float64)


def check_step(tested, logits, sequences, references, masks):
    """Each row is drawn from the distribution that the formulas give, and with its own noise. Returns those."""
    wanted = [expect(*each) for each in zip(references, logits, sequences, masks, strict=True)]
    noises = [noise(sequence.request.sampling.seed, len(sequence.tokens)) for sequence in sequences]
    tokens, scores = step(tested, logits, sequences)
    for row, sequence in enumerate(sequences):
        assert tokens[row] == (wanted[row].log() + noises[row]).argmax(), sequence.request.sampling
        if wanted[row].max() < 1:
            found = (scores[row] - noises[row]).softmax(0)
            assert torch.allclose(found, wanted[row], rtol=2e-3, atol=1e-6), sequence.request.sampling
        references[row].accept(tokens[row])
    return wanted


def test_every_field_is_tried():
    assert {field.name for field in dataclasses.fields(Sampling)} == {*COMPANIONS, "seed"}


@pytest.mark.parametrize(("name", "value"), [(name, each) for name in COMPANIONS for each in COMPANIONS[name][0]])
def test_a_field_does_what_its_formula_says(name, value):
    without = Sampling(**COMPANIONS[name][1], seed=4)
    sequence, tested = running(0, dataclasses.replace(without, **{name: value})), sampler()
    reference, neutral = (Expected(each, len(PROMPT), Letters()) for each in (sequence.request.sampling, without))
    matters = False
    for position in range(6):
        logits = racing_logits(1, position)
        if not matters:
            otherwise = expect(neutral, logits[0], running(0, without, sequence.tokens[len(PROMPT) :]))
        (wanted,) = check_step(tested, logits, [sequence], [reference], [None])
        if not (matters := matters or not torch.allclose(wanted, otherwise, atol=1e-3)):
            neutral.accept(sequence.tokens[-1])
    assert matters


def test_mixed_batches_follow_the_formulas():
    rng, tested = random.Random(0), sampler(4)
    for round_ in range(80):
        sequences = [
            running(batch_slot, random_sampling(rng)) for batch_slot in rng.sample(range(4), rng.randint(1, 4))
        ]
        references = [Expected(sequence.request.sampling, len(PROMPT), Letters()) for sequence in sequences]
        for position in range(4):
            masks = [{5, *rng.sample(range(VOCAB), 20)} if rng.random() < 0.2 else None for _ in sequences]
            for sequence, mask in zip(sequences, masks, strict=True):
                sequence.mask = packed(mask)
            check_step(tested, racing_logits(len(sequences), 4 * round_ + position), sequences, references, masks)


def test_a_row_does_not_depend_on_its_batch():
    rng, together, alone = random.Random(1), sampler(6), sampler(6)
    for round_ in range(25):
        sequences = [running(batch_slot, random_sampling(rng)) for batch_slot in range(6)]
        twins = copy.deepcopy(sequences)
        for position in range(3):
            logits = racing_logits(6, 3 * round_ + position).half().float().round(decimals=1)  # with ties
            singly = [step(alone, logits[row : row + 1], [twin])[0][0] for row, twin in enumerate(twins)]
            assert step(together, logits, sequences)[0] == singly


def test_tokens_that_are_taken_back_are_forgotten():
    settings = PENALTIES | DRY | {"mirostat": True, "adaptive_target": 0.3, "seed": 5}
    for penalty_range in (0, 5):
        sampling, tested = Sampling(**settings, penalty_range=penalty_range), sampler()
        sequence = running(0, sampling)
        first = [step(tested, racing_logits(1, position), [sequence])[1] for position in range(8)]
        del sequence.tokens[-5:]
        sequence.epoch = next(EPOCHS)
        for position in range(3, 8):
            assert torch.equal(step(tested, racing_logits(1, position), [sequence])[1], first[position])


def assert_distribution(counts, probabilities):
    """A chi-squared test, five standard deviations wide."""
    assert not counts[probabilities == 0].any()
    expected = probabilities * counts.sum()
    cells = expected > 5
    freedom = int(cells.sum())
    assert ((counts - expected)[cells] ** 2 / expected[cells]).sum() < freedom + 5 * math.sqrt(2 * freedom)


def draws(settings, logits, count):
    sequences = [running(0, Sampling(**settings, seed=seed), (), (7,)) for seed in range(count)]
    return sampler().sample(logits.expand(count, -1), sequences)[0].bincount(minlength=VOCAB)


@pytest.mark.parametrize("settings", [{}, {"temperature": 2.0, "top_k": 30, "top_p": 0.9, "min_p": 0.05}, {"skew": 1}])
def test_draws_follow_the_distribution(settings):
    logits = random_logits(VOCAB)
    expected = Expected(Sampling(**settings), 1, Letters()).distribution(logits, [7])
    assert_distribution(draws(settings, logits, 10_000), torch.tensor(expected))


def test_xtc_acts_as_often_as_asked_and_spares_newlines_and_special_tokens():
    whole, cut = torch.zeros(2, VOCAB)
    whole[:7] = torch.tensor([0.15, 0.15, 0.15, 0.25, 0.14, 0.11, 0.05])
    cut[:7] = torch.tensor([0.15, 0.15, 0.15, 0, 0, 0.11, 0.05]) / 0.61
    assert_distribution(draws({"xtc_probability": 0.3}, whole.log(), 10_000), 0.7 * whole + 0.3 * cut)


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
    sequences = [running(0, Sampling(**settings, seed=seed)) for seed in range(20)]
    assert sampler().sample(logits, sequences)[0].tolist() == [17] * 20


def test_extreme_settings_do_not_overflow():
    sampling = Sampling(repetition_penalty=1e-300, frequency_penalty=1e300, logit_bias=((2, math.inf), (0, -math.inf)))
    assert step(sampler(), random_logits(1, VOCAB), [running(0, sampling)])[0] == [2]


ENDS = {
    **dict.fromkeys(["top_p", "min_p", "typical", "tfs", "xtc_probability", "xtc_threshold"], (0, 1e-60, 1 - 1e-12, 1)),
    **dict.fromkeys(["adaptive_target", "adaptive_decay"], (0, 1)),
    **dict.fromkeys(["min_temp", "max_temp", "temp_exponent", "top_a", "top_n_sigma"], (0, 1e-60, 1e300)),
    **dict.fromkeys(["smoothing_factor", "dry_multiplier", "dry_base"], (0, 1e-60, 1, 1e300)),
    **dict.fromkeys(["mirostat_tau", "mirostat_eta"], (0, 1e300)),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "skew"], (-1e300, 1e300)),
    **dict.fromkeys(["top_k", "penalty_range", "penalty_decay", "dry_range", "dry_allowed_length"], (0, 2, 10**400)),
    "temperature": (1e-5, 1e300),
    "repetition_penalty": (1e-300, 1e300),
    "smoothing_curve": (3, 1e300),
    "logit_bias": (((3, math.inf), (4, -math.inf)), tuple((token, -math.inf) for token in range(VOCAB))),
    "temperature_last": (True,),
    "mirostat": (True,),
}


@pytest.mark.parametrize("known", [1, 2, 3, VOCAB])
def test_any_mix_of_extremes_leaves_a_token_of_the_mask(known):
    rng, tested = random.Random(known), sampler(8, known=known)
    for round_ in range(60 if known == VOCAB else 10):
        masks = [rng.sample(range(known), min(rng.choice([1, 2, 3, VOCAB]), known)) for _ in range(8)]
        settings = [{name: rng.choice(ends) for name, ends in ENDS.items() if rng.random() < 0.4} for _ in masks]
        sequences = [running(at, Sampling(**settings[at], seed=at), allowed=mask) for at, mask in enumerate(masks)]
        for scale in (0, 1, 8000):
            tokens, scores = step(tested, scale * random_logits(8, known, seed=round_), sequences)
            assert not scores.isnan().any() and scores.amax(1).isfinite().all()
            assert all(token in mask for token, mask in zip(tokens, masks, strict=True))


def test_a_row_that_is_not_finite_gets_a_valid_id_and_harms_no_other():
    rng = random.Random(2)
    for round_ in range(40):
        sampling, logits = random_sampling(rng), racing_logits(4, round_)
        logits[1], logits[2, 7] = math.nan, math.inf
        tokens, *_ = sampler(3).sample(logits, [*(running(batch_slot, sampling) for batch_slot in range(3)), None])
        assert all(0 <= token < VOCAB for token in tokens)
        assert tokens[0] == sampler().sample(logits[:1], [running(0, sampling)])[0]


@pytest.mark.parametrize("temperature", [0.0, 1e6])
@pytest.mark.parametrize(
    ("settings", "mask", "possible"),
    [
        ({"banned_tokens": (4,), "logit_bias": ((4, math.inf),)}, None, set(range(VOCAB)) - {4}),
        ({"allowed_tokens": (4, 9, VOCAB + 1), "banned_tokens": (9,), "logit_bias": ((4, -math.inf),)}, None, {4}),
        ({"banned_tokens": (4,)}, {4, 31}, {31}),
        ({"banned_tokens": (4, 31)}, {4, 31}, {4, 31}),
        ({"allowed_tokens": (8,), "banned_tokens": (4,)}, {4, 31}, {31}),
        ({"allowed_tokens": (8, 4), "banned_tokens": (4, 31)}, {4, 31}, {4}),
        ({"logit_bias": ((4, -math.inf), (5, math.inf)), "dry_multiplier": 1e300}, {4}, {4}),
    ],
)
def test_bans_beat_bias_and_the_mask_beats_both(temperature, settings, mask, possible):
    sequences = [running(0, Sampling(temperature, **settings, seed=seed), allowed=mask) for seed in range(20)]
    assert set(step(sampler(), random_logits(20, VOCAB), sequences)[0]) <= possible


@pytest.mark.parametrize(
    "settings", [{"adaptive_target": 0.0}, {"xtc_probability": 1, "xtc_threshold": 0}, {"skew": 5}, {"typical": 0}]
)
def test_samplers_that_promote_rare_tokens_respect_a_strong_bias(settings):
    bias = tuple((token, -100.0) for token in range(10, VOCAB))
    assert not draws(settings | {"logit_bias": bias}, random_logits(VOCAB), 200)[10:].any()


def test_a_huge_penalty_does_not_widen_top_n_sigma():
    logits = racing_logits(1, 0)
    kept = [
        step(sampler(), logits, [running(0, Sampling(top_n_sigma=1.0, **settings))])[1].isfinite()
        for settings in ({"logit_bias": ((20, -1e6),)}, {"banned_tokens": (20,)})
    ]
    assert torch.equal(*kept) and 1 < kept[0].sum() < VOCAB // 2


def test_nothing_overrides_greedy():
    settings = {"max_temp": 5.0, "xtc_probability": 1, "xtc_threshold": 0, "typical": 0, "skew": 5, "mirostat": True}
    sampling = Sampling(0.0, **settings, adaptive_target=0.0, smoothing_factor=1, smoothing_curve=10)
    logits = random_logits(9, VOCAB)
    sequences = [*(running(0, sampling) for _ in range(8)), running(0, Sampling(**settings))]
    assert step(sampler(), logits, sequences)[0][:8] == logits.argmax(1).tolist()[:8]


def test_logprobs_have_a_floor():
    rows = Readout(torch.tensor([[0.0, -60000.0, math.log(3)]]), torch.tensor([1]), alternatives=5).wait()
    logprob = rows.logprob(0, 5)
    assert logprob.logprob == -9999
    assert dict(logprob.top) == pytest.approx({2: math.log(0.75), 0: math.log(0.25), 1: -9999})


@pytest.mark.gpu
def test_a_gpu_samples_like_the_cpu_without_a_sync():
    rng, gpu = random.Random(0), torch.device("cuda:0")
    sequences = [
        running(batch_slot, random_sampling(rng), allowed=range(2, 40) if batch_slot % 5 else None)
        for batch_slot in range(64)
    ]
    logits = racing_logits(64, 0)
    tested, on_gpu = sampler(64, gpu), logits.to(gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        tokens, states, _ = tested.sample(on_gpu, sequences)
        readout = Readout(on_gpu, tokens, 3, states)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    tokens, states, _ = sampler(64).sample(logits, sequences)
    rows = readout.wait()
    assert rows.tokens == tokens.tolist()
    assert torch.allclose(torch.tensor(rows.states), states, atol=1e-4)
