"""min_tokens, banned strings, token healing and loop detection, on models whose output is scripted."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import torch

from kodkod.engine.output.loops import LoopDetector
from kodkod.errors import KodkodError
from kodkod.protocol.types import Finished, Request
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.scripted import GREEDY, babbling, continuation, digest, reciting, run, scripted_engine, wishing
from tests.text.vocabularies import sentencepiece

TOKENIZER = Tokenizer(tiny.TOKENIZER)
PROMPT = (40, 41, 42)
encode = TOKENIZER.encode


def answer(*wishes, **request):
    engine, _ = scripted_engine(wishing(PROMPT, *map(encode, wishes)))
    return run(engine, Request(0, PROMPT, sampling=GREEDY, **request))[0]


def test_the_end_names_its_cause():
    assert answer("12", stop_tokens=tuple(encode("2"))).end == Finished(0, "stop", 2, 0, "stop_token", "2")
    assert answer("1234", stop_strings=("4", "23")).end == Finished(0, "stop", 3, 0, "stop_string", "23")


def test_tokens_that_the_model_suppresses_come_only_if_they_are_allowed_by_id(tmp_path):
    shutil.copy(tiny.TOKENIZER / "tokenizer.json", tmp_path)
    config = tmp_path / "generation_config.json"
    config.write_text(json.dumps({"suppress_tokens": [*encode("1"), 10**6]}))
    engine, _ = scripted_engine(wishing(PROMPT, encode("1"), encode("2")), folder=tmp_path)
    assert run(engine, Request(0, PROMPT, 1, GREEDY))[0].text == "2"
    assert run(engine, Request(1, PROMPT, 1, replace(GREEDY, allowed_tokens=tuple(encode("12")))))[0].text == "1"
    config.write_text('{"suppress_tokens": "1"}')
    with pytest.raises(KodkodError, match="suppress_tokens"):
        Tokenizer(tmp_path)


def test_min_tokens_masks_end_and_stop_tokens():
    wishes = ("1", "12", "13", "134", "1345")
    assert answer(*wishes, min_tokens=3, stop_tokens=tuple(encode("2"))).text == "134"
    assert answer(*wishes, min_tokens=1).text == "1"


@pytest.mark.parametrize(("min_tokens", "text"), [(2, "1"), (3, "1234"), (6, "1234237")])
def test_min_tokens_overrules_stop_strings(min_tokens, text):
    assert answer("1234237", stop_strings=("23",), min_tokens=min_tokens).text == text


@pytest.mark.parametrize(
    ("banned", "first"),
    [("red fox", "1Red FOX"), ("straße", "1STRASSE"), ("ΦΩΣ", "1φως"), ("🦊", "1🦊"), ("本", "1本")],
)
def test_p24_a_banned_string_is_taken_back_from_its_first_token(banned, first):
    reply = answer(first, "12", banned_strings=("", banned), logprobs=0)
    assert (reply.text, reply.end.completion_tokens) == ("12", 3)
    assert [logprob.token for logprob in reply.logprobs] == reply.tokens == encode("12")


def test_text_is_held_only_while_it_could_become_banned():
    reply = answer("123412", banned_strings=("124",))
    assert (reply.text, reply.end.completion_tokens) == ("123412", 7)
    assert answer("1234", banned_strings=("234",), max_tokens=3).text == "123"
    engine, _ = scripted_engine(reciting(PROMPT, encode("01235")), overlap=False)
    engine.submit(Request(0, PROMPT, 9, GREEDY, banned_strings=("124",)))
    assert ["".join(event.text for event in engine.step()) for _ in range(5)] == ["0", "", "", "123", "5"]


def test_a_resampled_token_can_complete_an_earlier_ban_or_stop():
    wishes = ("1234", "15", "6")
    assert answer(*wishes, banned_strings=("234", "15")).text == "6"
    reply = answer(*wishes, banned_strings=("234",), stop_strings=("15",))
    assert (reply.text, reply.end.stop_text) == ("", "15")


def test_a_stop_string_in_held_text_drops_the_tokens_after_it():
    reply = answer("0123", banned_strings=("1239",), stop_strings=("2",))
    assert (reply.text, reply.end) == ("01", Finished(0, "stop", 3, 0, "stop_string", "2"))


def test_a_rewind_to_the_prompt_scores_it_once():
    reply = answer("12", "3", banned_strings=("12",), score_prompt=True)
    assert (reply.text, len(reply.scored)) == ("3", 2)


def test_a_ban_that_many_tokens_break_costs_few_steps():
    logits = torch.tensor([float(b"t" in TOKENIZER.token_bytes(token).lower()) for token in range(tiny.VOCAB_SIZE)])
    logits[:3], logits[encode("7")] = 0, 0.5
    engine, segment = scripted_engine(lambda context: logits, overlap=False)
    assert run(engine, Request(0, PROMPT, 2, GREEDY, banned_strings=("t",)))[0].text == "77"
    assert len(segment.batches) <= 12 < logits.sum()


def avoiding(script, prompt, banned, count):
    """Greedy decoding with rewinds, on the whole text and without a cache."""
    tokens, forbidden = [], [set()]
    while len(tokens) < count:
        ranked = script([*prompt, *tokens]).argsort(descending=True).tolist()
        tokens.append(next(token for token in ranked if token not in forbidden[-1]))
        forbidden.append(set())
        text = TOKENIZER.decode(tokens).lower()
        if found := [(text.find(ban) + len(ban), text.find(ban)) for ban in banned if ban in text]:
            at = next(at for at in range(len(tokens)) if len(TOKENIZER.decode(tokens[: at + 1])) > min(found)[1])
            forbidden[at].add(tokens[at])
            del tokens[at:], forbidden[at + 1 :]
    return tokens


@pytest.mark.parametrize("overlap", [False, True])
def test_rewinds_across_pages_and_preemption_leave_the_cache_right(overlap):
    script = babbling(favoured=[token for text in ("t", "T", "h", "e", "he", "th", "te") for token in encode(text)])
    banned = ("the", "tt", "heh", "eet")
    engine, _ = scripted_engine(script, overlap=overlap, cache_size=384, chunk_size=70)
    prompts = [(5,) * length for length in (58, 60, 62, 63, 64, 126)]
    requests = [Request(key, prompt, 70, GREEDY, banned_strings=banned) for key, prompt in enumerate(prompts)]
    replies = run(engine, *requests)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.tokens == avoiding(script, prompt, banned, 70)


@pytest.mark.parametrize("overlap", [False, True])
def test_pages_filled_before_and_after_a_rewind_are_found_under_their_own_tokens(overlap):
    prompt, first, second = (5,) * 62, encode("12345"), encode("6789")
    wish = wishing(prompt, first, second)
    engine, _ = scripted_engine(lambda context: digest(context) if context[-1] == 9 else wish(context), overlap=overlap)
    assert run(engine, Request(0, prompt, 9, GREEDY, banned_strings=("12345",)))[0].text == "6789"
    for said in (first, second):
        [reply] = run(engine, Request(0, (*prompt, *said, 9), 1, GREEDY))
        assert (reply.end.cached_tokens, reply.tokens) == (64, continuation(digest, (*prompt, *said, 9), 1))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("wishes", "request_", "text", "count"),
    [
        (["2", " the3"], {}, "e3", 3),
        (["2", " th3"], {}, "3", 2),
        ([" th34"], {"max_tokens": 1}, "3", 1),
        ([" the34"], {"max_tokens": 1}, "e", 1),
        ([" the3", " that"], {"banned_strings": ("e3", "th")}, "at", 2),
        ([" the3"], {"stop_strings": ("th",), "stop_tokens": tuple(encode(" the"))}, "e3", 3),
    ],
)
def test_healing_chooses_the_last_token_again(overlap, wishes, request_, text, count):
    engine, _ = scripted_engine(wishing(PROMPT, *map(encode, wishes)), overlap=overlap)
    [reply] = run(engine, Request(0, (*PROMPT, *encode(" th")), sampling=GREEDY, token_healing=True, **request_))
    assert (reply.text, reply.end.completion_tokens) == (text, count)


def test_healing_never_grows_into_a_special_token():
    engine, _ = scripted_engine(wishing(PROMPT, [1], encode("<3")))
    assert run(engine, Request(0, (*PROMPT, *encode("<")), 5, GREEDY, token_healing=True))[0].text == "3"


def test_healing_with_sentencepiece(tmp_path):
    tokenizer = Tokenizer(sentencepiece(tmp_path))
    script = wishing(tokenizer.encode("is"), tokenizer.encode("blue", False), size=tokenizer.size)
    request = Request(0, tuple(tokenizer.encode("is bl")), 5, GREEDY, token_healing=True)
    assert run(scripted_engine(script, folder=tmp_path)[0], request)[0].text == "ue"


@pytest.mark.parametrize(
    ("prompt", "request_"),
    [(encode(" th"), {}), ([40, 1], {}), ([40, 400], {}), ([40, *encode(" th")], {"score_prompt": True})],
)
def test_some_prompts_are_not_healed(prompt, request_):
    engine, _ = scripted_engine(digest, vocab_size=512)
    [reply] = run(engine, Request(0, tuple(prompt), 3, GREEDY, token_healing=True, **request_))
    assert reply.tokens == continuation(digest, prompt, 3)


def test_a_loop_ends_the_reply():
    reply = answer("98" + "123" * 20, loop_window=12)
    assert (reply.text, reply.end) == ("98" + "123" * 4, Finished(0, "length", 14, 0, "loop_detected"))
    assert answer("123" * 20, loop_window=12, min_tokens=20).end.completion_tokens == 20
    assert answer("1234567" * 5, loop_window=12).end.cause == "stop_token"


def first_loop(tokens, window):
    """The length at which the detector fires, and how often it looked."""
    detector, looks = LoopDetector(window, 0), 0
    for length in range(1, len(tokens) + 1):
        if length >= detector.due:
            looks += 1
            if detector.found(tokens[:length]):
                return length, looks
    return None, looks


def test_loops_are_found_at_their_first_token_by_the_definition():
    rng, found = random.Random(0), 0
    for _ in range(600):
        window, tokens = rng.randint(1, 24), []
        while len(tokens) < 60:
            tokens += rng.choices([0, 55_296, 200_000], k=rng.randint(1, 13)) * rng.randint(1, 3)
        ends = (
            end
            for end in range(window, len(tokens) + 1)
            for period in range(1, window // 2 + 1)
            if all(tokens[at] == tokens[at - period] for at in range(end - window + period, end))
        )
        expected = next(ends, None)
        found += expected is not None
        assert first_loop(tokens, window)[0] == expected
    assert 100 < found < 550


def test_ordinary_text_is_seldom_looked_at():
    assert first_loop(random.Random(0).choices(range(50), k=4000), 800) == (None, 17)
