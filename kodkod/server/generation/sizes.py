"""Refusing prompts, and products of fields, that are too large, before most of their cost is paid."""

from collections.abc import Sequence

from kodkod.chat.controls import unmarked
from kodkod.protocol import limits
from kodkod.protocol.types import Request
from kodkod.server.generation.bodies import GenerationBody
from kodkod.server.generation.generation import EncodedPrompt
from kodkod.server.hosting.served import ServedModel
from kodkod.server.http.errors import ApiError, PromptTooLong

_PIECE = 2**15  # characters
_LONG_TEXT = 2**17  # characters
_MARGIN = 256  # tokens after a cut in a text, which it may change
_CHARACTERS_PER_TOKEN = 6  # more than most text has


def kept_tokens(body: GenerationBody, model: ServedModel) -> int | None:
    """How many of a prompt's last tokens the request wants kept, if it wants the others cut."""
    if body.truncate_prompt_tokens != -1:
        return body.truncate_prompt_tokens
    context, reply = model.engine.info.max_seq_len, body.max_tokens or 0
    return context - (reply if 0 < reply < context else 1)


def prompt_tokens(
    model: ServedModel, prompt: str, add_bos: bool | None, param: str, keep: int | None = None, *, chat: bool = False
) -> tuple[int, ...]:
    """Encode a prompt, and keep its last `keep` tokens. With `chat`, it is a `Writer`'s, and may hold marks."""
    text, encode = (unmarked(prompt), model.controls.encode) if chat else (prompt, model.tokenizer.encode)
    context, count = model.engine.info.max_seq_len, 0
    cut = keep is not None and keep <= context and len(text) <= limits.TEXT_LENGTH
    if not cut and len(text) > max(_PIECE, _CHARACTERS_PER_TOKEN * context):
        for start in range(0, len(text), _PIECE):
            # A cut adds a few tokens to the hundreds that a piece has at least, so twice the context is sure.
            count += len(model.tokenizer.encode(text[start : start + _PIECE], add_bos=False))
            if count > 2 * context:
                message = (
                    f"The prompt is too long: it has {len(text)} characters, far more than fit in the maximum context "
                    f"length of {context} tokens. Shorten the prompt, or start the server with a larger --max-seq-len."
                )
                estimate = max(count, count * len(text) // (start + _PIECE))
                raise PromptTooLong(400, message, param=param, tokens=estimate, context=context)
    span = _LONG_TEXT
    while keep and span < len(prompt):  # most of it may be cut, so its end is tried first
        if (
            span > _CHARACTERS_PER_TOKEN * keep
            and len(tokens := encode(prompt[-span:], add_bos=False)) > keep + _MARGIN
        ):
            return tuple(tokens[-keep:])
        span *= 2
    return tuple(encode(prompt, add_bos=add_bos)[-(keep or 0) :])


def fits(model: ServedModel, text: str, tokens: int) -> bool:
    """Whether a text has at most about so many tokens. A long one is not encoded to its end."""
    for start in range(0, len(text), _PIECE):
        tokens -= len(model.tokenizer.encode(text[start : start + _PIECE], add_bos=False))
        if tokens < 0:
            return False
    return True


def check_copies(prompts: Sequence[EncodedPrompt], request: Request, copies: int) -> None:
    sampling = request.sampling
    lists = (request.stop_strings, request.stop_tokens, request.banned_strings, sampling.dry_sequence_breakers)
    listed = sum(map(len, (*lists, sampling.logit_bias, sampling.banned_tokens, sampling.allowed_tokens)))
    listed += len(request.negative_prompt)
    if (items := copies * sum(len(prompt.tokens) + listed for prompt in prompts)) > limits.COPIED_ITEMS:
        message = (
            f"Each choice takes its prompt's tokens and every stop, ban and bias: {items} in all, where the limit is "
            f"{limits.COPIED_ITEMS}. Lower n, or split the request."
        )
        raise ApiError(400, message, param="n")
