"""The keys and the names that most families share with Llama, for each to vary."""

from typing import Any

from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, Matrix, Names, Plain, fused, in_layers, norms, paired_rows
from kodkod.checkpoint.gguf.rope import read_rope

# Far above any real model's, since a table of rows is made from each.
MOST_HEADS, WIDEST_HEAD, _MOST_EXPERTS = 512, 2048, 1024
BLOCK_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}

Json = dict[str, Any]


def base_config(keys: ModelKeys, architecture: str) -> Json:
    """What every decoder has. `architecture` is the name in transformers' `architectures`."""
    keys.only("attention.causal", True)
    keys.ignore("vocab_size", "tensor_data_layout", "vision.", "audio.", "mm.")
    return {
        "architectures": [architecture],
        "model_type": keys.architecture,
        "vocab_size": keys.tensor("token_embd.weight").shape[0],
        "hidden_size": keys.count("embedding_length"),
        "num_hidden_layers": keys.layers,
        "max_position_embeddings": keys.count("context_length"),
        "tie_word_embeddings": "output.weight" not in keys.tensors,
    }


def decoder_config(keys: ModelKeys, architecture: str, eps_key: str = "attention.layer_norm_rms_epsilon") -> Json:
    """`base_config`, with attention that is alike in all layers, its rope, RMS norms and any MLP's width."""
    config, heads = base_config(keys, architecture), keys.count("attention.head_count", most=MOST_HEADS)
    head_dim = keys.count("attention.key_length", config["hidden_size"] // heads, minimum=2, most=WIDEST_HEAD)
    if head_dim % 2:
        raise keys.wrong("attention.key_length", "even")
    keys.only("attention.value_length", head_dim)
    keys.ignore("attention.layer_norm_epsilon")
    return config | {
        "intermediate_size": keys.count("feed_forward_length", 0, minimum=0) or None,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads, most=MOST_HEADS),
        "head_dim": head_dim,
        "rms_norm_eps": keys.number(eps_key),
        "rope_parameters": read_rope(keys, head_dim),
    }


def experts_config(keys: ModelKeys) -> Json:
    return {
        "num_experts": keys.count("expert_count", most=_MOST_EXPERTS),
        "num_experts_per_tok": keys.count("expert_used_count"),
    }


def expert_width(keys: ModelKeys) -> int:
    """The experts' inner width, for which early files have no key."""
    stacks = (tensor for name, tensor in keys.tensors.items() if name.endswith(".ffn_down_exps.weight"))
    return keys.count("expert_feed_forward_length", next((tensor.shape[-1] for tensor in stacks), None))


def top_names(prefix: str = "model", *, one_added: bool = False) -> Names:
    return {
        "token_embd": Matrix(f"{prefix}.embed_tokens", biased=False),
        "output": Matrix("lm_head"),
        **norms({"output_norm": f"{prefix}.norm"}, one_added=one_added),
    }


def attention_names(config: Json, *, paired: bool = False, gated: bool = False, part: str = "self_attn") -> Names:
    """Attention, split or fused. With `paired`, the rows are in Llama's order. With `gated`, queries have gates."""
    dim, heads, kv_heads = config["head_dim"], config["num_attention_heads"], config["num_key_value_heads"]
    query = Matrix(f"{part}.q_proj", paired_rows(heads, dim) if paired else None)
    key, value = Matrix(f"{part}.k_proj", paired_rows(kv_heads, dim) if paired else None), Matrix(f"{part}.v_proj")
    return {
        "attn_q": query,
        "attn_k": key,
        "attn_v": value,
        "attn_qkv": fused((query, heads * dim * (2 if gated else 1)), (key, kv_heads * dim), (value, kv_heads * dim)),
        "attn_output": Matrix(f"{part}.o_proj"),
    }


def mlp_names(part: str = "mlp", suffix: str = "") -> Names:
    """A gated MLP. A shared expert has the suffix `_shexp`."""
    return {f"ffn_{matrix}{suffix}": Matrix(f"{part}.{matrix}_proj") for matrix in ("gate", "up", "down")}


def fused_mlp_names(width: int) -> Names:
    """An MLP whose `ffn_up` begins with its gate."""
    halves = fused((Matrix("mlp.gate_proj"), width), (Matrix("mlp.up_proj"), width))
    return {"ffn_up": halves, "ffn_down": Matrix("mlp.down_proj")}


def expert_names(
    width: int,
    part: str = "mlp",
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    *,
    biased: bool = False,
) -> Names:
    """A router and its stacks of experts, with gate and up split or fused."""
    gate, up, down = (
        Matrix(f"{part}.experts.{{expert}}.{matrix}".removeprefix("."), biased=biased) for matrix in matrices
    )
    return {
        "ffn_gate_inp.weight": Plain(f"{part}.gate.weight"),
        "ffn_gate_exps": gate,
        "ffn_up_exps": up,
        "ffn_gate_up_exps": fused((gate, width), (up, width)),
        "ffn_down_exps": down,
    }


def decoder_layout(config: Json, *parts: Names, paired: bool = False) -> Layout:
    """A model with Llama's norms and attention in every block, and with `parts`, which may replace those."""
    names = {**norms(BLOCK_NORMS), **attention_names(config, paired=paired)}
    return Layout(config, top_names(), in_layers(names | {key: x for part in parts for key, x in part.items()}))
