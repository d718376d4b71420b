"""What a model's name refers to: a folder, a name under model_dir, or a Hugging Face repository."""

import difflib
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from kodkod.errors import KodkodError

logger = logging.getLogger(__name__)

_REPOSITORY = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)(?:(?:@|/tree/)(\S+?))?/?")


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str | None = None


def locate(name: str, revision: str | None = None, model_dir: Path | None = None) -> Path | Repository:
    """Something on disk wins over a repository of the same name. Nothing is downloaded here."""
    path = Path(os.path.expanduser(name))
    candidates = [path] if model_dir is None else [model_dir / path, path]
    if model_dir is not None and name.startswith("."):
        candidates.reverse()
    for candidate in candidates:
        if os.path.exists(candidate):
            if revision:
                logger.warning("The revision '%s' has no effect, because %s is on this machine.", revision, candidate)
            return candidate
    # "models/typo" has the form of an id, but was surely meant as a path.
    if (match := _REPOSITORY.fullmatch(name)) and (match[2] or revision or not os.path.isdir(path.parent)):
        if match[2] and revision and match[2] != revision:
            raise KodkodError(f"Two revisions are given, '{match[2]}' and '{revision}'. Remove one of them.")
        return Repository(match[1], match[2] or revision)
    raise KodkodError(_not_found(name, candidates))


def _not_found(name: str, candidates: list[Path]) -> str:
    places = " or ".join(dict.fromkeys(os.path.abspath(candidate) for candidate in candidates))
    parents = [candidate.parent for candidate in candidates if os.path.isdir(candidate.parent)]
    folders = {entry.name for parent in parents for entry in parent.glob("*") if os.path.isdir(entry)}
    close = difflib.get_close_matches(Path(name).name, folders, n=1)
    suggestion = f" Did you mean '{close[0]}'?" if close else ""
    return (
        f"The model '{name}' was not found: there is no folder {places}.{suggestion} "
        "Give the path of a model's folder, or a Hugging Face id such as org/name@branch."
    )
