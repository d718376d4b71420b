"""The routes that list things. The admin key sees all that is on disk, and an API key only what is loaded.

The handlers are plain functions, which run on a thread: a folder may be on a slow network share.
"""

from fastapi import Request
from typing_extensions import TypedDict

from kodkod.chat.template import user_template_names
from kodkod.server.api.routes import Routes
from kodkod.server.api.tabby.cards import Listing, LoraCard, ModelCard, card, full_card, listing, lora_card
from kodkod.server.hosting.catalog import folder_names, model_names
from kodkod.server.http.auth import is_admin
from kodkod.server.http.body import Json
from kodkod.server.http.errors import ApiError
from kodkod.server.services import Services


class PresetList(TypedDict):
    selected_preset: str | None
    overrides: Json
    presets: list[str]


def listing_routes(routes: Routes, services: Services) -> None:
    host, settings = services.host, services.settings

    @routes.add("GET", "/v1/models", "List models", alias="/v1/model/list")
    def models(request: Request) -> Listing[ModelCard]:
        return listing(map(card, services.catalog.names(host.model, is_admin(request))))

    @routes.add("GET", "/v1/models/{name:path}", "Describe a model")
    def one_model(request: Request, name: str) -> ModelCard:
        loaded = host.model
        if name not in services.catalog.names(loaded, is_admin(request)):
            message = f"There is no model {name!r:.100} for this key. GET /v1/models lists those that there are."
            raise ApiError(404, message, param="model", code="model_not_found")
        return full_card(loaded) if loaded and loaded.name == name else card(name)

    @routes.add("GET", "/v1/model/draft/list", "List draft models")
    def draft_models(request: Request) -> Listing[ModelCard]:
        loaded = [name] if (model := host.model) and (name := model.settings.draft_model_name) else []
        names = loaded + (model_names(settings.draft_model_dir) if is_admin(request) else [])
        return listing(map(card, dict.fromkeys(names)))

    @routes.add("GET", "/v1/model/embedding/list", "List embedding models")
    def embedding_models(request: Request) -> Listing[ModelCard]:
        loaded = [model.name for model in services.embeddings.loaded]
        names = loaded + (model_names(settings.embedding_model_dir, embedding=True) if is_admin(request) else [])
        return listing(map(card, dict.fromkeys(names)))

    @routes.add("GET", "/v1/loras", "List adapters", alias="/v1/lora/list")
    def loras(request: Request) -> Listing[LoraCard]:
        loaded = dict(model.settings.loras) if (model := host.model) else {}
        on_disk = dict.fromkeys(folder_names(settings.lora_dir) if is_admin(request) else [])
        return listing(lora_card(name, scaling) for name, scaling in (on_disk | loaded).items())

    @routes.add("GET", "/v1/templates", "List chat templates", alias="/v1/template/list")
    def templates(request: Request) -> Listing[str]:
        if is_admin(request):
            return listing(user_template_names())
        return listing([model.template.name] if (model := host.model) and model.template else [])

    @routes.add("GET", "/v1/sampling/overrides", "List sampler presets", alias="/v1/sampling/override/list")
    def sampler_presets(request: Request) -> PresetList:
        presets = services.presets
        names = presets.names() if is_admin(request) else []
        return {"selected_preset": presets.selected, "overrides": dict(presets.overrides), "presets": names}
