"""Lists. The admin key sees all that is on disk, and an API key only what is loaded.

The handlers are plain functions, which run on a thread: a folder may be on a slow network share.
"""

from fastapi import APIRouter, Request

from kodkod.chat.template import user_template_names
from kodkod.server.api.tabby.cards import card, full_card, listing, lora_card
from kodkod.server.hosting.catalog import folder_names, model_names
from kodkod.server.http.auth import is_admin
from kodkod.server.http.body import Json
from kodkod.server.http.errors import ApiError
from kodkod.server.services import Services


def listing_routes(services: Services) -> APIRouter:
    router, host, settings = APIRouter(prefix="/v1"), services.host, services.settings

    @router.get("/models")
    @router.get("/model/list")
    def models(request: Request) -> Json:
        return listing(map(card, services.catalog.names(host.model, is_admin(request))))

    @router.get("/models/{name:path}")
    def one_model(request: Request, name: str) -> Json:
        loaded = host.model
        if name not in services.catalog.names(loaded, is_admin(request)):
            message = f"There is no model {name!r:.100} for this key. GET /v1/models lists those that there are."
            raise ApiError(404, message, param="model", code="model_not_found")
        return full_card(loaded) if loaded and loaded.name == name else card(name)

    @router.get("/model/draft/list")
    def draft_models(request: Request) -> Json:
        loaded = [name] if (model := host.model) and (name := model.settings.draft_model_name) else []
        names = loaded + (model_names(settings.draft_model_dir) if is_admin(request) else [])
        return listing(map(card, dict.fromkeys(names)))

    @router.get("/model/embedding/list")
    def embedding_models(request: Request) -> Json:
        loaded = [model.name] if (model := services.embeddings.model) else []
        names = loaded + (model_names(settings.embedding_model_dir, embedding=True) if is_admin(request) else [])
        return listing(map(card, dict.fromkeys(names)))

    @router.get("/loras")
    @router.get("/lora/list")
    def loras(request: Request) -> Json:
        loaded = dict(model.settings.loras) if (model := host.model) else {}
        on_disk = dict.fromkeys(folder_names(settings.lora_dir) if is_admin(request) else [])
        return listing(lora_card(name, scaling) for name, scaling in (on_disk | loaded).items())

    @router.get("/templates")
    @router.get("/template/list")
    def templates(request: Request) -> Json:
        if is_admin(request):
            return listing(user_template_names())
        return listing([model.template.name] if (model := host.model) and model.template else [])

    @router.get("/sampling/overrides")
    @router.get("/sampling/override/list")
    def sampler_presets(request: Request) -> Json:
        presets = services.presets
        names = presets.names() if is_admin(request) else []
        return {"selected_preset": presets.selected, "overrides": presets.overrides, "presets": names}

    return router
