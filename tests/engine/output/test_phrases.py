"""The search behind stop strings and banned strings, against plain string methods."""

import random
import tracemalloc

from kodkod.engine.output.bans import BanFinder
from kodkod.engine.output.phrases import Phrases


def words(draw, count, letters="ab"):
    return ["".join(draw.choices(letters, k=draw.randint(1, 6))) for _ in range(count)]


def test_every_match_and_the_longest_partial_are_found():
    draw = random.Random(0)
    for _ in range(200):
        strings, text, partial = set(words(draw, draw.randint(1, 6))), "", ""
        search = Phrases(frozenset(strings))
        for char in draw.choices("aabbc", k=30):
            text += char
            partial, found = search.step(partial, char)
            assert found == sorted(filter(text.endswith, strings), key=len, reverse=True)
            starts = [string[:cut] for string in strings for cut in range(len(string))]
            assert partial == max(filter(text.endswith, starts), key=len)


def test_a_ban_is_found_in_the_token_where_it_began_after_any_rewinds():
    draw = random.Random(0)
    for _ in range(200):
        strings, tokens = [word + "c" for word in words(draw, 3)], []
        finder = BanFinder(string.upper() for string in strings)
        for token in words(draw, 30, "aabbc"):
            tokens.append(token)
            text = "".join(tokens)
            found, hits = finder.push(token.encode()), [(text.find(s) + len(s), -len(s)) for s in strings if s in text]
            assert bool(found) == bool(hits)
            if found:
                end, start = min(hits)[0], sum(min(hits))
                assert found.text == text[start:end]
                assert len("".join(tokens[: found.token])) <= start < len("".join(tokens[: found.token + 1]))
                del tokens[found.token :]


def test_a_long_ban_that_keeps_matching_takes_linear_memory():
    def peak(length):
        tracemalloc.start()
        try:
            finder = BanFinder(["a" * length + "b"])
            assert not any(finder.push(b"a") for _ in range(length))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3000) < 30 * peak(300)
