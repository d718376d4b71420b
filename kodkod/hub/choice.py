"""Choosing a model's files from the paths that a repository lists: to load, to plan with, or to download."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from kodkod.checkpoint.folder import NAMED_TEMPLATES, check_listing, conversion_advice, is_weights
from kodkod.checkpoint.gguf.names import choose, first_part, is_gguf, models_among, mtp_for, parts_of
from kodkod.checkpoint.quantization import SETTINGS_FILES
from kodkod.errors import KodkodError
from kodkod.hub.client import branches
from kodkod.hub.repository import Repository

logger = logging.getLogger(__name__)

_WORK_FILES = ("cal_data.safetensors", "hidden_states.safetensors")  # left by the EXL2 converter
_SECOND_COPY = "consolidated"  # Mistral's repositories hold every weight a second time, under its own names
_FOREIGN_FOLDERS = ("onnx", "openvino", "coreml", "original", "runs")
_FOREIGN_WEIGHTS = re.compile(
    r".*\.(onnx(_data)?|gguf|h5|msgpack|ot|tflite|pth?|ckpt)|(pytorch_model|adapter_model|training_args).*\.bin(\..+)?"
)
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    *SETTINGS_FILES,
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
    """The files that a load reads beside the weights, with config.json first."""
    return [name for name in _SMALL_FILES if name in names] + list(filter(_NAMED_TEMPLATE.fullmatch, names))


def weight_files(names: Collection[str]) -> list[str]:
    weights = [name for name in names if is_weights(name) and name not in _WORK_FILES]
    return [name for name in weights if not name.startswith(_SECOND_COPY)] or weights


def model_folders(paths: Collection[str]) -> list[str]:
    """The folders that have weights of their own, such as one for each bitrate."""
    if "modules.json" in paths:  # an embedding model, whose folders are its parts
        return []
    inner = [PurePosixPath(path) for path in paths if "/" in path and path.partition("/")[0] not in _FOREIGN_FOLDERS]
    return sorted({str(path.parent) for path in inner if weight_files([path.name])})


def _gguf_choices(source: Repository, listed: Collection[str]) -> list[str]:
    """The first file of each GGUF model that `source` may mean. Safetensors weights win unless it names a GGUF."""
    if is_gguf(source.folder):
        if source.folder not in listed:
            raise _no_such_gguf(source, listed, f"has no file '{source.folder}'")
        return [first_part(source.folder)]
    prefix = f"{source.folder}/" if source.folder else ""
    own = [path for path in listed if path.startswith(prefix)]
    if not source.tag and weight_files([path.removeprefix(prefix) for path in own]):
        return []
    if not (models := models_among(own)) and source.tag:
        raise _no_such_gguf(source, listed, f"has no GGUF files to choose '{source.tag}' from")
    return models


def chosen_gguf(source: Repository, listed: Collection[str]) -> str | None:
    models = _gguf_choices(source, listed)
    return choose(replace(source, tag="").name, models, source.tag) if models else None


def gguf_paths(source: Repository, first: str, listed: Collection[str]) -> tuple[list[str], list[str]]:
    """The parts of a GGUF model, and the file with its MTP head if there is one."""
    if missing := [part for part in parts_of(first) if part not in listed]:
        raise KodkodError(f"{source.id} lacks the part {missing[0]}. Choose another bitrate or upload.")
    return parts_of(first), list(filter(None, [mtp_for(first, listed)]))


def _no_such_gguf(source: Repository, listed: Collection[str], fault: str) -> KodkodError:
    models = models_among(listed)
    others = f"It has: {', '.join(models[:20])}." if models else f"A branch is named as in {source.id}@BRANCH."
    return KodkodError(f"{source.id} {fault}. {others}{branches(source)}")


def own_files(source: Repository, listed: Collection[str]) -> dict[str, str]:
    """The path of each file of the model, by its name within the model. A missing folder is refused.

    A folder that lacks a config or a tokenizer shares the small files at the repository's top.
    """
    prefix = f"{source.folder}/" if source.folder else ""
    own = {path.removeprefix(prefix): path for path in listed if path.startswith(prefix)}
    if source.folder and not own:
        fault = f"{replace(source, folder='')} has no folder '{source.folder}'."
        _offer_folders(fault, source, model_folders(listed))
        raise KodkodError(f"{fault} A branch is named as in {source.id}@BRANCH.{branches(source)}")
    if {"config.json", "tokenizer.json"} <= own.keys():
        return own
    return {name: name for name in small_files(listed)} | own


def config_path(source: Repository, listed: Collection[str]) -> str:
    if path := own_files(source, listed).get("config.json"):
        return path
    _offer_folders(f"{source} has no config.json.", source, model_folders(listed))
    raise KodkodError(f"{source} has no config.json. Give another revision or upload.{branches(source)}")


def files_to_load(source: Repository, listed: Collection[str]) -> dict[str, str]:
    """The part of `own_files` that a load reads, or a refusal if the files cannot make a model that runs."""
    paths = own_files(source, listed)
    if not weight_files(paths):
        _offer_folders(f"{source} holds no weights itself.", source, model_folders(listed))
    try:
        check_listing(str(source), [name for name in paths if name not in _WORK_FILES] or ["README.md"])
    except KodkodError as error:
        raise KodkodError(f"{error}{branches(source)}") from None
    if "tokenizer.json" not in paths and (advice := conversion_advice(paths, "FOLDER")):
        raise KodkodError(f"{source} has no tokenizer.json. Download all of it into a FOLDER. {advice}")
    for needed in ("config.json", "tokenizer.json"):
        if needed not in paths:
            raise KodkodError(
                f"{source} has no {needed}. Use another upload of the model, or download this one into a folder and "
                f"add the original model's {needed}."
            )
    return {name: paths[name] for name in small_files(paths) + weight_files(paths)}


def files_to_download(
    source: Repository, own: Collection[str], include: Sequence[str], exclude: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The names that the shell patterns choose, and those of them to leave out because kodkod does not read them."""
    include = [pattern.strip() for pattern in include if pattern.strip()] or ["*"]
    shown = [name for name in own if PurePosixPath(name).name not in _WORK_FILES]
    if not any(name.endswith((".safetensors", ".bin", ".pt", ".pth")) or is_gguf(name) for name in shown):
        _report_no_weights(source, shown, insisted=include != ["*"])
    names = [name for name in own if _matches(name, include) and not _matches(name, exclude)]
    if not names:
        raise KodkodError(f"No file of {source} is left by include and exclude. It has: {', '.join(shown[:20])}.")
    if include != ["*"]:
        return names, []
    if not weight_files(names) and len(folders := model_folders(names)) > 1:
        fault = f"{source} holds {len(folders)} models, and including '**' would fetch them all."
        _offer_folders(fault, source, [str(PurePosixPath(source.folder, folder)) for folder in folders])
    return names, _unused(names)


