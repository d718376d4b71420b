"""What a request must satisfy before any of it reaches a tensor."""

import math

from kodkod.engine.types import ModelInfo, Request, Sampling
from kodkod.errors import KodkodError


def check_request(request: Request, info: ModelInfo) -> None:
    """Raise `KodkodError` unless the model can serve `request`."""
    length = len(request.prompt)
    if not length:
        raise KodkodError("The prompt is empty. Send at least one token.")
    if length > info.max_seq_len or (length == info.max_seq_len and request.max_tokens != 0):
        raise KodkodError(
            f"The prompt has {length} tokens, but the context holds {info.max_seq_len}, the reply included. "
            "Shorten the prompt, or load the model with a larger max_seq_len."
        )
    for name, count in (("max_tokens", request.max_tokens), ("logprobs", request.logprobs)):
        if count is not None and count < 0:
            raise KodkodError(f"{name} is {count}, but it must be 0 or more.")
    biased = [token for token, _ in request.sampling.logit_bias]
    for name, tokens in (("The prompt", request.prompt), ("logit_bias", biased)):
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < info.vocab_size:
                raise KodkodError(f"{name} has token id {token}, but this model's ids are 0 to {info.vocab_size - 1}.")
    _check_sampling(request.sampling)


def _check_sampling(sampling: Sampling) -> None:
    # Written so that NaN fails every rule.
    rules = (
        ("temperature", 0 <= sampling.temperature < math.inf, "0 or more"),
        ("top_k", sampling.top_k >= 0, "0 (off) or more"),
        ("top_p", 0 <= sampling.top_p <= 1, "from 0 to 1"),
        ("min_p", 0 <= sampling.min_p <= 1, "from 0 to 1"),
        ("repetition_penalty", 0 < sampling.repetition_penalty < math.inf, "above 0 (1 is off)"),
        ("presence_penalty", abs(sampling.presence_penalty) < math.inf, "a finite number"),
        ("frequency_penalty", abs(sampling.frequency_penalty) < math.inf, "a finite number"),
    )
    for name, holds, wanted in rules:
        if not holds:
            raise KodkodError(f"{name} is {getattr(sampling, name)}, but it must be {wanted}.")
    for token, bias in sampling.logit_bias:
        if math.isnan(bias):
            raise KodkodError(f"logit_bias for token {token} is not a number.")
