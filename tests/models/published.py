"""The shapes of published models, under the keys that their config.json files use. Keys that say nothing about the
text model's shape are left out, and vision towers are left to their defaults.

| Checked against | Models |
|---|---|
| The model's own config.json | SmolLM3-3B, granite-4.0-350m |
| A copy of it in a public repository | All others, but for those below |
| Values that public programs repeat, with the rest from memory | EXAONE 4, Olmo 3 |
| transformers' defaults, with the rest from memory | AFM-4.5B, ERNIE-4.5-0.3B, IQuest-Coder-V1-40B |
| A copy with a few values changed, which are from memory | gemma-3-27b-it, Mistral-Small-3.1, Ministral-3-3B |
| Its values as public programs repeat them | Gemma 4, GLM-4.5, Mistral-Small-4, Qwen3.5-27B |
| llama.cpp's report of a sibling, for heads, MLP, rope, vocabulary and size; the rest is from memory | GLM-4-32B-0414 |
| Nothing: from memory | GLM-4-9B-0414, Phi-3-mini-128k, Mistral-Small-3.2 (taken to be 3.1) and Qwen3.5-0.8B |

LongRoPE's lists of factors are made up, with the real length. The sizes in `BILLIONS` are from memory.
"""


def _model(architecture, model_type, layers, hidden, inner, heads, kv_heads, vocab, positions, **others):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": positions,
    } | others


def _wrapped(architecture, model_type, text, **others):
    text = {key: value for key, value in text.items() if key != "architectures"}
    return {"architectures": [architecture], "model_type": model_type, "text_config": text} | others


