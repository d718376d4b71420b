"""Mistral's tokenizers under the wrong pattern, and folders whose vocabulary is in another format."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from tokenizers import Regex, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Backend

from kodkod.checkpoint.folder import check_folder
from kodkod.errors import KodkodError
from kodkod.text.tokenizer import Tokenizer
from tests import tiny

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|"
    r"\s+(?!\S)|\s+"
)
TEXT = "'The' नमस्ते สวัสดี camelCase 12345 a/\n/b  é🦊"


def under_llamas_pattern(folder, specials):
    pieces = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), "he", "The"]
    backend = Backend(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("h", "e"), ("T", "he")]))
    steps = pre_tokenizers.Split(Regex(LLAMA3), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(list(steps)), decoders.ByteLevel()
    backend.add_special_tokens(specials)
    backend.save(str(folder / "tokenizer.json"))


def pieces(folder, **options):
    tokenizer = Tokenizer(folder)
    return [tokenizer.decode([token]) for token in tokenizer.encode("'The'", **options)]


@pytest.mark.parametrize("parse_special", [True, False])
def test_mistrals_vocabulary_gets_its_own_pattern(tmp_path, parse_special):
    under_llamas_pattern(tmp_path, ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"])
    assert pieces(tmp_path, parse_special=parse_special) == ["'", "The", "'"]


def test_llamas_vocabulary_keeps_its_pattern_unless_tekken_json_has_another(tmp_path):
    under_llamas_pattern(tmp_path, ["<|begin_of_text|>"])
    assert pieces(tmp_path) == ["'", "T", "he", "'"]
    (tmp_path / "tekken.json").write_text(json.dumps({"config": {"pattern": r"\w+"}}))
    assert pieces(tmp_path) == ["'", "The", "'"]


def advice(folder):
    with pytest.raises(KodkodError, match=r"has no tokenizer\.json") as refusal:
        check_folder(folder)
    return str(refusal.value)


@pytest.mark.parametrize("name", ["tekken.json", "tokenizer.model", "vocab.json"])
def test_a_vocabulary_in_another_format_gets_the_command_that_converts_it(tmp_path, name):
    folder = tiny.dense(tmp_path / "it's $mine")
    (folder / "tokenizer.json").rename(folder / name)
    program, _, code, argument = shlex.split(advice(folder).partition(" && ")[2])
    assert (program, argument) == ("python", str(folder)) and compile(code, "advice", "exec")


@pytest.fixture(scope="module")
def mistrals(tmp_path_factory):
    """Installed apart, since mistral-common would hold back the project's numpy."""
    folder = tmp_path_factory.mktemp("packages")
    packages = "mistral-common==1.13.1", "sentencepiece", "protobuf"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-compile", "-t", folder, *packages], check=True)
    return folder


def python(packages, *arguments):
    return subprocess.check_output([sys.executable, *arguments], env={**os.environ, "PYTHONPATH": str(packages)})


def converted(packages, folder, published, name):
    tiny.dense(folder, "mistral")
    for path in folder.glob("tokenizer*"):
        path.unlink()
    shutil.copy(packages / "mistral_common/data" / published, folder / name)
    python(packages, *shlex.split(advice(folder).partition(" && python ")[2]))
    return folder / name


@pytest.mark.slow
def test_the_command_converts_a_published_sentencepiece_model(mistrals, tmp_path):
    path = converted(mistrals, tmp_path, "tokenizer.model.v1", "tokenizer.model")
    code = "import sys, sentencepiece as s; print(s.SentencePieceProcessor(sys.argv[1]).encode(sys.argv[2]))"
    assert Tokenizer(tmp_path).encode(TEXT, add_bos=False) == json.loads(python(mistrals, "-c", code, path, TEXT))


@pytest.mark.slow
def test_the_published_tekken_is_converted_and_mended_to_mistrals_own_ids(mistrals, tmp_path):
    path = converted(mistrals, tmp_path, "tekken_240718.json", "tekken.json")
    code = (
        "import sys; from mistral_common.tokens.tokenizers.tekken import Tekkenizer as T; "
        "print(T.from_file(sys.argv[1]).encode(sys.argv[2], bos=True, eos=False))"
    )
    expected = json.loads(python(mistrals, "-c", code, path, TEXT))
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode(TEXT) == expected and tokenizer.special_tokens["eos_token"] == "</s>"
    path.unlink()
    content = json.loads((tmp_path / "tokenizer.json").read_text("utf-8").replace("INST]", "RENAMED]"))
    content["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = LLAMA3
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    assert Tokenizer(tmp_path).encode(TEXT) == expected != Backend.from_str(json.dumps(content)).encode(TEXT).ids
