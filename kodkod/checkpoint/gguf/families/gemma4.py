"""Gemma 4, in all its forms."""

from kodkod.checkpoint.gguf.decoder import (
    HEAD_NORMS,
    MOST_HEADS,
    WIDEST_HEAD,
    Json,
    base_config,
    expert_names,
    expert_width,
    experts_config,
    mlp_names,
    top_names,
)
from kodkod.checkpoint.gguf.families.gemma import NORMS, layer_types
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, Matrix, Names, Plain, fused, norms, within

_STILL = 1e20  # the converter divides the frequency of a pair that does not turn by 1e30
_BRANCH_NORMS = {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_PER_LAYER = {
    "inp_gate": Matrix("per_layer_input_gate"),
    "proj": Matrix("per_layer_projection"),
    **norms({"post_norm": "post_per_layer_input_norm"}),
}
_PER_LAYER_TOP = {
    "per_layer_token_embd": Matrix("model.embed_tokens_per_layer", biased=False),
    "per_layer_model_proj": Matrix("model.per_layer_model_projection"),
    **norms({"per_layer_proj_norm": "model.per_layer_projection_norm"}),
}


def gemma4(keys: ModelKeys) -> Layout:
    config = base_config(keys, "Gemma4ForCausalLM") | _attention(keys) | _mlp(keys)
    config |= {
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0, minimum=0),
    }
    top, names = top_names(), {**mlp_names(), **norms(NORMS | HEAD_NORMS)}
    names["layer_output_scale.weight"] = Plain("layer_scalar")
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = keys.tensor("per_layer_token_embd.weight").shape[0]
        top, names = {**top, **_PER_LAYER_TOP}, names | _PER_LAYER
    if keys.count("expert_count", 0, minimum=0):
        experts, width = experts_config(keys), expert_width(keys)
        config |= {"enable_moe_block": True, "num_experts": experts["num_experts"], "moe_intermediate_size": width}
        config["top_k_experts"] = experts["num_experts_per_tok"]
        names |= {**expert_names(width, part=""), **norms(_BRANCH_NORMS)}
        names["ffn_gate_inp.weight"], names["ffn_gate_inp.scale"] = Plain("router.proj.weight"), Plain("router.scale")
        names["ffn_down_exps.scale"] = Plain("router.per_expert_scale")
    return Layout(config, top, lambda layer: within(f"model.layers.{layer}", {**names, **_matrices(config, layer)}))


def _attention(keys: ModelKeys) -> Json:
    kinds, ends = layer_types(keys, 6), {"sliding_attention": "_swa", "full_attention": ""}
    dims = {kind: keys.count(f"attention.key_length{end}", minimum=2, most=WIDEST_HEAD) for kind, end in ends.items()}
    for kind, end in ends.items():
        keys.only(f"attention.value_length{end}", dims[kind])
        keys.only(f"rope.dimension_count{end}", dims[kind])
    heads, shared = keys.count("attention.head_count", most=MOST_HEADS), "attention.shared_kv_layers"
    sizes = zip(kinds, keys.counts("attention.head_count_kv", keys.layers, heads), strict=True)
    first_full = f"blk.{kinds.index('full_attention') if 'full_attention' in kinds else 0}"
    near = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 1e4)}
    return {
        "layer_types": kinds,
        "sliding_window": keys.count("attention.sliding_window"),
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "per_layer_config": {
            str(layer): {"head_dim": dims[kind], "num_key_value_heads": count}
            for layer, (kind, count) in enumerate(sizes)
        },
        "attention_k_eq_v": _lacks_values(keys, first_full),
        "num_kv_shared_layers": keys.count(shared, 0, minimum=0),
        "rope_parameters": {"sliding_attention": near, "full_attention": _proportional(keys)},
    }


def _lacks_values(keys: ModelKeys, block: str) -> bool:
    return f"{block}.attn_v.weight" not in keys.tensors and f"{block}.attn_qkv.weight" not in keys.tensors


def _proportional(keys: ModelKeys) -> Json:
    divisors = keys.factors("rope_freqs.weight")
    turning = divisors.count(1.0)
    if not turning or any(divisor < _STILL for divisor in divisors[turning:]):
        raise keys.unsupported("rope.freq_base", "with a rope_freqs.weight that does more than stop some pairs")
    share = min((turning + 0.5) / len(divisors), 1.0)  # which rounds down to that many
    return {
        "rope_type": "proportional",
        "rope_theta": keys.number("rope.freq_base", 1e6),
        "partial_rotary_factor": share,
    }


def _mlp(keys: ModelKeys) -> Json:
    widths = keys.counts("feed_forward_length", keys.layers)
    return {"intermediate_size": widths[0], "use_double_wide_mlp": widths[-1] == 2 * widths[0]}


def _matrices(config: Json, layer: int) -> Names:
    """Attention's. A layer that reads an earlier one's cache may still have matrices for keys and values."""
    query, key, value, output = (Matrix(f"self_attn.{part}_proj") for part in "qkvo")
    sizes = config["per_layer_config"].get(str(layer), {"head_dim": 0, "num_key_value_heads": 0})
    queries, cached = (sizes["head_dim"] * n for n in (config["num_attention_heads"], sizes["num_key_value_heads"]))
    whole = fused((query, queries), (key, cached), (value, cached))
    return {"attn_q": query, "attn_k": key, "attn_v": value, "attn_qkv": whole, "attn_output": output}
