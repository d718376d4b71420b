import random
import sys
import tracemalloc

import pytest

from kodkod.engine.sampling.penalties.dry import Dry
from kodkod.protocol.types import Sampling
from tests.engine.sampling.bare_sampler import VOCAB, Letters
from tests.engine.sampling.formulas import dry_penalties
from tests.test_host_benchmarks import report


def penalties(dry, tokens):
    return dict(zip(*(each.tolist() for each in dry.penalties(tokens)), strict=True))


def following(limit=1000, **settings):
    return Dry(Sampling(**{"dry_multiplier": 0.8} | settings), limit, VOCAB + 6, Letters())


def letters(text):
    return [2 if letter == "\n" else ord(letter) - 97 for letter in text]


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("defgxdef", {}, {"g": 0.8 * 1.75}),
        ("defgxefhxdef", {}, {"g": 0.8 * 1.75, "h": 0.8}),
        ("defgxdef", {"dry_allowed_length": 4}, {}),
        ("defgxdef", {"dry_range": 7}, {"g": 0.8}),
        ("d\nefgd\nef", {"dry_sequence_breakers": ("\n",)}, {"g": 0.8}),  # the token is ".\n"
        ("def\nxdef", {"dry_sequence_breakers": ("\n",)}, {}),
        ("defgxdef", {"dry_sequence_breakers": ("efg",)}, {}),  # a name of several tokens may be completed
        ("defgxdef", {"dry_sequence_breakers": ("xg",)}, {"g": 0.8 * 1.75}),
        ("defgxdef", {"dry_base": 0}, {"g": 0.8}),
        ("dexd", {"dry_allowed_length": 0}, {"e": 0.8 * 1.75}),
    ],
)
def test_worked_examples(text, settings, expected):
    wanted = {ord(letter) - 97: penalty for letter, penalty in expected.items()}
    assert penalties(following(**settings), letters(text)) == pytest.approx(wanted)


def test_random_texts_match_a_search_of_every_place():
    rng, penalized = random.Random(0), 0
    for _ in range(150):
        sampling = Sampling(
            dry_multiplier=0.8,
            dry_base=1.2,
            dry_allowed_length=rng.randrange(4),
            dry_range=rng.choice([0, 0, 1, 2, 7, 20]),
            dry_sequence_breakers=rng.choice([(), ("\n",), ("ed", "\nd", "ddde"), ("s>",)]),
        )
        alphabet = rng.choice([[3], [3, 4], [3, 3, 3, 4, 4, 2], [0, 3, 4, 5]])
        dry, tokens = Dry(sampling, 200, VOCAB, Letters()), rng.choices(alphabet, k=rng.randint(1, 25))
        for _ in range(12):
            wanted = dry_penalties(sampling, tokens, Letters().token_bytes)
            assert penalties(dry, tokens) == pytest.approx(wanted), (sampling, tokens)
            penalized += bool(wanted)
            tokens += rng.choices(alphabet, k=rng.choice([1, 1, 1, 1, 0, 3]))
    assert penalized > 500


@pytest.mark.parametrize(("base", "expected"), [(1.75, 1e9), (1e300, 1e9), (1.0001, 0.8 * 1.0001**31_997)])
def test_a_huge_repetition_is_counted_in_full_and_does_not_overflow(base, expected):
    assert penalties(following(32_000, dry_base=base), [3] * 32_000) == pytest.approx({3: expected})


def work(action):
    """The lines of Python that it runs, and its peak of memory, which bounds what one array operation can cover."""
    lines, before = 0, sys.gettrace()

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    tracemalloc.start()
    sys.settrace(count)
    try:
        action()
    finally:
        sys.settrace(before)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return lines, peak


@pytest.mark.parametrize("period", ["d", "de", "defdeg"])
def test_work_is_linear_in_the_context_at_first_and_python_does_none_of_it_afterwards(period):
    def costs(length):
        tokens, dry = letters(period) * (length // len(period)), following(length + 1, dry_sequence_breakers=("xy",))
        first = work(lambda: dry.penalties(tokens))
        tokens.append(3)
        return *first, *work(lambda: dry.penalties(tokens))

    costs(60)  # numpy imports some of itself at first use
    short, long = costs(600), costs(4800)
    assert all(large <= 10 * small for small, large in zip(short, long, strict=True))
    assert long[2] == short[2]


@pytest.mark.slow
def test_the_benchmark_reports():
    found = report("sampler_costs", "--turns", 1)
    assert len(found["dry"]) == 4 and all(row["ratio"] > 0 for row in found["dry"] + found["samplers"])
    assert found["passed"] == all(row["ratio"] <= 15 for row in found["dry"])
