"""Chats that take turns, and copies that run at the worst time."""

import random
from collections import deque
from concurrent.futures import Executor, Future
from dataclasses import replace

from kodkod.protocol.types import PAGE_SIZE, Request
from tests import tiny
from tests.engine.scripted import GREEDY, run


class Latest(Executor):
    """Runs a job only when its result is asked for, so that whatever does not wait for a copy goes wrong."""

    def __init__(self, *_):
        self.jobs = deque()

    def submit(self, work, *args):
        future = Future()
        self.jobs.append((future, work, args))

        def result():
            while not future.done():
                first, work, args = self.jobs.popleft()
                first.set_result(work(*args))

        future.result = result
        return future


def tokens(seed, count):
    return random.Random(seed).choices(range(3, tiny.VOCAB_SIZE), k=count)


def take_turns(engine, length, chats=3, turns=2, reply=4, greedy=GREEDY):
    """Every other chat is greedy, and the others are seeded. Returns the replies, and the tokens that each has read."""
    texts, replies, read = [tokens(chat, length) for chat in range(chats)], [], []
    for turn in range(turns):
        for chat, text in enumerate(texts):
            sampling = replace(greedy, temperature=0.8, seed=chat) if chat % 2 else greedy
            text += tokens(100 + turn, 5)
            replies += run(engine, Request(0, tuple(text), reply, sampling, ignore_eos=True, logprobs=0))
            read.append(len(text) - replies[-1].end.cached_tokens)
            text += replies[-1].tokens
    return replies, read


def assert_only_new_tokens_are_read(start, options, length, *, tolerance=0, chats=3):
    """`start` makes an engine. Its replies must be those of one without a second tier."""
    expected, _ = take_turns(start(replace(options, sysmem_kv_cache=0)), length, chats)
    replies, read = take_turns(engine := start(options), length, chats)
    assert_same(replies, expected, tolerance)
    assert max(read[chats:]) < PAGE_SIZE + 5
    assert all(reply.end.restored_tokens for reply in replies[chats:])
    assert all(
        reply.end.cached_tokens < own.end.cached_tokens
        for reply, own in zip(expected[chats:], replies[chats:], strict=True)
    )
    return engine


def assert_same(replies, expected, tolerance=0):
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    for reply, other in zip(replies, expected, strict=True):
        assert all(abs(a.logprob - b.logprob) <= tolerance for a, b in zip(reply.logprobs, other.logprobs, strict=True))
