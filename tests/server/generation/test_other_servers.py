"""The request fields of vLLM, llama.cpp and others: each one acts on the reply, or is refused by its name."""

import json
from pathlib import Path

import pytest

from tests.server.embedded import embedded  # isort: split

from tokenizers import Tokenizer

from kodkod.server.generation.notices import MAX_NOTICES
from kodkod.server.http.keys import KeyFile
from tests.server.reciting import Reciter, base_vocabulary, template_named

COMPLETIONS = "/v1/completions"
REQUESTS = Path(__file__).parents[2] / "data/requests"
HELLO = [{"role": "user", "content": "Hello"}]
TAGS = ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<think>", "</think>", "<|unused|>"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = base_vocabulary(tmp_path_factory.mktemp("vocabulary"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def reciter(folder):
    with embedded() as server:
        yield Reciter(server, folder)


def complete(reciter, reply, **body):
    reciter.load(template_named("chatml"), reply)
    return reciter.ask({"prompt": "Say", "temperature": 0, **body}, COMPLETIONS)


def sampling(reciter, **body):
    complete(reciter, "", **body)
    return reciter.requests[-1].sampling


def test_fields_that_shape_the_text(reciter):
    (three,), (four,) = (reciter.tokenizer.encode(digit) for digit in "34")
    cases = [
        ({"stop_token_ids": [three]}, "12"),
        ({"stop_token_ids": [four], "stop": [three]}, "12"),
        ({"stop_token_ids": [three], "include_stop_str_in_output": True}, "123"),
        ({"stop": "34", "include_stop_str_in_output": True}, "1234"),
        ({"include_stop_str_in_output": True}, "12345"),
        ({"bad_words": ["4"], "banned_strings": ["9"]}, "123"),
        ({"max_output_tokens": 2}, "12"),
        ({"guided_choice": [""]}, ""),
        ({"guided_choice": ["", "123"]}, "123"),
        ({"structured_outputs": {"choice": ["12", "9"]}}, "12"),
        ({"structured_outputs": {"regex": "1[0-9]{2}"}}, "123"),
        ({"structured_outputs": {"grammar": 'root ::= "17"'}}, "17"),
        ({"structured_outputs": {"json": {"const": 7}, "regex": None}}, "7"),
        ({"logit_bias": [[three, -100]]}, "12"),
        ({"logit_bias": [[three, False]]}, "12"),
        ({"logit_bias": {three: False}}, "12"),
    ]
    for body, text in cases:
        assert complete(reciter, "12345", **body).get("text") == text, body


def test_do_sample_false_is_greedy_at_any_temperature(reciter):
    hot = {"temperature": 10, "min_temp": 9, "max_temp": 10, "max_tokens": 50, "ignore_eos": True, "seed": 1}
    assert complete(reciter, "12345" * 10, **hot)["text"] != "12345" * 10
    assert complete(reciter, "12345" * 10, **hot, do_sample=False)["text"] == "12345" * 10


def test_special_tokens_are_skipped_on_request_and_still_match_stop_strings(reciter):
    cases = [({}, "a<|im_start|>b"), ({"skip_special_tokens": True}, "ab")]
    cases += [({"skip_special_tokens": True, "stop": "<|im_start|>b"}, "a")]
    for body, text in cases:
        assert complete(reciter, "a<|im_start|>b", **body)["text"] == text


def test_skipping_special_tokens_loses_no_thought_and_no_call(reciter):
    said = '<think>Hm.</think>a<|unused|>b[TOOL_CALLS]now[CALL_ID]abcdefghi[ARGS]{"zone": "UTC"}'
    reciter.load(template_named("chatml"), said, tool_format="mistral", reasoning=True)
    tools = [{"type": "function", "function": {"name": "now"}}]
    reply = reciter.ask({"messages": HELLO, "tools": tools, "temperature": 0, "skip_special_tokens": True})
    assert (reply["reasoning_content"], reply["content"]) == ("Hm.", "ab")
    assert reply["calls"] == [{"name": "now", "arguments": {"zone": "UTC"}}]


def test_thoughts_are_left_out_on_request(reciter):
    reciter.load(template_named("chatml"), "<think>Hm.</think>Yes", reasoning=True)
    replies = [reciter.ask({"messages": HELLO, "temperature": 0, "include_reasoning": on}) for on in (True, False)]
    assert [(reply["reasoning_content"], reply["content"]) for reply in replies] == [("Hm.", "Yes"), ("", "Yes")]


def test_a_prompt_is_cut_to_its_end_on_request(reciter):
    for prompt in ("123456", reciter.tokenizer.encode("123456")):
        assert complete(reciter, "x", prompt=prompt, truncate_prompt_tokens=2, echo=True)["text"] == "56x"
    assert complete(reciter, "x", prompt="1" * 9000 + "2", truncate_prompt_tokens=-1, max_tokens=8000)["text"] == "x"
    assert reciter.prompt == "1" * 191 + "2"


def test_guidance_reads_the_negative_prompt(reciter):
    """The model recites by position, and at a scale of 0 only the negative prompt counts."""
    assert complete(reciter, "12345", prompt="7", negative_prompt="777", guidance_scale=0)["text"] == "345"
    assert complete(reciter, "12345", prompt="7", negative_prompt="777", guidance_scale=1)["text"] == "12345"


