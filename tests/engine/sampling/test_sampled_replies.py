"""The samplers through the real engine, with its overlap, preemption and checks."""

import dataclasses
import math
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kodkod.engine.layers.head import _SAMPLER_COPIES
from kodkod.engine.sampling.noise import chance
from kodkod.engine.sampling.sampler import Sampler
from kodkod.errors import KodkodError
from kodkod.protocol.types import Failed, ModelInfo, Reasoning, Request, Sampling
from kodkod.protocol.validate import check_request
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.sampling.bare_sampler import Letters, noise, random_logits, running
from tests.engine.sampling.formulas import Expected
from tests.engine.scripted import GREEDY, run, scripted_engine

SIZE = tiny.VOCAB_SIZE


def script(context):
    logits = random_logits(SIZE, seed=context[-1])
    logits[40:48] += 5  # so that phrases recur
    return logits


def expected_reply(request, masks=None):
    """`masks` has the ids that may come next, by the length of the context."""
    sampling, tokens = request.sampling, list(request.prompt)
    expected = Expected(sampling, len(tokens), Tokenizer(tiny.TOKENIZER))
    for _ in range(request.max_tokens):
        excluding = chance(sampling.seed, len(tokens)) < sampling.xtc_probability
        mask = masks and masks.get(len(tokens))
        p = torch.tensor(expected.distribution(script(tokens), tokens, mask, excluding), dtype=torch.float64)
        tokens.append(int((p.log() + noise(sampling.seed, len(tokens), SIZE)).argmax()))
        expected.accept(tokens[-1])
    return tokens[len(request.prompt) :]


def test_samplers_with_a_memory_follow_their_formulas_through_preemption():
    samplings = [
        Sampling(mirostat=True, mirostat_tau=3.0, seed=1),
        Sampling(adaptive_target=0.15, min_p=0.02, seed=2),
        Sampling(0.5, dry_multiplier=2.0, dry_allowed_length=1, dry_range=30, xtc_probability=0.3, seed=3),
        Sampling(0.0, repetition_penalty=1.5, frequency_penalty=0.5, penalty_range=4, penalty_decay=6, seed=4),
    ]
    requests = [Request(at, (40 + at, 41, 42) * 17, 30, each, ignore_eos=True) for at, each in enumerate(samplings)]
    wanted = [expected_reply(request) for request in requests]
    tokens_run = []
    for options in ({"overlap": False}, {"cache_size": 320}):
        engine, segment = scripted_engine(script, **options)
        assert [reply.tokens for reply in run(engine, *requests)] == wanted
        tokens_run.append(sum(batch[0] for batch in segment.batches))
    assert tokens_run[1] > tokens_run[0] + 50, "nothing was preempted"


def test_samplers_with_a_memory_forget_a_banned_string():
    settings = {"mirostat": True, "adaptive_target": 0.3, "dry_multiplier": 0.5, "presence_penalty": 1.0}
    sampling = Sampling(**settings, penalty_range=3, allowed_tokens=tuple(range(40, 48)), mirostat_tau=2.5, seed=1)
    request, tokenizer = Request(0, (40, 41, 42), 24, sampling), Tokenizer(tiny.TOKENIZER)
    free = expected_reply(request)
    phrase = tokenizer.decode(free[8:12])
    assert tokenizer.decode(free).index(phrase) == 8
    wanted = expected_reply(request, {len(request.prompt) + 8: set(range(SIZE)) - {free[8]}})
    (reply,) = run(scripted_engine(script)[0], dataclasses.replace(request, banned_strings=(phrase,)))
    assert reply.tokens == wanted != free


def test_ranges_reach_the_extra_token_that_healing_grants():
    sampling = Sampling(0.0, repetition_penalty=1.01, penalty_range=2, dry_multiplier=0.01, dry_base=1.0)
    (reply,) = run(scripted_engine(lambda context: 40)[0], Request(0, (40, 40), 5, sampling, token_healing=True))
    assert reply.tokens == [40] * 5


@pytest.mark.parametrize("tau", [2.0, 4.0])
def test_mirostat_holds_the_surprise_at_tau(tau):
    logits = -torch.arange(1, SIZE + 1).log()  # Zipf's law, under which the mean surprise is 6 bits
    engine, _ = scripted_engine(lambda context: logits, max_seq_len=512)
    sampling = Sampling(mirostat=True, mirostat_tau=tau, seed=0)
    drawn = run(engine, Request(0, (5,), 500, sampling, ignore_eos=True))[0].tokens
    shares = torch.tensor(drawn).bincount() / len(drawn)
    assert -(shares * shares.log2()).nansum() == pytest.approx(tau, abs=0.3)


