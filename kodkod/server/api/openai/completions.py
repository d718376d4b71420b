"""From a request's body to a `Generation`. This renders and tokenizes, so it runs off the event loop."""

from dataclasses import replace

from kodkod.server.api.notices import Notices
from kodkod.server.api.openai.bodies import MAX_CHOICES, CompletionBody
from kodkod.server.api.openai.pattern import request_pattern, vocabulary
from kodkod.server.api.openai.unsupported import review
from kodkod.server.errors import ApiError
from kodkod.server.generation import Generation, Prompt
from kodkod.server.model import Model


def prepare_completion(body: CompletionBody, model: Model, notices: Notices) -> Generation:
    review(body.unread(), notices)
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise ApiError(400, f"Prompts times n may be at most {MAX_CHOICES}. Split the request.", param="prompt")
    pattern = request_pattern(body, model, notices, scored=body.logprobs is not False)
    if body.echo:
        pattern = replace(pattern, score_prompt=pattern.logprobs is not None)
    if body.echo and body.max_tokens == 0:
        pattern = replace(pattern, max_tokens=0, min_tokens=0)
    if pattern.score_prompt and pattern.max_tokens == 1:
        # Evaluation harnesses drop the last entry unseen. An end token has none, so the prompt would lose one.
        pattern = replace(pattern, ignore_eos=True)
    prompts = [_text_prompt(prompt, body, model) for prompt in body.prompt]
    return Generation(model, prompts, pattern, body.n, "prompt")


def _text_prompt(prompt: str | list[int], body: CompletionBody, model: Model) -> Prompt:
    if isinstance(prompt, str):
        return Prompt(tuple(model.tokenizer.encode(prompt, add_bos=body.add_bos_token)), prompt if body.echo else "")
    if (largest := max(prompt, default=0)) >= (size := vocabulary(model)):
        raise ApiError(
            400, f"The prompt holds token {largest}, but this model's ids end at {size - 1}.", param="prompt"
        )
    return Prompt(tuple(prompt), model.tokenizer.decode(prompt) if body.echo else "")
