"""How models are described to Ollama's clients. This reads their folders, so it runs off the event loop."""

import hashlib
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kodkod.chat.reasoning import thought_tags
from kodkod.chat.template import ChatTemplate
from kodkod.checkpoint.folder import read_config, weight_paths
from kodkod.checkpoint.gguf.files import first_file
from kodkod.checkpoint.quantization import quantization_label, read_settings
from kodkod.errors import KodkodError
from kodkod.models.registry import read_architecture
from kodkod.server.api.ollama.replies import timestamp
from kodkod.server.api.ollama.request import LATEST
from kodkod.server.api.ollama.shapes import OllamaDetails, OllamaModel, OllamaShown
from kodkod.server.hosting.catalog import folder_meant
from kodkod.server.hosting.served import ModelToLoad, read_files
from kodkod.server.http.body import Json
from kodkod.server.http.errors import ApiError
from kodkod.server.services import Services
from kodkod.text.infill import Infill
from kodkod.text.tokenizer import Tokenizer

_NEVER = 100 * 365 * 86400  # seconds. Ollama too says "for ever" with a far date


@dataclass(frozen=True)
class _Facts:
    """What a model's folder says. One that is damaged says less, and loading it tells why."""

    size: int
    modified: float
    digest: str
    details: OllamaDetails
    parameters: int
    positions: int


def listed(services: Services, admin: bool) -> list[OllamaModel]:
    """The models that /v1/models lists for this caller, and the embedding model."""
    return [_card(name, _facts(folder)) for name, folder in _folders(services, admin).items()]


def running(services: Services) -> list[OllamaModel]:
    cards = []
    if (model := services.host.model) and model.engine.alive:
        info, idle = model.engine.info, model.settings.idle_unload_seconds
        card = _card(model.name, _facts(model.folder))
        card["size"], card["size_vram"] = info.total_bytes or card["size"], info.gpu_bytes
        card["expires_at"] = timestamp(time.time() + min(idle or _NEVER, _NEVER))  # at the latest
        card["context_length"] = info.max_seq_len
        cards.append(card)
    return cards


def shown(services: Services, name: str, admin: bool) -> OllamaShown:
    folders, loaded, embedder = _folders(services, admin), services.host.model, services.embeddings.model
    name = name if name in folders else name.removesuffix(LATEST)
    if (folder := folders.get(name)) is None:
        message = f"model {name!r:.100} not found. GET /api/tags lists those that there are for this key."
        raise ApiError(404, message, param="model", code="model_not_found")
    facts = _facts(folder)
    template, capabilities, length = None, ["completion"], facts.positions
    sizes: Json = {}
    if loaded and folder == loaded.folder:
        template, length = loaded.template, loaded.engine.info.max_seq_len
        capabilities = _capabilities(loaded.target, loaded.tokenizer, template)
    elif embedder and folder == embedder.folder:
        capabilities, sizes = ["embedding"], {"embedding_length": embedder.embedder.dimensions}
    else:
        with suppress(KodkodError, ApiError):
            target = services.catalog.target(name, {})
            tokenizer, template, _ = read_files(target)
            capabilities, length = _capabilities(target, tokenizer, template), target.settings.max_seq_len or length
    family = facts.details["family"]
    info = {f"{family}.{key}": value for key, value in {"context_length": length, **sizes}.items()}
    return {
        "modified_at": timestamp(facts.modified),
        "details": facts.details,
        "template": template.source if template else "",
        "model_info": {"general.architecture": family, "general.parameter_count": facts.parameters, **info},
        "capabilities": capabilities,
    }


def _folders(services: Services, admin: bool) -> dict[str, Path]:
    """The folder of each model that a caller may see. A dummy name stands for the loaded model."""
    catalog, loaded, embedder = services.catalog, services.host.model, services.embeddings.model
    known = {model.name: model.folder for model in (catalog.configured, loaded) if model}
    folders = {}
    for name in catalog.names(loaded, admin):
        on_disk = folder_meant(services.settings.model_dir, name) if admin else None
        if folder := known.get(name) or on_disk or (loaded and loaded.folder):
            folders[name] = folder
    return folders | ({embedder.name: embedder.folder} if embedder and embedder.name not in folders else {})


def _capabilities(target: ModelToLoad, tokenizer: Tokenizer, template: ChatTemplate | None) -> list[str]:
    source = template.source if template else ""
    has = {
        "completion": True,
        "tools": template,  # one that ignores them gets them described
        "thinking": thought_tags(source, None, *target.settings.configured_tags),
        "insert": Infill.of(tokenizer),
    }
    return [name for name, found in has.items() if found]


def _card(name: str, facts: _Facts) -> OllamaModel:
    tagged = name if ":" in name else name + LATEST
    modified = timestamp(facts.modified)
    return OllamaModel(
        name=tagged, model=tagged, modified_at=modified, size=facts.size, digest=facts.digest, details=facts.details
    )


def _facts(folder: Path) -> _Facts:
    stamps: list[tuple[str, int, float]] = []
    with suppress(KodkodError, OSError):
        found = ((path.name, path.stat()) for path in weight_paths(folder))
        stamps = [(name, status.st_size, status.st_mtime) for name, status in found]
    config: Json = {}
    parameters = 0
    with suppress(KodkodError, OSError):
        config = read_config(folder)
        model = read_architecture(config, str(folder))
        config = {**config, "max_position_embeddings": model.positions}
        tables = model.head.size * (1 if model.tied else 2)
        parameters = tables + sum(matrix.size for block in model.blocks for matrix in block.matrices)
    family, positions = str(config.get("model_type") or "unknown"), config.get("max_position_embeddings")
    details = OllamaDetails(
        parent_model="",
        format="gguf" if first_file(folder) else "safetensors",
        family=family,
        families=[family],
        parameter_size=_parameter_size(parameters),
        quantization_level=_quantization(folder, config),
    )
    return _Facts(
        size=sum(size for _, size, _ in stamps),
        modified=max((max(modified, 0) for _, _, modified in stamps), default=0),
        digest=hashlib.sha256(ascii((folder.name, stamps)).encode()).hexdigest(),  # reading the weights would take long
        details=details,
        parameters=parameters,
        positions=positions if isinstance(positions, int) else 0,
    )


def _parameter_size(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M" if count else ""


def _quantization(folder: Path, config: Json) -> str:
    match config.get("quantization_config"):
        case {"quant_method": "gguf", "file_type": str(bitrate)}:
            return bitrate
    with suppress(KodkodError, OSError):
        if label := quantization_label(read_settings(folder, config)):
            return label
    dtype = str(config.get("dtype") or config.get("torch_dtype"))
    return {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}.get(dtype, "unknown")
