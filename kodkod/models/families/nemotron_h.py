"""Nemotron-H and Nemotron 3. A layer is one of Mamba-2, attention without rotation, an MLP or experts. A token mixer
and the feed-forward layer after it make one block here, and any other layer a block of one half. In a Puzzle model,
`block_configs` gives each layer's kind, and each feed-forward layer sizes of its own."""

import re
from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.mamba import MambaKeys, read_mamba
from kodkod.models.moe import read_grouped_moe
from kodkod.models.specs import (
    Absent,
    Architecture,
    BlockSpec,
    FeedForwardSpec,
    MatrixSpec,
    MixerSpec,
    MtpSpec,
    NormSpec,
)

_DEFAULTS = {"max_position_embeddings": 4096, "num_key_value_heads": 8, "mlp_hidden_act": "relu2", "n_groups": 8}
_DEFAULTS |= {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128}
_DEFAULTS |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_shared_expert_intermediate_size": 7688}
_OLD_KEYS = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
_MAMBA = MambaKeys("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel", "use_conv_bias")
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_SIZES = {"intermediate_size", "moe_intermediate_size", "moe_shared_expert_intermediate_size", "moe_latent_size"}
_SIZES |= {"n_routed_experts", "num_experts_per_tok"}
_BLOCK = re.compile(r"[M*][-E]?|[-E]")


def nemotron_h(config: Config) -> Architecture:
    if config.text("mamba_hidden_act", "silu") not in ("silu", "swish"):
        raise config.wrong("mamba_hidden_act", "silu")
    for key in filter(config.has, ("sliding_window", "per_layer_config")):
        raise config.wrong(key, "absent in this family")
    blocks = block_patterns(config)
    renamed = {key: config.values[old] for old, key in _OLD_KEYS.items() if config.has(old)}
    config = config.with_defaults(**_DEFAULTS, head_dim=config.count("attention_head_dim", 128))
    config = config.varied(
        **renamed, num_hidden_layers=len(blocks), rms_norm_eps=config.number("layer_norm_epsilon", 1e-5)
    )
    parts, own = Decoder(config, activation_key="mlp_hidden_act"), _block_configs(config, "")
    model = parts.model("Nemotron-H", lambda at: _block(parts, sum(map(len, blocks[:at])), blocks[at], own))
    norm = parts.norm(f"{config.prefix}.norm_f")
    return replace(model, embedding=f"{config.prefix}.embeddings", norm=norm, mtp=_mtp(config))


def block_patterns(config: Config) -> list[str]:
    """The letters of each block's layers."""
    key, pattern = _pattern(config, "")
    if "*" not in pattern:
        raise config.wrong(key, "the kinds of the layers, of which at least one is attention")
    return _BLOCK.findall(pattern)


def _pattern(config: Config, prefix: str) -> tuple[str, str]:
    """The key that gives the layers, and a letter for each."""
    key: str | None
    if layers := _block_configs(config, prefix):
        key = f"{prefix}block_configs"
        pattern = "".join(_LETTERS.get(layer.text("block_type", ""), "?") for layer in layers)
    elif key := next(filter(config.has, (f"{prefix}layers_block_type", f"{prefix}layer_types")), None):
        pattern = "".join(_LETTERS.get(kind, "?") for kind in config.texts(key))
    else:
        pattern = config.text(key := f"{prefix}hybrid_override_pattern", "")
    if set(pattern) - set(_LETTERS.values()):
        raise config.wrong(key, "made of mamba (M), attention (*), mlp (-) and moe (E)")
    return key, pattern


def _block_configs(config: Config, prefix: str) -> list[Config]:
    """Each layer's own keys, if it has any. One that is not a size may only repeat the model's value."""
    layers = config.sections(f"{prefix}block_configs")
    for layer in layers:
        for key in layer.values.keys() - {"block_type", *_SIZES}:
            layer.only(key, config.values.get(key))
    return layers


def _block(parts: Decoder, first: int, letters: str, own: list[Config]) -> BlockSpec:
    last, none = first + len(letters) - 1, NormSpec.identity(parts.hidden)
    before, between = (parts.norm(parts.name(layer, "norm")) for layer in (first, last))
    block = BlockSpec(none, Absent(), none, Absent())
    if letters[0] in "M*":
        block = replace(block, attention_norm=before, attention=_mixer(parts, first, letters[0]))
    if letters[-1] in "-E":
        mlp = _feed_forward(_resized(parts.config, own[last]) if own else parts, last, letters[-1])
        block = replace(block, mlp_norm=between, mlp=mlp)
    return block


def _resized(config: Config, layer: Config) -> Decoder:
    sizes: dict[str, int | None] = {key: layer.count(key) for key in _SIZES if layer.has(key)}
    if "n_routed_experts" in sizes:
        sizes["num_local_experts"] = None  # the model's number under another name, which would win
    return Decoder(config.varied(**sizes), activation_key="mlp_hidden_act")


def _mixer(parts: Decoder, layer: int, letter: str) -> MixerSpec:
    if letter == "M":
        return read_mamba(parts, parts.name(layer, "mixer"), _MAMBA)
    attention = parts.attention(layer, part="mixer")
    return replace(attention, rope=replace(attention.rope, frequencies=()))


def _feed_forward(parts: Decoder, layer: int, letter: str) -> FeedForwardSpec:
    if letter == "-":
        return replace(parts.mlp(layer, "mixer"), gate=None)
    config, matrices = parts.config, ("up_proj", "down_proj")
    latent = config.count("moe_latent_size") if config.has("moe_latent_size") else None
    shared = config.count("moe_shared_expert_intermediate_size")
    moe = read_grouped_moe(parts, layer, part="mixer", matrices=matrices, latent=latent, shared_width=shared)
    if latent is None:
        return moe
    narrow, widen = (parts.name(layer, f"mixer.fc{index}_latent_proj") for index in (1, 2))
    return replace(moe, latent=(MatrixSpec(narrow, parts.hidden, latent), MatrixSpec(widen, latent, parts.hidden)))


def _mtp(config: Config) -> MtpSpec | None:
    letters = _pattern(config, "mtp_")[1] or "*E"
    if not config.count("num_nextn_predict_layers", 0, minimum=0) or letters not in ("*E", "*-"):
        return None
    parts = Decoder(replace(config, prefix=config.head.replace("lm_head", "mtp")), activation_key="mlp_hidden_act")
    return MtpSpec(
        embedding_norm=parts.norm(parts.name(0, "enorm")),
        state_norm=parts.norm(parts.name(0, "hnorm")),
        fusion=MatrixSpec(parts.name(0, "eh_proj"), 2 * parts.hidden, parts.hidden),
        block=_block(parts, 0, letters, _block_configs(config, "mtp_")),
        norm=parts.norm(parts.name(1, "final_layernorm")),
        promised=True,
    )
