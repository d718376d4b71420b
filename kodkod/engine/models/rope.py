"""Rotary frequencies from a config, in its old layout (rope_theta, rope_scaling) or its new one (rope_parameters)."""

import math
from collections.abc import Callable
from dataclasses import replace

from kodkod.engine.layers.specs import RopeSpec
from kodkod.engine.models.config import Config
from kodkod.errors import KodkodError


def read_rope(config: Config, head_dim: int, default_positions: int) -> RopeSpec:
    parameters = config.section("rope_parameters")
    scaling = config.section("rope_scaling") if config.values.get("rope_scaling") else parameters
    if any(isinstance(value, dict) for value in scaling.values.values()):
        raise KodkodError(f"{scaling.where} differs by layer, which this family does not support. Use another model.")
    if scaling.has("factor") and not (scaling.has("rope_type") or scaling.has("type")):
        raise KodkodError(f"{scaling.where} has a factor but no rope type. Restore the model's own config.json.")
    kind = scaling.text("rope_type", scaling.text("type", "default"))
    if kind not in _SCALINGS:
        raise KodkodError(
            f"{scaling.where} asks for the rope type '{kind}', which kodkod does not support. "
            f"Use a model with one of: {', '.join(_SCALINGS)}."
        )
    for source in (config, scaling):
        if source.number("partial_rotary_factor", 1.0) != 1.0:
            raise source.wrong("partial_rotary_factor", "1 in this family")
    theta = scaling.number("rope_theta", parameters.number("rope_theta", config.number("rope_theta", 10000.0)))
    if theta <= 1:
        raise KodkodError(f"{config.where} has a rope_theta of {theta}. Restore the model's own config.json.")
    plain = RopeSpec(
        frequencies=tuple(theta ** (-index / head_dim) for index in range(0, head_dim, 2)),
        magnitude=1.0,
        positions=config.count("max_position_embeddings", default_positions),
    )
    return _SCALINGS[kind](plain, scaling, theta)


def _linear(plain: RopeSpec, scaling: Config, theta: float) -> RopeSpec:
    return _slowed(plain, scaling.number("factor"), [1.0] * len(plain.frequencies))


def _llama3(plain: RopeSpec, scaling: Config, theta: float) -> RopeSpec:
    """Pairs that make fewer than `low` turns in the original context slow down; those above `high` do not."""
    original = scaling.count("original_max_position_embeddings", plain.positions)
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    turns = [original * frequency / math.tau for frequency in plain.frequencies]
    return _slowed(plain, scaling.number("factor"), [1 - _ramp(count, low, high) for count in turns])


def _yarn(plain: RopeSpec, scaling: Config, theta: float) -> RopeSpec:
    """Like llama3, but the blend is linear in the pair's index, and attention is sharpened (arXiv 2309.00071)."""
    original = scaling.count("original_max_position_embeddings", plain.positions)
    factor = scaling.number("factor", plain.positions / original)
    pairs = len(plain.frequencies)

    def pair_making(turns: float) -> float:
        return pairs * math.log(original / (turns * math.tau), theta)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1.0))

    first, last = pair_making(scaling.number("beta_fast", 32.0)), pair_making(scaling.number("beta_slow", 1.0))
    if scaling.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    shares = [_ramp(index, max(first, 0), min(last, 2 * pairs - 1)) for index in range(pairs)]
    magnitude = sharpening(1.0)
    if scaling.values.get("mscale") and scaling.values.get("mscale_all_dim"):
        magnitude = sharpening(scaling.number("mscale")) / sharpening(scaling.number("mscale_all_dim"))
    return replace(
        _slowed(plain, factor, shares),
        magnitude=scaling.number("attention_factor", magnitude),
        # Qwen's users add YaRN to the config and leave max_position_embeddings as it was.
        positions=max(plain.positions, int(original * factor)),
    )


def _slowed(plain: RopeSpec, factor: float, shares: list[float]) -> RopeSpec:
    """Each frequency, moved by its share of the way to frequency / factor."""
    pairs = zip(plain.frequencies, shares, strict=True)
    return replace(plain, frequencies=tuple(frequency * (1 - share + share / factor) for frequency, share in pairs))


def _ramp(value: float, start: float, end: float) -> float:
    if start == end:
        return float(value > start)
    return min(max((value - start) / (end - start), 0.0), 1.0)


_SCALINGS: dict[str, Callable[[RopeSpec, Config, float], RopeSpec]] = {
    "default": lambda plain, scaling, theta: plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
