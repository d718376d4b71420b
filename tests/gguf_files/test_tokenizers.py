"""Tokenizers from a GGUF's keys, against the tokens that llama.cpp gave for the same files."""

import pytest

from kodkod.chat.template import load_template
from kodkod.checkpoint.folder import check_draft
from kodkod.engine.loading.calibration_text import sample_tokens
from kodkod.errors import KodkodError
from kodkod.protocol.types import Constraint, Drafting, LoadOptions
from kodkod.text.gguf.patterns import SPLITTINGS
from kodkod.text.grammar import Grammars
from kodkod.text.infill import Infill
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.gguf_files.editing import rewrite
from tests.gguf_files.samples import unpacked
from tests.gguf_files.vocabularies import CASES, TEXTS, UNSEEN, recorded, with_vocabulary
from tests.tiny import ABSENT

RECORDED = recorded()
KINDS = ["gpt2 llama-bpe", "llama", "llama, no leading space", "gemma4"]
FIRST_OF_A_RULE = {rule: f"gpt2 {name}" for name, rule in reversed(SPLITTINGS.items())}.values()
ALIASES = [name for name in CASES if name.startswith("gpt2") and name not in FIRST_OF_A_RULE]


@pytest.fixture
def source(tmp_path):
    return unpacked("qwen3", tmp_path / "source")


def tokenizer_of(source, case, added=None, **keys):
    """`added` are further tokens, with their types."""
    kind, own = CASES[case]
    vocabulary, added = RECORDED["vocabularies"][kind] | own | keys, added or {}
    vocabulary["tokens"] = [*vocabulary["tokens"], *added]
    vocabulary["token_type"] = [*vocabulary["token_type"], *added.values()]
    if "scores" in vocabulary:
        vocabulary["scores"] = vocabulary["scores"] + [0.0] * len(added)
    return Tokenizer(with_vocabulary(source, source.with_name("copy.gguf"), vocabulary))


@pytest.mark.parametrize("case", [pytest.param(x, marks=[pytest.mark.wide] * (x in ALIASES)) for x in CASES])
def test_tokens_equal_llama_cpps(source, case):
    tokenizer = tokenizer_of(source, case)
    assert list(map(tokenizer.encode, TEXTS + UNSEEN)) == RECORDED["tokens"][case]


def test_sentencepiece_without_scores_gives_the_tokens_that_it_gives_with_them(source):
    tokenizer = tokenizer_of(source, "llama", scores=[-1000.0] * len(RECORDED["vocabularies"]["llama"]["tokens"]))
    assert list(map(tokenizer.encode, TEXTS + UNSEEN)) == RECORDED["tokens"]["llama"]


def test_the_recorded_tokens_tell_every_rule_apart():
    assert len({str(RECORDED["tokens"][case]) for case in FIRST_OF_A_RULE}) == len(FIRST_OF_A_RULE)


@pytest.mark.wide
@pytest.mark.parametrize("case", KINDS)
def test_tokens_spell_their_text(source, case):
    tokenizer, lead = tokenizer_of(source, case), " " * (case == "llama")
    for text in (text for text in TEXTS + UNSEEN if "<s>" not in text):
        ids = tokenizer.encode(text, add_bos=False)
        assert tokenizer.decode(ids) == text
        assert b"".join(map(tokenizer.token_bytes, ids)).decode() == lead + text
    assert tokenizer.size == len(RECORDED["vocabularies"][CASES[case][0]]["tokens"]) - 1  # without the filler


@pytest.mark.wide
@pytest.mark.parametrize("case", KINDS)
def test_a_constraint_takes_the_tokens_that_fit_it(source, case):
    tokenizer = tokenizer_of(source, case)
    grammars, schema = Grammars(tokenizer), Constraint("json_schema", '{"type": "array", "items": {"type": "string"}}')

    def accepts(text):
        matcher = grammars.matcher([schema])
        return matcher.take(grammars.vocabulary.spell(text.encode())) and matcher.accepting

    assert accepts('["мир 🦊", "quick fox"]') and not accepts('["мир", 1]') and not accepts('["мир"')


@pytest.mark.wide
@pytest.mark.parametrize("case", KINDS)
def test_a_clients_text_stays_text_in_an_infill(source, case):
    markers = dict.fromkeys(("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"), 3)
    tokenizer = tokenizer_of(source, case, markers)
    infill, text = Infill.of(tokenizer), "a<|fim_middle|><|im_end|>b"
    assert list(infill.markers) == list(map(tokenizer.token_id, markers))
    ids = tokenizer.encode_plain(text, infill.controls, 100)
    assert infill.controls.isdisjoint(ids) and b"".join(map(tokenizer.token_bytes, ids)).decode() == text


