"""Which layers attend through a sliding window, and how else layers differ, as configs say it."""

from typing import Any

from kodkod.models.config import Config


def layer_is(config: Config, layer: int, kind: str, *, otherwise: bool) -> bool:
    """Whether `layer_types` gives a layer this kind, and not full attention. A config may have no such list."""
    if not (kinds := config.texts("layer_types")):
        return otherwise
    if len(kinds) != config.count("num_hidden_layers") or set(kinds) - {"full_attention", kind}:
        raise config.wrong("layer_types", f"full_attention or {kind} for each layer")
    return kinds[layer] == kind


def read_window(config: Config, layer: int, slides: bool = True) -> int | None:
    """The window of one layer. `layer_types` decides whether it has one, or else `slides` does."""
    if layer_is(config, layer, "sliding_attention", otherwise=slides) and config.unless_null("sliding_window"):
        return config.count("sliding_window")
    return None


def require_full_attention(config: Config) -> None:
    """For a family that has only one kind of layer."""
    if set(config.texts("layer_types")) - {"full_attention", "attention"}:
        config.only("layer_types")


def per_layer_values(config: Config, layer: int, known: tuple[str, ...]) -> dict[str, Any]:
    """What `per_layer_config` sets otherwise for a layer. Only the `known` keys may differ."""
    layers = config.section("per_layer_config")
    if not all(str(key).isdecimal() and len(str(key)) < 10 for key in layers.values):
        raise config.wrong("per_layer_config", "an object whose keys are the numbers of layers")
    own = layers.section(next((key for key in layers.values if int(key) == layer), ""))
    for key, value in own.values.items():
        if key not in known and value != config.values.get(key):
            raise own.wrong(key, "the same in every layer of this family")
    return {key: value for key, value in own.values.items() if key in known}
