"""What the route table cannot say: each path's body and reply. A test holds this to the handlers."""

from dataclasses import dataclass

from pydantic import BaseModel

from kodkod.server.api.openai.embeddings import EmbeddingsBody
from kodkod.server.api.openapi.replies import ANY_OBJECT, NULL, TEXT, WHOLE, list_of, listing, named, one_of, record
from kodkod.server.api.tabby.downloads import DownloadBody
from kodkod.server.api.tabby.loading import EmbeddingLoadBody, LoadBody, LorasBody
from kodkod.server.api.tabby.switches import PresetBody, TemplateBody
from kodkod.server.api.tabby.tokens import DecodeBody, EncodeBody
from kodkod.server.generation.bodies import CompletionBody
from kodkod.server.generation.chat_body import ChatBody
from kodkod.server.http.body import Json

SPEC_PATH = "/openapi.json"


@dataclass(frozen=True)
class Operation:
    summary: str
    reply: Json | None
    body: type[BaseModel] | None = None
    event: Json | None = None  # the data of each event, if the reply can be a stream
    media_type: str = "application/json"
    probe: bool = False  # a 503 has the reply's shape, not an error's


_CARD, _MODELS, _LORAS, _HEALTH = map(named, ("ModelCard", "ModelList", "LoraList", "Health"))

OPERATIONS: dict[str, Operation] = {
    "/v1/chat/completions": Operation(
        "Reply to a conversation", named("ChatCompletion"), ChatBody, named("ChatCompletionChunk")
    ),
    "/v1/completions": Operation("Continue a prompt", named("Completion"), CompletionBody, named("CompletionChunk")),
    "/v1/embeddings": Operation("Embed texts", named("Embeddings"), EmbeddingsBody),
    "/v1/token/encode": Operation("Turn text into tokens", record(tokens=list_of(WHOLE), length=WHOLE), EncodeBody),
    "/v1/token/decode": Operation("Turn tokens into text", record(text=TEXT), DecodeBody),
    #
    "/health": Operation("Whether anything is wrong", _HEALTH, probe=True),
    "/health/live": Operation("Whether the server can go on without a restart", _HEALTH, probe=True),
    "/health/ready": Operation("Whether a model can take requests", _HEALTH, probe=True),
    "/metrics": Operation("Metrics for Prometheus", TEXT, media_type="text/plain"),
    SPEC_PATH: Operation("This description", ANY_OBJECT),
    "/.well-known/serviceinfo": Operation("The server's name, version and APIs", named("ServiceInfo")),
    "/props": Operation("The context length, batch size and template", named("Properties")),
    "/v1/auth/permission": Operation("What the key may do", record(permission=one_of("admin", "api"))),
    "/v1/model": Operation("The loaded model", _CARD),
    "/v1/model/embedding": Operation("The loaded embedding model", _CARD),
    "/v1/lora": Operation("The loaded adapters", _LORAS),
    #
    **dict.fromkeys(("/v1/models", "/v1/model/list"), Operation("List models", _MODELS)),
    "/v1/models/{name}": Operation("Describe a model", _CARD),
    "/v1/model/draft/list": Operation("List draft models", _MODELS),
    "/v1/model/embedding/list": Operation("List embedding models", _MODELS),
    **dict.fromkeys(("/v1/loras", "/v1/lora/list"), Operation("List adapters", _LORAS)),
    **dict.fromkeys(("/v1/templates", "/v1/template/list"), Operation("List chat templates", listing(TEXT))),
    **dict.fromkeys(
        ("/v1/sampling/overrides", "/v1/sampling/override/list"), Operation("List sampler presets", named("Presets"))
    ),
    #
    "/v1/model/load": Operation("Load a model", None, LoadBody, named("LoadStep")),
    "/v1/model/unload": Operation("Unload the model", NULL),
    "/v1/lora/load": Operation("Replace the adapters", named("LorasLoaded"), LorasBody),
    "/v1/lora/unload": Operation("Remove the adapters", NULL),
    "/v1/model/embedding/load": Operation("Load an embedding model", named("LoadStep"), EmbeddingLoadBody),
    "/v1/model/embedding/unload": Operation("Unload the embedding model", NULL),
    "/v1/template/switch": Operation("Change the chat template", NULL, TemplateBody),
    "/v1/template/unload": Operation("Remove the chat template", NULL),
    "/v1/sampling/override/switch": Operation("Change the sampler preset", NULL, PresetBody),
    "/v1/sampling/override/unload": Operation("Remove the sampler preset", NULL),
    "/v1/download": Operation("Download a model or an adapter", record(download_path=TEXT), DownloadBody),
}
