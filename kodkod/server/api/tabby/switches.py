"""Changing the chat template and the sampler preset. Requests under way keep what they began with."""

from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel

from kodkod.chat.template import load_template, user_template_names
from kodkod.server.generation.sampler_fields import named
from kodkod.server.http.body import read_body
from kodkod.server.http.errors import ApiError
from kodkod.server.services import Services


class TemplateBody(BaseModel):
    prompt_template_name: str = named("prompt_template_name", "name", min_length=1)


class PresetBody(BaseModel):
    preset: str = ""
    overrides: dict[str, Any] = {}


def switch_routes(services: Services) -> APIRouter:
    router, host = APIRouter(prefix="/v1"), services.host

    @router.post("/template/switch")
    async def switch_template(request: Request) -> None:
        name = (await read_body(request, TemplateBody)).prompt_template_name
        model = host.current()
        if name.removesuffix(".jinja") not in user_template_names() and model.is_outdated:
            message = f"The files of {model.name} have changed. Load it again with POST /v1/model/load, then switch."
            raise ApiError(400, message, param="prompt_template_name")
        template = load_template(model.folder, model.tokenizer.special_tokens, name)
        if template is not None and (fault := template.syntax_fault()):
            raise ApiError(400, fault, param="prompt_template_name")
        host.model = replace(model, template=template, settings=replace(model.settings, prompt_template=name))

    @router.post("/template/unload")
    async def unload_template() -> None:
        model = host.current()
        host.model = replace(model, template=None, settings=replace(model.settings, prompt_template=None))

    @router.post("/sampling/override/switch")
    async def switch_preset(request: Request) -> None:
        body = await read_body(request, PresetBody)
        if body.preset:
            services.presets.switch(body.preset)
        elif body.overrides:
            services.presets.set(body.overrides, "overrides")
        else:
            raise ApiError(400, "Send preset, a file's name in sampler_overrides, or else overrides.", param="preset")

    @router.post("/sampling/override/unload")
    async def unload_preset() -> None:
        services.presets.clear()

    return router
