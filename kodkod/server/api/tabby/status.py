"""The routes that describe the server and what it has loaded."""

from typing import Literal

from fastapi import Request
from typing_extensions import TypedDict

from kodkod.server.api.routes import Routes
from kodkod.server.api.tabby.cards import Listing, LoraCard, ModelCard, card, full_card, listing, lora_card
from kodkod.server.http.auth import is_admin
from kodkod.server.services import Services
from kodkod.version import __version__


class Software(TypedDict):
    name: str
    version: str
    repository: str | None
    homepage: str | None


class ApiInfo(TypedDict):
    name: str
    relative_url: str
    documentation: str | None
    version: float


class ServiceInfo(TypedDict):
    version: float
    software: Software
    api: dict[str, ApiInfo]


class GenerationSettings(TypedDict):
    n_ctx: int


class Properties(TypedDict):
    total_slots: int
    chat_template: str
    default_generation_settings: GenerationSettings


class Permission(TypedDict):
    permission: Literal["admin", "api"]


def status_routes(routes: Routes, services: Services) -> None:
    host = services.host

    @routes.add("GET", "/.well-known/serviceinfo", "The server's name, version and APIs")
    async def service_info() -> ServiceInfo:
        openai = ApiInfo(name="OpenAI API", relative_url="/v1", documentation=None, version=1)
        kobold = ApiInfo(name="KoboldAI API", relative_url="/api", documentation=None, version=1)
        software = Software(name="kodkod", version=__version__, repository=None, homepage=None)
        return {"version": 0.1, "software": software, "api": {"openai": openai, "koboldai": kobold}}

    @routes.add("GET", "/props", "The context length, batch size and template")
    async def props() -> Properties:
        model = host.current()
        return {
            "total_slots": model.batch_size,
            "chat_template": model.template.source if model.template else "",
            "default_generation_settings": {"n_ctx": model.engine.info.max_seq_len},
        }

    @routes.add("GET", "/v1/auth/permission", "What the key may do")
    async def permission(request: Request) -> Permission:
        return {"permission": "admin" if is_admin(request) else "api"}

    @routes.add("GET", "/v1/model", "The loaded model")
    async def loaded_model() -> ModelCard:
        return full_card(host.current())

    @routes.add("GET", "/v1/model/embedding", "The loaded embedding model, or else the reranker")
    async def loaded_embedding_model() -> ModelCard:
        model = services.embeddings.either()
        return card(model.name, model.created)

    @routes.add("GET", "/v1/lora", "The loaded adapters")
    async def loaded_loras() -> Listing[LoraCard]:
        return listing(lora_card(name, scaling) for name, scaling in host.current().settings.loras)
