"""Rotary frequencies from a config, in its old layout (rope_theta, rope_scaling) or its new one (rope_parameters)."""

import math
from collections.abc import Callable
from dataclasses import replace

from kodkod.errors import KodkodError
from kodkod.models.config import SMALLEST, Config
from kodkod.models.specs import RopeSpec
from kodkod.protocol.types import RopeScaling

_ALPHA_CURVE = (-0.13436, 0.80541, 0.28833)
"""ExLlama's fit of the alpha that a context needs, by powers of its ratio to the model's own."""


def read_rope(config: Config, head_dim: int) -> RopeSpec:
    """A head's rotary encoding, with the user's settings in `config.rope`, which act as ExLlamaV2's do."""
    wanted = config.rope
    spec = _read(config, head_dim, 1.0)
    reach = spec.positions * max(wanted.scale, 1.0)
    alpha = _alpha_for((wanted.length or 0) / reach) if wanted.alpha == "auto" else wanted.alpha
    if alpha != 1:
        spec, reach = _read(config, head_dim, alpha), reach * _ratio_for(alpha)
    return replace(spec, alpha=alpha, positions=max(spec.positions, min(wanted.length or 0, round(reach))))


def ropes_by_kind(config: Config, head_dim: int, window_theta: float) -> tuple[Config, Config]:
    """The configs for the rope of full layers and of window layers. Scaling that is given only once is the former's."""
    ropes = config.section("rope_parameters")
    by_kind = ropes.has("full_attention") or ropes.has("sliding_attention")
    far = config.varied(rope_parameters=ropes.section("full_attention").values) if by_kind else config
    own = ropes.section("sliding_attention").values
    near = config.varied(rope_parameters=own, rope_scaling=None, rope_theta=window_theta)
    # A window never sees far, so only the raised base reaches it, as in ExLlamaV2.
    return far, replace(near, rope=RopeScaling(alpha=read_rope(far, head_dim).alpha))


def _alpha_for(ratio: float) -> float:
    return max(sum(weight * ratio**power for power, weight in enumerate(_ALPHA_CURVE)), 1.0)


def _ratio_for(alpha: float) -> float:
    constant, linear, square = _ALPHA_CURVE
    return (math.sqrt(linear**2 - 4 * square * (constant - alpha)) - linear) / (2 * square)


def _read(config: Config, head_dim: int, alpha: float) -> RopeSpec:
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
    for key in ("short_mscale", "long_mscale"):
        scaling.only(key)
    if "original_max_position_embeddings" in config.defaults:  # Phi-3, whose early configs have other names for it
        kind = "longrope" if kind == "yarn" else kind
        scaling = scaling.varied(original_max_position_embeddings=config.count("original_max_position_embeddings"))
    section = scaling if scaling.has("partial_rotary_factor") else parameters
    dim = head_dim if kind == "proportional" else _rotary_dim(config, section, head_dim)
    theta = scaling.number("rope_theta", parameters.number("rope_theta", config.number("rope_theta", 10000.0)))
    if theta <= 1:
        raise KodkodError(f"{config.where} has a rope_theta of {theta}. Restore the model's own config.json.")
    theta *= alpha ** (dim / max(dim - 2, 1))
    if theta <= 1:
        raise KodkodError(f"rope_alpha is {alpha}, which leaves this model a base of {theta:.2g}. Raise it.")
    plain = RopeSpec(
        frequencies=tuple(theta ** (-index / dim) for index in range(0, dim, 2)),
        pairs=head_dim // 2,
        magnitude=1.0,
        positions=config.count("max_position_embeddings"),
    )
    if scaling.values.get("llama_4_scaling_beta"):
        growth = scaling.number("llama_4_scaling_beta"), scaling.count("original_max_position_embeddings")
        plain = replace(plain, query_growth=growth)
    return _scaled(plain, kind, scaling, theta, config.rope)


