"""What a request must satisfy before any of it reaches a tensor."""

import math

from kodkod.errors import KodkodError
from kodkod.protocol import limits
from kodkod.protocol.types import PAGE_SIZE, SAMPLING_RANGES, ModelInfo, Request, Sampling, pages_for


def check_request(request: Request, info: ModelInfo) -> None:
    """Raise `KodkodError` unless the model can serve `request`."""
    length = len(request.prompt)
    if not length:
        raise KodkodError("The prompt is empty. Send at least one token.")
    if length > info.max_seq_len or (length == info.max_seq_len and request.max_tokens != 0):
        raise KodkodError(
            f"The prompt is too long: it has {length} tokens, but the context holds {info.max_seq_len}, the reply "
            "included. Shorten the prompt, or load the model with a larger max_seq_len."
        )
    if not 0 <= request.guidance_scale < math.inf:
        raise KodkodError(f"guidance_scale is {request.guidance_scale}, but it must be 0 or more (1 is off).")
    if request.guided and guided_room(request, info) <= 0:
        raise KodkodError(
            f"With guidance the prompt is too long: its {length} tokens and the {len(request.negative)} of "
            f"negative_prompt must each fit the maximum context length of {info.max_seq_len}, and together the cache's "
            f"{info.cache_size}, with the reply twice. Shorten them, or load the model with a larger cache_size."
        )
    _check_counts(request)
    _check_strings(request)
    sampling = request.sampling
    lists = {
        "The prompt": request.prompt,
        "negative_prompt": request.negative_prompt,
        "logit_bias": [token for token, _ in sampling.logit_bias],
        "banned_tokens": sampling.banned_tokens,
        "allowed_tokens": sampling.allowed_tokens,
    }
    for name, tokens in lists.items():
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < info.vocab_size:
                raise KodkodError(f"{name} has token id {token}, but this model's ids are 0 to {info.vocab_size - 1}.")
    banned = set(sampling.banned_tokens)
    if banned and banned.issuperset(sampling.allowed_tokens or range(info.vocab_size)):
        raise KodkodError("banned_tokens bans every token that is allowed. Ban fewer, or add to allowed_tokens.")
    _check_sampling(sampling)


def guided_room(request: Request, info: ModelInfo) -> int:
    """The most tokens of a reply under guidance, which follow both prompts in the cache."""
    lengths = len(request.prompt), len(request.negative)
    spare = info.cache_size // PAGE_SIZE - sum(map(pages_for, lengths))
    in_last_pages = min(-length % PAGE_SIZE for length in lengths)
    return min(info.max_seq_len - max(lengths), spare // 2 * PAGE_SIZE + in_last_pages)


def check_batch_slots(request: Request, batch_slots: int) -> None:
    """Raise `KodkodError` unless a batch of so many sequences can hold `request`."""
    if request.guided and batch_slots < 2:
        raise KodkodError(
            "guidance_scale needs two sequences in a batch. Set it to 1, or load the model with max_batch_size and "
            "chunk_size of 2 or more."
        )


def _check_counts(request: Request) -> None:
    counts = {
        "max_tokens": request.max_tokens,
        "logprobs": request.logprobs,
        "min_tokens": request.min_tokens,
        "The loop detection window": request.loop_window,
        "The reasoning budget": None if request.reasoning is None else request.reasoning.budget,
    }
    for name, count in counts.items():
        if count is not None and count < 0:
            raise KodkodError(f"{name} is {count}, but it must be 0 or more.")
    if request.max_tokens is not None and request.min_tokens > request.max_tokens:
        raise KodkodError(
            f"min_tokens is {request.min_tokens}, but max_tokens is only {request.max_tokens}. Change one of them."
        )


def _check_strings(request: Request) -> None:
    for name, strings in (("stop", request.stop_strings), ("banned_strings", request.banned_strings)):
        if (total := sum(map(len, strings))) > limits.LISTED_CHARACTERS:
            raise KodkodError(f"{name} has {total} characters in all. Send at most {limits.LISTED_CHARACTERS}.")
    breakers = request.sampling.dry_sequence_breakers if request.sampling.dry_multiplier else ()
    if len(breakers) > limits.BREAKERS or any(len(each) > limits.BREAKER_LENGTH for each in breakers):
        raise KodkodError(
            f"dry_sequence_breakers may hold {limits.BREAKERS} strings of up to {limits.BREAKER_LENGTH} characters. "
            "Send fewer or shorter ones."
        )


def _check_sampling(sampling: Sampling) -> None:
    for name, allowed in SAMPLING_RANGES.items():
        if (value := getattr(sampling, name)) is not None and value not in allowed:
            raise KodkodError(f"{name} is {value}, but it must be {allowed.wording}.")
    # Below 1, the curve would make the least likely tokens the likeliest. Clients send it with smoothing off too.
    if sampling.smoothing_factor and sampling.smoothing_curve < 1:
        raise KodkodError(f"smoothing_curve is {sampling.smoothing_curve}, but it must be 1 or more.")
    for token, bias in sampling.logit_bias:
        if math.isnan(bias):
            raise KodkodError(f"logit_bias for token {token} is not a number.")
