"""Request fields that are not implemented. One that would change the reply is refused, and any other is harmless."""

import json
from collections.abc import Mapping
from typing import Any

from kodkod.server.generation.bodies import GenerationBody
from kodkod.server.generation.notices import Notices
from kodkod.server.http.errors import ApiError

# Bookkeeping and hints about speed, which ask nothing of the reply.
_IGNORED = frozenset(
    {"user", "metadata", "store", "safety_identifier", "service_tier", "prompt_cache_key", "prompt_cache_retention"}
    | {"api_type", "api_server", "truncation_length", "num_ctx", "n_keep", "num_keep", "id_slot", "keep_alive"}
    | {"prediction", "speculative_ngram", "generate_window", "max_tokens_second", "spaces_between_special_tokens"}
    | {"rep_pen_slope"}  # see `check_pairs`
)

_EMPTY: tuple[object, ...] = (0, "", [], {})  # false equals 0
_NO_BEAMS = "Beam search is not supported"
_FIXED_ORDER = "The order of the samplers is fixed, but for temperature_last"
_THOUGHTS_APART = "Thoughts come in reasoning_content, unless the setting `reasoning` is false"
_TEXT_ONLY = "Only text is supported"

# Each row has fields, their neutral values with the usual one first, and why others are refused.
_ROWS: tuple[tuple[str, tuple[Any, ...], str], ...] = (
    ("input_prefix input_suffix input_extra n_indent", _EMPTY, "Only /infill has it"),
    ("num_beams num_beam_groups beam_width", (1, 0), _NO_BEAMS),
    ("length_penalty", (1,), _NO_BEAMS),
    ("use_beam_search early_stopping diversity_penalty", _EMPTY, _NO_BEAMS),
    ("encoder_repetition_penalty", (1,), "Use repetition_penalty"),
    ("min_keep", (0, 1), "Each sampler keeps at least one token"),
    ("no_repeat_ngram_size dry_max_ngram", _EMPTY, "Use dry_multiplier and dry_allowed_length"),
    ("epsilon_cutoff eta_cutoff penalty_alpha top_h dola_layers", _EMPTY, "There is no such sampler"),
    ("sampler_priority samplers", _EMPTY, _FIXED_ORDER),
    ("sampler_order", (*_EMPTY, [6, 0, 1, 3, 4, 2, 5]), _FIXED_ORDER),  # KoboldCpp's default, which asks for nothing
    ("bad_words_ids suppress_tokens sequence_bias", _EMPTY, "Use banned_strings, banned_tokens or logit_bias"),
    ("logits_processors custom_logit_processor", _EMPTY, "A request cannot run code"),
    ("stop_regex eos_token_id forced_eos_token_id", _EMPTY, "Use stop"),
    ("trim_stop", (True,), "Use include_stop_str_in_output"),
    ("detokenize", (True,), "A reply is always text"),
    ("truncate max_input_tokens", _EMPTY, "Use truncate_prompt_tokens"),
    ("truncation_side", ("left",), "truncate_prompt_tokens keeps the prompt's end"),
    ("penalize_nl penalize_newline", (True,), "The penalties treat all tokens alike"),
    ("repetition_context_size", (), "Use penalty_range"),
    ("repetition_detection", _EMPTY, "Use loop_detect_window"),
    ("options sampling_params", _EMPTY, "Send its fields at the top of the body"),
    ("reasoning_format", ("auto", "deepseek", "parsed"), _THOUGHTS_APART),
    ("separate_reasoning", (True,), _THOUGHTS_APART),
    ("max_time auto_max_new_tokens", _EMPTY, "Use max_tokens"),
    ("t_max_predict_ms", (0, -1), "Use max_tokens"),
    ("prompt_logprobs", (), "Use echo with logprobs, in a completion"),
    ("post_sampling_probs return_tokens_as_token_ids return_token_ids return_tokens", _EMPTY, "Use logprobs"),
    ("return_logprob top_logprobs_num", _EMPTY, "Use logprobs"),
    ("format", _EMPTY, "Use response_format"),
    ("structural_tag guided_whitespace_pattern grammar_lazy grammar_triggers", _EMPTY, "Use grammar_string"),
    ("lora lora_path lora_request", _EMPTY, "Load adapters with /v1/lora/load"),
    ("chat_template", _EMPTY, "Choose the template with /v1/template/switch"),
    ("system system_prompt instructions documents memory", _EMPTY, "Put its text in the messages or the prompt"),
    ("modalities", (["text"], []), _TEXT_ONLY),
    ("audio images image_data multi_modal_data prompt_embeds", _EMPTY, _TEXT_ONLY),
    ("web_search_options", (), "The server does not search the web"),
    # Those of these that a route declares reach here only on the other.
    ("echo return_full_text", _EMPTY, "Use echo, in a completion"),
    ("suffix", _EMPTY, "Only /v1/completions has it"),
    ("messages tools functions response_prefix", _EMPTY, "Only /v1/chat/completions has it"),
    ("thinking", _EMPTY, "Use enable_thinking, in a chat"),
)
_REFUSED = {name: (neutral, reason) for names, neutral, reason in _ROWS for name in names.split()}


def review(fields: Mapping[str, Any], notices: Notices) -> None:
    """Refuse or warn of `fields`, which are those that the request's body does not declare."""
    for name, value in fields.items():
        if is_neutral(name, value):
            continue
        if name in _REFUSED:
            neutral, reason = _REFUSED[name]
            usual = f", or send {json.dumps(neutral[0])}" if neutral[:1] == (1,) else ""
            raise ApiError(400, f"{name} is not supported. {reason}. Leave {name} out{usual}.", param=name)
        if value not in _EMPTY:
            notices.unknown_field(name)


def is_neutral(name: str, value: Any) -> bool:
    """Whether a field is a known one that is not implemented, and asks for nothing."""
    return name in _IGNORED or (name in _REFUSED and value in _REFUSED[name][0])


def check_pairs(body: GenerationBody) -> None:
    """Refuse what is unsupported only beside another field. Takes the body as it was sent, before any preset."""
    if body.best_of > body.n:
        message = (
            f"best_of above n ({body.n}) is not supported. Raise n, and choose among the replies by their logprobs."
        )
        raise ApiError(400, message, param="best_of")
    scored = getattr(body, "echo", False) and (body.logprobs is not False or body.top_logprobs)
    if body.token_healing and (body.constrained or body.guidance_scale != 1 or scored):
        message = (
            "token_healing does not work with a schema, regex, grammar or choice, with guidance_scale, or with the "
            "logprobs of an echo. Leave one of them out."
        )
        raise ApiError(400, message, param="token_healing")
    if body.repetition_penalty != 1 and (body.model_extra or {}).get("rep_pen_slope", 1) not in (0, 1):
        message = "rep_pen_slope is not supported. Send 1, and let the penalty fade with repetition_decay."
        raise ApiError(400, message, param="rep_pen_slope")