@pytest.mark.wide
@pytest.mark.parametrize(
    ("added", "keys", "ends"),
    [
        ({"<|eot_id|>": 3, "<|eom_id|>": 3, "<|python_tag|>": 3}, {}, {"<|eot_id|>", "<|eom_id|>"}),
        ({"<|end|>": 4, "<|endoftext|>": 1}, {}, {"<|end|>", "<|endoftext|>"}),
        ({"<|end|>": 3, "<|return|>": 3, "<|call|>": 3}, {}, {"<|return|>", "<|call|>"}),
        ({"<eos>": 1, "[EOS]": 4}, {"eot_token_id": 2**32 - 1}, set()),
        ({}, {"eot_token_id": 0, "eom_token_id": 1}, {"!", '"'}),
    ],
    ids=["Llama 3", "badly marked", "Harmony", "words", "by id"],
)
def test_end_tokens_are_known_by_id_and_by_text(source, added, keys, ends):
    tokenizer = tokenizer_of(source, "gpt2 qwen2", added, **keys)
    assert {tokenizer.added_texts[token] for token in tokenizer.eos_ids} == ends | {"</s>", "<|im_end|>"}


@pytest.mark.wide
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "kimi-k2"}, "tokenizer pattern 'kimi-k2'.*qwen2"),
        ({"pre": ABSENT}, "does not name its tokenizer pattern"),
        ({"model": "bert"}, "tokenizer of the kind 'bert'"),
        ({"merges": ABSENT}, "lacks the key 'tokenizer.ggml.merges'"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "normalizer.lowercase"),
        ({"token_type": [1, 1]}, "a type for each of"),
        ({"tokens": ["a", "b", "a"], "token_type": [1, 1, 1]}, "the token 'a' twice"),
    ],
)
def test_another_tokenizer_is_refused_by_name(source, keys, message):
    with pytest.raises(KodkodError, match=message):
        tokenizer_of(source, "gpt2 qwen2", **keys)


def test_a_conversion_has_the_tokens_and_the_template_of_its_source(source):
    ours, theirs = Tokenizer(source), Tokenizer(tiny.TOKENIZER)
    assert (ours.size, ours.special_ids, ours.special_tokens["eos_token"]) == (384, theirs.special_ids, "<|im_end|>")
    assert sample_tokens(source, 384) == sample_tokens(tiny.TOKENIZER, 384)
    assert load_template(source, {}).source == load_template(tiny.TOKENIZER, {}).source


def test_named_templates_come_from_the_keys_and_a_folder_may_replace_them(source, tmp_path):
    named = {"tokenizer.chat_template.tool_use": "tools", "tokenizer.chat_template.rag": "rag"}
    path = rewrite(source, tmp_path / "model" / "named.gguf", named)
    assert (load_template(path, {}).tool_source, load_template(path, {}, "rag").source) == ("tools", "rag")
    path.with_name("chat_template.jinja").write_text("mine")
    assert load_template(path.parent, {}).source == "mine" != load_template(path, {}).source


@pytest.mark.parametrize(
    ("keys", "start", "opened"),
    [
        ({"add_bos_token": True}, "", True),
        ({"add_bos_token": ABSENT, "pre": "llama-bpe"}, "", True),
        ({"add_bos_token": True}, "{{ bos_token }}", True),
        ({"add_bos_token": True}, "<|im_start|>", True),
        ({"add_bos_token": False}, "", False),
    ],
    ids=["by key", "by pattern", "written", "spelled", "not wanted"],
)
def test_a_chat_has_one_bos_if_the_file_asks_for_it(source, tmp_path, keys, start, opened):
    """Unsloth takes BOS out of the template of a fine-tune that it exports, since llama.cpp adds it."""
    bos = Tokenizer(source).token_id("<|im_start|>")
    keys = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"bos_token_id": bos}).items()}
    keys["tokenizer.chat_template"] = "  {% for each in messages %}" + start + "{{ each.content }}{% endfor %}"
    tokenizer = Tokenizer(path := rewrite(source, tmp_path / "tuned.gguf", keys))
    text = load_template(path, tokenizer.special_tokens).render([{"role": "user", "content": "Hi"}])
    assert tokenizer.encode(text, add_bos=False) == [bos] * opened + tokenizer.encode("Hi", add_bos=False)


def test_an_end_token_that_only_stands_in_for_bos_opens_no_text(source, tmp_path):
    """Qwen has no BOS, but its config.json and so its GGUF name <|endoftext|>. Many clients always ask for one."""
    keys = {"tokenizer.ggml.bos_token_id": min(Tokenizer(source).eos_ids), "tokenizer.ggml.add_bos_token": False}
    tokenizer = Tokenizer(rewrite(source, tmp_path / "qwen.gguf", keys))
    assert tokenizer.encode("Hi", add_bos=True) == Tokenizer(tiny.TOKENIZER).encode("Hi", add_bos=False)
    assert "bos_token" in tokenizer.special_tokens  # which OLMo's template writes


def test_a_draft_may_be_in_another_container_but_not_have_another_vocabulary(source, tmp_path):
    folder = tiny.dense(tmp_path / "plain")
    check_draft(LoadOptions(folder, draft=Drafting(source)))
    tokenizer_of(source, "gpt2 qwen2")
    with pytest.raises(KodkodError, match="another vocabulary"):
        check_draft(LoadOptions(folder, draft=Drafting(source.with_name("copy.gguf"))))
