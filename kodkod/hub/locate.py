"""What a model's name refers to: a folder or GGUF file, a name under model_dir, or a Hugging Face repository."""

import difflib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from kodkod.checkpoint.gguf.files import first_file, gguf_models, has_tag
from kodkod.checkpoint.gguf.names import is_gguf
from kodkod.errors import KodkodError
from kodkod.hub.repository import REPOSITORY_NAME, Repository, parse_repository

logger = logging.getLogger(__name__)


def locate(name: str, revision: str | None = None, model_dir: Path | None = None) -> Path | Repository:
    """Find a model by its name. A folder wins over a repository of that name. Nothing is downloaded here."""
    path = Path(os.path.expanduser(name))
    candidates = [path] if model_dir is None else [model_dir / path, path]
    if model_dir is not None and name.startswith("."):
        candidates.reverse()
    for candidate in candidates:
        if os.path.exists(candidate) or has_tag(candidate):
            if revision:
                raise KodkodError(
                    f"The revision '{revision}' cannot apply, since {candidate} is on this machine. Remove the "
                    f"revision, or take the model from Hugging Face by naming it ORG/NAME@{revision}."
                )
            if len(gguf_models(candidate)) > 1 and (first := first_file(candidate)):
                logger.info("Taking %s. Name another as in %s:BITRATE.", first.name, name)
            return candidate
    # "models/typo" has the form of an id, but was surely meant as a path.
    found = parse_repository(name, revision) if REPOSITORY_NAME.fullmatch(name) else None
    if found and (found.revision or not (os.path.isdir(path.parts[0]) or is_gguf(found.id))):
        return found
    raise KodkodError(_not_found(name, candidates))


def fetched(source: Path | Repository, admit: Callable[[int], None] | None = None) -> Path:
    """The model's path, after any download. `admit` is given the weights' bytes before that, and may raise."""
    if isinstance(source, Path):
        return source
    from kodkod.hub.cache import fetch_model

    return fetch_model(source, admit)


def _not_found(name: str, candidates: list[Path]) -> str:
    places = " or ".join(dict.fromkeys(os.path.abspath(candidate) for candidate in candidates))
    parents = [candidate.parent for candidate in candidates if os.path.isdir(candidate.parent)]
    folders = {
        entry.name for parent in parents for entry in parent.glob("*") if os.path.isdir(entry) or is_gguf(entry.name)
    }
    close = difflib.get_close_matches(Path(name).name, folders, n=1)
    kind = "file" if is_gguf(Path(name).name) else "folder"
    suggestion = f" Did you mean '{close[0]}'?" if close else ""
    return (
        f"The model '{name}' was not found: there is no {kind} {places}.{suggestion} "
        "Give a model's folder or GGUF file, or a Hugging Face id such as org/name@branch or org/name:Q4_K_M."
    )