REFUSED = [
    {"suffix": "end"},
    {"mirostat_mode": 1},
    {"mirostat": 1},
    {"best_of": 3},
    {"num_beams": 2},
    {"length_penalty": 0},
    {"no_repeat_ngram_size": 3},
    {"prompt_logprobs": 0},
    {"sampler_order": [5, 0]},
    {"detokenize": False},
    {"options": {"temperature": 0}},
    {"rep_pen_slope": 3, "rep_pen": 1.2},
    {"structured_outputs": {"whitespace_pattern": " "}},
    {"truncate_prompt_tokens": 0},
    {"logit_bias": [[12]]},
    {"token_healing": True, "regex": "a"},
    {"token_healing": True, "guidance_scale": 2},
]


@pytest.mark.parametrize("asked", [{"prompt": "Say"}, {"messages": HELLO}], ids=["completion", "chat"])
def test_a_field_that_cannot_apply_is_refused_by_name(reciter, asked):
    reciter.load(template_named("chatml"))
    for body in REFUSED:
        response = reciter.server.post(**asked, **body, stream=True)
        assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(body)))
    assert not reciter.requests
    neutral = {"suffix": "", "mirostat": 0, "best_of": 2, "n": 2, "num_beams": 1, "length_penalty": 1.0, "options": {}}
    assert len(reciter.server.complete(**asked, **neutral, detokenize=True, made_up=[1])["choices"]) == 2


def test_made_up_fields_leave_room_for_other_notices(folder, caplog):
    with embedded() as server:
        reciter = Reciter(server, folder)
        complete(reciter, "", **{f"made_up_{index}": 1 for index in range(2 * MAX_NOTICES)})
        complete(reciter, "", banned_tokens=[10**6])
    assert "banned_tokens" in caplog.messages[-1] and len(caplog.messages) < MAX_NOTICES


def test_an_empty_window_in_llama_cpps_names_turns_its_penalties_off(reciter):
    penalties = {"repeat_penalty": 2, "presence_penalty": 1, "dry_multiplier": 0.8}
    cases = [
        ({"repeat_last_n": 0}, (1, 0, 0.8)),
        ({"dry_penalty_last_n": 0}, (2, 1, 0)),
        ({"repeat_last_n": -1, "dry_penalty_last_n": -1}, (2, 1, 0.8)),
        ({"repeat_last_n": 0, "dry_penalty_last_n": 0, "rep_pen_range": 0}, (2, 1, 0.8)),
    ]
    for body, wanted in cases:
        got = sampling(reciter, **penalties, **body)
        assert (got.repetition_penalty, got.presence_penalty, got.dry_multiplier) == wanted, body
    captured = json.loads((REQUESTS / "sillytavern-text-default.json").read_text())["body"]
    got = sampling(reciter, **captured | {"dry_multiplier": 0.8})
    assert (got.repetition_penalty, got.penalty_range, got.dry_multiplier, got.dry_range) == (1.1, 0, 0.8, 0)


def test_a_loop_is_cut_with_length_unless_a_constraint_holds(reciter):
    zeros = json.dumps([0] * 30, separators=(",", ":"))
    cut = complete(reciter, zeros, loop_detect_window=20)
    assert cut["finish_reason"] == "length" and len(cut["text"]) < len(zeros)
    whole = complete(reciter, zeros, loop_detect_window=20, json_schema={"type": "array", "minItems": 30})
    assert (whole["text"], whole["finish_reason"]) == (zeros, "stop")


@pytest.mark.parametrize("text", ["1" * 9000, "1" * 100_000], ids=["counted", "far beyond"])
def test_every_overflow_has_the_words_that_agents_look_for(reciter, text):
    reciter.load(template_named("chatml"))
    guided = {"prompt": "Say", "negative_prompt": text, "guidance_scale": 2}
    for body in ({"prompt": text}, {"prompt": [5] * len(text)}, {"messages": [{"content": text}]}, guided):
        error = reciter.server.post(**body).json()["error"]
        assert "prompt is too long" in error["message"] and error["code"] == "context_length_exceeded"


def test_a_cached_prefix_is_found_only_with_its_key_and_salt(folder, tmp_path):
    (keys := tmp_path / "api_tokens.yml").write_text("api_key: [first-key, second-key]\nadmin_key: third-key\n")
    with embedded(KeyFile(keys)) as server:
        Reciter(server, folder).load(None)

        def cached(headers, **body):
            reply = server.http.post(COMPLETIONS, json={"prompt": [5] * 130, "max_tokens": 1, **body}, headers=headers)
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        first = {"x-api-key": "first-key"}
        assert [cached({"x-api-key": key}) for key in ("first-key", "second-key", "third-key")] == [0, 0, 0]
        assert cached({"Authorization": "Bearer first-key"}) == 128
        assert [cached(first, cache_salt="mine") for _ in range(2)] == [0, 128]
        assert cached({"x-api-key": "second-key"}, cache_salt="mine") == 0
        assert [cached(first, cache_prompt=False) for _ in range(2)] == [0, 0]
