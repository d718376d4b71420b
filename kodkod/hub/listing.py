"""Which models a Hugging Face repository holds, and which files belong to each, from their paths alone."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from kodkod.checkpoint.folder import NAMED_TEMPLATES, is_weights
from kodkod.errors import KodkodError

WORK_FILES = ("cal_data.safetensors", "hidden_states.safetensors")  # left by the EXL2 converter
FOREIGN_FOLDERS = ("onnx", "openvino", "coreml", "original", "runs")

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "tabby_template.jinja",
)
_NAMED_TEMPLATE = re.compile(rf"{NAMED_TEMPLATES}/[\w-]+\.jinja")


def small_files(names: Collection[str]) -> list[str]:
    """Those that a load reads beside the weights, with config.json first."""
    return [name for name in _SMALL_FILES if name in names] + list(filter(_NAMED_TEMPLATE.fullmatch, names))


def weight_files(names: Collection[str]) -> list[str]:
    weights = [name for name in names if is_weights(name) and name not in WORK_FILES]
    # Mistral's repositories hold every weight a second time, under its own names.
    return [name for name in weights if not name.startswith("consolidated")] or weights


def model_folders(paths: Collection[str]) -> list[str]:
    """The folders that have weights of their own, such as one for each bitrate."""
    if "modules.json" in paths:  # an embedding model, whose folders are its parts
        return []
    inner = [path for path in map(PurePosixPath, paths) if len(path.parts) > 1 and path.parts[0] not in FOREIGN_FOLDERS]
    return sorted({str(path.parent) for path in inner if weight_files([path.name])})


def files_of(paths: Collection[str], folder: str) -> dict[str, str]:
    """The path of each file of the model in `folder`, by its name within the model. Empty if there is no such folder.

    A folder that lacks a config or a tokenizer shares the small files at the repository's top.
    """
    prefix = f"{folder}/" if folder else ""
    own = {path.removeprefix(prefix): path for path in paths if path.startswith(prefix)}
    if not own or {"config.json", "tokenizer.json"} <= own.keys():
        return own
    return {name: name for name in small_files(paths)} | own


def choose_a_folder(fault: str, repo_id: str, revision: str | None, folders: list[str]) -> KodkodError:
    names = ", ".join(f"{repo_id}/{folder}{f'@{revision}' if revision else ''}" for folder in folders[:20])
    return KodkodError(f"{fault} Name one of its folders: {names}.")
