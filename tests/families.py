"""A tiny random model of each family as transformers saves it, and as ExLlama's converters would."""

import importlib
import json
import re
import shutil
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from kodkod.engine.formats.registry import find_linear
from kodkod.kernels.reference.dequantize import dequantize
from tests import tiny
from tests.vectors import as_checkpoint

WINDOW = 40

_SIZES = {
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": tiny.EOS,
}
_GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 48, "sliding_window": WINDOW}
_GEMMA3 = _GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    },
}
_GEMMA4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 8.0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
_GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}
_GEMMA4_E = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention"] * 2 + ["full_attention", "sliding_attention", "full_attention"],
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "pad_token_id": 0,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
}
_LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0] * 12,
    "long_factor": [1 + pair / 2 for pair in range(12)],
}
_GROWING = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "llama_4_scaling_beta": 0.3}
_QWEN3_5 = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN4 = _QWEN3_5 | {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
    "hc_lowrank": 32,
    "indexer_n_heads": 15,  # with few, many scores are zero, and transformers chooses among those at random
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
}
_FLASH_NEXT = (
    _QWEN4
    | _EXPERTS
    | {
        "shared_expert_intermediate_size": 64,
        "output_gate_type": "sigmoid",
        "ple_layer_ids": [1],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 50,
        "split_ngram_parts": 2,
    }
)
_QWEN4_MOE = _FLASH_NEXT | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention"] * 2 + ["full_attention"],
    "norm_topk_prob": False,
    "hc_count": 3,
    "ple_layer_ids": [1, 2],
    "ple_embed_dim": 96,
    "ple_conv_kernel_size": 2,
    "ngram_size": 4,
    "indexer_compress_ratio": 2,
}
_SIGMOIDS = {
    "head_dim": 32,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
}
_GLM4_MOE = _SIGMOIDS | {"n_group": 3, "topk_group": 2, "attention_bias": True, "use_qk_norm": True}
_DOTS1 = _SIGMOIDS | {"first_k_dense_replace": 1, "sliding_window": WINDOW, "max_window_layers": 1}
_GPT_OSS = {
    "head_dim": 32,
    "sliding_window": WINDOW,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "swiglu_limit": 0.75,  # so that it clamps
    "swiglu_alpha": 1.5,
    "rope_parameters": {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "truncate": False},
}
_GRANITE = {
    "embedding_multiplier": 1.7,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 1.3,
    "rms_norm_eps": 0.05,  # large enough to show in the logits
}
_GRANITE4 = _GRANITE | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 256,
    "position_embedding_type": "rope",
}
_GRANITE4_H = _GRANITE4 | {
    "layer_types": ["mamba", "attention"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
}
_NEMOTRON_H = {
    "hybrid_override_pattern": "M*--M",
    "num_hidden_layers": 5,
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 32,
    "layer_norm_epsilon": 0.05,
    "time_step_limit": [0.1, 2.0],
}
_NEMOTRON_MOE = (
    _NEMOTRON_H
    | _SIGMOIDS
    | {"hybrid_override_pattern": "ME*E", "num_hidden_layers": 4, "moe_shared_expert_intermediate_size": 96}
)
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "rms_norm_eps": 0.05,  # which the two inner norms do not take
}
_ORIGINAL = {"original_max_position_embeddings": 64}
_SHARPENED = {"rope_theta": 1e3, "mscale": 1.0, "mscale_all_dim": 1.0}
_DEEPSEEK = _LATENT | {
    "q_lora_rank": None,
    "qk_rope_head_dim": 32,
    "rope_interleave": False,
    "attention_bias": True,
    "first_k_dense_replace": 1,
    "n_group": 3,
    "topk_group": 2,
    "rope_parameters": _SHARPENED | {"rope_type": "yarn", "factor": 16.0, "mscale_all_dim": 0.7} | _ORIGINAL,
}
_MISTRAL4 = _LATENT | {"model_type": "mistral4", "routed_scaling_factor": 0.7, "rope_parameters": _GROWING | _SHARPENED}
_LLAMA3 = _ORIGINAL | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SLOWED = {"rope_parameters": _LLAMA3 | {"rope_theta": 1e4}}
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_OLMO3 = _SLIDING | {
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        "full_attention": _ORIGINAL | {"rope_type": "yarn", "factor": 16.0, "rope_theta": 1e3, "attention_factor": 1.2},
    },
}
_DECI = _SLOWED | {
    "num_hidden_layers": 5,
    "block_configs": [
        {
            "attention": {"n_heads_in_group": group, "no_op": not group, "replace_with_linear": False},
            "ffn": {"ffn_mult": factor, "no_op": not factor, "replace_with_linear": False},
        }
        for group, factor in [(2, 1.3), (None, 3.5), (None, None), (4, None), (None, 1.0)]
    ],
}
_CLOVA_VISION = {"model_type": "qwen2_5_vl_vision", "fullatt_block_indexes": [0]}
_SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 128}
_COHERE = {"logit_scale": 0.7, "layer_norm_eps": 0.05}
_COHERE2 = _COHERE | _SLIDING
_MUSE = {"head_dim": 64, "sliding_window": WINDOW, "rms_norm_eps": 0.05, "post_norm_eps": 0.01, "qk_scale_factor": 1.7}
_MUSE |= {"output_multiplier": 1.3, "final_logit_softcapping": 8.0}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [4, 6, 6]}}
_QWEN2_VL = _MROPE | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
_QWEN3_VL = _MROPE | {"head_dim": 32}
_QWEN3_VISION = _QWEN_VISION | {"deepstack_visual_indexes": [0], "num_position_embeddings": 4}

