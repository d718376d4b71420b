"""A tokenizer with damaged files works, or is refused with a message that names the file."""

import json
import shutil

import pytest

from kodkod.errors import KodkodError
from kodkod.text.tokenizer import Tokenizer
from kodkod.text.vocabulary import Vocabulary
from tests import tiny
from tests.fuzz.test_checkpoints import replaced
from tests.fuzz.trials import counts, damaged_json, run
from tests.text.vocabularies import sentencepiece

FILES = {
    "tokenizer_config.json": {},
    "special_tokens_map.json": {"bos_token": "<s>", "eos_token": {"content": "a"}},
    "added_tokens.json": {"<new>": 384},
    "generation_config.json": {"eos_token_id": [2, 3]},
    "config.json": {"eos_token_id": 2, "text_config": {"eos_token_id": 3}},
    "chat_template.json": {"chat_template": [{"name": "default", "template": "{{ messages }}"}]},
}
KEYS = {
    "added_tokens_decoder": {"384": {"content": "<new>", "special": True, "lstrip": False}},
    "add_bos_token": True,
    "eos_token": "a",
    "chat_template": {"default": "{{ bos_token }}"},
    "unk_token": "<none>",
    "continuing_subword_prefix": "##",
    "dropout": 0.5,
    "byte_fallback": False,
}
TEXT = "<s>The blue 🦊 is<|im_end|>\n"


@counts(100, 1500)
def test_damaged_files(count, tmp_path):
    pytest.importorskip("jinja2")
    from kodkod.chat.template import load_template

    ignored = shutil.ignore_patterns("*.safetensors")
    folders = [shutil.copytree(tiny.TOKENIZER, tmp_path / "bytes", ignore=ignored), sentencepiece(tmp_path)]

    def trial(chance):
        folder = chance.choice(folders)
        path = folder / chance.choice(["tokenizer.json"] * 6 + ["tokenizer_config.json", *FILES])
        content = json.loads(path.read_text()) if path.exists() else FILES[path.name]
        with replaced(path, damaged_json(chance, content, KEYS)):
            tokenizer = Tokenizer(folder)
            if template := load_template(folder, tokenizer.special_tokens):
                template.syntax_fault()
        for parse_special in (True, False):
            ids = tokenizer.encode(TEXT, add_bos=True, parse_special=parse_special)
            assert all(0 <= token < tokenizer.size for token in ids)
            tokenizer.decode(ids).encode()
        assert all(type(token) is int and 0 <= token < 2**31 for token in tokenizer.eos_ids)
        assert tokenizer.size < 2**23
        Vocabulary(tokenizer, min(tokenizer.size, 400)).starting_with(b"a")
        return "worked"

    outcomes = run(trial, count, [tmp_path])
    assert outcomes["worked"] > count / 10 < outcomes["refused"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content["model"]["vocab"].update(z=2**32 - 1),
        lambda content: content["model"].update(continuing_subword_prefix="##"),
        lambda content: content["model"].update(unk_token="<none>", byte_fallback=False),
        lambda content: content["post_processor"].update(special_tokens={}),
        lambda content: content["post_processor"]["special_tokens"]["<s>"].update(ids=[4096]),
    ],
    ids=["huge id", "abort on reading", "no unknown token", "panic on encoding", "BOS outside the vocabulary"],
)
def test_what_the_library_lets_through_or_panics_on(damage, tmp_path):
    content = json.loads((path := sentencepiece(tmp_path) / "tokenizer.json").read_text())
    damage(content)
    path.write_text(json.dumps(content))
    with pytest.raises(KodkodError, match=r"tokenizer\.json"):
        Tokenizer(tmp_path).encode(TEXT)
