"""The families with latent attention. GLM-4.7-Flash is stored as DeepSeek, with its MTP head as one more block."""

import numpy as np

from kodkod.checkpoint.gguf.data import Floats
from kodkod.checkpoint.gguf.decoder import BLOCK_NORMS, MOST_HEADS, WIDEST_HEAD, Json, base_config, top_names
from kodkod.checkpoint.gguf.families.glm_moe import MTP_NAMES, grouped_moe_config, grouped_moe_names
from kodkod.checkpoint.gguf.header import damaged
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, Matrix, Names, Plain, in_layers, norms, within
from kodkod.checkpoint.gguf.rope import original_length, read_rope
from kodkod.errors import KodkodError

_SOFTMAX, _SIGMOID = 1, 2  # of llama.cpp's gating functions
_GLM_VOCABULARY = 154880
_MISTRAL_GROWTH = 0.1  # the published llama_4_scaling_beta, which the converter leaves out


def deepseek2(keys: ModelKeys) -> Layout:
    if keys.has("attention.temperature_scale"):  # converted from Mistral's own format
        return mistral4(keys)
    # GLM's files do not name their gating, but only sigmoids have a choice bias.
    if any(name.endswith(".exp_probs_b.bias") for name in keys.tensors):
        keys.only("expert_gating_func", _SIGMOID, 0)
    elif keys.has("expert_count"):
        raise KodkodError(
            f"{keys.path} routes its experts without a choice bias, as DeepSeek-V2 does, which kodkod does not "
            "support. Use a later model."
        )
    is_glm = keys.tensor("token_embd.weight").shape[0] == _GLM_VOCABULARY
    config = _config(keys, "Glm4MoeLiteForCausalLM" if is_glm else "DeepseekV3ForCausalLM")
    if strength := config["rope_parameters"].get("mscale_all_dim"):
        config["rope_parameters"]["mscale"] = strength  # which is not stored. The two are equal in DeepSeek's models
    return _layout(keys, config | {"num_nextn_predict_layers": keys.count("block_count") - keys.layers})


def mistral4(keys: ModelKeys) -> Layout:
    keys.only("expert_gating_func", _SOFTMAX, 0)
    config = _config(keys, "Mistral4ForCausalLM")
    rope, length = config["rope_parameters"], original_length(keys)
    del rope["partial_rotary_factor"]  # which this family counts from the whole head
    keys.only("attention.temperature_length", length)
    growth = keys.number("attention.temperature_scale", _MISTRAL_GROWTH if rope["rope_type"] == "yarn" else 0)
    rope |= {"llama_4_scaling_beta": growth, "original_max_position_embeddings": length}
    return _layout(keys, config)


def _config(keys: ModelKeys, architecture: str) -> Json:
    # Since llama.cpp absorbs the latent's projection, the usual keys give the sizes of what it attends to.
    suffix = "_mla" if keys.has("attention.key_length_mla") else ""
    keys.ignore("attention.key_length", "attention.value_length", "attention.head_count_kv")
    width = keys.count(f"attention.key_length{suffix}", minimum=2, most=WIDEST_HEAD)
    rotary = keys.count("rope.dimension_count", most=width - 1)
    rope = read_rope(keys, rotary)
    if "mscale_all_dim" in rope:
        rope["mscale_all_dim"] = round(10 * rope["mscale_all_dim"], 6)  # these families store a tenth of it
    return (
        base_config(keys, architecture)
        | grouped_moe_config(keys)
        | {
            "intermediate_size": keys.count("feed_forward_length", 0, minimum=0) or None,
            "num_attention_heads": keys.count("attention.head_count", most=MOST_HEADS),
            "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
            "q_lora_rank": keys.count("attention.q_lora_rank", 0, minimum=0) or None,
            "kv_lora_rank": keys.count("attention.kv_lora_rank", most=WIDEST_HEAD),
            "qk_nope_head_dim": width - rotary,
            "qk_rope_head_dim": rotary,
            "v_head_dim": keys.count(f"attention.value_length{suffix}", most=WIDEST_HEAD),
            "rope_parameters": rope,
        }
    )


def _layout(keys: ModelKeys, config: Json) -> Layout:
    attention: Names = {
        "attn_q": Matrix("q_proj"),
        "attn_q_a": Matrix("q_a_proj"),
        "attn_q_b": Matrix("q_b_proj"),
        "attn_kv_a_mqa": Matrix("kv_a_proj_with_mqa"),
        "attn_output": Matrix("o_proj"),
        **norms({"attn_q_a_norm": "q_a_layernorm", "attn_kv_a_norm": "kv_a_layernorm"}),
        **_up_names(keys, config),
    }
    names = {**norms(BLOCK_NORMS), **within("self_attn", attention), **grouped_moe_names(config), **MTP_NAMES}
    return Layout(config, top_names(), in_layers(names))


def _up_names(keys: ModelKeys, config: Json) -> Names:
    """Early files have the latent's projection whole. Later ones have each head's keys, transposed, and its values."""
    if "blk.0.attn_kv_b.weight" in keys.tensors:
        return {"attn_kv_b": Matrix("kv_b_proj", biased=False), "attn_k_b.weight": (), "attn_v_b.weight": ()}
    heads, rank, plain, value = map(
        config.get, ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
    )
    shapes = {"attn_k_b.weight": (heads, rank, plain), "attn_v_b.weight": (heads, value, rank)}
    for name, tensor in keys.tensors.items():
        if (shape := shapes.get(name.split(".", 2)[-1])) and tuple(tensor.shape) != shape:
            raise damaged(keys.path, f"'{name}' has the shape {list(tensor.shape)}, where its keys imply {list(shape)}")

    def joined(to_keys: Floats, to_values: Floats) -> Floats:
        return np.concatenate([to_keys.transpose(0, 2, 1), to_values], 1)

    up = Plain("kv_b_proj.weight", joined, (-1, config["kv_lora_rank"]), ("attn_v_b.weight",))
    return {"attn_k_b.weight": up, "attn_v_b.weight": ()}
