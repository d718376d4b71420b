"""OpenAI's embeddings route."""

import base64
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, PlainValidator
from starlette.concurrency import run_in_threadpool

from kodkod.embeddings.client import Embedded
from kodkod.errors import KodkodError
from kodkod.server.api.services import Services
from kodkod.server.api.transport import read_body, to_json, unless_disconnected
from kodkod.server.errors import ApiError

MAX_TEXTS = 2048


def _texts(value: object) -> list[str]:
    texts: list[Any] = value if isinstance(value, list) else [value]
    if not 0 < len(texts) <= MAX_TEXTS or not all(isinstance(text, str) for text in texts):
        # LangChain sends the ids of OpenAI's tokenizer unless it is told not to.
        raise ValueError(f"Send a string or a list of 1 to {MAX_TEXTS} strings, not token ids")
    return texts


class EmbeddingsBody(BaseModel):
    input: Annotated[list[str], PlainValidator(_texts)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


def embedding_routes(services: Services) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/embeddings")
    async def embeddings(request: Request) -> Response:
        body = await read_body(request, EmbeddingsBody)
        model = await services.embeddings.running()
        try:
            embedded = await unless_disconnected(request, model.embedder.embed(body.input))
        except KodkodError as error:
            raise ApiError(500 if model.embedder.alive else 503, str(error), code="embedding_failed") from error
        if body.dimensions not in (None, width := embedded.vectors.shape[1]):
            services.notices.warn(f"The request field 'dimensions' was ignored: {model.name} gives {width}.")
        request.state.summary = f"{len(body.input)} texts, {embedded.tokens} tokens"
        return Response(await run_in_threadpool(_reply, model.name, embedded, body), media_type="application/json")

    return router


def _reply(name: str, embedded: Embedded, body: EmbeddingsBody) -> str:
    vectors = [
        base64.b64encode(row.astype("<f4").tobytes()).decode() if body.encoding_format == "base64" else row.tolist()
        for row in embedded.vectors
    ]
    data = [{"object": "embedding", "embedding": vector, "index": index} for index, vector in enumerate(vectors)]
    usage = {"prompt_tokens": embedded.tokens, "completion_tokens": 0, "total_tokens": embedded.tokens}
    return to_json({"object": "list", "data": data, "model": name, "usage": usage})
