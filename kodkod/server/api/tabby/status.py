"""What the server is, and what it has loaded."""

from fastapi import APIRouter, Request

from kodkod.server.api.tabby.cards import card, full_card, listing, lora_card
from kodkod.server.http.auth import is_admin
from kodkod.server.http.body import Json
from kodkod.server.services import Services
from kodkod.version import __version__


def status_routes(services: Services) -> APIRouter:
    router, host = APIRouter(), services.host

    @router.get("/.well-known/serviceinfo")
    async def service_info() -> Json:
        openai = {"name": "OpenAI API", "relative_url": "/v1", "documentation": None, "version": 1}
        software = {"name": "kodkod", "version": __version__, "repository": None, "homepage": None}
        return {"version": 0.1, "software": software, "api": {"openai": openai}}

    @router.get("/props")
    async def props() -> Json:
        model = host.current()
        return {
            "total_slots": model.batch_size,
            "chat_template": model.template.source if model.template else "",
            "default_generation_settings": {"n_ctx": model.engine.info.max_seq_len},
        }

    @router.get("/v1/auth/permission")
    async def permission(request: Request) -> Json:
        return {"permission": "admin" if is_admin(request) else "api"}

    @router.get("/v1/model")
    async def loaded_model() -> Json:
        return full_card(host.current())

    @router.get("/v1/model/embedding")
    async def loaded_embedding_model() -> Json:
        model = services.embeddings.current()
        return card(model.name, model.created)

    @router.get("/v1/lora")
    async def loaded_loras() -> Json:
        return listing(lora_card(name, scaling) for name, scaling in host.current().settings.loras)

    return router