# The model type, the text model's settings, and for a multimodal model its vision tower's.
FAMILIES = {
    "apertus": ("apertus", _SLOWED, None),
    "arcee": ("arcee", {"mlp_bias": True}, None),
    "cohere": ("cohere", _COHERE | {"use_qk_norm": True}, None),
    "cohere2": ("cohere2", _COHERE2, None),
    "cohere2-vision": ("cohere2_vision", _COHERE2, _SIGLIP | {"image_size": 28, "patch_size": 14}),
    "deci": ("nemotron-nas", _DECI, None),
    "deepseek-v3": ("deepseek_v3", _DEEPSEEK, None),
    "ernie4.5": ("ernie4_5", {"head_dim": 64, "use_bias": True}, None),
    "exaone4": ("exaone4", _SLIDING | _SLOWED, None),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 8.0}, None),
    "gemma3": ("gemma3_text", _GEMMA3, None),
    "gemma3-vision": ("gemma3", _GEMMA3, _SIGLIP | {"image_size": 28, "patch_size": 14}),
    "gemma4": ("gemma4_unified_text", _GEMMA4, None),
    "gemma4-e": ("gemma4", _GEMMA4 | _GEMMA4_E, _SIGLIP | {"num_key_value_heads": 1, "head_dim": 8}),
    "gemma4-moe": ("gemma4_text", _GEMMA4 | _GEMMA4_MOE, None),
    "hyperclovax": ("hyperclovax", _GRANITE, None),
    "hyperclovax-vision": (
        "hyperclovax_vision_v2",
        _GRANITE | {"model_type": "hyperclovax", "use_post_norm": False},
        _QWEN_VISION | _CLOVA_VISION,
    ),
    "iquest-coder": ("iquestcoder", {"head_dim": 64}, None),
    "mimo": ("mimo", {}, None),
    "olmo2": ("olmo2", {}, None),
    "olmo3": ("olmo3", _OLMO3, None),
    "phi3": ("phi3", {"sliding_window": WINDOW}, None),
    "phi4-mini": ("phi3", {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 32}, None),
    "glm4": ("glm4", {"head_dim": 32}, None),
    "glm4-moe": ("glm4_moe", _GLM4_MOE, None),
    "glm4-moe-dots1": ("dots1", _DOTS1, None),
    "glm4-moe-lite": ("glm4_moe_lite", _LATENT | {"first_k_dense_replace": 1}, None),
    "glm4-moe-solar": ("solar_open", _SIGMOIDS | {"norm_topk_prob": False}, None),
    "gpt-oss": ("gpt_oss", _GPT_OSS, None),
    "granite": ("granite", _GRANITE, None),
    "granite4": ("granitemoehybrid", _GRANITE4, None),
    "granite4-h": ("granitemoehybrid", _GRANITE4_H | {"num_local_experts": 4, "num_experts_per_tok": 2}, None),
    "nemotron-h": ("nemotron_h", _NEMOTRON_H, None),
    "nemotron-h-latent": ("nemotron_h", _NEMOTRON_MOE | {"moe_latent_size": 64, "use_conv_bias": False}, None),
    "nemotron-h-moe": ("nemotron_h", _NEMOTRON_MOE, None),
    "seed-oss": ("seed_oss", {"head_dim": 64, "attention_out_bias": True}, None),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}, None),
    "mistral3": ("mistral3", {"model_type": "mistral", "sliding_window": None}, _SIGLIP | {"model_type": "pixtral"}),
    "mistral4": ("mistral3", _MISTRAL4, _SIGLIP | {"model_type": "pixtral"}),
    "ministral3": ("ministral3", {"head_dim": 32, "rope_parameters": _GROWING | {"rope_theta": 1e4}}, None),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": WINDOW}, None),
    "muse-glimmer": ("muse_glimmer", _MUSE, _SIGLIP),
    "qwen2-vl": ("qwen2_vl", _QWEN2_VL, {"depth": 1, "embed_dim": 8, "hidden_size": 128, "num_heads": 1}),
    "qwen2.5-vl": ("qwen2_5_vl", _QWEN2_VL, _QWEN_VISION),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"head_dim": 32}, None),
    "qwen3-next": ("qwen3_next", _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 64}, None),
    "qwen3-vl": ("qwen3_vl", _QWEN3_VL, _QWEN3_VISION),
    "qwen3-vl-moe": ("qwen3_vl_moe", _QWEN3_VL | _EXPERTS, _QWEN3_VISION),
    "qwen3.5": ("qwen3_5", _QWEN3_5, _QWEN_VISION),
    "qwen3.5-moe": ("qwen3_5_moe", _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 64}, _QWEN_VISION),
    "qwen4": ("qwen4", _QWEN4, _QWEN_VISION),
    "qwen4-exp": ("qwen4_exp", _FLASH_NEXT, _QWEN_VISION),
    "qwen4-moe": ("qwen4_moe_text", _QWEN4_MOE, None),
}

