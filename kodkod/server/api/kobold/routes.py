"""KoboldAI's routes. `/api/latest` is another name for `/api/v1`."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, Protocol

from fastapi import Request, Response
from pydantic import BaseModel, Field
from starlette.types import Receive, Scope, Send
from typing_extensions import TypedDict

from kodkod.protocol import limits
from kodkod.server.api.kobold.replies import KoboldDialect, KoboldResults, KoboldToken, KoboldWriter
from kodkod.server.api.kobold.request import KoboldBody, prepare_kobold
from kodkod.server.api.kobold.runs import KoboldRun, KoboldRuns
from kodkod.server.api.respond import respond
from kodkod.server.api.routes import Handler, Routes
from kodkod.server.http.auth import caller, has_key
from kodkod.server.http.body import has_body, json_reply, read_body
from kodkod.server.services import Services

# Clients turn streaming, stop strings and samplers on by these.
_KOBOLDAI_VERSION, _KOBOLDCPP_VERSION = "1.2.5", "1.74"
_HIDDEN_MODEL = "kodkod/protected-model"
_DIALECT = KoboldDialect()


class GenkeyBody(BaseModel):
    genkey: str = ""


class KoboldCountBody(BaseModel):
    prompt: str = Field(max_length=limits.TEXT_LENGTH)
    special: bool = True  # whether a BOS token counts, if the model has one before each prompt


class KoboldCount(TypedDict):
    value: int
    ids: list[int]


class KoboldResult(TypedDict):
    result: str


class KoboldCppVersion(TypedDict):
    result: Literal["KoboldCpp"]
    version: str
    protected: bool  # whether a key is needed


class KoboldLength(TypedDict):
    value: int


class SoftPrompt(TypedDict):
    value: str


class SoftPrompts(TypedDict):
    values: list[SoftPrompt]


class Aborted(TypedDict):
    success: bool


class _Holding(Response):
    """A response that keeps `held` open until it has been sent, since a stream is generated only then."""

    def __init__(self, response: Response, held: ExitStack) -> None:
        super().__init__()
        self._response, self._held = response, held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            await self._response(scope, receive, send)


class _Add(Protocol):
    def __call__(self, method: str, path: str, summary: str, **details: Any) -> Callable[[Handler], Handler]: ...


def kobold_routes(routes: Routes, services: Services) -> None:
    routes.app.state.dialects |= dict.fromkeys(("/api/v1", "/api/latest", "/api/extra"), _DIALECT)

    def add(method: str, path: str, summary: str, **details: Any) -> Callable[[Handler], Handler]:
        alias = path.replace("/v1/", "/latest/") if "/v1/" in path else None
        return routes.add(method, path, summary, alias=alias, dialect=_DIALECT, **details)

    _generation_routes(add, services)
    _status_routes(add, services)


def _generation_routes(add: _Add, services: Services) -> None:
    runs = KoboldRuns()

    async def generate(request: Request, body: KoboldBody, stream: bool) -> Response:
        body.stream = stream
        with ExitStack() as held:
            body.watch(held.enter_context(runs.opened(caller(request), body.genkey)))
            return _Holding(await respond(request, services, body, prepare_kobold, KoboldWriter), held.pop_all())

    async def named_run(request: Request) -> KoboldRun | None:
        body = await read_body(request, GenkeyBody) if has_body(request.headers) else GenkeyBody()
        return runs.find(caller(request), body.genkey or request.query_params.get("genkey", ""))

    @add("POST", "/api/v1/generate", "Continue a story", reply=KoboldResults)
    async def whole(request: Request, body: KoboldBody) -> Response:
        return await generate(request, body, stream=False)

    @add("POST", "/api/extra/generate/stream", "Continue a story as a stream", reply=KoboldResults, event=KoboldToken)
    async def streamed(request: Request, body: KoboldBody) -> Response:
        return await generate(request, body, stream=True)

    @add("POST", "/api/extra/abort", "End a generation with the text that it has", body=GenkeyBody)
    async def abort(request: Request) -> Aborted:
        if run := await named_run(request):
            run.stop()
        return {"success": run is not None}

    @add("GET", "/api/extra/generate/check", "A generation's text so far", body=GenkeyBody)
    @add("POST", "/api/extra/generate/check", "A generation's text so far", body=GenkeyBody)
    async def check(request: Request) -> KoboldResults:
        run = await named_run(request)
        return {"results": [{"text": "".join(run.pieces) if run else ""}]}

    @add("POST", "/api/extra/tokencount", "Turn text into tokens", reply=KoboldCount)
    async def count(request: Request, body: KoboldCountBody) -> Response:
        encode = partial(services.host.current().tokenizer.encode, body.prompt, None if body.special else False)
        return await json_reply(request, lambda: KoboldCount(ids=(ids := encode()), value=len(ids)))


def _status_routes(add: _Add, services: Services) -> None:
    @add("GET", "/api/v1/model", "The loaded model, or a fixed name without a key")
    async def model(request: Request) -> KoboldResult:
        return {"result": f"kodkod/{services.host.current().name}" if has_key(request) else _HIDDEN_MODEL}

    @add("GET", "/api/v1/config/max_length", "The longest reply")
    @add("GET", "/api/v1/config/max_context_length", "The context length")
    @add("GET", "/api/extra/true_max_context_length", "The context length")
    async def length() -> KoboldLength:
        return {"value": services.host.current().engine.info.max_seq_len}

    @add("GET", "/api/v1/info/version", "The version of KoboldAI's API")
    async def version() -> KoboldResult:
        return {"result": _KOBOLDAI_VERSION}

    @add("GET", "/api/extra/version", "The version of KoboldCpp's API")
    async def extra_version(request: Request) -> KoboldCppVersion:
        protected = bool(caller(request)) or not has_key(request)
        return {"result": "KoboldCpp", "version": _KOBOLDCPP_VERSION, "protected": protected}

    @add("GET", "/api/v1/config/soft_prompt", "The soft prompt, which is always none")
    async def soft_prompt() -> SoftPrompt:
        return {"value": ""}

    @add("GET", "/api/v1/config/soft_prompts_list", "The soft prompts, of which there are none")
    async def soft_prompts() -> SoftPrompts:
        return {"values": []}
