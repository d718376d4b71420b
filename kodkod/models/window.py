"""Which layers attend through a sliding window, as configs say it."""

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
