"""Gemma 4: Gemma 3's norms around each half, with wider heads in the full layers, normed values and a scale on each
block. The 26B has experts beside its MLP. The E models give each layer an input of its own, and their last layers read
earlier ones' caches."""

from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.gemma4 import BranchSpec, Gemma4BlockSpec, PerLayerGateSpec
from kodkod.models.moe import read_moe
from kodkod.models.rope import read_rope
from kodkod.models.specs import Architecture, MatrixSpec, NormSpec, PerLayerInputsSpec, SelfAttentionSpec
from kodkod.models.window import layer_is, per_layer_values
from kodkod.protocol.types import RopeScaling

_SIZES = {"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30}
_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512}
_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def gemma4(config: Config) -> Architecture:
    own = {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256}
    return _gemma4(config.with_defaults(**own))


def gemma4_unified(config: Config) -> Architecture:
    config = config.varied(hidden_size_per_layer_input=0, enable_moe_block=False)
    return _gemma4(config.with_defaults(max_position_embeddings=262144, sliding_window=1024))


def _gemma4(config: Config) -> Architecture:
    others = {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True, "rope_parameters": _ROPES}
    config = config.with_defaults(**_SIZES, **_HEADS, **others)
    if config.text("use_bidirectional_attention", "vision") != "vision":
        raise config.wrong("use_bidirectional_attention", "'vision' or null in a model that generates text")
    parts = Decoder(config, activation_key="hidden_activation")
    layers, hidden, prefix = config.count("num_hidden_layers"), parts.hidden, config.prefix
    attentions = _shared(config, [_attention(config, layer) for layer in range(layers)])
    key = "hidden_size_per_layer_input"
    width = config.count(key) if config.values.get(key, config.defaults.get(key)) else 0
    columns, first = {}, 1 + hidden
    for lender in (each for each in attentions if each.lends):
        columns[lender.key] = range(first, first + 2 * lender.key.out_features)
        first = columns[lender.key].stop

    def block(layer: int) -> Gemma4BlockSpec:
        def norm(name: str) -> NormSpec:
            return parts.norm(parts.name(layer, name))

        attention, before = attentions[layer], norm("pre_feedforward_layernorm")
        doubled = attention.borrows and config.flag("use_double_wide_mlp", False)
        inner = config.varied(intermediate_size=config.count("intermediate_size") * (2 if doubled else 1))
        mlp = Decoder(inner, activation_key="hidden_activation").mlp(layer)
        results = norm("post_attention_layernorm"), norm("post_feedforward_layernorm")
        halves, shared = (norm("input_layernorm"), attention, before, mlp), columns.get(attention.key, range(0))
        spec = Gemma4BlockSpec(*halves, results, scalar=parts.name(layer, "layer_scalar"), shared_columns=shared)
        if width:
            gate = MatrixSpec(parts.name(layer, "per_layer_input_gate"), hidden, width)
            output = MatrixSpec(parts.name(layer, "per_layer_projection"), width, hidden)
            last = norm("post_per_layer_input_norm")
            spec = replace(spec, per_layer=PerLayerGateSpec(layer, gate, output, last, parts.activation))
        if not config.flag("enable_moe_block", False):
            return spec
        moe = read_moe(parts, layer, "moe_intermediate_size", normalised=True, part="", active_key="top_k_experts")
        router, scales = replace(moe.router, name=parts.name(layer, "router.proj")), "router.per_expert_scale"
        moe = replace(moe, router=router, shared=mlp, expert_scales=parts.name(layer, scales))
        ends = norm("post_feedforward_layernorm_1"), norm("post_feedforward_layernorm_2")
        branch = BranchSpec(parts.name(layer, "router.scale"), before, ends)
        return replace(spec, mlp_norm=norm("pre_feedforward_layernorm_2"), mlp=moe, branch=branch)

    model = parts.model("Gemma 4", block)
    model = replace(model, embedding_scale=hidden**0.5, softcap=config.unless_null("final_logit_softcapping"))
    if not width:
        return model
    if (rows := config.count("vocab_size_per_layer_input", 262144)) < model.vocab_size:
        raise config.wrong("vocab_size_per_layer_input", f"at least vocab_size ({model.vocab_size})")
    table = MatrixSpec(f"{prefix}.embed_tokens_per_layer", rows, layers * width)
    projection = MatrixSpec(f"{prefix}.per_layer_model_projection", hidden, layers * width)
    inputs = PerLayerInputsSpec(table, projection, parts.norm(f"{prefix}.per_layer_projection_norm", width))
    return replace(model, per_layer_inputs=inputs)


def _attention(config: Config, layer: int) -> SelfAttentionSpec:
    usual = (layer + 1) % 6 != 0 and layer + 1 < config.count("num_hidden_layers")
    slides = layer_is(config, layer, "sliding_attention", otherwise=usual)
    keys_as_values, sizes = not slides and config.flag("attention_k_eq_v", False), {}
    if config.has("per_layer_config"):
        sizes = per_layer_values(config, layer, ("head_dim", "num_key_value_heads"))
    elif not slides:
        sizes["head_dim"] = config.count("global_head_dim")
        if keys_as_values and config.has("num_global_key_value_heads"):
            sizes["num_key_value_heads"] = config.count("num_global_key_value_heads")
    parts, ropes = (
        Decoder(config.varied(**sizes), activation_key="hidden_activation"),
        config.section("rope_parameters"),
    )
    far, near = (config.varied(rope_parameters=ropes.section(kind).values) for kind in reversed(_ROPES))
    # A window never sees far, so only the raised base reaches it, as in Gemma 3.
    rope = replace(near, rope=RopeScaling(alpha=read_rope(far, parts.head_dim).alpha)) if slides else far
    spec = parts.attention(layer, config.count("sliding_window") if slides else None, head_norms=True, rope=rope)
    spec = replace(spec, scale=1.0, value_eps=spec.norms[0].eps, needs_bias=config.flag("attention_bias", False))
    return replace(spec, value=None) if keys_as_values else spec


def _shared(config: Config, attentions: list[SelfAttentionSpec]) -> list[SelfAttentionSpec]:
    """Has the last layers borrow from the last earlier layer of their kind."""
    first = len(attentions) - config.count("num_kv_shared_layers", 0, minimum=0)
    lenders = {each.window: layer for layer, each in enumerate(attentions[: max(first, 0)])}
    for layer, own in list(enumerate(attentions))[max(first, 0) :]:
        lender = attentions[lenders[own.window]] if own.window in lenders else None
        if lender is None or (lender.head_dim, lender.kv_heads) != (own.head_dim, own.kv_heads):
            raise config.wrong("num_kv_shared_layers", "few enough to leave each of them an earlier layer of its kind")
        unused = NormSpec.unweighted(own.head_dim, own.norms[1].eps)
        attentions[layer] = replace(own, key=lender.key, norms=(own.norms[0], unused), borrows=True)
        attentions[lenders[own.window]] = replace(lender, lends=True)
    return attentions
