"""The readers of the Qwen VL models, Muse Glimmer and Command on published values, against what transformers builds.

Qwen3-VL-30B-A3B, Command R7B and Aya 23 are checked against copies of their config.json in public repositories, and
Muse Glimmer against its values as public programs repeat them. The others are from memory.
"""

import copy
import math
from pathlib import Path

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from kodkod.checkpoint.headers import Entry
from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.views import architecture_of
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.errors import KodkodError
from kodkod.models.registry import read_architecture
from tests.cases import slow_but
from tests.models.published import _model, _wrapped
from tests.models.test_published import resaved, transformers_config

_MROPE = {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}
_QWEN3 = {"head_dim": 128, "rms_norm_eps": 1e-6, "rope_scaling": _MROPE, "rope_theta": 5000000}
_QWEN2 = {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}, "rope_theta": 1e6, "rms_norm_eps": 1e-6}
_QWEN2 |= {"use_sliding_window": False, "sliding_window": 32768, "max_window_layers": 28}

# fmt: off
PUBLISHED = {
    "aya-23-8B": _model(
        "CohereForCausalLM", "cohere", 32, 4096, 14336, 32, 8, 256000, 8192, layer_norm_eps=1e-5, logit_scale=0.0625,
        rope_theta=10000,
    ),
    "command-r-plus": _model(
        "CohereForCausalLM", "cohere", 64, 12288, 33792, 96, 8, 256000, 8192, logit_scale=0.8333333333333334,
        model_max_length=131072, rope_theta=75000000.0, use_qk_norm=True,
    ),
    "command-r7b": _model(
        "Cohere2ForCausalLM", "cohere2", 32, 4096, 14336, 32, 8, 256000, 8192, head_dim=128, layer_norm_eps=1e-5,
        layer_switch=4, logit_scale=0.25, order_of_interleaved_layers="local_attn_first", rope_scaling=None,
        position_embedding_type="rope_gptj", rope_theta=50000, rotary_pct=1.0, sliding_window=4096,
        sliding_window_pattern=4, use_embedding_sharing=True, use_gated_activation=True, use_parallel_block=True,
    ),
    "Muse-Glimmer-30B": _wrapped("MuseGlimmerForConditionalGeneration", "muse_glimmer", _model(
        "", "muse_glimmer_text", 52, 6656, 19968, 32, 2, 202048, 131072, head_dim=128, sliding_window=2048,
        layer_types=(["sliding_attention"] * 3 + ["full_attention"]) * 13, layer_rope_theta=[5e5, 5e5, 5e5, 0] * 13,
        rope_parameters={"rope_theta": 5e5, "rope_type": "default"}, qk_scale_factor=3.87, rms_norm_eps=1e-5,
    )),
    "Qwen2-VL-2B": _model(
        "Qwen2VLForConditionalGeneration", "qwen2_vl", 28, 1536, 8960, 12, 2, 151936, 32768, **_QWEN2,
        tie_word_embeddings=True,
    ),
    "Qwen2.5-VL-7B": _model(
        "Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", 28, 3584, 18944, 28, 4, 152064, 128000, **_QWEN2
    ),
    "Qwen3-VL-2B": _wrapped("Qwen3VLForConditionalGeneration", "qwen3_vl", _model(
        "", "qwen3_vl_text", 28, 2048, 6144, 16, 8, 151936, 262144, **_QWEN3, tie_word_embeddings=True
    ), tie_word_embeddings=True),
    "Qwen3-VL-30B-A3B": _wrapped("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", _model(
        "", "qwen3_vl_moe_text", 48, 2048, 6144, 32, 4, 151936, 262144, **_QWEN3, decoder_sparse_step=1,
        mlp_only_layers=[], moe_intermediate_size=768, norm_topk_prob=True, num_experts=128, num_experts_per_tok=8,
    ), tie_word_embeddings=False),
}
# fmt: on


@pytest.mark.parametrize("name", slow_but(PUBLISHED, "command-r7b"))
def test_a_reader_describes_what_transformers_builds(name):
    values = PUBLISHED[name]
    with torch.device("meta"):
        whole = getattr(transformers, values["architectures"][0])(transformers_config(values))
    saved, decoder = revert_weight_conversion(whole, dict(whole.named_parameters())), whole.get_decoder()
    entries = {key: Entry(Path(name), "BF16", tuple(x.shape), 0, 2 * math.prod(x.shape)) for key, x in saved.items()}
    checkpoint, config = Checkpoint.of_headers(Path(name), copy.deepcopy(values), [entries]), decoder.config
    model = architecture_of(checkpoint)
    StoredModel(checkpoint, model)  # finds each tensor, and checks its shape

    assert model.blocks == read_architecture(resaved(values), name, checkpoint).blocks
    assert model.positions == values.get("model_max_length", config.max_position_embeddings)
    assert model.norm.eps == decoder.norm.variance_epsilon
    assert model.norm.factor == pytest.approx(getattr(config, "logit_scale", getattr(config, "output_multiplier", 1)))
    assert model.softcap == getattr(config, "final_logit_softcapping", None)
    frequencies = type(decoder.rotary_emb)(config).inv_freq.tolist()
    for block, theirs in zip(model.blocks, decoder.layers, strict=True):
        ours, theirs = block.attention, theirs.self_attn
        assert (ours.window, ours.scale) == (getattr(theirs, "sliding_window", None), theirs.scaling)
        turns = ours.window or config.model_type not in ("cohere2", "muse_glimmer_text")
        assert list(ours.rope.frequencies) == pytest.approx(frequencies if turns else [], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("command-r7b", "rotary_pct", 0.5),
        ("command-r7b", "use_parallel_block", False),
        ("command-r7b", "use_qk_norm", True),
        ("command-r7b", "order_of_interleaved_layers", "global_attn_first"),
        ("Muse-Glimmer-30B", "layer_rope_theta", [1e4] * 52),
        ("Muse-Glimmer-30B", "layer_rope_theta", [0]),
    ],
)
def test_other_mathematics_is_refused_by_its_key(name, key, value):
    values = copy.deepcopy(PUBLISHED[name])
    values.get("text_config", values)[key] = value
    with pytest.raises(KodkodError, match=f"'{key}'"):
        read_architecture(values, name)


def test_command_a_plus_is_refused_for_its_text_model():
    text = PUBLISHED["command-r7b"] | {"model_type": "cohere2_moe"}
    with pytest.raises(KodkodError, match="cohere2_moe"):
        read_architecture(_wrapped("Cohere2VisionForConditionalGeneration", "cohere2_vision", text), "plus")
