"""Prompts for filling in the middle, in each vocabulary's own tokens."""

import pytest
import tokenizers

from kodkod.text.infill import Infill
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.text.vocabularies import BOS, QWEN_INFILL, renamed, sentencepiece

FILES = [("a.py", "one"), ("b.py", "two")]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Infill.of(Tokenizer(renamed(tmp_path_factory.mktemp("qwen"), QWEN_INFILL)))


def written(infill, *arguments, **options):
    prompt = infill.prompt(*arguments, **options)
    return infill.tokenizer.decode(prompt.tokens), prompt.truncated


@pytest.mark.parametrize(
    "markers",
    [
        "<|fim_prefix|> <|fim_suffix|> <|fim_middle|>",
        "<fim_prefix> <fim_suffix> <fim_middle>",
        "<fim-prefix> <fim-suffix> <fim-middle>",
        "<\uff5cfim▁begin\uff5c> <\uff5cfim▁hole\uff5c> <\uff5cfim▁end\uff5c>",
        "<|code_prefix|> <|code_suffix|> <|code_middle|>",
    ],
)
def test_the_prompt_is_what_the_library_makes_of_the_published_form(tmp_path, markers):
    first, second, third = markers.split()
    library = tokenizers.Tokenizer.from_file(str(renamed(tmp_path, [third, first, second]) / "tokenizer.json"))
    prompt = Infill.of(Tokenizer(tmp_path)).prompt("12 = the", " end\n", 100)
    assert list(prompt.tokens) == library.encode(f"{first}12 = the{second} end\n{third}").ids


def test_code_llama_has_a_space_before_its_prefix_and_none_before_its_suffix(tmp_path):
    library = tokenizers.Tokenizer.from_file(str(sentencepiece(tmp_path) / "tokenizer.json"))
    library.add_special_tokens(["▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>"])
    library.save(str(tmp_path / "tokenizer.json"))
    infill = Infill.of(Tokenizer(tmp_path))
    pieces = ["▁<PRE>", "▁blue", "▁<SUF>", "is", "▁<MID>"]
    assert list(infill.prompt("blue", "is", 100).tokens) == [BOS, *map(library.token_to_id, pieces)]
    assert library.token_to_id("▁<EOT>") in infill.stops


def test_a_vocabulary_needs_all_three_tokens(tmp_path):
    assert Infill.of(Tokenizer(tiny.TOKENIZER)) is None
    assert Infill.of(Tokenizer(renamed(tmp_path, QWEN_INFILL[:2]))) is None


def test_text_that_spells_a_token_stays_text(qwen):
    text = "".join(QWEN_INFILL) + "<|im_end|>"
    tokens = qwen.prompt(text, text, 2000, files=[(text, text)]).tokens
    controls = [qwen.tokenizer.added_texts[token] for token in tokens if token in qwen.tokenizer.added_ids]
    assert controls == ["<|repo_name|>", "<|file_sep|>", "<|file_sep|>", *QWEN_INFILL[:3]]
    assert qwen.tokenizer.decode(tokens).count(text) == 4


def test_other_files_come_first_with_the_models_tokens_or_without(qwen, tmp_path):
    own = "<|fim_prefix|>1<|fim_suffix|>2<|fim_middle|>"
    files = "<|repo_name|>project\n<|file_sep|>a.py\none<|file_sep|>b.py\ntwo<|file_sep|>untitled\n"
    assert written(qwen, "1", "2", 100, files=FILES) == (files + own, False)
    assert written(qwen, "1", "2", 100, files=[]) == (own, False)
    plain = Infill.of(Tokenizer(renamed(tmp_path, QWEN_INFILL[:3])))
    assert written(plain, "1", "2", 100, files=FILES) == ("a.py\none\n\nb.py\ntwo\n\n" + own, False)


def test_files_are_cut_first_and_then_the_far_ends(qwen):
    """Each digit is a token."""
    whole = len(qwen.prompt("12345678", "87654321", 1000, files=FILES).tokens)
    assert not qwen.prompt("12345678", "87654321", whole, files=FILES).truncated
    text, truncated = written(qwen, "12345678", "87654321", whole - 1, files=FILES)
    assert truncated and "one" in text and "two" not in text and "12345678<|fim_suffix|>87654321" in text
    for prefix, suffix, room, kept in [
        ("12345678", "87654321", 19, ("12345678", "87654321")),
        ("12345678", "87654321", 11, ("345678", "87")),
        ("1" * 10**6 + "2345678", "8", 11, ("2345678", "8")),
        ("8", "8765432" + "1" * 10**6, 11, ("8", "8765432")),
    ]:
        expected = "<|fim_prefix|>{}<|fim_suffix|>{}<|fim_middle|>".format(*kept)
        assert written(qwen, prefix, suffix, room, files=FILES) == (expected, True)
