"""A language model as a reranker: the odds of "yes" against "no" after the prompt on Qwen3-Reranker's model card."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

from pydantic import PrivateAttr

from kodkod.chat.deltas import Delta, ScoredToken
from kodkod.chat.reasoning import thought_tags
from kodkod.protocol import limits
from kodkod.protocol.types import Request, Sampling
from kodkod.server.api.rerank.shapes import RerankBody, reranked
from kodkod.server.api.respond import ReplyWriter, WholeChoice
from kodkod.server.generation.bodies import GenerationBody
from kodkod.server.generation.chat import rendering
from kodkod.server.generation.generation import EncodedPrompt, Generation
from kodkod.server.generation.notices import Notices
from kodkod.server.hosting.served import ServedModel
from kodkod.server.http.body import JsonObject, to_json
from kodkod.server.http.errors import ApiError

# Qwen3-Reranker was trained on these very words.
_TASK = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_LEAD = "<Instruct>:"
_QWEN_TOKENS = ("<|im_start|>", "<|im_end|>", "<think>", "</think>")
_QWEN_START = f"<|im_start|>system\n{_TASK}<|im_end|>\n<|im_start|>user\n{_LEAD}"
_QWEN_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_PLACE = "PlaceOfTheQueryAndTheDocument"


class JudgingBody(GenerationBody):
    """A rerank as a generation: one token for each document and each of the two answers."""

    _rerank: RerankBody = PrivateAttr()

    @classmethod
    def of(cls, rerank: RerankBody) -> Self:
        body = cls.model_validate({"model": rerank.model})
        body._rerank = rerank
        return body

    @property
    def rerank(self) -> RerankBody:
        return self._rerank

    @property
    def choice_count(self) -> int:
        return 2 * len(self.rerank.documents)


class _Judging(Generation):
    """Each prompt's choices are held to one answer each. A list of the likeliest tokens might lack either."""

    def __init__(self, model: ServedModel, prompts: Sequence[EncodedPrompt], salt: str) -> None:
        self._answers = [model.tokenizer.encode(word, add_bos=False)[:1] for word in ("yes", "no")]
        if self._answers[0] == self._answers[1] or not all(self._answers):
            raise ApiError(400, f'{model.name} has no tokens for "yes" and "no". Load a reranker.', param="model")
        template = Request(0, (0,), max_tokens=1, ignore_eos=True, logprobs=0, cache_salt=salt.encode())
        super().__init__(model, prompts, template, 2, "query")

    def _request(self, index: int) -> Request:
        sampling = Sampling(temperature=0, allowed_tokens=tuple(self._answers[index % 2]))
        return replace(super()._request(index), sampling=sampling)


def prepare_judging(body: JudgingBody, model: ServedModel, notices: Notices) -> Generation:
    asked, tokenizer, context = body.rerank, model.tokenizer, model.engine.info.max_seq_len
    before, after, controls = _frame(model, notices)
    question = f" {asked.instruction or _INSTRUCTION}\n<Query>: {asked.query}\n<Document>:"
    start = [*tokenizer.encode(before, None), *tokenizer.encode_plain(question, controls, context)]
    end = tokenizer.encode(after, add_bos=False)
    if (room := context - 1 - len(start) - len(end)) < 1:
        message = f"The query leaves no room for a document in the maximum context length of {context} tokens."
        raise ApiError(400, f"{message} Shorten it.", param="query", code="context_length_exceeded")
    prompts, total = [], 0
    for document in asked.documents:
        tokens = tokenizer.encode_plain(f" {document}", controls, min(room, asked.max_tokens_per_doc or room))
        prompts.append(EncodedPrompt((*start, *tokens, *end)))
        if (total := total + len(prompts[-1].tokens)) > limits.PROMPT_TOKENS:
            message = f"With the query before each, the documents have over {limits.PROMPT_TOKENS} tokens. Send fewer."
            raise ApiError(400, message, param="documents")
    return _Judging(model, prompts, body.cache_salt)


def _frame(model: ServedModel, notices: Notices) -> tuple[str, str, frozenset[int]]:
    """The text before the caller's and after it, and the tokens that the caller's must not become.

    Qwen3-Reranker's own chat template may be one for pairs, so a vocabulary like its own gets the card's very prompt.
    """
    tokenizer = model.tokenizer
    qwen = {token for token in map(tokenizer.token_id, _QWEN_TOKENS) if token is not None}
    controls = tokenizer.special_ids.union(qwen, model.controls.ids if model.template else ())
    if len(qwen) == len(_QWEN_TOKENS):
        return _QWEN_START, _QWEN_END, controls
    if model.template is None:
        return f"{_TASK}\n\n{_LEAD}", "\n<Answer>:\n", controls
    messages = [{"role": "system", "content": _TASK}, {"role": "user", "content": _LEAD + _PLACE}]
    settings = model.settings
    variables = {**settings.template_vars_default, **settings.template_vars_force, "enable_thinking": False}
    with rendering("model"):
        before, found, after = model.prompt_writer([], variables, notices.warn, None).write(messages).partition(_PLACE)
    if not found:
        raise ApiError(400, f"The chat template of {model.name} drops the user's text. Load a reranker.", param="model")
    if (tags := thought_tags(model.template.source, tokenizer)) and after.rstrip().endswith(tags.start):
        after += f"\n{tags.end}\n\n"
    return before, after, controls


class JudgingWriter(ReplyWriter[JudgingBody]):
    def __init__(self, body: JudgingBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._logprobs: dict[int, float] = {}

    def events(self, delta: Delta) -> Iterable[JsonObject]:
        raise AssertionError("A rerank is never streamed.")

    def keep_logprobs(self, index: int, tokens: Sequence[ScoredToken]) -> int:
        (token,) = tokens
        assert token.logprob is not None
        self._logprobs[index] = token.logprob
        return 0

    def whole(self, choices: Sequence[WholeChoice]) -> bytes:
        leads = (self._logprobs[index] - self._logprobs[index + 1] for index in range(0, len(choices), 2))
        scores = [math.exp(min(lead, 0)) / (1 + math.exp(-abs(lead))) for lead in leads]  # a sigmoid, without overflow
        generation = self.generation
        return to_json(reranked(self.body.rerank, generation.model.name, scores, generation.prompt_tokens)).encode()
