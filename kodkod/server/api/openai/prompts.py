"""From a request's body to a `Generation`. This renders and tokenizes, so it runs off the event loop."""

from dataclasses import replace

from kodkod.engine.types import Request, Sampling
from kodkod.errors import KodkodError
from kodkod.server.api.openai.bodies import MAX_CHOICES, ChatBody, CompletionBody, GenerationBody
from kodkod.server.api.openai.unsupported import Notices, refusal, review
from kodkod.server.errors import ApiError
from kodkod.server.generation import Generation, Prompt
from kodkod.server.host import Model

LARGEST_BIAS = 1e4  # certain or impossible already, and still finite in half precision


def prepare_completion(body: CompletionBody, model: Model, notices: Notices) -> Generation:
    review(body.unread(), notices)
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise ApiError(400, f"Prompts times n may be at most {MAX_CHOICES}. Split the request.", param="prompt")
    pattern = _pattern(body, model, notices, scored=body.logprobs is not False)
    if body.echo:
        pattern = replace(pattern, max_tokens=body.max_tokens, score_prompt=pattern.logprobs is not None)
    if pattern.score_prompt and pattern.max_tokens == 1:
        # Evaluation harnesses drop the last entry unseen. An end token has none, so the prompt would lose one.
        pattern = replace(pattern, ignore_eos=True)
    prompts = [_text_prompt(prompt, body, model) for prompt in body.prompt]
    return Generation(model, prompts, pattern, body.n, "prompt")


def prepare_chat(body: ChatBody, model: Model, notices: Notices) -> Generation:
    review(body.unread(), notices)
    if body.tool_choice not in ("auto", "none"):
        raise refusal("tool_choice")
    if model.template is None:
        message = f"{model.name} has no chat template. Use /v1/completions, or start the server with --prompt-template."
        raise ApiError(400, message, param="messages", code="no_chat_template")
    tools = body.tools if body.tool_choice == "auto" else None
    if tools:
        notices.warn("Tools are passed to the chat template, but calls are not parsed: they come back as text.")
    try:
        text = model.template.render(
            [message.model_dump() for message in body.messages],
            add_generation_prompt=body.add_generation_prompt,
            tools=tools,
            variables=body.template_vars,
        )
    except KodkodError as error:
        raise ApiError(400, str(error), param="messages") from error
    prompt = Prompt(tuple(model.tokenizer.encode(text, add_bos=bool(body.add_bos_token))))
    return Generation(model, [prompt], _pattern(body, model, notices, scored=bool(body.logprobs)), body.n, "messages")


def _text_prompt(prompt: str | list[int], body: CompletionBody, model: Model) -> Prompt:
    if isinstance(prompt, str):
        return Prompt(tuple(model.tokenizer.encode(prompt, add_bos=body.add_bos_token)), prompt if body.echo else "")
    if (largest := max(prompt, default=0)) >= (size := _vocabulary(model)):
        raise ApiError(
            400, f"The prompt holds token {largest}, but this model's ids end at {size - 1}.", param="prompt"
        )
    return Prompt(tuple(prompt), model.tokenizer.decode(prompt) if body.echo else "")


def _vocabulary(model: Model) -> int:
    return min(model.tokenizer.size, model.engine.info.vocab_size)


def _pattern(body: GenerationBody, model: Model, notices: Notices, *, scored: bool) -> Request:
    size = _vocabulary(model)
    bias = {token: value for token, value in body.logit_bias.items() if 0 <= token < size}
    if len(bias) < len(body.logit_bias):  # some clients take their ids from another model's tokenizer
        notices.warn(f"logit_bias names ids outside this model's 0 to {size - 1}. They were ignored.")
    if body.ban_eos_token:
        bias |= {token: -LARGEST_BIAS for token in model.tokenizer.eos_ids if 0 <= token < size}
    alternatives = body.top_logprobs or (0 if body.logprobs is True else int(body.logprobs))
    return Request(
        id=0,
        prompt=(),
        max_tokens=body.max_tokens or None,
        sampling=Sampling(
            temperature=body.temperature,
            top_k=body.top_k if 0 < body.top_k < size else 0,
            top_p=body.top_p,
            min_p=body.min_p,
            repetition_penalty=body.repetition_penalty,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias=tuple((token, max(-LARGEST_BIAS, min(value, LARGEST_BIAS))) for token, value in bias.items()),
            seed=None if body.seed == -1 else body.seed,
        ),
        stop_strings=tuple(stop for stop in body.stop if isinstance(stop, str) and stop),
        stop_tokens=tuple(stop for stop in body.stop if isinstance(stop, int)),
        ignore_eos=body.ignore_eos,
        logprobs=min(alternatives, size) if scored or alternatives else None,
    )
