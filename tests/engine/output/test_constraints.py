"""Constraints and reasoning blocks in the engine, on models that would rather say something else."""

import json
import threading
from collections import defaultdict

import pytest

from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.protocol.types import Constraint, Failed, Reasoning, Request, Sampling
from kodkod.text.constraints.compiler import Compiler
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.scripted import GREEDY, Reply, babbling, digest, drain, run, scripted_engine, wishing
from tests.text.vocabularies import sentencepiece, tagged

pytest.importorskip("llguidance")

PROMPT = (40, 41, 42)
SHORT = {"type": "string", "maxLength": 6}
SCHEMA = {
    "type": "object",
    "properties": {"name": SHORT, "città": SHORT},
    "required": ["name", "città"],
    "additionalProperties": False,
}
OBJECT = Constraint("json_schema", '{"type": "object"}')
OPEN, CLOSED = Reasoning("<think>", "</think>", True), Reasoning("<think>", "</think>", False)


def regex(*patterns):
    return tuple(Constraint("regex", pattern) for pattern in patterns)


@pytest.fixture(params=["byte-level", "tagged", "sentencepiece"])
def folder(request, tmp_path):
    build = {"tagged": tagged, "sentencepiece": sentencepiece}.get(request.param)
    return build(tmp_path) if build else tiny.TOKENIZER


def encode(tokenizer, text):
    """Without SentencePiece's leading space. A "~" forces a boundary between tokens."""
    parts = [tokenizer.encode(part, add_bos=False) for part in text.split("~")]
    spaced = tokenizer.token_bytes(tokenizer.encode("1", add_bos=False)[0]) == b" "
    return [token for part in parts for token in part[spaced:]]


def answer(*wishes, folder=tiny.TOKENIZER, **request):
    tokenizer = Tokenizer(folder)
    script = wishing(PROMPT, *(encode(tokenizer, wish) for wish in wishes), size=tokenizer.size)
    request.setdefault("max_tokens", 60)
    return run(scripted_engine(script, folder=folder)[0], Request(0, PROMPT, sampling=GREEDY, **request))[0]


@pytest.mark.parametrize("overlap", [False, True])
def test_p18_every_sample_validates_through_preemption_and_despite_stops(folder, overlap, monkeypatch):
    jsonschema = pytest.importorskip("jsonschema")
    tokenizer = Tokenizer(folder)
    script = babbling(tokenizer.size, favoured=tokenizer.special_ids)
    engine, _ = scripted_engine(script, folder=folder, overlap=overlap, cache_size=384)
    vacate, vacated = Scheduler._vacate, []
    monkeypatch.setattr(Scheduler, "_vacate", lambda *arguments: vacated.append(vacate(*arguments)))
    shared = {
        "constraints": (Constraint("json_schema", json.dumps(SCHEMA)),),
        "stop_strings": ("\n", "me"),
        "stop_tokens": tuple(encode(tokenizer, ":")),
    }
    thinking = Reasoning("<think>", "</think>", True, budget=5)
    requests = [
        Request(key, (50,) * 100, None, Sampling(seed=key), reasoning=thinking if key % 2 else None, **shared)
        for key in range(20)
    ]
    replies = run(engine, *requests)
    for key, reply in enumerate(replies):
        assert reply.end.reason == "stop"
        jsonschema.validate(json.loads(reply.text.split("</think>")[key % 2]), SCHEMA)
    assert len({reply.text for reply in replies}) == 20 and replies[-1].end.cached_tokens == 64
    assert len(vacated) > 20, "no one was preempted"
    assert run(engine, requests[3])[0].tokens == replies[3].tokens


@pytest.mark.parametrize("extra", [{}, {"ignore_eos": True}, {"min_tokens": 30}, {"max_tokens": 1}])
def test_a_complete_grammar_ends_the_reply(extra):
    reply = answer("x", "7777", constraints=(Constraint("gbnf", "root ::= [0-9]"),), **extra)
    assert (reply.text, reply.end.reason, reply.end.completion_tokens) == ("7", "stop", 1)


def test_a_tokenizer_without_an_end_token_stops_too(tmp_path):
    reply = answer("no", folder=sentencepiece(tmp_path, eos_token=None), constraints=regex("yes|no"))
    assert not Tokenizer(tmp_path).eos_ids and (reply.text, reply.end.reason) == ("no", "stop")


def test_an_empty_reply_needs_no_token():
    reply = answer("x", constraints=regex(""), score_prompt=True)
    assert (reply.text, reply.end.reason, len(reply.scored)) == ("", "stop", 2)


