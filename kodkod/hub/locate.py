"""What a model's name refers to: a folder, a name under model_dir, or a Hugging Face repository."""

import difflib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from kodkod.errors import KodkodError
from kodkod.system.files import inside

_REPOSITORY = re.compile(
    r"(?:https://huggingface\.co/)?(?P<id>\w[\w.-]*/\w[\w.-]*)(?:/tree/(?P<tree>refs/\w+/\w+|[^\s/@]+))?"
    r"(?P<folder>(?:/\w[\w.+%=,-]*)*)(?:@(?P<branch>\S+?))?/?"
)


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str | None = None
    folder: str = ""  # the model's, where the repository has one for each bitrate

    @property
    def name(self) -> str:
        return f"{self.id}/{self.folder}" if self.folder else self.id


def locate(name: str, revision: str | None = None, model_dir: Path | None = None) -> Path | Repository:
    """Something on disk wins over a repository of the same name. Nothing is downloaded here."""
    path = Path(os.path.expanduser(name))
    candidates = [path] if model_dir is None else [model_dir / path, path]
    if model_dir is not None and name.startswith("."):
        candidates.reverse()
    for candidate in candidates:
        if os.path.exists(candidate):
            if revision:
                raise KodkodError(
                    f"The revision '{revision}' cannot apply, since {candidate} is on this machine. Remove the "
                    f"revision, or take the model from Hugging Face by naming it ORG/NAME@{revision}."
                )
            return candidate
    # "models/typo" has the form of an id, but was surely meant as a path.
    found = repository(name, revision) if _REPOSITORY.fullmatch(name) else None
    if found and (found.revision or not os.path.isdir(path.parts[0])):
        return found
    raise KodkodError(_not_found(name, candidates))


def fetched(source: Path | Repository, admit: Callable[[int], None] | None = None) -> Path:
    """The model's folder, after any download. `admit` is given the weights' bytes before that, and may raise."""
    if isinstance(source, Path):
        return source
    from kodkod.hub.client import fetch_model

    return fetch_model(source.id, source.revision, admit, source.folder)


def repository(name: str, revision: str | None = None) -> Repository:
    """From `owner/name`, to which `/folder` and `@branch` may be added, or from the address of its page."""
    if (match := _REPOSITORY.fullmatch(name)) is None:
        raise KodkodError(f"{name[:200]!r} is not a Hugging Face id, which looks like owner/name or owner/name@branch.")
    revisions = list(dict.fromkeys(filter(None, (unquote(match["tree"] or ""), match["branch"], revision))))
    if len(revisions) > 1:
        raise KodkodError(f"Two revisions are given, '{revisions[0]}' and '{revisions[1]}'. Remove one of them.")
    folder = unquote(match["folder"]).strip("/")
    if folder:
        inside(Path(match["id"]), folder, "folder")
    return Repository(match["id"], revisions[0] if revisions else None, folder)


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
