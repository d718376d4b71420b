"""The API of a real server on the tiny EXL2 checkpoint, whose logits and text were computed by transformers."""

import json
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file
from tokenizers import Tokenizer

from tests.server.running import environment, serving

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # OpenAI's verdict on text completions

DATA = Path(__file__).parents[2] / "data"
TINY = DATA / "vectors/exl2/tiny-llama"
EXPECTED = json.loads((TINY / "expected.json").read_text())
GREEDY = {"prompt": EXPECTED["prompt"], "temperature": 0, "max_tokens": 16}
HELLO = [{"role": "user", "content": "Hello"}]
CONTEXT = 256


@pytest.fixture(scope="module")
def server():
    with serving(TINY, "--max-seq-len", CONTEXT, "--cache-size", 1024, "--devices", "cpu", "cpu") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0) as client:
        yield client


def text_of(server, **body):
    return server.complete(**body)["choices"][0]["text"]


def test_health_and_models(server, client):
    assert server.http.get("/health").json() == {"status": "healthy", "issues": []}
    assert [model.id for model in client.models.list()] == ["tiny-llama"]


def test_completion(client):
    reply = client.completions.create(model="any", logprobs=2, **GREEDY)
    (choice,) = reply.choices
    assert (reply.model, choice.text, choice.finish_reason) == ("tiny-llama", EXPECTED["greedy_text"], "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (30, 16, 46)
    assert choice.logprobs.token_logprobs == pytest.approx(EXPECTED["logprobs"], abs=0.2)
    assert [len(top) for top in choice.logprobs.top_logprobs] == [2] * 16
    offsets = [*choice.logprobs.text_offset, len(choice.text)]
    assert [choice.text[offsets[i] : offsets[i + 1]] for i in range(16)] == choice.logprobs.tokens


def test_chat_is_the_completion_of_the_rendered_prompt(server, client):
    prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    expected = server.complete(prompt=prompt, temperature=0, max_tokens=6, logprobs=3)["choices"][0]
    options = {"model": "any", "messages": HELLO, "temperature": 0, "max_completion_tokens": 6}
    whole = client.chat.completions.create(**options, logprobs=True, top_logprobs=3).choices[0]
    with client.chat.completions.stream(**options) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0]
    for choice in (whole, streamed):
        assert (choice.message.role, choice.message.content) == ("assistant", expected["text"])
    entries = whole.logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(expected["logprobs"]["token_logprobs"], abs=1e-3)
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == expected["text"]
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].token == entry.token for entry in entries)
    assert streamed.logprobs is None


def test_concurrent_requests_give_the_same_text_as_each_alone(server):
    def run(length):
        return text_of(server, **{**GREEDY, "prompt": EXPECTED["prompt_ids"][:length], "max_tokens": 8})

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, range(23, 31))) == [run(length) for length in range(23, 31)]


def test_choices_are_numbered_prompt_by_prompt(server):
    reply = server.complete(prompt=["one", EXPECTED["prompt"]], n=2, temperature=0, max_tokens=1, echo=True)
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert [choice["text"][:3] for choice in reply["choices"]] == ["one", "one", "Bir", "Bir"]
    assert reply["choices"][3]["text"] == EXPECTED["prompt"] + "T"
    length = len(Tokenizer.from_file(str(TINY / "tokenizer.json")).encode("one").ids)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (length + 30, 4)


@pytest.mark.parametrize("body", [{"prompt": "Hello"}, {"messages": HELLO}])
@pytest.mark.parametrize("include_usage", [False, True])
def test_p4_final_chunk_and_usage(server, body, include_usage):
    chunks = server.stream(**body, n=2, max_tokens=3, ignore_eos=True, stream_options={"include_usage": include_usage})
    if include_usage:
        last = chunks.pop()
        assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 6)
    assert all(len(chunk["choices"]) == 1 and not chunk.get("usage") for chunk in chunks)
    assert len({chunk["id"] for chunk in chunks}) == 1
    for index in range(2):
        *middle, final = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert final["finish_reason"] == "length" and not any(choice["finish_reason"] for choice in middle)
        assert middle[0]["delta"]["role"] == "assistant" if "messages" in body else final["text"] == ""


def test_p20_logprobs_are_of_the_raw_distribution_one_token_to_a_chunk(server):
    *chunks, _ = server.stream(**{**GREEDY, "temperature": 2}, top_k=1, logprobs=5, stop="ccc!")
    entries = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    assert [value for entry in entries for value in entry["token_logprobs"]] == pytest.approx(
        EXPECTED["logprobs"], abs=0.2
    )
    assert len(entries) == 16 and all(-20 < min(entry["top_logprobs"][0].values()) < -1 for entry in entries)


