"""OpenAI's embeddings route."""

import base64
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, PlainValidator

from kodkod import limits
from kodkod.embeddings.client import Embedded
from kodkod.errors import KodkodError
from kodkod.server.api.services import Services
from kodkod.server.api.transport import Json, json_reply, read_body, unless_disconnected
from kodkod.server.catalog import check_embedding_name
from kodkod.server.errors import ApiError
from kodkod.server.limits import claims_of


def _texts(value: object) -> list[str]:
    texts: list[Any] = value if isinstance(value, list) else [value]
    if not 0 < len(texts) <= limits.EMBEDDING_INPUTS or not all(isinstance(text, str) for text in texts):
        # LangChain sends the ids of OpenAI's tokenizer unless it is told not to.
        raise ValueError(f"Send a string or a list of 1 to {limits.EMBEDDING_INPUTS} strings, not token ids")
    if (length := sum(map(len, texts))) > limits.TEXT_LENGTH:
        raise ValueError(f"There are {length} characters in all. Send at most {limits.TEXT_LENGTH} at a time")
    return texts


class EmbeddingsBody(BaseModel):
    input: Annotated[list[str], PlainValidator(_texts)]
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None  # never applied, or a client's stored vectors would stop matching its new ones


def embedding_routes(services: Services) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/embeddings")
    async def embeddings(request: Request) -> Response:
        body = await read_body(request, EmbeddingsBody)
        claims_of(request.scope).places.resize(1)
        model = await services.embeddings.running()
        check_embedding_name(services.settings.embedding_model_dir, body.model, model.folder)
        try:
            embedded = await unless_disconnected(request, model.embedder.embed(body.input))
        except KodkodError as error:
            raise ApiError(500 if model.embedder.alive else 503, str(error), code="embedding_failed") from error
        finally:
            claims_of(request.scope).places.resize(0)
        if body.dimensions not in (None, width := embedded.vectors.shape[1]):
            services.notices.warn(f"The request field 'dimensions' was ignored: {model.name} gives {width}.")
        request.state.summary = f"{len(body.input)} texts, {embedded.tokens} tokens"
        return await json_reply(request, lambda: _reply(model.name, embedded, body))

    return router


def _reply(name: str, embedded: Embedded, body: EmbeddingsBody) -> Json:
    vectors = [
        base64.b64encode(row.astype("<f4").tobytes()).decode() if body.encoding_format == "base64" else row.tolist()
        for row in embedded.vectors
    ]
    data = [{"object": "embedding", "embedding": vector, "index": index} for index, vector in enumerate(vectors)]
    usage = {"prompt_tokens": embedded.tokens, "completion_tokens": 0, "total_tokens": embedded.tokens}
    return {"object": "list", "data": data, "model": name, "usage": usage}