def test_allowing_only_ids_that_the_tokenizer_lacks_fails_that_request_alone():
    engine, _ = scripted_engine(lambda context: 40, vocab_size=SIZE + 16)
    bad, good = run(engine, Request(0, (5,), 3, Sampling(allowed_tokens=(SIZE + 1,))), Request(1, (5,), 3, GREEDY))
    assert isinstance(bad.end, Failed) and "allowed_tokens" in bad.end.message
    assert good.tokens == [40] * 3


INFO = ModelInfo(64, 64, 10, "")
NUMBERS = [field.name for field in dataclasses.fields(Sampling) if field.type in (int, float, float | None)]
SIGNED = ("presence_penalty", "frequency_penalty", "skew")


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_out_of_range_is_refused_by_name(name):
    for value in (math.nan, -math.inf, *[-1] * (name not in SIGNED)):
        with pytest.raises(KodkodError, match=f"^{name} is"):
            check_request(Request(0, (1,), sampling=Sampling(**{"smoothing_factor": 1.0} | {name: value})), INFO)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sampling": Sampling(typical=1.5)}, "typical is 1.5, but it must be from 0 to 1"),
        ({"sampling": Sampling(banned_tokens=(10,))}, "banned_tokens has token id 10"),
        ({"sampling": Sampling(allowed_tokens=(-1, 2))}, "allowed_tokens has token id -1"),
        ({"sampling": Sampling(banned_tokens=(1, 2), allowed_tokens=(2,))}, "bans every token"),
        ({"sampling": Sampling(banned_tokens=tuple(range(10)))}, "bans every token"),
        ({"sampling": Sampling(dry_multiplier=1, dry_sequence_breakers=("x" * 129,))}, "dry_sequence_breakers"),
        ({"min_tokens": -1}, "min_tokens is -1"),
        ({"min_tokens": 5, "max_tokens": 4}, "max_tokens is only 4"),
        ({"loop_window": -1}, "loop detection window is -1"),
        ({"reasoning": Reasoning("<", ">", True, -1)}, "reasoning budget is -1"),
    ],
)
def test_a_bad_request_is_refused(fields, message):
    with pytest.raises(KodkodError, match=message):
        check_request(Request(0, (1,), **fields), INFO)


def test_the_low_end_of_every_slider_is_accepted():
    lowest = dict.fromkeys(NUMBERS, 0) | {"repetition_penalty": 0.01}
    engine, _ = scripted_engine(lambda context: 40)
    assert run(engine, Request(0, (5,), 2, Sampling(**lowest)))[0].tokens == [40, 40]


class Footprint(TorchDispatchMode):
    """Counts the operations that compute, and the most bytes that their results held at one time."""

    def __init__(self):
        super().__init__()
        self.operations = self.peak = 0
        self._live = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in tree_leaves(args)):
            self.operations += 1
            for tensor in () if func._schema.is_mutable else tree_leaves(result):
                self._live[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self._live.values()))
        return result


def footprint(samplings, size=4096):
    """Of a batch's second step, on the meta device, which takes a GPU's paths. The peak is in copies of the logits."""
    logits = torch.empty(len(samplings), size, device="meta")
    tested = Sampler(len(samplings), size, size, logits.device, Letters())
    sequences = [running(batch_slot, sampling) for batch_slot, sampling in enumerate(samplings)]
    tested.sample(logits, sequences)
    for sequence in sequences:
        sequence.tokens.append(4)
    with Footprint() as found:
        tested.sample(logits, sequences)
    return found.operations, found.peak / logits.nbytes


def test_every_sampler_at_once_stays_within_the_memory_that_placement_reserves():
    everything = Sampling(
        *(0.7, 0, 0.9, 0.05, 1.1, 0.1, 0.1, ((3, 1.0),)),
        **dict.fromkeys(["top_a", "top_n_sigma", "smoothing_factor", "skew", "dry_multiplier", "xtc_probability"], 1),
        **dict.fromkeys(["typical", "tfs", "min_temp", "adaptive_target"], 0.5),
        penalty_range=4,
        banned_tokens=(9,),
        mirostat=True,
    )
    _, peak = footprint([everything] * 31 + [Sampling(repetition_penalty=1.1)])
    assert 3 < peak <= _SAMPLER_COPIES - 1  # a GPU's sort has buffers of its own


def test_samplers_that_are_off_cost_nothing():
    plain = Sampling(0.7, top_p=0.95, min_p=0.01, repetition_penalty=1.1)
    idle = {"dry_sequence_breakers": ("\n",), "dry_range": 9, "penalty_decay": 9, "mirostat_tau": 5, "temp_exponent": 2}
    assert footprint([dataclasses.replace(plain, **idle, temperature_last=True)]) == footprint([plain])
    assert footprint([GREEDY])[0] == 2
