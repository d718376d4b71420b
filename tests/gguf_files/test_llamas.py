"""The dense families that are close to Llama, as llama.cpp's converter wrote them."""

import pytest

from kodkod.errors import KodkodError
from tests.engine.forward import load
from tests.gguf_files.editing import rewrite
from tests.gguf_files.samples import Sample, check, unpacked

_HEADS = {"head_dim": 32}
SAMPLES = {
    "apertus": Sample("apertus"),
    "arcee": Sample("arcee", {"mlp_bias": False}),
    "deci": Sample("deci"),
    "ernie4.5": Sample("ernie4.5", _HEADS),
    "exaone4": Sample("exaone4"),
    "iquest-coder": Sample("iquest-coder", _HEADS),
    "olmo2": Sample("olmo2"),
    "olmo3": Sample("olmo3"),
    "seed-oss": Sample("seed-oss", _HEADS),
}


@pytest.mark.wide
@pytest.mark.parametrize("name", SAMPLES)
def test_logits_are_those_of_the_source(tmp_path, name):
    check(name, unpacked(name, tmp_path))


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("apertus", {"xielu.alpha_p": [0.5]}, "'xielu.alpha_p' .* each of 2 layers"),
        ("deci", {"deci.attention.head_count": [4] * 5}, "a linear layer in place of attention"),
        ("deci", {"deci.attention.head_count_kv": [3, 0, 0, 1, 0]}, "a divisor of 4"),
    ],
)
def test_keys_by_layer_are_checked(tmp_path, name, keys, message):
    with pytest.raises(KodkodError, match=message):
        load(rewrite(unpacked(name, tmp_path), tmp_path / "changed" / "model.gguf", keys))