VARIANTS = {"deepseek-v3", "gemma4", "gemma4-moe", "glm4-moe-dots1", "glm4-moe-solar", "qwen4", "qwen4-moe"}
VARIANTS |= {"arcee", "hyperclovax-vision", "iquest-coder", "mimo", "olmo2", "seed-oss"}
VARIANTS |= {"granite4-h", "nemotron-h-latent", "nemotron-h-moe"}
VARIANTS |= {"cohere2", "cohere2-vision", "qwen2-vl", "qwen2.5-vl", "qwen3-vl"}
"""Further rows of a family. The default suite compares the logits of every other row, and runs nothing else on it
unless a test names it."""


_JOINTS = {
    "cohere2_vision": {"alignment_intermediate_size": 8, "tie_word_embeddings": True},
    "muse_glimmer": {"out_hidden_size": 8, "projector_hidden_size": 8},
}
"""A multimodal model's settings that belong to neither part."""


def has_experts(name):
    settings = FAMILIES.get(name, (name, {}))[1]
    return any(value for key, value in settings.items() if "experts" in key)


def has_window(name):
    return WINDOW in (value for key, value in FAMILIES[name][1].items() if "window" in key)


_QUANTIZED = re.compile(
    r"(?!.*vis).*(?:[qkvo]_proj|q_[ab]_proj|with_mqa|(?:gate|up|down|out)_proj|in_proj(?:_qkvz?|_z)?|latent_proj|w[123]|output_linear|lm_head)\.weight"
)


