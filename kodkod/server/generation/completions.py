"""From a completion request's body to a `Generation`. This tokenizes, so it runs off the event loop."""

from dataclasses import replace

from kodkod.protocol import limits
from kodkod.protocol.types import Request
from kodkod.server.generation.bodies import CompletionBody
from kodkod.server.generation.generation import EncodedPrompt, Generation
from kodkod.server.generation.notices import Notices
from kodkod.server.generation.request import request_template
from kodkod.server.generation.sizes import check_copies, kept_tokens, prompt_tokens
from kodkod.server.generation.unsupported import review
from kodkod.server.hosting.served import ServedModel
from kodkod.server.http.errors import ApiError
from kodkod.text.infill import Infill


def prepare_completion(body: CompletionBody, model: ServedModel, notices: Notices) -> Generation:
    review(body.unread(), notices)
    if body.choice_count > limits.CHOICES:
        raise ApiError(400, f"Prompts times n may be at most {limits.CHOICES}. Split the request.", param="prompt")
    request = request_template(body, model, notices, scored=body.logprobs is not False)
    if body.suffix:
        if body.echo:
            raise ApiError(400, "echo does not work with suffix. Leave one of them out.", param="echo")
        request = for_infill(request, infill_of(model, "suffix"), model)
    if body.echo:
        request = replace(request, score_prompt=request.logprobs is not None)
    if body.echo and body.max_tokens == 0:
        request = replace(request, max_tokens=0, min_tokens=0)
    if request.score_prompt and request.max_tokens == 1:
        # Evaluation harnesses drop the last entry unseen. An end token has none, so the prompt would lose one.
        request = replace(request, ignore_eos=True)
    prompts = _prompts(body, model, request)
    check_copies(prompts, request, body.n)
    return Generation(model, prompts, request, body.n, "prompt")


def infill_of(model: ServedModel, param: str) -> Infill:
    """The model's way of filling in the middle. Without one it would write code that does not fit what follows."""
    if model.infill is None or max(model.infill.markers) >= model.vocab_size:
        message = (
            f"{model.name} cannot fill in the middle: it has no tokens for that, such as <|fim_prefix|>. "
            "Load a model that has them, such as Qwen2.5-Coder, or ask for a plain completion."
        )
        raise ApiError(400, message, param=param, code="not_supported")
    return model.infill


def for_infill(request: Request, infill: Infill, model: ServedModel) -> Request:
    """The request, which then ends where the middle does."""
    if request.token_healing:
        raise ApiError(400, "token_healing does not work in the middle of a text. Leave it out.", param="token_healing")
    stops = tuple(token for token in infill.stops if token < model.vocab_size)
    return replace(request, stop_tokens=request.stop_tokens + stops)


def _prompts(body: CompletionBody, model: ServedModel, request: Request) -> list[EncodedPrompt]:
    prompts, total = [], 0
    for given in body.prompt:
        prompts.append((_infill_prompt if body.suffix else _text_prompt)(given, body, model))
        length = len(prompts[-1].tokens)
        if length > model.engine.info.max_seq_len:
            break  # `Generation` refuses it
        if (total := total + length) > limits.PROMPT_TOKENS:
            message = f"The prompts have over {limits.PROMPT_TOKENS} tokens in all. Split the request."
            raise ApiError(400, message, param="prompt")
        if request.score_prompt and (entries := length * (1 + (request.logprobs or 0))) > limits.PROMPT_LOGPROBS:
            message = f"One prompt would get {entries} logprobs, above {limits.PROMPT_LOGPROBS}. Lower logprobs."
            raise ApiError(400, message, param="logprobs")
    return prompts


def _text_prompt(prompt: str | list[int], body: CompletionBody, model: ServedModel) -> EncodedPrompt:
    keep = kept_tokens(body, model)
    if isinstance(prompt, str):
        tokens = prompt_tokens(model, prompt, body.add_bos_token, "prompt", keep)
        if len(tokens) != keep:
            return EncodedPrompt(tokens, prompt if body.echo else "")
        prompt = list(tokens)  # it may have been cut, so its tokens are what is echoed
    prompt = _known(prompt[-(keep or 0) :], model)
    echo = body.echo and len(prompt) <= model.engine.info.max_seq_len
    text = model.tokenizer.decode(prompt, skip_special=body.skip_special_tokens) if echo else ""
    return EncodedPrompt(tuple(prompt), text)


def _infill_prompt(prefix: str | list[int], body: CompletionBody, model: ServedModel) -> EncodedPrompt:
    keep, context = kept_tokens(body, model), model.engine.info.max_seq_len
    prefix = prefix if isinstance(prefix, str) else _known(prefix, model)
    room = min(keep or context, context)
    prompt = infill_of(model, "suffix").prompt(prefix, body.suffix, room, body.add_bos_token)
    if prompt.truncated and room != keep:
        message = (
            f"The prompt is too long: with the suffix, it has more than the maximum context length of {context} "
            "tokens. Shorten them, send truncate_prompt_tokens, or start the server with a larger --max-seq-len."
        )
        raise ApiError(400, message, param="prompt", code="context_length_exceeded")
    return EncodedPrompt(prompt.tokens)


def _known(prompt: list[int], model: ServedModel) -> list[int]:
    if (largest := max(prompt, default=0)) >= model.vocab_size:
        message = f"The prompt holds token {largest}, but this model's ids end at {model.vocab_size - 1}."
        raise ApiError(400, message, param="prompt")
    return prompt
