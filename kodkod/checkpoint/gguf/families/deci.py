"""DeciLM, whose keys list each layer's sizes. A half that a layer lacks has the size 0."""

from kodkod.checkpoint.gguf.decoder import (
    BLOCK_NORMS,
    MOST_HEADS,
    WIDEST_HEAD,
    attention_names,
    base_config,
    mlp_names,
    top_names,
)
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, Names, norms, within
from kodkod.checkpoint.gguf.rope import read_rope

_HEADS, _KV_HEADS = "attention.head_count", "attention.head_count_kv"


def deci(keys: ModelKeys) -> Layout:
    config = base_config(keys, "DeciLMForCausalLM")
    keys.only("nextn_predict_layers", 0)
    queries, kv_heads, widths = (keys.counts(key, keys.layers) for key in (_HEADS, _KV_HEADS, "feed_forward_length"))
    if not 0 < (heads := max(queries)) <= MOST_HEADS or set(queries) - {0, heads}:
        raise keys.wrong(_HEADS, f"0 or one number up to {MOST_HEADS} in each layer")
    if any(own and not shared for own, shared in zip(queries, kv_heads, strict=True)):
        raise keys.unsupported(_KV_HEADS, "where a 0 puts a linear layer in place of attention")
    if any(count < 0 or heads % count for count in kv_heads if count):
        raise keys.wrong(_KV_HEADS, f"0 or a divisor of {heads} in each layer")
    head_dim = keys.count("attention.key_length", config["hidden_size"] // heads, minimum=2, most=WIDEST_HEAD)
    if head_dim % 2:
        raise keys.wrong("attention.key_length", "even")
    keys.only("attention.value_length", head_dim)
    config |= {
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": read_rope(keys, head_dim),
        "block_configs": [
            {
                "attention": {"n_heads_in_group": heads // count} if count else {"no_op": True},
                "ffn": {"intermediate_size": width} if width else {"no_op": True},
            }
            for count, width in zip(kv_heads, widths, strict=True)
        ],
    }

    def block(layer: int) -> Names:
        sizes = config | {"num_key_value_heads": kv_heads[layer]}
        attention = attention_names(sizes, paired=True) if kv_heads[layer] else {}
        return within(
            f"model.layers.{layer}", {**norms(BLOCK_NORMS), **attention, **(mlp_names() if widths[layer] else {})}
        )

    return Layout(config, top_names(), block)
