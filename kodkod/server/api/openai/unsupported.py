"""Request fields that are not implemented. A constraint is refused; the rest are logged once, unless neutral."""

import logging
from collections.abc import Mapping
from typing import Any

from kodkod.server.errors import ApiError

logger = logging.getLogger(__name__)

MAX_NOTICES = 256

# A client would take an unconstrained reply for one that obeys these.
_CONSTRAINTS = frozenset().union(
    ("response_format", "json_schema", "regex_pattern", "grammar", "grammar_string", "structured_outputs"),
    ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "allowed_tokens", "allowed_token_ids"),
    ("function_call", "continue_final_message", "audio"),
)

# Bookkeeping, and parameters of samplers that another field switches on.
_INERT = frozenset().union(
    ("user", "metadata", "api_type", "api_server", "truncation_length", "num_ctx", "include_reasoning"),
    ("dry_base", "dry_allowed_length", "dry_sequence_breakers", "dry_range", "dry_penalty_last_n", "smoothing_curve"),
    ("mirostat_tau", "mirostat_eta", "xtc_threshold", "adaptive_decay", "rep_pen_slope", "parallel_tool_calls"),
)

# Zero, false and empty values are neutral for every field. These have others.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical", "typical_p", "tfs", "tfs_z", "guidance_scale", "cfg_scale", "best_of"), (1,)),
    **dict.fromkeys(("min_temp", "max_temp", "temp_exponent", "dynatemp_exponent"), (1,)),
    **dict.fromkeys(("penalty_range", "rep_pen_range", "repetition_penalty_range", "repeat_last_n"), (-1,)),
    "adaptive_target": (1, -0.01),
    "response_format": ({"type": "text"},),
    "function_call": ("auto", "none"),
    "modalities": (["text"],),
}


class Notices:
    """Warnings that are logged once each. Clients choose the field names, so their number is bounded."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._given and len(self._given) < MAX_NOTICES:
            self._given.add(message)
            logger.warning("%s This is logged only once.", message)


def review(fields: Mapping[str, Any], notices: Notices) -> None:
    for name, value in fields.items():
        if not value or name in _INERT or value in _NEUTRAL.get(name, ()):
            continue
        if name in _CONSTRAINTS:
            raise refusal(name)
        notices.warn(f"The request field {name[:60]!r} is not supported, and was ignored.")


def refusal(name: str) -> ApiError:
    message = f"This {name} is not supported yet, and a reply that ignored it would mislead you. Leave the field out."
    return ApiError(400, message, param=name, code="unsupported_parameter")
