"""The api_tokens.yml file, which holds the API keys."""

import difflib
import logging
import os
import re
import secrets
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from kodkod.errors import KodkodError
from kodkod.settings import yamlfile
from kodkod.system.files import shut_out_others, write_whole

logger = logging.getLogger(__name__)

KEY_FILE = Path("api_tokens.yml")

_KINDS = ("apikey", "adminkey")
_PLACEHOLDER = re.compile(
    r"""
      true | false | yes | no | on | off | y | n | 0 | -1 | none | null | nil | nan | n/a | undefined | unset
    | disabled? | todo | tbd | fixme | placeholder | redacted
    | (sk-)? (x{3,} | [-_.*?~\N{HORIZONTAL ELLIPSIS}]+)
    | .* (\$\{.*\} | \{\{.*\}\}) .* | \$\(.*\) | `.*` | <.*> | \[.*\] | \{.*\} | %\w+% | __\w+__
    | \$env:\w+ | (?-i: \$[A-Z_][A-Z0-9_]*) | \$\w*(key|token|secret)\w* | (?-i: ([A-Z]+_)*(KEY|TOKEN))
    | (change|replace) [-_ ]? (me|this|it)
    | (sk-)? (your|insert|enter|paste|put) [-_ a-z]* (key|token|secret) ([-_ ]?(goes[-_ ]?)?here)?
    | [-_ a-z]* (key|token) [-_ ]? (goes[-_ ]?)? here
    """,
    re.VERBOSE | re.IGNORECASE,
)
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_LONGEST_KEY = 8192  # it must fit in a request's head


@dataclass(frozen=True)
class Keys:
    api: tuple[str, ...]
    admin: tuple[str, ...]


class KeyFile:
    """The keys in a file, which is created if it is absent. Raises `KodkodError` unless it is whole at the start."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.secrets: set[str] = set()  # every key that it has held, for the log to leave out
        if not os.path.lexists(path):
            _create(path)
        self._seen: tuple[bytes, int] | None = None
        self._fault: str | None = None
        self._load()

    def keys(self) -> Keys:
        """The keys in the file at this moment. A file that is missing or damaged has none."""
        try:
            self._load()
        except KodkodError as error:
            self._keys = Keys((), ())
            if self._fault != str(error):
                logger.error("No key works until the key file is mended. %s", error)
            self._fault = str(error)
        return self._keys

    def _load(self) -> None:
        """Parse the file if its contents have changed. Two edits can have the same size and time."""
        last, self._seen = self._seen, None
        self._seen = data, _ = _contents(self.path)
        if self._seen != last:
            shut_out_others(self.path)  # at each change, since an editor may replace the file
            self._keys = _parse(data, self.path)
            self.secrets |= {*self._keys.api, *self._keys.admin}
            if self._fault is not None:
                logger.info("%s is whole again, and its keys work.", self.path)
            self._fault = None


def _create(path: Path) -> None:
    text = f"api_key: '{secrets.token_hex(16)}'\nadmin_key: '{secrets.token_hex(16)}'\n"
    try:
        with suppress(FileExistsError):  # another server in this folder was quicker
            write_whole(path, text, mode=0o600, replace=False)
    except OSError as error:
        raise KodkodError(
            f"{path.absolute()} cannot be created: {error.strerror}. "
            "Start kodkod in a folder that you can write to, on a disk with free space."
        ) from error


def _contents(path: Path) -> tuple[bytes, int]:
    """The file's bytes and its mode."""
    try:
        if not stat.S_ISREG(mode := path.stat().st_mode):  # a pipe might never open
            raise KodkodError(f"{path.absolute()} is not an ordinary file. Put the key file itself there.")
        return path.read_bytes(), mode
    except FileNotFoundError as error:
        what = "is a link to a file that does not exist" if path.is_symlink() else "does not exist"
        raise KodkodError(f"{path.absolute()} {what}. Put it back, or start without it for new keys.") from error
    except OSError as error:
        raise KodkodError(f"{path.absolute()} cannot be read: {error.strerror}. Check its permissions.") from error


def _parse(data: bytes, path: Path) -> Keys:
    """The keys in a file's bytes. Errors give lines and quote nothing, since any word may be a key."""
    found: dict[str, list[str]] = {kind: [] for kind in _KINDS}
    for name, node in yamlfile.parse_entries(data, str(path)):
        kind = re.sub(r"[\W_]", "", name).lower().removesuffix("s")
        if kind in found:
            found[kind] += filter(None, map(_key, yamlfile.items(node)))
        elif "key" in kind or difflib.get_close_matches(kind, _KINDS, cutoff=0.6):
            raise KodkodError(f"{yamlfile.place(node)}: the name must be api_key or admin_key. Mend it, or remove it.")
        else:
            logger.warning("%s: this is not under api_key or admin_key, so it is no key.", yamlfile.place(node))
    keys = Keys(*(tuple(dict.fromkeys(found[kind])) for kind in _KINDS))
    if not keys.api + keys.admin:
        raise KodkodError(f"{path} has no api_key or admin_key. Add one, or delete the file and restart for new keys.")
    return keys


def _key(node: yaml.Node) -> str | None:
    """The key in a YAML node, or None for a placeholder, which anyone could guess."""
    text, place, quoted = yamlfile.scalar(node), yamlfile.place(node), getattr(node, "style", None) in ("'", '"')
    if len(text) > _LONGEST_KEY:
        raise KodkodError(f"{place}: a key may have at most {_LONGEST_KEY} characters. Use a shorter one.")
    if yamlfile.has_own_tag(node) or _PLACEHOLDER.fullmatch(text):
        logger.warning(
            "%s: this is a placeholder, so it is no key. Variables are not expanded. Write the key itself.", place
        )
        return None
    if re.search(r",\s|\n" if quoted else r"[,\s]", text):
        raise KodkodError(
            f"{place}: this looks like several keys. Write them as [one, another]. "
            "If it is one key, put it in single quotes, with no space after a comma."
        )
    if not text.isprintable() or text[0] in _CURLY_QUOTES or (not quoted and text[-1] in "'\"]"):
        raise KodkodError(
            f"{place}: this key has an invisible character, a curly quote, or a quote or bracket that was not opened. "
            "Type it again, in straight single quotes."
        )
    return text
