"""A GGUF's rotary encoding, as transformers' `rope_parameters`."""

import math
from typing import Any

from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.errors import KodkodError

_DIVISORS, _LONG, _SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"


def read_rope(keys: ModelKeys, head_dim: int) -> dict[str, Any]:
    turning = keys.count("rope.dimension_count", head_dim, most=head_dim)
    share = turning / head_dim
    # Text has the same position on every axis of M-RoPE.
    keys.ignore("rope.dimension_sections", "rope.section_order")
    keys.ignore("rope.scaling.finetuned", "rope.scaling.original_context_length")
    return {
        "rope_theta": keys.number("rope.freq_base", 1e4),
        "partial_rotary_factor": share if int(share * head_dim) == turning else math.nextafter(share, 1),
        **_scaling(keys),
    }


def _scaling(keys: ModelKeys) -> dict[str, Any]:
    keys.only("rope.scaling.type", "linear", "none", "yarn", "longrope")
    kind = keys.text("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1))
    factor = 1.0 if kind == "none" or factor == 0 else factor
    tables = [name for name in (_DIVISORS, _LONG) if name in keys.tensors]
    if len(tables) + (factor != 1) > 1:
        raise KodkodError(
            f"{keys.path} scales its rope twice, by {' and '.join([*tables, 'rope.scaling.factor'][:2])}, which kodkod "
            "does not support. Use another conversion of the model."
        )
    if _LONG in tables:
        return {
            "rope_type": "longrope",
            "long_factor": keys.factors(_LONG),
            "short_factor": keys.factors(_SHORT),
            "attention_factor": keys.number("rope.scaling.attn_factor", 1),
            "original_max_position_embeddings": original_length(keys),
        }
    keys.only("rope.scaling.attn_factor", 1)
    if tables:
        return {"rope_type": "divided", "divisors": keys.factors(_DIVISORS)}
    if kind == "longrope":
        raise keys.unsupported("rope.scaling.type", f"though it has no {_LONG}")
    if kind == "yarn":
        return _yarn(keys, factor)
    keys.ignore("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow", "rope.scaling.yarn_log_multiplier")
    return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}


def _yarn(keys: ModelKeys, factor: float) -> dict[str, Any]:
    keys.only("rope.scaling.yarn_ext_factor", 1, -1)
    scaling = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original_length(keys),
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": keys.flag("rope.scaling.yarn_truncate", True),
    }
    if strength := keys.number("rope.scaling.yarn_log_multiplier", 0):
        scaling |= {"mscale": 1.0, "mscale_all_dim": strength}
    # The key holds a config's attention_factor, or else its attn_factor, which is below 1 and transformers ignores.
    if (magnitude := keys.number("rope.scaling.yarn_attn_factor", 0)) >= 1:
        scaling["attention_factor"] = magnitude
    return scaling


def original_length(keys: ModelKeys) -> int:
    """The context before the rope was scaled."""
    return keys.count("rope.scaling.original_context_length", 0, minimum=0) or keys.count("context_length")