@pytest.mark.parametrize("max_tokens", [1, 0])
def test_p21_echo_scores_the_prompt(client, max_tokens):
    reference = load_file(TINY / "expected.safetensors")
    ids, logprobs = reference["input_ids"][0].tolist(), reference["logits"][0].float().log_softmax(-1)
    prompts = [ids, ids[:9], ids[:1]]
    reply = client.completions.create(
        model="any", prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        expected = [logprobs[at, token].item() for at, token in enumerate(prompt[1:])]
        expected += [logprobs[len(prompt) - 1].max().item()] * max_tokens
        assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=0.2)
    assert reply.choices[0].text.startswith(EXPECTED["prompt"] + EXPECTED["greedy_text"])


@pytest.mark.parametrize(
    "sampler", [{"temperature": 1e-7}, {"temperature": 1e-4}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
def test_p22_extreme_samplers_are_greedy(server, sampler):
    assert text_of(server, **{**GREEDY, "temperature": 1, **sampler}) == EXPECTED["greedy_text"]


@pytest.mark.parametrize("penalty", ["repetition_penalty", "rep_pen", "presence_penalty", "frequency_penalty"])
def test_penalties_break_up_the_repeated_letter(server, penalty):
    assert "ccc" in EXPECTED["greedy_text"]
    assert "cc" not in text_of(server, **GREEDY, **{penalty: 50})


def test_p23_logit_bias_applies_and_foreign_ids_are_dropped(server):
    assert text_of(server, **GREEDY, logit_bias={"9999999": 5, "-3": 5}) == EXPECTED["greedy_text"]
    assert "logit_bias names ids outside" in server.output()
    assert text_of(server, **GREEDY, logit_bias={"3": 1e300}) == "!" * 16


def test_p24_biases_bans_and_aliases_change_the_output(server):
    def first_ids(**body):
        return server.http.post("/v1/token/encode", json={"text": text_of(server, **GREEDY, **body)}).json()["tokens"]

    favourite = EXPECTED["greedy_ids"][0]
    assert first_ids()[0] == favourite
    for body in ({"logit_bias": {favourite: -100}}, {"custom_token_bans": str(favourite)}):
        assert first_ids(**body)[0] != favourite
    banned = text_of(server, **GREEDY, banned_strings=["iCCC"])
    assert "Iccc" in EXPECTED["greedy_text"] and banned.startswith("T") and "iccc" not in banned.lower()

    drawn = {**GREEDY, "temperature": 1, "seed": 3}
    assert text_of(server, **drawn, typical_p=0.2) == text_of(server, **drawn, typical=0.2) != text_of(server, **drawn)


@pytest.mark.parametrize(
    "sampler",
    [
        {"dry_multiplier": 50, "dry_allowed_length": 1, "temperature": 0},
        {"xtc_probability": 1, "xtc_threshold": 0.001},
        {"tfs": 0.1},
        {"top_a": 1, "temperature": 0.3},
        {"nsigma": 0.5},
        {"dynatemp_low": 0.05, "dynatemp_high": 0.1},
        {"smoothing_factor": 5},
        {"skew": 3},
        {"mirostat_mode": 2, "mirostat_tau": 1},
        {"adaptive_target": 0.5},
        {"temperature_last": True, "temperature": 10, "min_p": 0.5},
        {"rep_pen_range": 1, "rep_pen": 50, "temperature": 0},
        {"allowed_token_ids": [40, 41]},
    ],
    ids=lambda sampler: next(iter(sampler)),
)
def test_p24_no_sampler_is_ignored(server, sampler):
    drawn = {**GREEDY, "temperature": 1, "seed": 3, "max_tokens": 24}
    without = {name: value for name, value in list(sampler.items())[1:] if name != "dynatemp_high"}
    assert text_of(server, **drawn | sampler) != text_of(server, **drawn | without)


def test_p18_every_finished_reply_fits_the_schema(server):
    text = {"type": "string", "maxLength": 4}
    schema = {"type": "object", "properties": {"a": text, "b": text}, "required": ["a", "b"]}
    wrapped = {"name": "pair", "schema": schema | {"additionalProperties": False}}
    reply = server.complete(
        messages=HELLO, n=20, seed=1, response_format={"type": "json_schema", "json_schema": wrapped}
    )
    for choice in reply["choices"]:
        assert choice["finish_reason"] == "stop"
        pytest.importorskip("jsonschema").validate(json.loads(choice["message"]["content"]), wrapped["schema"])


def test_a_constraint_outranks_a_ban_and_a_contradiction_is_a_400(server):
    assert text_of(server, **GREEDY, regex_pattern="yes|no", banned_strings=["yes"]) == "no"
    assert text_of(server, **GREEDY, regex_pattern="a name(d|s)", banned_strings=["name", "d"]) == "a names"
    assert server.post(prompt="Hi", regex_pattern="abc", grammar_string='root ::= "x"').status_code == 400


def test_tokens_are_encoded_and_decoded_as_the_tokenizer_does(server):
    def post(route, **body):
        return server.http.post(f"/v1/token/{route}", json=body)

    reference, text = Tokenizer.from_file(str(TINY / "tokenizer.json")), "<|im_start|>user\nHello<|im_end|>\n"
    ids = reference.encode(text).ids
    assert post("encode", text=text).json() == post("encode", text=HELLO).json() == {"tokens": ids, "length": len(ids)}
    assert post("decode", tokens=ids).json() == {"text": text}
    assert post("decode", tokens=ids, decode_special_tokens=False).json() == {"text": "user\nHello\n"}
    reference.encode_special_tokens = True
    assert post("encode", text=text, encode_special_tokens=False).json()["tokens"] == reference.encode(text).ids != ids
    image = [{"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    for route, body in [("decode", {"tokens": [384]}), ("encode", {"text": 5}), ("encode", {"text": image})]:
        assert post(route, **body).status_code == 400


def test_p25_seeds(server):
    def sample(seed):
        reply = server.complete(prompt="Hello", temperature=2, max_tokens=20, ignore_eos=True, n=2, seed=seed)
        return [choice["text"] for choice in reply["choices"]]

    first = sample(7)
    assert first == sample(7) and first[0] != first[1]
    assert sample(-1) != sample(-1)
    assert sample(2**70) == sample(2**70)


def test_stop_strings_and_ids(server):
    assert text_of(server, **GREEDY, stop=":") == "T Iccce"
    assert text_of(server, **GREEDY, stop=["", EXPECTED["greedy_ids"][2]]) == "T I"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [CONTEXT, 300])
def test_p26_a_prompt_that_cannot_fit_is_refused_before_the_stream(client, length, stream):
    with pytest.raises(openai.BadRequestError, match=f"{length} tokens.*{CONTEXT} tokens") as caught:
        client.completions.create(model="any", prompt=[40] * length, stream=stream)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 0}, {"max_tokens": 10**30}])
