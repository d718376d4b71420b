"""How a model or an adapter is described to clients."""

import time
from collections.abc import Iterable
from typing import Generic, Literal, NotRequired, TypeVar

from typing_extensions import TypedDict

from kodkod.server.hosting.served import ServedModel

Item = TypeVar("Item")


class Listing(TypedDict, Generic[Item]):
    object: Literal["list"]
    data: list[Item]


class ModelParameters(TypedDict):
    max_seq_len: int
    cache_size: int
    cache_mode: str
    rope_scale: float
    rope_alpha: float | None  # TabbyAPI's clients read a number or null, so auto is null
    rope_yarn: float
    max_batch_size: NotRequired[int]  # a draft model has none of the rest
    chunk_size: NotRequired[int]
    prompt_template: NotRequired[str | None]
    prompt_template_content: NotRequired[str | None]
    use_vision: NotRequired[bool]
    draft: NotRequired["ModelCard | None"]


class _Card(TypedDict):
    id: str
    created: int
    owned_by: str


class ModelCard(_Card):
    object: Literal["model"]
    logging: None
    parameters: ModelParameters | None
    type: Literal["model"]  # these four are Anthropic's
    display_name: str
    created_at: str
    lifecycle: Literal["active"]


class LoraCard(_Card):
    object: Literal["lora"]
    scaling: float | None


def listing(items: Iterable[Item]) -> Listing[Item]:
    return {"object": "list", "data": list(items)}


def lora_card(name: str, scaling: float | None) -> LoraCard:
    return LoraCard(id=name, object="lora", created=int(time.time()), owned_by="kodkod", scaling=scaling)


def card(name: str, created: int | None = None, parameters: ModelParameters | None = None) -> ModelCard:
    created = created or int(time.time())
    return ModelCard(
        id=name,
        object="model",
        created=created,
        owned_by="kodkod",
        logging=None,
        parameters=parameters,
        type="model",
        display_name=name,
        created_at=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created)),
        lifecycle="active",
    )


def full_card(model: ServedModel) -> ModelCard:
    info, settings, template = model.engine.info, model.settings, model.template
    parameters = ModelParameters(
        max_seq_len=info.max_seq_len,
        cache_size=info.cache_size,
        cache_mode=str(info.cache_mode),
        rope_scale=settings.rope_scale,
        rope_alpha=None if isinstance(settings.rope_alpha, str) else settings.rope_alpha,
        rope_yarn=settings.rope_yarn,
        max_batch_size=model.batch_size,
        chunk_size=info.chunk_size,
        prompt_template=template.name if template else None,
        prompt_template_content=template.source if template else None,
        use_vision=False,
        draft=_draft_card(model),
    )
    return card(model.name, model.created, parameters)


def _draft_card(model: ServedModel) -> ModelCard | None:
    settings, info = model.settings, model.engine.info.draft
    if settings.draft_model_name is None or info is None:
        return None
    parameters = ModelParameters(
        max_seq_len=info.max_seq_len,
        cache_size=info.cache_size,
        cache_mode=str(settings.draft_cache_mode),
        rope_scale=settings.draft_rope_scale,
        rope_alpha=None if isinstance(settings.draft_rope_alpha, str) else settings.draft_rope_alpha,
        rope_yarn=settings.draft_rope_yarn,
    )
    return card(settings.draft_model_name, model.created, parameters)
