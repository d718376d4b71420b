"""Embedding a request's texts, in any dialect."""

from collections.abc import Coroutine
from typing import Any

import numpy as np
from fastapi import Request
from numpy.typing import NDArray

from kodkod.embeddings.client import Embedder
from kodkod.embeddings.messages import Embedded
from kodkod.errors import KodkodError
from kodkod.protocol import limits
from kodkod.server.hosting.catalog import check_embedding_name
from kodkod.server.http.admission import claims_of
from kodkod.server.http.body import Result, unless_disconnected
from kodkod.server.http.errors import ApiError
from kodkod.server.services import Services


def checked_texts(value: object) -> list[str]:
    """A field's texts. Raises `ValueError`, as pydantic's validators do."""
    texts: list[Any] = value if isinstance(value, list) else [value]
    if texts and (type(texts[0]) is int or isinstance(texts[0], list)):
        raise ValueError(
            "Send text, not token ids, which belong to another model's tokenizer. "
            "In LangChain, set check_embedding_ctx_length=False"
        )
    if not 0 < len(texts) <= limits.EMBEDDING_INPUTS or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"Send a string or a list of 1 to {limits.EMBEDDING_INPUTS} strings")
    return within_length(texts)


def within_length(texts: list[str]) -> list[str]:
    if (length := sum(map(len, texts))) > limits.TEXT_LENGTH:
        raise ValueError(f"There are {length} characters in all. Send at most {limits.TEXT_LENGTH} at a time")
    return texts


async def embed(
    request: Request, services: Services, name: str, texts: list[str], dimensions: int | None
) -> tuple[str, Embedded]:
    """The embedding model's name, and the whole vectors. `dimensions` is only checked."""
    claims_of(request.scope).places.resize(1)
    model = await services.embeddings.running()
    check_embedding_name(services.settings.embedding_model_dir, name, model.folder)
    width = model.embedder.dimensions
    if dimensions is not None and not 1 <= dimensions <= width:
        message = f"dimensions must be from 1 to {width}, the width of {model.name}. Leave it out for all of them."
        raise ApiError(400, message, param="dimensions")
    if not texts:
        return model.name, Embedded(np.zeros((0, width), np.float32), 0)
    embedded = await outcome_of(request, model.embedder, model.embedder.embed(texts), "embedding_failed")
    request.state.summary = f"{len(texts)} texts, {embedded.tokens} tokens"
    return model.name, embedded


async def outcome_of(request: Request, embedder: Embedder, job: Coroutine[Any, Any, Result], code: str) -> Result:
    """Await a job of `embedder`'s, whose failure gets `code`, and then give up the request's place in the queue."""
    try:
        return await unless_disconnected(request, job)
    except KodkodError as error:
        raise ApiError(500 if embedder.alive else 503, str(error), code=code) from error
    finally:
        claims_of(request.scope).places.resize(0)


def cut_vectors(embedded: Embedded, dimensions: int | None, normalize: bool) -> NDArray[np.float32]:
    """The first `dimensions` of each vector. One that was cut is always normalized."""
    rows = embedded.vectors[:, :dimensions]
    if normalize or rows.shape[1] < embedded.vectors.shape[1]:
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)
    return rows
