"""The families with Mamba-2: Nemotron-H, whose MTP head is stored as one more block, and Granite 4's hybrids."""

import numpy as np

from kodkod.checkpoint.gguf.decoder import (
    BLOCK_NORMS,
    MOST_HEADS,
    WIDEST_HEAD,
    Json,
    attention_names,
    base_config,
    expert_names,
    experts_config,
    mlp_names,
    top_names,
)
from kodkod.checkpoint.gguf.families.granite import multipliers
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, Matrix, Names, Plain, in_layers, norms, within

_SIGMOID = 2  # of llama.cpp's gating functions
_KINDS = {"ssm_in": "mamba", "ffn_up": "mlp", "ffn_up_exps": "moe"}
_NORM = norms({"attn_norm": "norm"})
_MAMBA: Names = {
    "ssm_in": Matrix("in_proj"),
    "ssm_out": Matrix("out_proj"),
    "ssm_conv1d.bias": Plain("conv1d.bias"),
    "ssm_a": Plain("A_log", lambda rates: np.log(-rates), (-1,)),
    "ssm_d": Plain("D", shape=(-1,)),
    "ssm_dt.bias": Plain("dt_bias"),
    "ssm_norm.weight": Plain("norm.weight", shape=(-1,)),
}
_FEED_FORWARD: Names = {
    **{f"ffn_{part}": Matrix(f"mixer.{part}_proj") for part in ("up", "down")},
    **{f"ffn_{part}_shexp": Matrix(f"mixer.shared_experts.{part}_proj") for part in ("up", "down")},
    **{f"ffn_{part}_exps": Matrix(f"mixer.experts.{{expert}}.{part}_proj", biased=False) for part in ("up", "down")},
    "ffn_latent_down": Matrix("mixer.fc1_latent_proj"),
    "ffn_latent_up": Matrix("mixer.fc2_latent_proj"),
    "ffn_gate_inp.weight": Plain("mixer.gate.weight"),
    "exp_probs_b.bias": Plain("mixer.gate.e_score_correction_bias"),
}
_MTP_ENTRY: Names = {"nextn.eh_proj": Matrix("eh_proj"), **norms({"nextn.enorm": "enorm", "nextn.hnorm": "hnorm"})}
_MTP_EXIT = norms({"post_attention_norm": "norm", "nextn.shared_head_norm": "final_layernorm"})


def nemotron_h(keys: ModelKeys) -> Layout:
    config, layers = _hybrid_config(keys, "NemotronHForCausalLM"), keys.layers
    keys.ignore("feed_forward_length", "expert_feed_forward_length", "expert_group_count", "expert_group_used_count")
    blocks = keys.count("block_count")
    heads, head_dim, groups, state_dim, taps, biased = _mamba_sizes(keys)
    config |= {
        "block_configs": [_block_config(keys, layer) for layer in range(layers)],
        "mtp_block_configs": [{"block_type": "attention"}, _block_config(keys, layers)] if blocks > layers else [],
        "layer_norm_epsilon": config["rms_norm_eps"],
        "mamba_num_heads": heads,
        "mamba_head_dim": head_dim,
        "n_groups": groups,
        "ssm_state_size": state_dim,
        "conv_kernel": taps,
        "use_conv_bias": biased,
        "num_nextn_predict_layers": blocks - layers,
        **(_nemotron_experts(keys) if keys.has("expert_count") else {}),
    }
    attention = {**_NORM, **attention_names(config, paired=True, part="mixer")}
    names = {**attention, **within("mixer", _mamba_names(taps)), **_FEED_FORWARD}

    def block(layer: int) -> Names:
        if layer < layers:
            return within(f"backbone.layers.{layer}", names)
        first, second = (f"mtp.layers.{2 * (layer - layers) + half}" for half in (0, 1))
        return {**within(first, {**attention, **_MTP_ENTRY}), **within(second, {**_FEED_FORWARD, **_MTP_EXIT})}

    embedding = Matrix("backbone.embeddings", biased=False)
    return Layout(config, {**top_names(), "token_embd": embedding, **norms({"output_norm": "backbone.norm_f"})}, block)


