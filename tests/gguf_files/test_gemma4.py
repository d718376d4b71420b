"""Gemma 4's GGUFs, as llama.cpp's converter wrote them, against transformers."""

import pytest

from tests.cases import slow_but
from tests.gguf_files.samples import Sample, check, unpacked

_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
SAMPLES = {
    "gemma4-e": Sample("gemma4-e", _HEADS | {"num_key_value_heads": 1}),
    "gemma4-moe": Sample("gemma4-moe", _HEADS | {"num_experts": 3, "moe_intermediate_size": 32}),
}


@pytest.mark.parametrize("name", slow_but(SAMPLES, "gemma4-moe"))
def test_logits_are_those_of_the_source(tmp_path, name):
    check(name, unpacked(name, tmp_path))