def _gemma4(kind, layers, period, hidden, inner, heads, kv_heads, positions, window, **others):
    ropes = {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 10000.0, "rope_type": "default"},
    }
    kinds = (["sliding_attention"] * (period - 1) + ["full_attention"]) * (layers // period)
    text = _model("", f"{kind}_text", layers, hidden, inner, heads, kv_heads, 262144, positions, layer_types=kinds)
    text |= {"head_dim": 256, "global_head_dim": 512, "sliding_window": window, "final_logit_softcapping": 30.0}
    text |= {"rope_parameters": ropes, "tie_word_embeddings": True, "hidden_size_per_layer_input": 0} | others
    name = "Gemma4ForConditionalGeneration".replace("4", "4Unified" if "unified" in kind else "4")
    return _wrapped(name, kind, text, tie_word_embeddings=True)


def _glm4_moe(layers, hidden, inner, experts, width, **others):
    routing = {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "num_experts_per_tok": 8, "n_shared_experts": 1}
    attention = {"attention_bias": True, "head_dim": 128, "partial_rotary_factor": 0.5, "rope_theta": 1000000}
    sizes = {"n_routed_experts": experts, "moe_intermediate_size": width, "num_nextn_predict_layers": 1}
    others = routing | attention | sizes | _UNTIED | {"rms_norm_eps": 1e-5, "rope_scaling": None} | others
    return _model("Glm4MoeForCausalLM", "glm4_moe", layers, hidden, inner, 96, 8, 151552, 131072, **others)


def _gpt_oss(layers, experts):
    yarn = {"beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0, "original_max_position_embeddings": 4096}
    others = _UNTIED | {
        "attention_bias": True,
        "head_dim": 64,
        "layer_types": ["sliding_attention", "full_attention"] * (layers // 2),
        "num_experts_per_tok": 4,
        "num_local_experts": experts,
        "rms_norm_eps": 1e-5,
        "rope_scaling": yarn | {"rope_type": "yarn", "truncate": False},
        "rope_theta": 150000,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
    }
    return _model("GptOssForCausalLM", "gpt_oss", layers, 2880, 2880, 64, 8, 201088, 131072, **others)


def _longrope(short, long):
    short_factor, long_factor = ([1 + (last - 1) * (pair / 47) ** 2 for pair in range(48)] for last in (short, long))
    return {"type": "longrope", "short_factor": short_factor, "long_factor": long_factor}


def _gemma3(**text):
    text |= {
        "model_type": "gemma3_text",
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    }
    return _wrapped("Gemma3ForConditionalGeneration", "gemma3", text)


def _phi3(*sizes, **others):
    usual = {"original_max_position_embeddings": 4096, "rope_theta": 1e4, "rope_scaling": None, "rms_norm_eps": 1e-5}
    return _model("Phi3ForCausalLM", "phi3", *sizes, **_UNTIED | usual | others)


def _glm4(*sizes, attention_bias):
    usual = {"head_dim": 128, "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
    return _model("Glm4ForCausalLM", "glm4", *sizes, 2, 151552, 32768, attention_bias=attention_bias, **_UNTIED | usual)


def _mistral3(model_type, layers, hidden, inner, positions, top, **others):
    usual = {"head_dim": 128, "hidden_act": "silu", "rms_norm_eps": 1e-5, "sliding_window": None}
    text = _model("", model_type, layers, hidden, inner, 32, 8, 131072, positions, **usual | others)
    return _wrapped("Mistral3ForConditionalGeneration", "mistral3", text, **top)


def _latent(query_rank, rank, plain, value, experts, inner):
    widths = {"q_lora_rank": query_rank, "kv_lora_rank": rank, "qk_nope_head_dim": plain, "v_head_dim": value}
    usual = {"qk_rope_head_dim": 64, "n_group": 1, "topk_group": 1, "n_shared_experts": 1, "num_experts_per_tok": 4}
    return widths | usual | {"n_routed_experts": experts, "moe_intermediate_size": inner, "norm_topk_prob": True}


def _yarn(theta, factor, original):
    usual = {"beta_fast": 32.0, "beta_slow": 1.0, "llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}
    own = {"rope_theta": theta, "factor": factor, "original_max_position_embeddings": original}
    return {"rope_type": "yarn", "type": "yarn"} | usual | own


def _qwen3_5(layers, hidden, heads, kv_heads, value_heads, *, tied=False, **mlp):
    name, kind = ("Qwen3_5Moe", "qwen3_5_moe") if "num_experts" in mlp else ("Qwen3_5", "qwen3_5")
    rope = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default", "rope_theta": 10**7}
    text = _model("", f"{kind}_text", layers, hidden, None, heads, kv_heads, 248320, 262144)
    del text["intermediate_size"]
    text |= {
        "attention_bias": False,
        "attn_output_gate": True,
        "full_attention_interval": 4,
        "head_dim": 256,
        "hidden_act": "silu",
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": 128,
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "rms_norm_eps": 1e-6,
        "rope_parameters": rope | {"partial_rotary_factor": 0.25},
    }
    text |= mlp | ({"tie_word_embeddings": True} if tied else {})
    return _wrapped(f"{name}ForConditionalGeneration", kind, text, tie_word_embeddings=tied)


def _experts(width):
    sizes = {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    return {"num_experts": 256, "num_experts_per_tok": 8} | sizes


_UNTIED = {"hidden_act": "silu", "tie_word_embeddings": False}
_GEMMA = {"head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "rms_norm_eps": 1e-6}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 8192}
_EXAONE = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "rope_scaling": _LLAMA3 | {"factor": 16.0}}
_THREE_IN_FOUR = ["sliding_attention"] * 3 + ["full_attention"]
_PHI3_MINI = 32, 3072, 8192, 32, 32, 32064

# fmt: off
PUBLISHED = {
    "AFM-4.5B": _model(
        "ArceeForCausalLM", "arcee", 36, 2560, 18432, 20, 4, 128004, 65536, head_dim=128, hidden_act="relu2",
        rms_norm_eps=1e-5, rope_theta=1e4,
        rope_scaling={"rope_type": "yarn", "factor": 20.0, "mscale": 1.0, "original_max_position_embeddings": 4096},
    ),
    "Apertus-8B": _model(
        "ApertusForCausalLM", "apertus", 32, 4096, 21504, 32, 8, 131072, 65536, hidden_act="xielu", post_norm=False,
        qk_norm=True, rms_norm_eps=1e-5, rope_scaling=_LLAMA3 | {"factor": 8.0}, rope_theta=12000000,
    ),
    "ERNIE-4.5-0.3B": _model("Ernie4_5ForCausalLM", "ernie4_5", 18, 1024, 3072, 16, 2, 103424, 131072),
    "EXAONE-4.0-1.2B": _model(
        "Exaone4ForCausalLM", "exaone4", 30, 2048, 4096, 32, 8, 102400, 65536, **_EXAONE, head_dim=64,
        layer_types=["full_attention"] * 30, sliding_window=None, sliding_window_pattern=None, tie_word_embeddings=True,
    ),
    "EXAONE-4.0-32B": _model(
        "Exaone4ForCausalLM", "exaone4", 64, 5120, 27392, 40, 8, 102400, 131072, **_EXAONE, head_dim=128,
        layer_types=_THREE_IN_FOUR * 16, sliding_window=4096, sliding_window_pattern="LLLG",
    ),
    "HyperCLOVAX-SEED-Think-14B": _model(
        "HyperCLOVAXForCausalLM", "hyperclovax", 38, 6144, 14336, 48, 8, 110592, 131072, **_UNTIED, head_dim=128,
        attention_multiplier=0.0078125, embedding_multiplier=10.0, logits_scaling=0.125, residual_multiplier=1.0,
        rms_norm_eps=1e-5, rope_scaling=None, rope_theta=100000000, use_post_norm=True,
    ),
    "IQuest-Coder-V1-40B": _model(
        "IQuestCoderForCausalLM", "iquestcoder", 80, 5120, 27648, 40, 8, 76800, 131072, clip_qkv=None, rope_theta=5e5,
        sliding_window=None, use_sliding_window=False,
    ),
    "Olmo-3-7B": _model(
        "Olmo3ForCausalLM", "olmo3", 32, 4096, 11008, 32, 32, 100278, 65536, **_UNTIED, layer_types=_THREE_IN_FOUR * 8,
        rms_norm_eps=1e-6, rope_theta=500000, sliding_window=4096, rope_scaling={
            "rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192, "beta_fast": 32,
            "beta_slow": 1, "attention_factor": 1.2079441541679836,
        },
    ),
    "Seed-OSS-36B": _model(
        "SeedOssForCausalLM", "seed_oss", 64, 5120, 27648, 80, 8, 155136, 524288, **_UNTIED, attention_bias=True,
        attention_out_bias=False, head_dim=128, rms_norm_eps=1e-6, rope_scaling={"rope_type": "default"},
        rope_theta=1e7,
    ),
    "gemma-2-9b-it": _model(
        "Gemma2ForCausalLM", "gemma2", 42, 3584, 14336, 16, 8, 256000, 8192, **_GEMMA, hidden_act="gelu_pytorch_tanh",
        attn_logit_softcapping=50.0, final_logit_softcapping=30.0, rope_theta=1e4, sliding_window=4096,
        sliding_window_size=4096,
    ),
    "gemma-3-1b-it": _model(
        "Gemma3ForCausalLM", "gemma3_text", 26, 1152, 6912, 4, 1, 262144, 32768, **_GEMMA, attn_logit_softcapping=None,
        final_logit_softcapping=None, rope_local_base_freq=10**4, rope_scaling=None, rope_theta=10**6,
        sliding_window=512, sliding_window_pattern=6,
    ),
    "gemma-3-4b-it": _gemma3(num_hidden_layers=34, hidden_size=2560, intermediate_size=10240),
    "gemma-3-27b-it": _gemma3(
        num_hidden_layers=62, hidden_size=5376, intermediate_size=21504, head_dim=128, num_attention_heads=32,
        num_key_value_heads=16, query_pre_attn_scalar=168,
    ),
    "Phi-3-mini-4k": _phi3(*_PHI3_MINI, 4096, sliding_window=2047),
    "Phi-3-mini-128k": _phi3(*_PHI3_MINI, 131072, sliding_window=262144, rope_scaling=_longrope(3.0, 64.8)),
    "Phi-3.5-mini": _phi3(*_PHI3_MINI, 131072, sliding_window=262144, rope_scaling=_longrope(2.84, 64.8)),
    "phi-4": _phi3(
        40, 5120, 17920, 40, 10, 100352, 16384, original_max_position_embeddings=16384, rope_theta=250000.0,
        sliding_window=None,
    ),
    "Phi-4-mini": _phi3(
        32, 3072, 8192, 24, 8, 200064, 131072, partial_rotary_factor=0.75, rope_scaling=_longrope(1.0, 47.77),
        sliding_window=262144, tie_word_embeddings=True,
    ),
    "GLM-4-9B-0414": _glm4(40, 4096, 13696, 32, attention_bias=True),
    "GLM-4-32B-0414": _glm4(61, 6144, 23040, 48, attention_bias=False),
    "GLM-4.5-Air": _glm4_moe(46, 4096, 10944, 128, 1408, first_k_dense_replace=1, routed_scaling_factor=1.0),
    "gemma-4-E2B-it": _gemma4(
        "gemma4", 35, 5, 1536, 6144, 8, 1, 131072, 512, hidden_size_per_layer_input=256, num_kv_shared_layers=20,
        use_double_wide_mlp=True,
    ),
    "gemma-4-E4B-it": _gemma4(
        "gemma4", 42, 6, 2560, 10240, 8, 2, 131072, 512, hidden_size_per_layer_input=256, num_kv_shared_layers=18
    ),
    "gemma-4-12B-it": _gemma4(
        "gemma4_unified", 48, 6, 3840, 15360, 16, 8, 262144, 1024, attention_k_eq_v=True, num_global_key_value_heads=1
    ),
    "gemma-4-26B-A4B-it": _gemma4(
        "gemma4", 30, 6, 2816, 2112, 16, 8, 262144, 1024, attention_k_eq_v=True, num_global_key_value_heads=2,
        enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
    ),
    "gemma-4-31B-it": _gemma4(
        "gemma4", 60, 6, 5376, 21504, 32, 16, 262144, 1024, attention_k_eq_v=True, num_global_key_value_heads=4,
        use_bidirectional_attention="vision",
    ),
    "GLM-4.5": _glm4_moe(
        92, 5120, 12288, 160, 1536, first_k_dense_replace=3, routed_scaling_factor=2.5, use_qk_norm=True
    ),
    "GLM-4.7-Flash": _model(
        "Glm4MoeLiteForCausalLM", "glm4_moe_lite", 47, 2048, 10240, 20, 20, 154880, 202752, **_UNTIED,
        **_latent(768, 512, 192, 256, 64, 1536), first_k_dense_replace=1, num_nextn_predict_layers=1,
        partial_rotary_factor=1.0, rms_norm_eps=1e-5, rope_scaling=None, rope_theta=1000000,
        routed_scaling_factor=1.8, topk_method="noaux_tc",
    ),
    "gpt-oss-20b": _gpt_oss(24, 32),
    "gpt-oss-120b": _gpt_oss(36, 128),
    "granite-4.0-350m": _model(
        "GraniteMoeHybridForCausalLM", "granitemoehybrid", 28, 1024, 2048, 16, 4, 100352, 32768,
        attention_multiplier=0.015625, embedding_multiplier=12, layer_types=["attention"] * 28, logits_scaling=4,
        num_experts_per_tok=0, num_local_experts=0, position_embedding_type="rope", residual_multiplier=0.263,
        rms_norm_eps=1e-5, rope_scaling=None, rope_theta=10000000, shared_intermediate_size=2048,
        tie_word_embeddings=True,
    ),
    "SmolLM3-3B": _model(
        "SmolLM3ForCausalLM", "smollm3", 36, 2048, 11008, 16, 4, 128256, 65536, hidden_act="silu",
        layer_types=["full_attention"] * 36, max_window_layers=28, no_rope_layer_interval=4,
        no_rope_layers=[1, 1, 1, 0] * 9, rms_norm_eps=1e-6, rope_scaling=None, rope_theta=5e6, sliding_window=None,
        tie_word_embeddings=True, use_sliding_window=False,
    ),
    "Mistral-Small-3.1-and-3.2": _mistral3("mistral", 40, 5120, 32768, 131072, {}, rope_theta=1e9),
    "Mistral-Small-4": _mistral3(
        "mistral4", 36, 4096, 12288, 1048576, {"tie_word_embeddings": False}, **_latent(1024, 256, 64, 128, 128, 2048),
        first_k_dense_replace=0, num_key_value_heads=32, rms_norm_eps=1e-6, rope_interleave=True,
        rope_parameters=_yarn(1e4, 128.0, 8192), routed_scaling_factor=1.0,
    ),
    "Ministral-3-3B": _mistral3(
        "ministral3", 26, 3072, 9216, 262144, {}, rope_parameters=_yarn(1e6, 16.0, 16384), tie_word_embeddings=True
    ),
    "Devstral-Small-2": _mistral3(
        "ministral3", 40, 5120, 32768, 393216, {"tie_word_embeddings": False}, rope_parameters=_yarn(1e8, 48.0, 8192)
    ),
    "Mixtral-8x7B": _model(
        "MixtralForCausalLM", "mixtral", 32, 4096, 14336, 32, 8, 32000, 32768, **_UNTIED, num_experts_per_tok=2,
        num_local_experts=8, rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None,
    ),
    "Qwen3-30B-A3B": _model(
        "Qwen3MoeForCausalLM", "qwen3_moe", 48, 2048, 6144, 32, 4, 151936, 40960, **_UNTIED, decoder_sparse_step=1,
        head_dim=128, max_window_layers=48, mlp_only_layers=[], moe_intermediate_size=768, norm_topk_prob=True,
        num_experts=128, num_experts_per_tok=8, rms_norm_eps=1e-6, rope_scaling=None, rope_theta=1e6,
        sliding_window=None, use_sliding_window=False,
    ),
    "Qwen3.5-0.8B": _qwen3_5(24, 1024, 8, 2, 16, tied=True, intermediate_size=3584),
    "Qwen3.5-9B": _qwen3_5(32, 4096, 16, 4, 32, intermediate_size=12288),
    "Qwen3.5-27B": _qwen3_5(64, 5120, 24, 4, 48, intermediate_size=17408),
    "Qwen3.5-35B-A3B": _qwen3_5(40, 2048, 16, 2, 32, **_experts(512)),
    "Qwen3.5-122B-A10B": _qwen3_5(48, 3072, 32, 2, 64, **_experts(1024)),
}

BILLIONS = {
    "AFM-4.5B": 4.62, "Apertus-8B": 8.05, "ERNIE-4.5-0.3B": 0.36, "EXAONE-4.0-1.2B": 1.28, "EXAONE-4.0-32B": 32.00,
    "HyperCLOVAX-SEED-Think-14B": 14.75, "IQuest-Coder-V1-40B": 39.79, "Olmo-3-7B": 7.30, "Seed-OSS-36B": 36.15,
    "gemma-2-9b-it": 9.24, "gemma-3-1b-it": 1.00, "gemma-3-4b-it": 3.88, "gemma-3-27b-it": 27.01, "Phi-3-mini-4k": 3.82,
    "Phi-3-mini-128k": 3.82, "Phi-3.5-mini": 3.82, "phi-4": 14.66, "Phi-4-mini": 3.84, "GLM-4-9B-0414": 9.40,
    "GLM-4-32B-0414": 32.57, "SmolLM3-3B": 3.08, "Mistral-Small-3.1-and-3.2": 23.57, "Ministral-3-3B": 3.43,
    "Devstral-Small-2": 23.57, "Mixtral-8x7B": 46.70, "Qwen3-30B-A3B": 30.53, "Qwen3.5-0.8B": 0.75, "Qwen3.5-9B": 8.95,
    "Qwen3.5-27B": 26.90, "Qwen3.5-35B-A3B": 34.66, "Qwen3.5-122B-A10B": 122.11, "granite-4.0-350m": 0.35,
    "GLM-4.7-Flash": 29.94, "Mistral-Small-4": 118.97,
    "gemma-4-E2B-it": 4.63, "gemma-4-E4B-it": 7.46, "gemma-4-12B-it": 11.91, "gemma-4-26B-A4B-it": 25.23,
    "gemma-4-31B-it": 30.70,
    "GLM-4.5-Air": 106.85, "GLM-4.5": 352.80, "gpt-oss-20b": 20.91, "gpt-oss-120b": 116.79,
}
"""Of weights in the text model."""
# fmt: on
