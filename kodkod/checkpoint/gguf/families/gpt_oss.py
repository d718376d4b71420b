"""gpt-oss. Its converter has already parted gate from up."""

from kodkod.checkpoint.gguf.decoder import decoder_config, decoder_layout, expert_names, expert_width, experts_config
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, Plain, norms

_PLAIN = {
    "attn_sinks.weight": Plain("self_attn.sinks"),
    "ffn_gate_inp.weight": Plain("mlp.router.weight"),
    "ffn_gate_inp.bias": Plain("mlp.router.bias"),
    **norms({"post_attention_norm": "post_attention_layernorm"}),
}


def gpt_oss(keys: ModelKeys) -> Layout:
    config = decoder_config(keys, "GptOssForCausalLM") | experts_config(keys)
    config |= {"intermediate_size": expert_width(keys), "sliding_window": keys.count("attention.sliding_window")}
    if config["rope_parameters"]["rope_type"] == "yarn":  # the first files have no key for it
        config["rope_parameters"]["truncate"] = keys.flag("rope.scaling.yarn_truncate", False)
    return decoder_layout(config, expert_names(config["intermediate_size"], biased=True), _PLAIN)
