"""Which layers attend through a sliding window, as configs say it."""

from kodkod.engine.models.config import Config


def read_window(config: Config, layer: int, first_sliding: int = 0) -> int | None:
    """The window of one layer. `layer_types` decides, or else every layer from `first_sliding` on slides."""
    slides = layer >= first_sliding
    if kinds := config.texts("layer_types"):
        if len(kinds) != config.count("num_hidden_layers") or set(kinds) - {"full_attention", "sliding_attention"}:
            raise config.wrong("layer_types", "full_attention or sliding_attention for each layer")
        slides = kinds[layer] == "sliding_attention"
    # Here null and absent differ: null turns the window off.
    if not slides or config.values.get("sliding_window", True) is None:
        return None
    return config.count("sliding_window", 4096)