def test_p26_a_prompt_that_fits_runs_to_the_limit(server, limit):
    body = {"prompt": [40] * (CONTEXT - 1), "ignore_eos": True, **limit}
    reply = server.complete(**body)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", CONTEXT)
    assert server.stream(**body)[-1]["choices"][0]["finish_reason"] == "length"


def test_a_prompt_that_fills_the_context_can_be_scored(server):
    reply = server.complete(prompt=[40] * CONTEXT, echo=True, logprobs=0, max_tokens=0)
    assert len(reply["choices"][0]["logprobs"]["tokens"]) == CONTEXT


def test_a_repeated_prompt_reports_cached_tokens(server):
    usages = [server.complete(prompt=[41] * 140, max_tokens=1)["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 128]


def test_the_official_client_understands_a_wrong_key(client):
    with pytest.raises(openai.AuthenticationError, match=r"api_tokens\.yml"):
        client.with_options(api_key="wrong").models.list()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_printed_curl_line_works(server):
    command = shlex.split(re.search(r"curl .*", server.output())[0].replace("Bearer KEY", f"Bearer {server.key}"))
    result = subprocess.run(command, capture_output=True, check=True, env=environment({"no_proxy": "*"}))
    assert json.loads(result.stdout)["object"] == "chat.completion"


def test_a_request_is_logged_without_its_key_or_text(server):
    server.complete(prompt="A secret " + "x" * 77, max_tokens=5, ignore_eos=True)
    server.expect(
        r"POST /v1/completions 200 in .* s: 8\d tokens in \(0 cached\), 5 out, queued .*length(; the cache .*)?\n"
    )
    assert "secret" not in server.output() and server.key not in server.output()


def test_the_serving_process_does_not_hold_torch(server):
    maps = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "tokenizers" in maps and "libtorch" not in maps