def _scaled(plain: RopeSpec, kind: str, scaling: Config, theta: float, wanted: RopeScaling) -> RopeSpec:
    """Applies the config's scaling and the user's. A setting replaces the config's factor of the same kind."""
    if wanted.yarn != 1:
        if kind not in ("default", "yarn"):
            raise KodkodError(f"rope_yarn cannot be added to this model's own '{kind}' rope scaling. Set it to 1.")
        kind, scaling = "yarn", scaling.varied(factor=wanted.yarn)
    spec = plain if kind == "linear" and wanted.scale != 1 else _SCALINGS[kind](plain, scaling, theta)

    def divided(frequencies: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(frequency / wanted.scale for frequency in frequencies)

    short = None if spec.short is None else (spec.short[0], divided(spec.short[1]))
    return replace(spec, frequencies=divided(spec.frequencies), short=short)


def _rotary_dim(config: Config, section: Config, head_dim: int) -> int:
    """How many of a head's dimensions rotate. Only a family with a default for that may have fewer than all."""
    source = section if section.has("partial_rotary_factor") else config
    factor = source.number("partial_rotary_factor", 1.0)
    if factor != 1.0 and "partial_rotary_factor" not in config.defaults:
        raise source.wrong("partial_rotary_factor", "1 in this family")
    if (dim := int(head_dim * factor)) % 2 or not 0 < dim <= head_dim:
        raise source.wrong("partial_rotary_factor", f"a share of head_dim ({head_dim}) that makes whole pairs")
    return dim


def _linear(plain: RopeSpec, scaling: Config, theta: float) -> RopeSpec:
    return _slowed(plain, scaling.number("factor"), [1.0] * len(plain.frequencies))


def _proportional(plain: RopeSpec, scaling: Config, theta: float) -> RopeSpec:
    """Gemma 4's: pairs and frequencies are those of the whole head, but only the first pairs turn."""
    if (share := scaling.number("partial_rotary_factor", 1.0)) > 1:
        raise scaling.wrong("partial_rotary_factor", "at most 1")
    turning, factor = int(share * 2 * plain.pairs // 2), scaling.number("factor", 1.0)
    frequencies = (frequency / factor if pair < turning else 0.0 for pair, frequency in enumerate(plain.frequencies))
    return replace(plain, frequencies=tuple(frequencies))


def _llama3(plain: RopeSpec, scaling: Config, theta: float) -> RopeSpec:
    """Llama 3's scaling: pairs with under `low` turns in the original context slow down, and not those over `high`."""
    original = scaling.count("original_max_position_embeddings", plain.positions)
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    turns = [original * frequency / math.tau for frequency in plain.frequencies]
    return _slowed(plain, scaling.number("factor"), [1 - _ramp(count, low, high) for count in turns])


def _yarn(plain: RopeSpec, scaling: Config, theta: float) -> RopeSpec:
    """YaRN (arXiv 2309.00071): like llama3, with a blend that is linear in the pair's index, and sharper attention."""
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


def _longrope(plain: RopeSpec, scaling: Config, theta: float) -> RopeSpec:
    """LongRoPE (arXiv 2402.13753): each pair has a factor within the original length, and another beyond it."""
    original = scaling.count("original_max_position_embeddings", plain.positions, minimum=2)
    stretch = max(scaling.number("factor", plain.positions / original), 1.0)
    magnitude = scaling.number("attention_factor", math.sqrt(1 + math.log(stretch, original)))
    short = original, _divided(plain, scaling, "short_factor")
    return replace(plain, frequencies=_divided(plain, scaling, "long_factor"), magnitude=magnitude, short=short)


def _divided(plain: RopeSpec, scaling: Config, key: str) -> tuple[float, ...]:
    """Each frequency over its own factor. A GGUF has only such factors for Llama 3's scaling."""
    if len(factors := scaling.numbers(key)) != len(plain.frequencies) or min(factors) < SMALLEST:
        raise scaling.wrong(key, f"{len(plain.frequencies)} positive numbers")
    return tuple(frequency / factor for frequency, factor in zip(plain.frequencies, factors, strict=True))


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
    "divided": lambda plain, scaling, theta: replace(plain, frequencies=_divided(plain, scaling, "divisors")),
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "su": _longrope,
    "yarn": _yarn,
}
