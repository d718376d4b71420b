"""The JSON of Ollama's replies and errors."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from kodkod.server.api.translation import TokenScore
from kodkod.server.http.body import Json


class OllamaCalled(TypedDict):
    index: int
    name: str
    arguments: Json


class OllamaCall(TypedDict):
    id: str
    function: OllamaCalled


class OllamaMessage(TypedDict):
    role: Literal["assistant"]
    content: str
    thinking: NotRequired[str]
    tool_calls: NotRequired[list[OllamaCall]]


class _Reply(TypedDict):
    """A whole reply, or a line of a stream. Only the last line has the reason, the counts and the durations."""

    model: str
    created_at: str
    done: bool
    logprobs: NotRequired[list[TokenScore]]
    done_reason: NotRequired[Literal["stop", "length", "load"]]
    prompt_eval_count: NotRequired[int]
    eval_count: NotRequired[int]
    total_duration: NotRequired[int]  # these four are nanoseconds
    load_duration: NotRequired[int]
    prompt_eval_duration: NotRequired[int]
    eval_duration: NotRequired[int]


class OllamaChatReply(_Reply):
    message: OllamaMessage


class OllamaGenerateReply(_Reply):
    response: str
    thinking: NotRequired[str]


class OllamaDetails(TypedDict):
    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class OllamaModel(TypedDict):
    name: str
    model: str
    modified_at: str
    size: int
    digest: str
    details: OllamaDetails
    expires_at: NotRequired[str]  # these three are of a running model
    size_vram: NotRequired[int]
    context_length: NotRequired[int]


class OllamaModels(TypedDict):
    models: list[OllamaModel]


class OllamaShown(TypedDict):
    modified_at: str
    details: OllamaDetails
    template: str
    model_info: Json
    capabilities: list[str]


class OllamaVersion(TypedDict):
    version: str


class OllamaEmbeddings(TypedDict):
    model: str
    embeddings: list[list[float]]
    prompt_eval_count: int
    total_duration: int


class OllamaEmbedding(TypedDict):
    embedding: list[float]


class OllamaError(TypedDict):
    error: str
