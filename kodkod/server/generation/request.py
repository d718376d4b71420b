"""From the fields that completions and chats share to an engine request."""

from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

from kodkod.protocol.types import Request, Sampling
from kodkod.protocol.validate import check_batch_slots, check_request
from kodkod.server.generation.bodies import GenerationBody
from kodkod.server.generation.constraints import constraints_in
from kodkod.server.generation.notices import Notices
from kodkod.server.generation.sampler_fields import LARGEST_BIAS
from kodkod.server.generation.sizes import kept_tokens, prompt_tokens
from kodkod.server.hosting.served import ServedModel
from kodkod.server.http.errors import ApiError, as_api_error

LOOP_WINDOW = 800


def request_template(body: GenerationBody, model: ServedModel, notices: Notices, *, scored: bool) -> Request:
    """The engine request that each choice is a copy of. Its id and prompt are placeholders."""
    context = model.engine.info.max_seq_len
    max_tokens = body.max_tokens if body.max_tokens and body.max_tokens > 0 else None
    if max_tokens is not None and body.min_tokens > max_tokens:
        message = f"min_tokens is {body.min_tokens}, above max_tokens, which is {max_tokens}. Lower it."
        raise ApiError(400, message, param="min_tokens")
    loop_window = body.loop_detect_window
    if loop_window is None:
        loop_window = 0 if body.ban_eos_token else LOOP_WINDOW  # benchmarks ban the end to get an exact length
    alternatives = body.top_logprobs or (0 if body.logprobs is True else int(body.logprobs))
    stops = tuple(stop for stop in body.stop if isinstance(stop, str) and stop)
    request = Request(
        id=0,
        prompt=(0,),
        max_tokens=max_tokens,
        sampling=_sampling(body, model, notices),
        stop_strings=stops,
        stop_tokens=(*(stop for stop in body.stop if isinstance(stop, int)), *body.stop_token_ids),
        kept_stops=stops if body.include_stop_str_in_output else (),
        keep_stop_token=body.include_stop_str_in_output,
        skip_special_tokens=body.skip_special_tokens,
        cache_salt=body.cache_salt.encode(),
        logprobs=min(alternatives, model.vocab_size) if scored or alternatives else None,
        min_tokens=min(body.min_tokens, context),
        banned_strings=(*body.banned_strings, *body.bad_words),
        token_healing=body.token_healing,
        loop_window=loop_window if loop_window <= context else 0,
        constraints=tuple(replace(constraint, origin=param) for param, constraint in constraints_in(body)),
    )
    check_request(request, model.engine.info)  # the engine would refuse only once the stream is open
    return request if body.guidance_scale == 1 else _guided(request, body, model)


def _guided(request: Request, body: GenerationBody, model: ServedModel) -> Request:
    text, keep = body.negative_prompt, kept_tokens(body, model)
    negative = prompt_tokens(model, text, body.add_bos_token, "negative_prompt", keep) if text else ()
    request = replace(request, guidance_scale=body.guidance_scale, negative_prompt=negative)
    with as_api_error(400, "guidance_scale"):
        check_batch_slots(request, min(model.batch_size, model.engine.info.chunk_size))
    return request


def _sampling(body: GenerationBody, model: ServedModel, notices: Notices) -> Sampling:
    size, context = model.vocab_size, model.engine.info.max_seq_len
    biased = _known(body.logit_bias, size, "logit_bias", notices)
    banned = _known(body.banned_tokens, size, "banned_tokens", notices)
    if body.ban_eos_token:
        banned += tuple(token for token in sorted(model.tokenizer.eos_ids) if 0 <= token < size)
    allowed = _known(body.allowed_tokens, size, "allowed_tokens", notices)
    if (body.allowed_tokens and set(allowed) <= set(banned)) or len(set(banned)) == size:
        message = f"No token is left to choose. Allow one of this model's ids, 0 to {size - 1}, that is not banned."
        raise ApiError(400, message, param="allowed_tokens" if body.allowed_tokens else "banned_tokens")
    min_temp, max_temp = _temperature_range(body)
    as_sent = {item.name: getattr(body, item.name) for item in fields(Sampling) if item.name in type(body).model_fields}
    translated: dict[str, Any] = {
        "seed": None if body.seed == -1 else body.seed,
        "temperature": body.temperature if body.do_sample else 0,
        "logit_bias": tuple((token, max(-LARGEST_BIAS, min(body.logit_bias[token], LARGEST_BIAS))) for token in biased),
        "banned_tokens": banned,
        "allowed_tokens": allowed,
        "penalty_range": _window(body.penalty_range, context),
        "penalty_decay": min(max(body.repetition_decay, 0), 2**31 - 1),
        # TabbyAPI's presets write 0 for these two when they are unset.
        "dry_base": body.dry_base or Sampling.dry_base,
        "dry_allowed_length": min(body.dry_allowed_length, context) or Sampling.dry_allowed_length,
        "dry_range": _window(body.dry_range, context),
        "dry_sequence_breakers": tuple(body.dry_sequence_breakers),
        "min_temp": min_temp,
        "max_temp": max_temp,
        "top_k": _window(body.top_k, size),
        "top_n_sigma": max(body.top_n_sigma, 0),
        "tfs": min(body.tfs, 1),
        "mirostat": body.mirostat_mode == 2,
        "adaptive_target": body.adaptive_target if 0 <= body.adaptive_target < 1 else None,
    }
    return Sampling(**as_sent | translated)


def _known(tokens: Iterable[int], size: int, name: str, notices: Notices) -> tuple[int, ...]:
    """The ids that are in the vocabulary. Some clients take theirs from another model's tokenizer."""
    given = dict.fromkeys(tokens)
    known = tuple(token for token in given if 0 <= token < size)
    if len(known) < len(given):
        notices.warn(f"{name} names ids outside this model's 0 to {size - 1}. They were ignored.")
    return known


def _window(length: int, whole: int) -> int:
    """A window's length for the engine, to which 0 means the whole."""
    return length if 0 < length < whole else 0


def _temperature_range(body: GenerationBody) -> tuple[float, float]:
    if body.dynamic_temperature and body.max_temp > body.min_temp:
        return body.min_temp, body.max_temp
    if body.dynamic_temperature and body.dynatemp_range:
        return max(body.temperature - body.dynatemp_range, 0), body.temperature + body.dynatemp_range
    return Sampling.min_temp, Sampling.max_temp
