"""Llama, and the decoder that the other families vary."""

from collections.abc import Callable

from kodkod.engine.layers.specs import Architecture, BlockSpec, Matrix, MlpSpec, NormSpec, SelfAttentionSpec
from kodkod.engine.models.config import Config
from kodkod.engine.models.rope import read_rope
from kodkod.errors import KodkodError


def llama(config: Config) -> Architecture:
    return decoder(config, "Llama", default_positions=2048)


def decoder(
    config: Config,
    family: str,
    *,
    default_positions: int,
    default_head_dim: int | None = None,
    window: Callable[[int], int | None] = lambda layer: None,
    head_norms: bool = False,
    needs_bias: bool = False,
) -> Architecture:
    """Pre-norm blocks of grouped-query attention and SwiGLU, under Llama's tensor names."""
    if (activation := config.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise KodkodError(
            f"{config.where} asks for the activation '{activation}', which kodkod does not support. "
            "Use a model with 'silu'."
        )
    hidden, inner = config.count("hidden_size"), config.count("intermediate_size")
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", default_head_dim or hidden // heads)
    eps = config.number("rms_norm_eps", 1e-6)
    if heads % kv_heads:
        raise config.wrong("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if head_dim % 2:
        raise config.wrong("head_dim", "even")

    def block(layer: int) -> BlockSpec:
        name = f"model.layers.{layer}"
        query_norm, key_norm = (NormSpec(f"{name}.self_attn.{part}_norm", head_dim, eps) for part in "qk")
        attention = SelfAttentionSpec(
            query=Matrix(f"{name}.self_attn.q_proj", hidden, heads * head_dim),
            key=Matrix(f"{name}.self_attn.k_proj", hidden, kv_heads * head_dim),
            value=Matrix(f"{name}.self_attn.v_proj", hidden, kv_heads * head_dim),
            output=Matrix(f"{name}.self_attn.o_proj", heads * head_dim, hidden),
            head_dim=head_dim,
            window=window(layer),
            head_norms=(query_norm, key_norm) if head_norms else None,
            needs_bias=needs_bias,
        )
        mlp = MlpSpec(
            gate=Matrix(f"{name}.mlp.gate_proj", hidden, inner),
            up=Matrix(f"{name}.mlp.up_proj", hidden, inner),
            down=Matrix(f"{name}.mlp.down_proj", inner, hidden),
        )
        return BlockSpec(
            attention_norm=NormSpec(f"{name}.input_layernorm", hidden, eps),
            attention=attention,
            mlp_norm=NormSpec(f"{name}.post_attention_layernorm", hidden, eps),
            mlp=mlp,
        )

    return Architecture(
        family=family,
        embedding="model.embed_tokens",
        blocks=tuple(block(layer) for layer in range(config.count("num_hidden_layers"))),
        norm=NormSpec("model.norm", hidden, eps),
        head=Matrix("lm_head", hidden, config.count("vocab_size")),
        tied=config.flag("tie_word_embeddings", False),
        rope=read_rope(config, head_dim, default_positions),
    )