def _model_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def build(folder, name, *, seed=0, **overrides):
    """Float32 weights that keep activations near unit size. `overrides` apply to the text model."""
    from transformers import AutoConfig

    kind, text, vision = FAMILIES.get(name, (name, {}, None))
    if kind in ("mimo", "nemotron-nas"):
        importlib.import_module("tests.models.oracles")
    settings = json.loads(json.dumps(_SIZES | text | overrides))
    if vision:
        settings = {"text_config": settings, "vision_config": dict(vision), "tie_word_embeddings": "gemma" in kind}
        settings |= _JOINTS.get(kind, {})
    config = AutoConfig.for_model(kind, **settings)
    model, generator = _model_class(config).from_config(config), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim == 1 or key.endswith(
                ("q_norm.weight", "k_norm.weight")
            ):  # a norm keeps its own centre, which is 0 or 1
                weight.copy_(weight * ("norm" in key) + noise * (1.0 if key.endswith(("A_log", "dt_bias")) else 0.2))
            else:
                weight.copy_(
                    noise
                    * weight.shape[-1] ** -0.5
                    * (3 if re.search("embed_tokens|^model.embeddings|lm_head", key) else 1)
                )
            if config.tie_word_embeddings and key.endswith("model.norm.weight"):
                weight[::2] = (
                    -2 * kind.startswith(("gemma2", "gemma3")) - weight[::2]
                )  # or the head would all but surely repeat a token
            if "gemma4" in kind and key.endswith("k_norm.weight"):  # which, as trained, stands in for a scale
                weight.mul_(len(weight) ** -0.5)
            if key.endswith(("router.scale", "per_expert_scale")):
                weight.add_(5 if key.endswith("router.scale") else 1)
            if "cohere" in kind and weight.ndim == 2:  # so that results have a mean for the LayerNorms to take off
                weight.add_(noise[0] * weight.std() / 2)
        saved = model.state_dict()
        for key, buffer in model.named_buffers():  # such as a router's bias, or a layer's scale
            if key.endswith("act_fn.eps"):  # xIELU jumps by about this much at 0, where rounding picks the side
                continue
            if key in saved and buffer.is_floating_point() and buffer.isfinite().all():
                buffer.add_(0.2 * torch.randn(buffer.shape, generator=generator))
    model.save_pretrained(folder)
    _add_tokenizer(Path(folder))
    return Path(folder)


def expected_logits(folder, tokens):
    with torch.no_grad():
        return _loaded(Path(folder))(torch.tensor([list(tokens)])).logits[0]


@cache
def _loaded(folder):
    from transformers import AutoConfig

    model_class = _model_class(AutoConfig.from_pretrained(folder))
    model, found = model_class.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not found["missing_keys"]
    return model