def test_a_prompt_that_ends_inside_a_character_adds_nothing_to_the_reply():
    prompt = tuple(Tokenizer(tiny.TOKENIZER).encode("🦊")[:2])
    assert run(scripted_engine(digest)[0], Request(0, prompt, constraints=regex("1")))[0].text == "1"


def test_the_end_token_comes_only_where_the_grammar_may_end():
    reply = answer("1", constraints=regex("1{3,}"))
    assert (reply.text, reply.end.stop_text) == ("111", "<|im_end|>")
    assert answer("1", constraints=regex("1{3,}"), min_tokens=5).text == "11111"
    assert answer("1", constraints=regex("1{3,}"), max_tokens=2).end.reason == "length"


def test_several_constraints_all_hold(folder):
    assert answer("1a", "a1", "11", folder=folder, constraints=regex("[0-9].", ".[0-9]")).text == "11"


def test_constraints_that_force_different_spellings_agree():
    words = ["atheta", "mention", "intern", "theme", "lathe", "stata", "reta"]
    for word in words:
        for cut in range(1, len(word)):
            assert answer(constraints=regex(word + "!", word[:cut] + "[a-z]*!")).text == word + "!"


def test_a_dead_end_fails_only_its_request():
    engine, _ = scripted_engine(digest)
    dead, bad, good = run(
        engine,
        Request(0, PROMPT, 9, constraints=regex("1[ab]", "1[cd]")),
        Request(1, PROMPT, 9, constraints=regex("([")),
        Request(2, PROMPT, 9, GREEDY),
    )
    assert isinstance(dead.end, Failed) and "no token meets" in dead.end.message and dead.text in ("", "1")
    assert isinstance(bad.end, Failed) and "regex" in bad.end.message and not bad.outputs
    assert good.end.completion_tokens == 9


def test_a_limit_of_llguidance_fails_the_request():
    rules = "".join(f'r{n}: "b" "c"* "{n}"\n' for n in range(2500))
    source = "start: /[ax]/ (" + " | ".join(f"r{n}" for n in range(2500)) + ")\n" + rules
    reply = answer("ab", constraints=(Constraint("lark", source),))
    assert isinstance(reply.end, Failed) and "cannot go on" in reply.end.message


@pytest.mark.parametrize("tag", ["<tool_call>", "[TOOL_CALLS]"])
def test_a_tag_in_a_grammar_is_forced_as_its_own_token(tmp_path, tag):
    source = f'start: "{tag}" %json {{"const": 1}} "</tool_call>"'
    reply = answer(folder=tagged(tmp_path), constraints=(Constraint("lark", source),))
    assert reply.tokens == Tokenizer(tmp_path).encode(f"{tag}1</tool_call>") and len(reply.tokens) == 3


def test_a_tag_is_forced_whole_even_if_another_token_could_straddle_its_end(tmp_path):
    source = 'start: "<tool_call>" %json {"type": "object"}'
    reply = answer("<~tool_call>{}", folder=tagged(tmp_path), constraints=(Constraint("lark", source),), max_tokens=1)
    assert reply.text == "<tool_call>"


def test_special_tokens_stay_out_of_strings_unless_the_grammar_names_them():
    string = (Constraint("json_schema", '{"type": "string"}'),)
    assert answer('"<|im_start|>"', '"<|im_end|>"', '"x"', constraints=string).text == '"x"'
    assert answer(constraints=regex(r"<\|im_start\|>")).tokens == [1]
    for text in ("<|im_start|>", "<|im_end|>"):
        reply = answer(constraints=regex("".join(f"\\x{ord(char):x}" for char in text)))
        assert reply.text == text and min(reply.tokens) > 2


@pytest.mark.parametrize(
    ("pattern", "banned", "text", "cause"),
    [
        ("[a-z ]+", (), "on t", "stop_string"),
        ("[a-z ]+", ("he end of",), "on t", "stop_string"),
        ("[a-z ]{6,}", (), "on the end t", "stop_string"),
        ("[a-z ]+!", (), "on the end then!", "stop_token"),
    ],
)
def test_a_stop_string_counts_only_if_the_text_before_it_is_complete(pattern, banned, text, cause):
    reply = answer("on the end then!", constraints=regex(pattern), stop_strings=("he",), banned_strings=banned)
    assert (reply.text, reply.end.cause) == (text, cause)


@pytest.mark.parametrize("pattern", ["1+", "1{50}"])
def test_repeats_under_a_constraint_are_no_loop(pattern):
    reply = answer("1" * 50, constraints=regex(pattern), loop_window=10)
    assert (reply.text, reply.end.reason, reply.end.cause) == ("1" * 50, "stop", "stop_token")