def granite_hybrid(keys: ModelKeys) -> Layout:
    config, attends = (
        _hybrid_config(keys, "GraniteMoeHybridForCausalLM"),
        keys.counts("attention.head_count_kv", keys.layers),
    )
    sizes, width = _mamba_sizes(keys), keys.count("feed_forward_length")
    config |= zip(
        (f"mamba_{key}" for key in ("n_heads", "d_head", "n_groups", "d_state", "d_conv", "conv_bias")),
        sizes,
        strict=True,
    )
    routed = keys.count("expert_count", 0, minimum=0) > 0
    config |= {
        "layer_types": ["attention" if each else "mamba" for each in attends],
        "intermediate_size": width,
        "shared_intermediate_size": keys.count("expert_shared_feed_forward_length", 0, 0) or width,
        "num_local_experts": experts_config(keys)["num_experts"] if routed else 0,
        "num_experts_per_tok": keys.count("expert_used_count", 0, minimum=0),
        **multipliers(keys, config["head_dim"]),
    }
    shared = "_shexp" if routed else ""
    names = {**norms(BLOCK_NORMS), **attention_names(config, paired=True), **within("mamba", _mamba_names(sizes[4]))}
    names |= {**mlp_names("shared_mlp", shared), f"ffn_down{shared}": Matrix("shared_mlp.output_linear")}
    names |= expert_names(width, "block_sparse_moe")
    names["ffn_gate_inp.weight"] = Plain("block_sparse_moe.router.layer.weight")
    return Layout(config, top_names(), in_layers(names))


def _hybrid_config(keys: ModelKeys, architecture: str) -> Json:
    keys.only("rope.scaling.finetuned", False)  # here it says whether there is a rope
    keys.ignore("rope.", "attention.layer_norm_epsilon")
    config, heads = base_config(keys, architecture), keys.count("attention.head_count", most=MOST_HEADS)
    head_dim = keys.count("attention.key_length", config["hidden_size"] // heads, minimum=2, most=WIDEST_HEAD)
    if head_dim % 2:
        raise keys.wrong("attention.key_length", "even")
    keys.only("attention.value_length", head_dim)
    if (
        len(sizes := set(keys.counts("attention.head_count_kv", keys.layers)) - {0}) != 1
        or not 0 < (kv_heads := max(sizes)) <= heads
    ):
        raise keys.wrong("attention.head_count_kv", f"one number up to {heads} in all layers with attention")
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    eps = "attention.layer_norm_rms_epsilon"
    return config | attention | {"rms_norm_eps": keys.number(eps if keys.has(eps) else "attention.layer_norm_epsilon")}


def _mamba_sizes(keys: ModelKeys) -> tuple[int, int, int, int, int, bool]:
    """In the order of `MambaKeys`."""
    heads = keys.count("ssm.time_step_rank", most=MOST_HEADS)
    head_dim = keys.count("ssm.inner_size", None, heads, heads * WIDEST_HEAD) // heads
    groups, state_dim = keys.count("ssm.group_count"), keys.count("ssm.state_size", most=WIDEST_HEAD)
    biased = any(name.endswith(".ssm_conv1d.bias") for name in keys.tensors)
    return heads, head_dim, groups, state_dim, keys.count("ssm.conv_kernel"), biased


def _mamba_names(taps: int) -> Names:
    return {**_MAMBA, "ssm_conv1d.weight": Plain("conv1d.weight", shape=(-1, 1, taps))}


def _block_config(keys: ModelKeys, layer: int) -> Json:
    """The tensors say what a layer is, since the converter may give a dense model the keys of one with experts. They
    give its sizes too, which in a Puzzle model differ by layer."""
    kind = next((kind for part, kind in _KINDS.items() if f"blk.{layer}.{part}.weight" in keys.tensors), "attention")
    if kind == "mlp":
        return {"block_type": kind, "intermediate_size": keys.tensor(f"blk.{layer}.ffn_up.weight").shape[0]}
    if kind != "moe":
        return {"block_type": kind}
    experts, width, _ = (1, 1, *keys.tensor(f"blk.{layer}.ffn_up_exps.weight").shape)[-3:]
    active = keys.counts("expert_used_count", layer + 1)[layer]
    sizes = {"n_routed_experts": experts, "moe_intermediate_size": width, "num_experts_per_tok": active}
    return {"block_type": kind, **sizes}


def _nemotron_experts(keys: ModelKeys) -> Json:
    keys.only("expert_gating_func", _SIGMOID)
    keys.ignore("expert_count", "expert_used_count", "expert_shared_count")  # the shared ones are one MLP
    return {
        "moe_shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length"),
        "moe_latent_size": keys.count("moe_latent_size", 0, minimum=0) or None,
        "n_group": keys.count("expert_group_count", 1, minimum=0) or 1,
        "topk_group": keys.count("expert_group_used_count", 1, minimum=0) or 1,
        "routed_scaling_factor": keys.number("expert_weights_scale", 1) or 1.0,
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
    }
