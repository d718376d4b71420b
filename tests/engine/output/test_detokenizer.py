import random

import pytest
import tokenizers

from kodkod.engine.output.detokenizer import TextStream
from kodkod.protocol.types import Request, TokenLogprob
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.text.vocabularies import sentencepiece

BYTE_LEVEL = Tokenizer(tiny.TOKENIZER)


def stream(tokens, tokenizer=BYTE_LEVEL, prompt=(40,), **request):
    text = TextStream(tokenizer, Request(0, tuple(prompt), **request))
    outputs = []
    for token in tokens:
        outputs += text.push(token, TokenLogprob(token, -1.0, ()) if "logprobs" in request else None)
        if text.stopped:
            break
    return outputs + text.flush()


def texts(outputs):
    return [output.text for output in outputs]


@pytest.fixture(params=["byte-level", "sentencepiece"])
def tokenizer(request, tmp_path):
    return BYTE_LEVEL if request.param == "byte-level" else Tokenizer(sentencepiece(tmp_path))


def test_bytes_are_held_until_the_character_is_whole(tokenizer):
    tokens = tokenizer.encode("🦊 日本", add_bos=False)[-11:]
    outputs = stream(tokens, tokenizer)
    assert texts(outputs) == ["🦊", " ", "日", "本"]
    assert [len(output.tokens) for output in outputs] == [4, 1, 3, 3]
    assert texts(stream(tokens[:2], tokenizer)) == ["\ufffd"]


def test_a_prompt_may_end_inside_a_character():
    tokens = BYTE_LEVEL.encode("日🦊")
    assert texts(stream(tokens[-1:], prompt=tokens[:-1])) == ["🦊"]


@pytest.mark.parametrize(("prompt", "completion"), [("The sky is", " blue"), ("def f():\n", "    return")])
def test_the_first_space_survives(tmp_path, prompt, completion):
    tokenizer = Tokenizer(sentencepiece(tmp_path))
    head, whole = tokenizer.encode(prompt), tokenizer.encode(prompt + completion)
    assert whole[: len(head)] == head
    assert "".join(texts(stream(whole[len(head) :], tokenizer, head))) == completion


@pytest.mark.parametrize(
    ("output", "stops", "expected"),
    [
        ("a red fox ran", ["red fox"], "a "),
        ("a red", ["red fox"], "a red"),
        ("a red red fox", ["red fox"], "a red "),
        ("aaab", ["aab"], "a"),
        ("a 日本", ["本", ""], "a 日"),
        ("red fox", ["red"], ""),
    ],
)
def test_no_piece_of_a_stop_string_is_sent(output, stops, expected):
    assert "".join(texts(stream(BYTE_LEVEL.encode(output), stop_strings=tuple(stops)))) == expected


def test_text_is_released_as_soon_as_it_cannot_start_a_stop_string():
    text = TextStream(BYTE_LEVEL, Request(0, (40,), stop_strings=("XYZ",)))
    assert [texts(text.push(token)) for token in BYTE_LEVEL.encode("QXYXQ")] == [["Q"], [], [], ["XY"], ["XQ"]]


def test_with_logprobs_each_output_has_one_token():
    tokens = BYTE_LEVEL.encode("X🦊XY")
    outputs = stream(tokens, logprobs=0, stop_strings=("XYZ",))
    assert texts(outputs) == ["X", "", "", "", "🦊", "X", "Y"]
    assert [(output.tokens, output.logprobs[0].token) for output in outputs] == [((token,), token) for token in tokens]


def test_random_tokens_stream_as_the_library_decodes_them():
    library = tokenizers.Tokenizer.from_file(str(tiny.TOKENIZER / "tokenizer.json"))
    rng = random.Random(0)
    for _ in range(300):
        tokens = rng.choices(range(tiny.VOCAB_SIZE), k=20)
        whole = library.decode(tokens, skip_special_tokens=False)
        outputs = stream(tokens)
        assert "".join(texts(outputs)) == whole
        assert [token for output in outputs for token in output.tokens] == tokens
        stop = whole[rng.randrange(len(whole)) :][: rng.randint(1, 5)]
        if "\ufffd" not in stop:
            assert "".join(texts(stream(tokens, stop_strings=(stop,)))) == whole.partition(stop)[0]