def _offer_folders(fault: str, source: Repository, folders: list[str]) -> None:
    """Refuse with `fault` and the names of the models in `folders`, if there are any."""
    if names := [replace(source, folder=folder).full_name for folder in folders]:
        raise KodkodError(f"{fault} Name one of its folders: {', '.join(names[:20])}.")


def _report_no_weights(source: Repository, names: list[str], *, insisted: bool) -> None:
    others = branches(source)
    problem = (
        f"{source} holds no weights. EXL2 and EXL3 repositories usually leave the main branch empty and keep each "
        f"bitrate on a branch of its own: give one as the revision.{others}"
    )
    if not insisted and (others or "config.json" not in names):
        raise KodkodError(problem)
    logger.warning("%s", problem)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, each + "*" if each.endswith("/") else each) for each in map(str.strip, patterns))


def _unused(names: list[str]) -> list[str]:
    """Other runtimes' copies of the weights, other models in folders, and what training and conversion left behind."""
    others = (*_FOREIGN_FOLDERS, *model_folders(names))
    paths = {name: PurePosixPath(name) for name in names}
    doubles = [path for path in paths.values() if path.name in _WORK_FILES or path.name.startswith(_SECOND_COPY)]
    covered = {path.parent for path in paths.values() if path.suffix == ".safetensors" and path not in doubles}
    return [
        name
        for name, path in paths.items()
        if (path.parent in covered and (path in doubles or _FOREIGN_WEIGHTS.fullmatch(path.name)))
        or (PurePosixPath() in covered and any(str(parent) in others for parent in path.parents))
    ]
