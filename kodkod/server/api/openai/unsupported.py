"""Request fields that are not implemented. None fails a request; each is logged once, unless its value is neutral."""

from collections.abc import Mapping
from typing import Any

from kodkod.server.api.notices import Notices

# Bookkeeping, which asks nothing of the reply.
_INERT = frozenset(
    {"user", "metadata", "safety_identifier", "service_tier", "prompt_cache_key", "prompt_cache_retention"}
    | {"api_type", "api_server", "truncation_length", "num_ctx"}
)

# For any other field, zero, false and empty values are neutral.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("guidance_scale", "cfg_scale", "length_penalty", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("best_of", "num_beams", "rep_pen_slope", "min_keep"), (0, 1)),
    **dict.fromkeys(("do_sample", "include_reasoning"), (True,)),
    "spaces_between_special_tokens": (True, False),
    "modalities": (["text"], []),
}


def review(fields: Mapping[str, Any], notices: Notices) -> None:
    for name, value in fields.items():
        if name not in _INERT and (value not in _NEUTRAL[name] if name in _NEUTRAL else value):
            notices.warn(f"The request field {name[:60]!r} is not supported, and was ignored.")
