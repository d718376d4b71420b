"""Seeded trials on damaged input. Trial `n` draws from `Random(n)` alone, so a failure names what repeats it.

KODKOD_FUZZ_FIRST=N starts every test at seed N, to explore input that the suite has never seen.
"""

import json
import os
import random
import resource
import signal
from collections import Counter

import pytest

from kodkod.errors import KodkodError

HANG_SECONDS = 60  # of this process's CPU time, for one trial
MOST_GROWTH = 2**20  # KiB, in one trial

NUMBERS = [0, 1, -1, 2, 3, 7, 8, 31, 32, 33, 64, 127, 4096, 65536, 10**7, 2**31 - 1, 2**31, 2**32, 2**63, 10**30]
NUMBERS += [10**400, -(2**63), 0.5, 1.5, 64.0, 1e-9, 1e-320, 1e18, 1e308, float("nan"), float("inf")]
TEXTS = ["", " ", "a", "0", "-1", "true", "é🦊", "\0", "\ud800", "../x", "a" * 5000, "{", "²", "9" * 5000]
DEEP = "a value that is nested 900 deep"
ODD = [None, True, False, [], {}, [None], [[]], [1, "a"], {"a": {}}, DEEP, *NUMBERS, *TEXTS]


def counts(quick, long):
    """Runs a test with a few trials by default, and with many when slow tests are selected."""
    return pytest.mark.parametrize("count", [quick, pytest.param(long, marks=pytest.mark.slow)])


def run(trial, count, naming=()):
    """Calls `trial(chance)`, which may be refused with a message that has one of the words in `naming`.

    Returns how often each outcome came: "refused", or what the trial returned.
    """

    def hang(*_):
        pytest.fail("no end in sight")

    first, outcomes = int(os.environ.get("KODKOD_FUZZ_FIRST", 0)), Counter()
    previous = signal.signal(signal.SIGPROF, hang)
    try:
        for seed in range(first, first + count):
            signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
            try:
                outcomes[outcome(trial, seed, naming)] += 1
            except BaseException as error:  # a panic in Rust is no Exception
                error.add_note(f"The seed was {seed}.")
                raise
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    return outcomes


def outcome(trial, seed, naming):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        result = trial(random.Random(seed))
    except KodkodError as error:
        result, message = "refused", str(error)
        message.encode()  # as a reply must
        assert any(str(word) in message for word in naming), f"it does not say where: {message}"
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < MOST_GROWTH
    return result


def spliced(chance, text, words=()):
    """Text or bytes with a few stretches dropped, repeated or replaced by one of `words`."""
    for _ in range(chance.randint(1, 3)):
        at, source = chance.randint(0, len(text)), chance.randint(0, len(text))
        copied = text[source : source + chance.randrange(12)]
        text = (
            text[:at]
            + chance.choice([copied, *chance.sample(words, min(3, len(words)))])
            + text[at + chance.choice([0, 0, 1, 2, 9]) :]
        )
    return text


def mutated(chance, value, known=None):
    """A copy of JSON data with one part changed. `known` has likely values for keys that an object may gain."""
    if isinstance(value, dict) and known and chance.random() < 0.35:
        key = chance.choice(list(known))
        return value | {key: chance.choice([known[key], mutated(chance, known[key]), mutated(chance, known[key])])}
    if isinstance(value, dict | list) and value and chance.random() < 0.93:
        copy, key = value.copy(), chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if chance.random() < 0.1:
            del copy[key]
        else:
            copy[key] = mutated(chance, copy[key], known)
        return copy
    if type(value) in (int, float) and abs(value) < 1e100 and chance.random() < 0.7:
        return chance.choice([value + 1, value - 1, value * 2, value // 2, *chance.sample(NUMBERS, 6)])
    return chance.choice(ODD)


def damaged_json(chance, value, known=None):
    """The bytes of a file that held `value`. Most are still JSON."""
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        value = mutated(chance, value, known)
    depth = chance.choice([900, 5000])
    data = json.dumps(value).replace(f'"{DEEP}"', "[" * depth + "]" * depth).encode()
    return spliced(chance, data, [b"\xff", b"\0", b'"', b"[", b"9" * 5000]) if chance.random() < 0.05 else data
