"""DeepSeek-V3 and its like, GLM-4.7-Flash and Mistral Small 4: latent attention, and experts after any dense layers."""

from collections.abc import Callable
from dataclasses import replace

from kodkod.errors import KodkodError
from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.families.glm_moe import glm_mtp
from kodkod.models.latent import latent_decoder, read_latent
from kodkod.models.moe import read_grouped_moe
from kodkod.models.specs import Architecture, BlockSpec

# fmt: off
_DEEPSEEK = {
    "max_position_embeddings": 4096, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8,
    "topk_group": 4, "routed_scaling_factor": 2.5, "moe_intermediate_size": 2048, "first_k_dense_replace": 3,
}
_GLM = {
    "max_position_embeddings": 202752, "q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64, "v_head_dim": 256, "n_routed_experts": 64, "num_experts_per_tok": 4, "rms_norm_eps": 1e-5,
    "routed_scaling_factor": 1.8, "moe_intermediate_size": 1536, "first_k_dense_replace": 1,
}
_MISTRAL = {
    "max_position_embeddings": 1048576, "q_lora_rank": 1024, "kv_lora_rank": 256, "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 128, "num_experts_per_tok": 4,
    "moe_intermediate_size": 2048, "first_k_dense_replace": 0,
}
_MISTRAL_ROPE = {
    "rope_type": "yarn", "factor": 128.0, "original_max_position_embeddings": 8192, "mscale": 1.0,
    "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1, "rope_theta": 1e4,
}
# fmt: on
_MISTRAL_UP_DIVISOR = 128.0  # some of its experts' activations are beyond FP16


def deepseek_v3(config: Config) -> Architecture:
    parts = latent_decoder(config.with_defaults(**_DEEPSEEK))
    return _with_sigmoids("DeepSeek-V3", parts, _after_dense(parts.config))


def glm4_moe_lite(config: Config) -> Architecture:
    parts = latent_decoder(config.with_defaults(**_GLM))
    sparse, kinds = _after_dense(parts.config), config.texts("mlp_layer_types")
    if kinds and (len(kinds) < config.count("num_hidden_layers") or set(kinds) - {"dense", "sparse"}):
        raise config.wrong("mlp_layer_types", "dense or sparse for each layer")
    listed = [kind == "sparse" for kind in kinds]
    return _with_sigmoids("GLM-4.7-Flash", parts, lambda layer: listed[layer] if layer < len(listed) else sparse(layer))


def mistral4(config: Config) -> Architecture:
    rope = {} if config.has("rope_scaling") else {"rope_parameters": _MISTRAL_ROPE}
    parts = latent_decoder(config.with_defaults(**_MISTRAL, **rope))
    sparse = _after_dense(parts.config)
    _only(config, scoring_func="softmax")

    def block(layer: int) -> BlockSpec:
        experts = read_grouped_moe(parts, layer, sigmoid=False) if sparse(layer) else None
        mlp = experts and replace(experts, up_divisor=_MISTRAL_UP_DIVISOR)
        return parts.block(layer, read_latent(parts, layer, rope_of_whole_head=True), mlp)

    return parts.model("Mistral Small 4", block)


def _with_sigmoids(family: str, parts: Decoder, sparse: Callable[[int], bool]) -> Architecture:
    _only(parts.config, scoring_func="sigmoid", topk_method="noaux_tc")

    def block(layer: int) -> BlockSpec:
        return parts.block(layer, read_latent(parts, layer), read_grouped_moe(parts, layer) if sparse(layer) else None)

    return replace(parts.model(family, block), mtp=glm_mtp(parts, block))


def _after_dense(config: Config) -> Callable[[int], bool]:
    _only(config, moe_layer_freq=1)
    dense = config.count("first_k_dense_replace", minimum=0)
    return lambda layer: layer >= dense


def _only(config: Config, **allowed: object) -> None:
    """Refuses other values of keys that transformers ignores, but that the models' original code heeds."""
    for key, value in allowed.items():
        if config.has(key) and config.values[key] != value:
            raise KodkodError(
                f"{config.where} sets '{key}' to {config.values[key]!r:.200}, which kodkod does not support in this "
                f"family. Use a model with {value!r}."
            )
