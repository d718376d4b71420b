"""Qwen3.5, with or without experts, Qwen3-Next, and their MTP head, which is stored as one more block."""

import numpy as np

from kodkod.checkpoint.gguf.decoder import (
    HEAD_NORMS,
    MOST_HEADS,
    WIDEST_HEAD,
    Json,
    attention_names,
    decoder_config,
    expert_names,
    expert_width,
    experts_config,
    mlp_names,
    top_names,
)
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, Matrix, Names, Order, Plain, fused, norms, within

_NORMS = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
_MTP_NORMS = {
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_MTP: Names = {
    "nextn.eh_proj": Matrix("mtp.fc"),
    "nextn.embed_tokens": (),  # copies of the model's
    "nextn.shared_head_head": (),
    **norms(_MTP_NORMS, one_added=True),
}


def qwen3_5(keys: ModelKeys) -> Layout:
    config = hybrid_config(keys, "Qwen3_5ForCausalLM")
    return hybrid_layout(config, delta_net_names(config), mlp_names())


def qwen3_5_moe(keys: ModelKeys) -> Layout:
    config = hybrid_config(keys, "Qwen3_5MoeForCausalLM") | moe_config(keys)
    return hybrid_layout(config, delta_net_names(config), moe_names(config))


def qwen3_next(keys: ModelKeys) -> Layout:
    """Its small matrices stay interleaved. Early files keep the large ones so too, and later ones split them."""
    config = hybrid_config(keys, "Qwen3NextForCausalLM") | moe_config(keys)
    names, key_heads = dict(delta_net_names(config, reordered=False)), config["linear_num_key_heads"]
    if any(name.endswith(".ssm_in.weight") for name in keys.tensors):
        names |= {"ssm_in": Matrix("linear_attn.in_proj_qkvz"), "ssm_ba.weight": Plain("linear_attn.in_proj_ba.weight")}
    else:
        config["split_in_proj"], small = True, (config["linear_num_value_heads"], config["hidden_size"])
        names["ssm_ba.weight"] = [
            Plain("linear_attn.in_proj_b.weight", lambda rows: rows.reshape(key_heads, 2, -1)[:, 0], small),
            Plain("linear_attn.in_proj_a.weight", lambda rows: rows.reshape(key_heads, 2, -1)[:, 1], small),
        ]
    return hybrid_layout(config, names, moe_names(config))


def hybrid_config(keys: ModelKeys, architecture: str) -> Json:
    interval, key_heads = keys.count("full_attention_interval", 4), keys.count("ssm.group_count", most=MOST_HEADS)
    recurrent = [(layer + 1) % interval for layer in range(keys.layers)]
    if keys.has("attention.recurrent_layers"):
        recurrent = keys.counts("attention.recurrent_layers", keys.layers)
    if (value_heads := keys.count("ssm.time_step_rank", most=MOST_HEADS)) % key_heads:
        raise keys.wrong("ssm.time_step_rank", f"a multiple of the {key_heads} key heads")
    return decoder_config(keys, architecture) | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.count("ssm.state_size", most=WIDEST_HEAD),
        "linear_value_head_dim": keys.count("ssm.inner_size", None, value_heads, value_heads * WIDEST_HEAD)
        // value_heads,
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "mtp_num_hidden_layers": keys.count("block_count") - keys.layers,
    }


def moe_config(keys: ModelKeys) -> Json:
    shared = keys.count("expert_shared_feed_forward_length")
    widths = {"moe_intermediate_size": expert_width(keys), "shared_expert_intermediate_size": shared}
    return experts_config(keys) | widths


def moe_names(config: Json) -> Names:
    return {
        **expert_names(config["moe_intermediate_size"]),
        **mlp_names("mlp.shared_expert", "_shexp"),
        "ffn_gate_inp_shexp.weight": Plain("mlp.shared_expert_gate.weight", shape=(1, -1)),
    }


def hybrid_layout(config: Json, delta_net: Names, mlp: Names) -> Layout:
    kinds, shared = config["layer_types"], {**mlp, **norms(_NORMS, one_added=True)}
    full = {**shared, **attention_names(config, gated=True), **norms(HEAD_NORMS, one_added=True)}

    def block(layer: int) -> Names:
        if layer >= len(kinds):
            return {**within(f"mtp.layers.{layer - len(kinds)}", full), **_MTP}
        return within(f"model.layers.{layer}", full if kinds[layer] == "full_attention" else {**shared, **delta_net})

    return Layout(config, top_names(one_added=True), block)


def delta_net_names(config: Json, *, reordered: bool = True) -> Names:
    """A delta-net. If it is `reordered`, the first value head of every key head is stored before any second."""
    key_heads, count = config["linear_num_key_heads"], config["linear_num_value_heads"]
    keys, dim = 2 * key_heads * config["linear_key_head_dim"], config["linear_value_head_dim"]
    heads: Order = np.arange(count).reshape(-1, key_heads).T.flatten() if reordered else np.arange(count)
    values = (heads[:, None] * dim + np.arange(dim)).flatten()
    channels = np.concatenate([np.arange(keys), keys + values])
    qkv, gate = Matrix("in_proj_qkv", channels), Matrix("in_proj_z", values)
    small = (count, config["hidden_size"])
    names: Names = {
        "attn_qkv": qkv,
        "attn_gate": gate,
        "attn_qkv_gate": fused((qkv, len(channels)), (gate, len(values))),
        "ssm_out": Matrix("out_proj", inputs=values),
        "ssm_beta.weight": Plain("in_proj_b.weight", lambda rows: rows[heads], small),
        "ssm_alpha.weight": Plain("in_proj_a.weight", lambda rows: rows[heads], small),
        "ssm_beta_alpha.weight": [
            Plain("in_proj_b.weight", lambda rows: rows[heads], small),
            Plain("in_proj_a.weight", lambda rows: rows[count + heads], small),
        ],
        "ssm_conv1d.weight": Plain("conv1d.weight", lambda rows: rows[channels], (len(channels), 1, -1)),
        "ssm_a": Plain("A_log", lambda rates: np.log(-rates[heads]), (count,)),
        "ssm_dt.bias": Plain("dt_bias", lambda biases: biases[heads], (count,)),
        "ssm_norm.weight": Plain("norm.weight"),
    }
    return within("linear_attn", names)
