"""Each family against transformers, through chunked prefill and decode."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.layers.rotary import rotary_tables
from kodkod.models.registry import read_architecture
from tests import tiny
from tests.engine.forward import load, logits
from tests.tiny import ABSENT

TOKENS = torch.randint(tiny.VOCAB_SIZE, (150,), generator=torch.Generator().manual_seed(0)).tolist()
TOLERANCE = 0.02  # the cache rounds keys and values to FP16; logits have a spread of 3

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
SLIDING = {"use_sliding_window": True, "sliding_window": 20}

MODELS = {
    "llama": ("llama", {}),
    "llama, tied": ("llama", {"tie_word_embeddings": True}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama, wide heads": ("llama", {"head_dim": 48}),
    "llama, defaults": ("llama", {"num_key_value_heads": ABSENT, "rope_theta": ABSENT, "rms_norm_eps": ABSENT}),
    "llama, large epsilon": ("llama", {"rms_norm_eps": 0.5}),
    "llama, llama3 rope": ("llama", {"rope_scaling": {"rope_type": "llama3"} | LLAMA3}),
    "llama, linear rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama, yarn": ("llama", {"rope_scaling": {"type": "yarn"} | YARN}),
    "llama, new layout": ("llama", {"rope_theta": ABSENT, "rope_parameters": {"rope_theta": 500000}}),
    "mistral": ("mistral", {}),
    "mistral, window within a chunk": ("mistral", {"sliding_window": 16}),
    "mistral, window over a page": ("mistral", {"sliding_window": 70}),
    "qwen2": ("qwen2", {}),
    "qwen2, window off": ("qwen2", {"use_sliding_window": False, "sliding_window": 20, "max_window_layers": 0}),
    "qwen2, window in the last layer": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "qwen3, layer types": ("qwen3", SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}),
}


def reference_logits(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0]


@pytest.mark.parametrize(("family", "overrides"), MODELS.values(), ids=MODELS)
def test_logits_match_transformers(tmp_path, family, overrides):
    folder = tiny.dense(tmp_path, family, **overrides)
    torch.testing.assert_close(logits(load(folder), TOKENS), reference_logits(folder), atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_weights_match_transformers(tmp_path, dtype):
    folder = tiny.dense(tmp_path, "qwen2", dtype=dtype)
    torch.testing.assert_close(logits(load(folder), TOKENS), reference_logits(folder), atol=TOLERANCE, rtol=0)


def test_qwen3_norms_may_be_repeated_for_each_head(tmp_path):
    folder = tiny.dense(tmp_path, "qwen3")
    expected = reference_logits(folder)
    stored = load_file(folder / "model.safetensors")
    repeated = {name: stored[name].repeat(4, 1) for name in stored if ".q_norm." in name}
    repeated |= {name: stored[name].repeat(2, 1) for name in stored if ".k_norm." in name}
    tiny.edit_tensors(folder, repeated)
    torch.testing.assert_close(logits(load(folder), TOKENS), expected, atol=TOLERANCE, rtol=0)


def test_stored_head_wins_over_the_tie_flag(tmp_path):
    folder = tiny.dense(tmp_path)
    expected = reference_logits(folder)
    tiny.edit_config(folder, tie_word_embeddings=True)
    torch.testing.assert_close(logits(load(folder), TOKENS), expected, atol=TOLERANCE, rtol=0)


ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "llama3": LLAMA3 | {"original_max_position_embeddings": 8192},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 8192},
    "yarn, length from the model": {"factor": 2.0},
    "yarn, own factor": YARN | {"attention_factor": 0.8, "beta_fast": 8, "beta_slow": 2},
    "yarn, mscale": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False},
}


@pytest.mark.parametrize("layout", ["type", "rope_type", "rope_parameters"])
@pytest.mark.parametrize("case", ROPES)
def test_rope_matches_transformers_at_long_positions(tmp_path, case, layout):
    kind = case.split(",")[0]
    if layout == "rope_parameters":
        rope = {"rope_theta": ABSENT, layout: {"rope_type": kind, "rope_theta": 500000} | ROPES[case]}
    else:
        rope = {"rope_theta": 500000, "rope_scaling": {layout: kind} | ROPES[case]}
    folder = tiny.dense(tmp_path, head_dim=64, max_position_embeddings=32768, num_hidden_layers=1, **rope)
    positions = torch.tensor([0, 1, 100, 8191, 20000])
    cos, sin = LlamaRotaryEmbedding(AutoConfig.from_pretrained(folder))(torch.zeros(1), positions[None])

    spec = read_architecture(Checkpoint(folder).config, "tiny").attentions[0].rope
    tables = rotary_tables(spec, 20001, torch.device("cpu"))
    # transformers computes its angles in float32.
    torch.testing.assert_close(tables.cos[positions], cos[0, :, :32], atol=3e-3, rtol=0)
    torch.testing.assert_close(tables.sin[positions], sin[0, :, :32], atol=3e-3, rtol=0)


def test_yarn_extends_the_length_that_the_config_still_gives(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    assert load(tiny.dense(tmp_path, "qwen2", rope_scaling=yarn)).info.max_seq_len == 2048


def test_mistral_without_the_key_has_the_default_window(tmp_path):
    folder = tiny.dense(tmp_path, "mistral", sliding_window=ABSENT)
    block = read_architecture(Checkpoint(folder).config, "tiny").blocks[0]
    assert block.attention.window == AutoConfig.from_pretrained(folder).sliding_window == 4096
