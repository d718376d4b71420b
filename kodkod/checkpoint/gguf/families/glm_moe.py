"""GLM-4.5 with its MTP head, which is stored as one more block, and dots.llm1. Solar Open is stored as GLM-4.5."""

from kodkod.checkpoint.gguf.decoder import (
    HEAD_NORMS,
    Json,
    decoder_config,
    decoder_layout,
    expert_names,
    expert_width,
    experts_config,
    mlp_names,
)
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, Matrix, Names, Plain, norms

_SIGMOID = 2  # of llama.cpp's gating functions

MTP_NAMES: Names = {
    "nextn.eh_proj": Matrix("eh_proj"),
    "nextn.embed_tokens": (),  # copies of the model's
    "nextn.shared_head_head": (),
    **norms({"nextn.enorm": "enorm", "nextn.hnorm": "hnorm", "nextn.shared_head_norm": "shared_head.norm"}),
}


def glm4_moe(keys: ModelKeys) -> Layout:
    config = _config(keys, "Glm4MoeForCausalLM") | {
        "use_qk_norm": any(name.endswith(".attn_q_norm.weight") for name in keys.tensors),
        "num_nextn_predict_layers": keys.count("block_count") - keys.layers,
    }
    block_norms = norms({"post_attention_norm": "post_attention_layernorm"} | HEAD_NORMS)
    return decoder_layout(config, grouped_moe_names(config), block_norms, MTP_NAMES)


def dots1(keys: ModelKeys) -> Layout:
    config = _config(keys, "Dots1ForCausalLM") | {"sliding_window": None}
    return decoder_layout(config, grouped_moe_names(config), norms(HEAD_NORMS))


def _config(keys: ModelKeys, architecture: str) -> Json:
    keys.only("expert_gating_func", _SIGMOID)
    return decoder_config(keys, architecture) | grouped_moe_config(keys)


def grouped_moe_config(keys: ModelKeys) -> Json:
    """The keys of `read_grouped_moe`, and the number of dense layers before the first with experts."""
    width, shared = expert_width(keys), keys.count("expert_shared_count", 0, minimum=0)
    keys.only("expert_shared_feed_forward_length", shared * width)
    return experts_config(keys) | {
        "moe_intermediate_size": width,
        "n_shared_experts": shared,
        "n_group": keys.count("expert_group_count", 1, minimum=0) or 1,
        "topk_group": keys.count("expert_group_used_count", 1, minimum=0) or 1,
        "routed_scaling_factor": keys.number("expert_weights_scale", 1) or 1.0,
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "first_k_dense_replace": keys.count("leading_dense_block_count", 0, minimum=0),
    }


def grouped_moe_names(config: Json) -> Names:
    """A layer's MLP, or its experts."""
    return {
        **mlp_names(),
        **expert_names(config["moe_intermediate_size"]),
        **mlp_names("mlp.shared_experts", "_shexp"),
        "exp_probs_b.bias": Plain("mlp.gate.e_score_correction_bias"),
    }
