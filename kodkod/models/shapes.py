"""The shapes and formats that a synthetic model can take. Free of torch, so that a command line can list them."""

from typing import Any


def _sizes(*, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    return {**sizes, "num_attention_heads": heads, "num_key_value_heads": kv_heads, **others}


_LLAMA_2 = {"vocab_size": 32000, "max_position_embeddings": 4096}
_LLAMA_3_1 = {"vocab_size": 128256, "max_position_embeddings": 131072, "rope_theta": 500000.0}
_QWEN_3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
    "linear_num_value_heads": 48,
    "mtp_num_hidden_layers": 1,
}
_QWEN_3_MOE = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151936,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}

SHAPES = {
    "llama-2-7b": _sizes(hidden=4096, mlp=11008, layers=32, heads=32, kv_heads=32, **_LLAMA_2),
    "llama-3.1-8b": _sizes(hidden=4096, mlp=14336, layers=32, heads=32, kv_heads=8, **_LLAMA_3_1),
    "llama-3.1-70b": _sizes(hidden=8192, mlp=28672, layers=80, heads=64, kv_heads=8, **_LLAMA_3_1),
    "qwen3.5-27b": _sizes(hidden=5120, mlp=17408, layers=64, heads=24, kv_heads=4, **_QWEN_3_5),
    # Three layers of Qwen3-30B-A3B, for the contests of experts and of offloading.
    "qwen3-moe-slice": _sizes(hidden=2048, mlp=6144, layers=3, heads=32, kv_heads=4, **_QWEN_3_MOE),
    # For rehearsals and tests.
    "tiny": _sizes(hidden=128, mlp=256, layers=2, heads=2, kv_heads=1, vocab_size=256, max_position_embeddings=1024),
}

BITS: dict[str, tuple[float, float]] = {"exl2": (2.2, 8.0), "exl3": (1.0, 8.0), "fp16": (16.0, 16.0)}
"""Each format, with the fewest and the most bits per weight that it can average."""