def quantized(folder, name, format, *, seed=0, **overrides):
    """Random packed weights under the names in the converters' output. `folder / "twin"` has their values."""
    folder = Path(folder)
    twin = build(folder / "twin", name, seed=seed, **overrides)
    config, plain = json.loads((twin / "config.json").read_text()), load_file(twin / "model.safetensors")
    text, generator = config.get("text_config", config), torch.Generator().manual_seed(seed)
    embedding = next(key for key in plain if key.endswith(("embed_tokens.weight", "backbone.embeddings.weight")))
    head = "language_model.lm_head.weight" if embedding.startswith("language_model.") else "lm_head.weight"
    head = next((key for key in plain if key.endswith("lm_head.weight")), head)
    plain = {head: plain[embedding]} | plain
    plain = {key: x.half().float() if x.is_floating_point() else x for key, x in plain.items()}
    packed, matrices = {}, {}
    for key, part in (pair for entry in plain.items() for pair in _split(*entry, text)):
        if _QUANTIZED.fullmatch(key):
            matrices[module := key.removesuffix(".weight")] = part
            gains = torch.full((len(part),), (3 if key == head else 1) * part.shape[1] ** -0.5)
            gains /= _divisor(name, format, module)
            make = {"exl2": tiny._exl2_linear, "exl3": tiny._exl3_linear}[format]
            packed |= {f"{module}.{suffix}": x for suffix, x in make(*part.shape[::-1], gains, generator).items()}
        elif format == "exl2" and part.ndim == 1 and (norm := re.search(r"self_attn\.([qk])_norm", key)):
            packed[key] = part.half().repeat(_heads(plain, key, text, norm[1]), 1)
        else:
            packed[key] = part.half().contiguous() if part.is_floating_point() else part.clone()
        if "olmo" in name and key.endswith(("q_norm.weight", "k_norm.weight")):  # they span all heads already
            packed[key] = part.half()
    _share_permutations(packed)
    checkpoint = as_checkpoint(folder, packed)
    for module, part in matrices.items():
        part.copy_(dequantize(find_linear(checkpoint, module, *part.shape[::-1]).read(torch.device("cpu"))))
        part.mul_(_divisor(name, format, module))
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": format}}))
    _add_tokenizer(folder)
    config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    (twin / "config.json").write_text(json.dumps(config))
    save_file(plain, twin / "model.safetensors", metadata={"format": "pt"})
    return folder


def _divisor(name, format, module):
    """ExLlamaV3 stores the up matrices of Mistral Small 4's routed experts divided by 128."""
    return 128 if (name, format) == ("mistral4", "exl3") and re.search(r"\.experts\.\d+\.up_proj", module) else 1


def _heads(tensors, norm, text, side):
    """How many heads a norm of queries or of keys serves. Layers may differ in that."""
    if side == "q":
        return text["num_attention_heads"]
    keys = tensors.get(norm.replace("k_norm", "k_proj"))
    return text["num_key_value_heads"] if keys is None else len(keys) // len(tensors[norm])


def _split(key, tensor, text):
    """Views of a fused or stacked tensor, under the names that converters give them."""
    if text.get("model_type") == "gpt_oss" and (found := re.fullmatch(r"(.*experts)\.(\w+)_proj(_bias)?", key)):
        names, suffix = found[2].split("_"), "bias" if found[3] else "weight"
        return [
            (f"{found[1]}.{index}.{name}_proj.{suffix}", each.t()[first :: len(names)])
            for index, each in enumerate(tensor)
            for first, name in enumerate(names)
        ]
    if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        stem, _, last = key.rpartition(".")
        return [
            pair for index, each in enumerate(tensor) for pair in _split(f"{stem}.{index}.{last}.weight", each, text)
        ]
    if stack := re.fullmatch(r"(.*block_sparse_moe)\.(in|out)put_linear.weight", key):
        return _split(f"{stack[1]}.experts.{'gate_up' if stack[2] == 'in' else 'down'}_proj", tensor, text)
    key = key.replace("input_linear", "gate_up_proj")
    if "gate_up_proj" in key:
        return [
            (key.replace("gate_up", part), rows) for part, rows in zip(("gate", "up"), tensor.chunk(2), strict=True)
        ]
    if "qkv_proj" in key:
        heads = [text["num_attention_heads"], *[text["num_key_value_heads"]] * 2]
        parts = tensor.split([count * len(tensor) // sum(heads) for count in heads])
        return [(key.replace("qkv", part), rows) for part, rows in zip("qkv", parts, strict=True)]
    return [(key, tensor)]


def _share_permutations(packed):
    """EXL2 matrices that read the same input have the same order."""
    firsts = {}
    for key in [key for key in packed if key.endswith(".q_invperm")]:
        reader = re.sub(r"(?:[qkv]_proj|(?:experts\.\d+\.)?(?:gate_proj|up_proj|w1|w3))\.q_invperm", "", key)
        packed[key] = firsts.setdefault(reader, packed[key]).clone()


def _add_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(tiny.TOKENIZER / name, folder / name)
