"""OpenAI's embeddings route."""

import base64
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import AliasChoices, BaseModel, Field, PlainValidator

from kodkod.embeddings.messages import Embedded
from kodkod.server.api.embedding import checked_texts, cut_vectors, embed
from kodkod.server.api.openai.shapes import Embeddings
from kodkod.server.api.routes import Routes
from kodkod.server.http.body import Json, json_reply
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


class EmbeddingsBody(BaseModel, extra="allow"):
    input: Annotated[list[str], PlainValidator(checked_texts, str | Annotated[list[str], Field(min_length=1)])]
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
        name, embedded = await embed(request, services, body.model, body.input, body.dimensions)
        return await json_reply(request, lambda: _reply(name, embedded, body))


def _reply(name: str, embedded: Embedded, body: EmbeddingsBody) -> Json:
    rows = cut_vectors(embedded, body.dimensions, bool(body.normalize))
    vectors = [
        base64.b64encode(row.astype("<f4").tobytes()).decode() if body.encoding_format == "base64" else row.tolist()
        for row in rows
    ]
    data = [{"object": "embedding", "embedding": vector, "index": index} for index, vector in enumerate(vectors)]
    usage = {"prompt_tokens": embedded.tokens, "completion_tokens": 0, "total_tokens": embedded.tokens}
    return {"object": "list", "data": data, "model": name, "usage": usage}
