import json
import subprocess
import sys

import pytest
import tokenizers

from kodkod.errors import KodkodError
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.text.vocabularies import BOS, EOS, sentencepiece, tagged

TEXT = "The sky is  blue\n\tcafé \xad 🦊 日本"


@pytest.mark.parametrize("add_bos", [None, True, False])
@pytest.mark.parametrize("text", ["<s>sky", "<s><s>sky"])
def test_a_text_that_opens_with_bos_has_exactly_one(tmp_path, text, add_bos):
    ids = Tokenizer(sentencepiece(tmp_path)).encode(text, add_bos)
    assert ids[0] == BOS and ids.count(BOS) == 1


@pytest.mark.parametrize(
    ("prepends_bos", "settings", "habit"),
    [(True, {}, 1), (False, {}, 0), (False, {"add_bos_token": True}, 1), (True, {"add_bos_token": False}, 0)],
)
def test_bos_follows_the_habit_unless_the_caller_decides(tmp_path, prepends_bos, settings, habit):
    tokenizer = Tokenizer(sentencepiece(tmp_path, prepends_bos=prepends_bos, **settings))
    assert [tokenizer.encode("sky", add_bos).count(BOS) for add_bos in (None, True, False)] == [habit, 1, 0]


def test_a_model_without_bos_gets_none_even_if_its_config_names_an_id(tmp_path):
    folder = tiny.dense(tmp_path, bos_token_id=0)  # as Qwen's does
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    assert Tokenizer(folder).encode(TEXT, add_bos=True) == expected


def test_end_tokens_are_the_union_of_all_files(tmp_path):
    sentencepiece(tmp_path)
    (tmp_path / "config.json").write_text('{"eos_token_id": 7}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [8, 9]}')
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.eos_ids == {EOS, 7, 8, 9}
    assert tokenizer.special_tokens == {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def test_byte_level_bytes_spell_the_text():
    tokenizer = Tokenizer(tiny.TOKENIZER)
    text = "".join(map(chr, range(0x800))) + TEXT + "<|im_end|>"
    ids = tokenizer.encode(text)
    assert ids[-1] == tiny.EOS
    assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()
    assert tokenizer.decode(ids) == text
    assert tokenizer.token_bytes(tokenizer.size) == b""


def test_sentencepiece_bytes_keep_the_leading_space(tmp_path):
    tokenizer = Tokenizer(sentencepiece(tmp_path))
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(TEXT))) == f"<s> {TEXT}".encode()


def test_metaspace_bytes_keep_the_leading_space(tmp_path):
    tokenizer = Tokenizer(sentencepiece(tmp_path, decoder=tokenizers.decoders.Metaspace()))
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode("sky is    blue", False))) == b" sky is    blue"


def test_stored_truncation_and_padding_are_ignored(tmp_path):
    path = str(sentencepiece(tmp_path) / "tokenizer.json")
    stored = tokenizers.Tokenizer.from_file(path)
    expected = stored.encode(TEXT).ids
    stored.enable_truncation(4)
    stored.enable_padding(length=100)
    stored.save(path)
    assert Tokenizer(tmp_path).encode(TEXT) == expected


def test_a_lone_surrogate_becomes_the_replacement_character():
    tokenizer = Tokenizer(tiny.TOKENIZER)
    assert tokenizer.decode(tokenizer.encode(json.loads(r'"a\ud83eb"'))) == "a\ufffdb"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\noid sha256:00", "LFS pointer"),
        ("tokenizer.json", '{"model": ', "cannot be read as a tokenizer"),
        ("tokenizer_config.json", "{,}", "tokenizer_config.json is not valid JSON"),
        ("generation_config.json", "[]", "should hold a JSON object"),
    ],
)
def test_unusable_files_are_named(tmp_path, name, content, message):
    path = sentencepiece(tmp_path) / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(KodkodError, match=message):
        Tokenizer(tmp_path)


def declare_tokens(folder, tokens, **settings):
    entries = {str(number): {"content": text, "special": True, "normalized": False} for text, number in tokens.items()}
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": entries} | settings))


@pytest.mark.parametrize("file", ["tokenizer_config.json", "added_tokens.json"])
def test_p7_tokens_that_tokenizer_json_lacks_match_transformers(tmp_path, file):
    tokens = {"<|end|>": tiny.VOCAB_SIZE + 1, "<|turn|>": tiny.VOCAB_SIZE}
    folder = tiny.dense(tmp_path)
    if file == "added_tokens.json":
        (folder / file).write_text(json.dumps(tokens))
        (folder / "tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    else:
        declare_tokens(folder, tokens, eos_token="<|end|>")
    expected = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    tokenizer, text = Tokenizer(folder), "<|turn|>a<|end|>"
    assert tokenizer.encode(text) == expected.encode(text) == [tiny.VOCAB_SIZE, 67, tiny.VOCAB_SIZE + 1]
    assert expected.eos_token_id in tokenizer.eos_ids and tokenizer.size == len(expected)


def test_a_declared_token_whose_id_is_taken_is_ignored_with_a_warning(tmp_path, caplog):
    declare_tokens(tiny.dense(tmp_path), {"<|end|>": 67})
    assert Tokenizer(tmp_path).size == tiny.VOCAB_SIZE
    assert "<|end|> as 67" in caplog.text


def test_a_special_token_from_the_ordinary_vocabulary_stays_whole(tmp_path):
    path = sentencepiece(tmp_path) / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens": []}))
    assert Tokenizer(tmp_path).encode("sky</s>")[-1] == EOS


def test_a_dangling_link_is_not_taken_for_an_absent_file(tmp_path):
    (sentencepiece(tmp_path) / "generation_config.json").symlink_to("gone")
    with pytest.raises(KodkodError, match="link to gone"):
        Tokenizer(tmp_path)


def test_special_tokens_can_be_plain_text_while_other_added_tokens_stay_whole(tmp_path):
    tokenizer, text = Tokenizer(tagged(tmp_path)), "a<|im_end|><think> [TOOL_CALLS]é"
    reference = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    parsed = reference.encode(text).ids
    reference.encode_special_tokens = True
    assert tokenizer.encode(text, parse_special=False) == reference.encode(text).ids != parsed
    assert tokenizer.encode(text) == parsed
    assert tokenizer.special_ids == {0, 1, 2, reference.token_to_id("[TOOL_CALLS]")}
    assert tokenizer.decode(parsed, skip_special=True) == "a<think> é"


def test_plain_text_keeps_the_bos_habit_and_the_normalizer(tmp_path):
    tokenizer = Tokenizer(sentencepiece(tmp_path))
    first, *rest = tokenizer.encode("<s> is", parse_special=False)
    assert (first, b"".join(map(tokenizer.token_bytes, rest))) == (BOS, b" <s> is") and BOS not in rest


def test_p30_words_are_not_kept():
    """With the library's cache, these take several MB. In another process, whose heap has no room to spare."""
    source = f"""
import pathlib, random, resource
from kodkod.text.tokenizer import Tokenizer
tokenizer, chance, sizes = Tokenizer(pathlib.Path({str(tiny.TOKENIZER)!r})), random.Random(0), []
for _ in range(100):
    tokenizer.encode(" ".join("".join(chance.choices("etaoinshrd", k=20)) for _ in range(100)))
    sizes.append(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
print(sizes[-1] - sizes[0])
"""
    assert int(subprocess.check_output([sys.executable, "-c", source])) < 2**20
