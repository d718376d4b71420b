"""Changing the chat template and the sampler preset. Requests under way keep what they began with."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from kodkod.chat.template import load_template, user_template_names
from kodkod.server.api.routes import Routes
from kodkod.server.generation.sampler_fields import named
from kodkod.server.http.errors import ApiError
from kodkod.server.services import Services


class TemplateBody(BaseModel):
    prompt_template_name: str = named("prompt_template_name", "name", min_length=1)


class PresetBody(BaseModel):
    preset: str = ""
    overrides: dict[str, Any] = {}


def switch_routes(routes: Routes, services: Services) -> None:
    host = services.host

    @routes.add("POST", "/v1/template/switch", "Change the chat template")
    async def switch_template(body: TemplateBody) -> None:
        name, model = body.prompt_template_name, host.current()
        if name.removesuffix(".jinja") not in user_template_names() and model.is_outdated:
            message = f"The files of {model.name} have changed. Load it again with POST /v1/model/load, then switch."
            raise ApiError(400, message, param="prompt_template_name")
        template = load_template(model.folder, model.tokenizer.special_tokens, name)
        if template is not None and (fault := template.syntax_fault()):
            raise ApiError(400, fault, param="prompt_template_name")
        host.model = replace(model, template=template, settings=replace(model.settings, prompt_template=name))

    @routes.add("POST", "/v1/template/unload", "Remove the chat template")
    async def unload_template() -> None:
        model = host.current()
        host.model = replace(model, template=None, settings=replace(model.settings, prompt_template=None))

    @routes.add("POST", "/v1/sampling/override/switch", "Change the sampler preset")
    async def switch_preset(body: PresetBody) -> None:
        if body.preset:
            services.presets.switch(body.preset)
        elif body.overrides:
            services.presets.set(body.overrides, "overrides")
        else:
            raise ApiError(400, "Send preset, a file's name in sampler_overrides, or else overrides.", param="preset")

    @routes.add("POST", "/v1/sampling/override/unload", "Remove the sampler preset")
    async def unload_preset() -> None:
        services.presets.clear()
