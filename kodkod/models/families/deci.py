"""DeciLM, as in Llama-Nemotron Super and Ultra: a Llama whose layers have sizes of their own, and may lack a half."""

from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.specs import Absent, Architecture, BlockSpec, NormSpec


def deci(config: Config) -> Architecture:
    config.only("position_embedding_type", "rope")
    config = config.with_defaults(max_position_embeddings=2048).varied(num_key_value_heads=None)
    whole, layers = Decoder(config), _layers(config)
    none = NormSpec.identity(whole.hidden)

    def block(layer: int) -> BlockSpec:
        attention, ffn = layers[layer].section("attention"), layers[layer].section("ffn")
        spec = BlockSpec(none, Absent(), none, Absent())
        if _is_present(attention, "n_heads_in_group"):
            if whole.heads % (group := attention.count("n_heads_in_group")):
                raise attention.wrong("n_heads_in_group", f"a divisor of num_attention_heads ({whole.heads})")
            own = Decoder(config.varied(num_key_value_heads=whole.heads // group)).attention(layer)
            spec = replace(spec, attention_norm=whole.norm(whole.name(layer, "input_layernorm")), attention=own)
        if _is_present(ffn, "ffn_mult", "intermediate_size"):
            mlp = Decoder(config.varied(intermediate_size=_width(ffn, whole.hidden))).mlp(layer)
            spec = replace(spec, mlp_norm=whole.norm(whole.name(layer, "post_attention_layernorm")), mlp=mlp)
        return spec

    if all(layer.section("attention").flag("no_op", False) for layer in layers):
        raise config.wrong("block_configs", "a list in which some layer has attention")
    return whole.model("DeciLM", block)


def _layers(config: Config) -> list[Config]:
    config.only("num_key_value_heads_per_layer")
    if len(layers := config.sections("block_configs")) != config.count("num_hidden_layers"):
        raise config.wrong("block_configs", "a list with an object for each layer")
    return layers


def _is_present(half: Config, *sizes: str) -> bool:
    """Whether a layer has this half. Linear stand-ins, windows, sinks and whatever else it may ask for are refused."""
    if half.flag("no_op", False):
        return False
    for key in half.values:
        if key not in sizes:
            half.only(key, False)
    return True


def _width(ffn: Config, hidden: int) -> int:
    if ffn.has("intermediate_size"):
        return ffn.count("intermediate_size")
    return -(-int(2 * ffn.number("ffn_mult") * hidden / 3) // 256) * 256
