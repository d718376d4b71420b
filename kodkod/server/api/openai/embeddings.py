"""OpenAI's embeddings route."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Request, Response
from pydantic import AliasChoices, BaseModel, Field, PlainValidator

from kodkod.embeddings.messages import Embedded
from kodkod.errors import KodkodError
from kodkod.protocol import limits
from kodkod.server.api.openai.shapes import Embeddings
from kodkod.server.api.routes import Routes
from kodkod.server.hosting.catalog import check_embedding_name
from kodkod.server.http.admission import claims_of
from kodkod.server.http.body import Json, json_reply, unless_disconnected
from kodkod.server.http.errors import ApiError
from kodkod.server.services import Services

_WHOLE = "All of a text counts"
_FLOATS = "Vectors are little-endian float32"
_OWN_WAY = "The model's own settings decide that"
_PREFIX = "Put the prefix that the model wants in the text"

# Other servers' fields that would change the vectors: their neutral values, and why others are refused.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "truncate_prompt_tokens": ((-1,), _WHOLE),
    "embed_dtype": (("float32",), _FLOATS),
    "output_dtype": (("float",), _FLOATS),
    "endianness": (("native", "little"), _FLOATS),
    "add_special_tokens": ((True,), _OWN_WAY),
    "embd_normalize": ((2,), _OWN_WAY),
    "prompt_name": (("",), _PREFIX),
    "instruction": (("",), _PREFIX),
    "input_type": (("",), _PREFIX),
    "task": (("",), _PREFIX),
    "modality": (("text",), "Only text is supported"),
}


def _texts(value: object) -> list[str]:
    texts: list[Any] = value if isinstance(value, list) else [value]
    if texts and (type(texts[0]) is int or isinstance(texts[0], list)):
        raise ValueError(
            "Send text, not token ids, which belong to another model's tokenizer. "
            "In LangChain, set check_embedding_ctx_length=False"
        )
    if not 0 < len(texts) <= limits.EMBEDDING_INPUTS or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"Send a string or a list of 1 to {limits.EMBEDDING_INPUTS} strings")
    if (length := sum(map(len, texts))) > limits.TEXT_LENGTH:
        raise ValueError(f"There are {length} characters in all. Send at most {limits.TEXT_LENGTH} at a time")
    return texts


class EmbeddingsBody(BaseModel, extra="allow"):
    input: Annotated[list[str], PlainValidator(_texts, str | Annotated[list[str], Field(min_length=1)])]
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    normalize: Literal[True] | None = None  # false would have to undo the model's own normalisation
    dimensions: int | None = Field(None, validation_alias=AliasChoices("dimensions", "output_dimension"))


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    for name, (neutral, reason) in _UNSUPPORTED.items():
        if fields.get(name) is not None and fields[name] not in neutral:
            raise ApiError(400, f"{name} is not supported. {reason}. Leave {name} out.", param=name)


def embedding_routes(routes: Routes, services: Services) -> None:
    @routes.add("POST", "/v1/embeddings", "Embed texts", reply=Embeddings)
    async def embeddings(request: Request, body: EmbeddingsBody) -> Response:
        _refuse_unsupported(body.model_extra or {})
        claims_of(request.scope).places.resize(1)
        model = await services.embeddings.running()
        check_embedding_name(services.settings.embedding_model_dir, body.model, model.folder)
        width = model.embedder.dimensions
        if body.dimensions is not None and not 1 <= body.dimensions <= width:
            message = f"dimensions must be from 1 to {width}, the width of {model.name}. Leave it out for all of them."
            raise ApiError(400, message, param="dimensions")
        try:
            embedded = await unless_disconnected(request, model.embedder.embed(body.input))
        except KodkodError as error:
            raise ApiError(500 if model.embedder.alive else 503, str(error), code="embedding_failed") from error
        finally:
            claims_of(request.scope).places.resize(0)
        request.state.summary = f"{len(body.input)} texts, {embedded.tokens} tokens"
        return await json_reply(request, lambda: _reply(model.name, embedded, body))


def _reply(name: str, embedded: Embedded, body: EmbeddingsBody) -> Json:
    rows = embedded.vectors[:, : body.dimensions]
    if body.normalize or rows.shape[1] < embedded.vectors.shape[1]:
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)
    vectors = [
        base64.b64encode(row.astype("<f4").tobytes()).decode() if body.encoding_format == "base64" else row.tolist()
        for row in rows
    ]
    data = [{"object": "embedding", "embedding": vector, "index": index} for index, vector in enumerate(vectors)]
    usage = {"prompt_tokens": embedded.tokens, "completion_tokens": 0, "total_tokens": embedded.tokens}
    return {"object": "list", "data": data, "model": name, "usage": usage}
