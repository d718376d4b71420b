"""How a model or an adapter is described to clients."""

import time
from collections.abc import Iterable
from typing import Any

from kodkod.server.hosting.served import ServedModel
from kodkod.server.http.body import Json


def listing(items: Iterable[Any]) -> Json:
    return {"object": "list", "data": list(items)}


def card(name: str, created: int | None = None) -> Json:
    return _head(name, "model", created) | {"logging": None, "parameters": None}


def full_card(model: ServedModel) -> Json:
    info, settings, template = model.engine.info, model.settings, model.template
    parameters = {
        "max_seq_len": info.max_seq_len,
        "cache_size": info.cache_size,
        "cache_mode": str(settings.cache_mode),
        **_rope(settings.rope_scale, settings.rope_alpha, settings.rope_yarn),
        "max_batch_size": model.batch_size,
        "chunk_size": settings.chunk_size,
        "prompt_template": template and template.name,
        "prompt_template_content": template and template.source,
        "use_vision": False,
        "draft": _draft_card(model),
    }
    return card(model.name, model.created) | {"parameters": parameters}


def _draft_card(model: ServedModel) -> Json | None:
    settings, info = model.settings, model.engine.info.draft
    if (name := settings.draft_model_name) is None or info is None:
        return None
    sizes = {"max_seq_len": info.max_seq_len, "cache_size": info.cache_size}
    rope = _rope(settings.draft_rope_scale, settings.draft_rope_alpha, settings.draft_rope_yarn)
    return card(name, model.created) | {"parameters": {**sizes, "cache_mode": str(settings.draft_cache_mode), **rope}}


def _rope(scale: float, alpha: float | str, yarn: float) -> Json:
    """TabbyAPI's clients read `rope_alpha` as a number or null, so auto is null."""
    return {"rope_scale": scale, "rope_alpha": None if alpha == "auto" else alpha, "rope_yarn": yarn}


def lora_card(name: str, scaling: float | None) -> Json:
    return _head(name, "lora", None) | {"scaling": scaling}


def _head(name: str, kind: str, created: int | None) -> Json:
    return {"id": name, "object": kind, "created": created or int(time.time()), "owned_by": "kodkod"}