def test_a_banned_string_rewinds_the_grammar(folder):
    rule = {"folder": folder, "constraints": regex("1(yes|no)2")}
    assert answer("1yes2", banned_strings=("YES2",), **rule).text == "1no2"
    reply = answer("1yes2", banned_strings=("2",), **rule)
    assert reply.end.reason == "stop" and "2" in reply.text  # where nothing else is allowed, the constraint wins


@pytest.mark.parametrize(
    ("reasoning", "wishes"),
    [
        (OPEN, ["hm {</think>{}"]),
        (OPEN, ["hm</~thi~nk~>~\n~\n~{}"]),
        (OPEN, ['hm</think~>{"a":1}']),
        (OPEN, ["hm", "hm<|im_start|></think>{}"]),
        (OPEN, ["</think>" + "\n" * 5 + "{}", "</think>" + "\n" * 4 + "{}"]),
        (CLOSED, ["<think>hm</think>{}"]),
        (CLOSED, ["hm", "{}"]),
    ],
)
def test_the_constraint_starts_after_the_reasoning(folder, reasoning, wishes):
    reply = answer(*wishes, folder=folder, constraints=(OBJECT,), reasoning=reasoning)
    assert (reply.tokens, reply.end.reason) == (encode(Tokenizer(folder), wishes[-1]), "stop")


def test_a_token_that_ends_the_tag_and_breaks_the_constraint_is_taken_back(tmp_path):
    wishes = ("hm</think~>no", "hm</think~>~{}")
    assert answer(*wishes, folder=tagged(tmp_path), constraints=(OBJECT,), reasoning=OPEN).text == "hm</think>{}"


@pytest.mark.parametrize("wish", ["<tool>", "<think>hm</think><tool>"])
def test_an_answer_may_begin_like_the_start_tag(folder, wish):
    assert answer(wish, folder=folder, constraints=regex("<tool>|x"), reasoning=CLOSED).text == wish


def test_a_banned_string_rewinds_out_of_the_block_and_back_into_it(folder):
    rule = {"folder": folder, "constraints": regex("<t[12]"), "reasoning": CLOSED}
    wishes = ("<think>a</think><t1", "<think>ab</think><t1")
    assert answer(*wishes, banned_strings=("</think><t1",), **rule).text.startswith("<think>ab")
    if len(encode(Tokenizer(folder), "<think>")) > 1:
        assert answer("<~t~hink>a", "<~t~2", banned_strings=("hink>a",), **rule).text == "<t2"


@pytest.mark.parametrize("constraints", [(), regex("!")])
@pytest.mark.parametrize(
    ("is_open", "budget", "wish", "text"),
    [
        (True, 3, "123456", "123 Enough.</think>"),
        (True, 0, "123456", " Enough.</think>"),
        (False, 2, "<think>123456", "<think>12 Enough.</think>"),
        (False, 0, "<think>123456", "<think> Enough.</think>"),
        (True, 2, "1🦊23", "1🦊 Enough.</think>"),
        (True, 3, "1<~/~x", "1</think>"),
        (True, 9, "1</think>", "1</think>"),
    ],
)
def test_the_budget_forces_its_message_and_the_end_tag(folder, constraints, is_open, budget, wish, text):
    reasoning = Reasoning("<think>", "</think>", is_open, budget, " Enough.")
    reply = answer(wish, folder=folder, reasoning=reasoning, constraints=constraints, banned_strings=("enough",))
    assert (reply.text.replace("\n", ""), reply.end.reason) == (text + "!" * len(constraints), "stop")


def test_the_budget_leaves_an_answer_alone():
    for wish in ("12345 <think>6789", "<think></think>123456789012"):
        assert answer(wish, reasoning=Reasoning("<think>", "</think>", False, 8)).text == wish


def test_copies_compile_once_while_other_replies_go_on(monkeypatch):
    compile_, gate, calls = Compiler.compile, threading.Event(), []

    def slow_compile(*arguments):
        calls.append(gate.wait(60))
        return compile_(*arguments)

    monkeypatch.setattr(Compiler, "compile", slow_compile)
    engine, _ = scripted_engine(digest)
    for key in range(4):
        engine.submit(Request(key, PROMPT, 5, constraints=regex("[12]")))
    engine.submit(Request(9, PROMPT, 5, GREEDY))
    engine.cancel(0)
    replies = defaultdict(Reply)
    for event in (event for _ in range(7) for event in engine.step()):
        replies[event.id].add(event)
    waiting = engine.stats().waiting
    gate.set()
    assert (list(replies), replies[9].end.reason, waiting) == ([9], "length", 3)
    drain(engine, replies)
    assert calls == [True] and 0 not in replies and all(replies[key].text in ("1", "2") for key in (1, 2, 3))
