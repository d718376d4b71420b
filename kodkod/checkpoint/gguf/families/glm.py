"""GLM-4: `chatglm` is the first, and `glm4` has a norm after each half of a block."""

from kodkod.checkpoint.gguf.decoder import decoder_config, decoder_layout, fused_mlp_names
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, Names, norms

_RESULT_NORMS = {"post_attention_norm": "post_self_attn_layernorm", "post_ffw_norm": "post_mlp_layernorm"}


def chatglm(keys: ModelKeys) -> Layout:
    return _glm(keys, "GlmForCausalLM", {})


def glm4(keys: ModelKeys) -> Layout:
    return _glm(keys, "Glm4ForCausalLM", norms(_RESULT_NORMS))


def _glm(keys: ModelKeys, architecture: str, result_norms: Names) -> Layout:
    if any(keys.numbers("rope.dimension_sections")):  # GLM-4V, whose queries and keys are in another order
        raise keys.unsupported("rope.dimension_sections")
    biased = any(f"blk.0.{name}.bias" in keys.tensors for name in ("attn_q", "attn_qkv"))
    config = decoder_config(keys, architecture) | {"attention_bias": biased}
    return decoder_layout(config, fused_mlp_names(keys.count("feed_forward_length")), result_norms)
