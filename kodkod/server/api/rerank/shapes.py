"""The body and the reply of a rerank."""

import uuid
from collections.abc import Sequence
from typing import Annotated, Any, NotRequired

from pydantic import BaseModel, Field, PlainValidator
from typing_extensions import TypedDict

from kodkod.protocol import limits
from kodkod.server.api.embedding import within_length
from kodkod.server.generation.sampler_fields import named
from kodkod.server.http.errors import ApiError

_DOCUMENTS = limits.CHOICES // 2  # a language model takes two sequences for each
_LONGEST_QUERY = limits.TEXT_LENGTH // 8  # characters

# Other servers' fields that would change the scores: their neutral values, and what to do instead.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "rank_fields": ((["text"], []), "Put what counts in each document's text"),
    "max_chunks_per_doc": ((1,), "Split long documents, since only their start is read"),
    "truncate_prompt_tokens": ((-1,), "Use max_tokens_per_doc"),
    "raw_scores": ((False,), "Scores lie from 0 to 1"),
    "use_activation": ((True,), "Scores lie from 0 to 1"),
}


class RerankDocument(TypedDict):
    text: str


def _texts(value: object) -> list[str]:
    if not isinstance(value, list) or not 0 < len(value) <= _DOCUMENTS:
        raise ValueError(f"Send a list of 1 to {_DOCUMENTS} documents")
    texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in value]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('Send each document as a string, or as {"text": "..."}')
    return within_length(texts)


class RerankBody(BaseModel, extra="allow"):
    query: str = Field(min_length=1, max_length=_LONGEST_QUERY)
    documents: Annotated[list[str], PlainValidator(_texts, Annotated[list[str | RerankDocument], Field(min_length=1)])]
    model: str = ""
    top_n: int = named("top_n", "top_k", default=0, ge=0)  # 0 is all
    return_documents: bool = False
    max_tokens_per_doc: int | None = Field(None, ge=1)
    instruction: str = Field("", max_length=_LONGEST_QUERY)  # what a language model is to judge

    def refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name][0]:
                raise ApiError(400, f"{name} is not supported. {_UNSUPPORTED[name][1]}. Leave {name} out.", param=name)


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[RerankDocument]


class RerankUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Reranked(TypedDict):
    id: str
    model: str
    results: list[RerankResult]
    usage: RerankUsage


def reranked(body: RerankBody, model: str, scores: Sequence[float], tokens: int) -> Reranked:
    """The reply, with the best documents first. Those that tie keep their order."""
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
    results = [RerankResult(index=index, relevance_score=scores[index]) for index in best]
    for result in results if body.return_documents else ():
        result["document"] = RerankDocument(text=body.documents[result["index"]])
    usage = RerankUsage(prompt_tokens=tokens, total_tokens=tokens)
    return Reranked(id=f"rerank-{uuid.uuid4().hex}", model=model, results=results, usage=usage)
