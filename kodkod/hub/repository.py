"""A Hugging Face repository, and the ways to write its name."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from kodkod.checkpoint.gguf.names import NO_TAG, is_gguf
from kodkod.errors import KodkodError
from kodkod.system.files import inside

REPOSITORY_NAME = re.compile(
    r"(?:(?:https://)?(?:huggingface|hf)\.co/)?(?P<id>\w[\w.-]*/\w[\w.-]*)"
    r"(?:/(?:tree|blob|resolve)/(?P<tree>refs/\w+/\w+|[^\s/@:]+))?(?P<folder>(?:/\w[\w.+%=,-]*)*)"
    r"(?::(?P<tag>\w[\w.+/-]*?))?(?:@(?P<branch>[^\s:]+?)(?::(?P<late_tag>\w[\w.+/-]*?))?)?(?:/|\?download=true)?"
)


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str | None = None
    folder: str = ""  # the model's, where the repository has one for each bitrate; or a GGUF file
    token: str | None = field(default=None, repr=False)  # a download's own; otherwise the user's login counts
    tag: str = ""  # the bitrate or the name of one of its GGUF models

    @property
    def names_gguf(self) -> bool:
        return bool(self.tag) or is_gguf(self.folder)

    @property
    def name(self) -> str:
        return self.id + (f"/{self.folder}" if self.folder else "") + (f":{self.tag}" if self.tag else "")

    @property
    def full_name(self) -> str:
        """The name with its revision, as a user writes it."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def __str__(self) -> str:
        return f"{self.name} (revision {self.revision})" if self.revision else self.name


def parse_repository(name: str, revision: str | None = None) -> Repository:
    """Read `owner/name`, to which `/folder`, `:tag` and `@branch` may be added, or the address of a page or file."""
    if (match := REPOSITORY_NAME.fullmatch(name)) is None:
        raise KodkodError(f"{name[:200]!r} is not a Hugging Face id, which looks like owner/name or owner/name@branch.")
    revisions = list(dict.fromkeys(filter(None, (unquote(match["tree"] or ""), match["branch"], revision))))
    if len(revisions) > 1:
        raise KodkodError(f"Two revisions are given, '{revisions[0]}' and '{revisions[1]}'. Remove one of them.")
    folder = unquote(match["folder"]).strip("/")
    if folder:
        inside(Path(match["id"]), folder, "folder")
    tag = match["tag"] or match["late_tag"] or NO_TAG
    return Repository(match["id"], revisions[0] if revisions else None, folder, tag="" if tag == NO_TAG else tag)
