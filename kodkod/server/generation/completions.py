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


def prepare_completion(body: CompletionBody, model: ServedModel, notices: Notices) -> Generation:
    review(body.unread(), notices)
    if body.choice_count > limits.CHOICES:
        raise ApiError(400, f"Prompts times n may be at most {limits.CHOICES}. Split the request.", param="prompt")
    request = request_template(body, model, notices, scored=body.logprobs is not False)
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


def _prompts(body: CompletionBody, model: ServedModel, request: Request) -> list[EncodedPrompt]:
    prompts, total = [], 0
    for given in body.prompt:
        prompts.append(_text_prompt(given, body, model))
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
    prompt = prompt[-(keep or 0) :]
    if (largest := max(prompt, default=0)) >= model.vocab_size:
        message = f"The prompt holds token {largest}, but this model's ids end at {model.vocab_size - 1}."
        raise ApiError(400, message, param="prompt")
    echo = body.echo and len(prompt) <= model.engine.info.max_seq_len
    text = model.tokenizer.decode(prompt, skip_special=body.skip_special_tokens) if echo else ""
    return EncodedPrompt(tuple(prompt), text)
