"""Says what is wrong with a model's folder or GGUF file. Fast and free of torch, so it can run before the rest."""

import copy
import re
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

from kodkod.checkpoint.gguf.files import gguf_at, gguf_files
from kodkod.checkpoint.gguf.names import is_gguf
from kodkod.checkpoint.gguf.tokens import NOT_PIECES, read_tokens
from kodkod.checkpoint.headers import Entry, read_header
from kodkod.checkpoint.headers import is_weights as is_weights
from kodkod.checkpoint.quantization import check_quantization
from kodkod.errors import KodkodError
from kodkod.protocol.types import LoadOptions
from kodkod.system.files import is_present, read_json

UNFINISHED = ".conversion"  # the work files of `kodkod convert`, inside the folder that it is writing
NAMED_TEMPLATES = "additional_chat_templates"  # a folder in the model's

# Files that transformers converts to tokenizer.json: what to install, and what those files leave unsaid.
_CONVERTIBLE = {
    "tekken.json": (
        "transformers mistral-common",
        ', mistral_format=False, bos_token="<s>", eos_token="</s>", add_bos_token=True',
    ),
    "tokenizer.model": ("transformers sentencepiece protobuf", ""),
    "vocab.json": ("transformers", ""),
}
_SHARD = re.compile(r"(.+)-(\d+)-of-(\d+)\.safetensors")


def check_folder(folder: Path) -> None:
    """Raise a KodkodError unless the folder holds whole weights in a format that runs, a config and a tokenizer."""
    if gguf_at(folder):
        return
    read_headers(folder)
    read_config(folder)
    tokenizer = folder / "tokenizer.json"
    if not is_present(tokenizer):
        raise lacks_tokenizer(folder)
    if not isinstance(read_json(tokenizer).get("model"), dict):
        raise KodkodError(f"{tokenizer} does not describe a tokenizer. Download it again.")


def lacks_tokenizer(folder: Path) -> KodkodError:
    names = [name for name in _CONVERTIBLE if is_present(folder / name)]
    advice = conversion_advice(names, str(folder)) or "Copy it from the original model's repository."
    return KodkodError(f"{folder} has no tokenizer.json. {advice}")


def conversion_advice(names: Collection[str], folder: str) -> str | None:
    """How to make tokenizer.json from the files called `names`, if one of them holds a vocabulary."""
    for name, (packages, options) in _CONVERTIBLE.items():
        if name in names:
            code = f"import sys, transformers as t; f = sys.argv[1]; t.AutoTokenizer.from_pretrained(f{options})"
            return (
                f"Make it from {name}, in any Python environment: pip install {packages} && "
                f"python -c '{code}.save_pretrained(f)' {shlex.quote(folder)}"
            )
    return None


def read_headers(folder: Path) -> list[dict[str, Entry]]:
    """The header of every safetensors file. Indexes are ignored, since converters leave stale ones behind."""
    if model := gguf_at(folder):
        return [model.entries]
    names = _list_folder(folder)
    check_listing(str(folder), names)
    weights = [name for name in names if is_weights(name)]
    _check_shards(folder, weights)
    return [read_header(folder / name) for name in weights]


def weight_paths(folder: Path) -> list[Path]:
    """The files that hold a model's weights."""
    return gguf_files(folder)[0] or sorted(path for path in folder.iterdir() if is_weights(path.name))


def read_config(folder: Path) -> dict[str, Any]:
    if model := gguf_at(folder):
        return copy.deepcopy(model.config)
    path = folder / "config.json"
    if not is_present(path):
        raise KodkodError(f"{folder} has no config.json. Download the model's whole folder, not only its weights.")
    config = read_json(path)
    check_quantization(str(folder), config, folder)
    return config


def check_listing(where: str, names: Collection[str]) -> None:
    """Refuse a folder or a repository whose files, given by relative path, include no safetensors weights."""
    if any(is_weights(name) for name in names):
        return
    if others := sorted(filter(is_gguf, names)):
        raise KodkodError(f"{where} has {others[0]}, which only goes with a model. Download the model's own GGUF too.")
    if any(re.fullmatch(r"(pytorch_model|consolidated|model).*\.(bin|pth?)", name) for name in names):
        raise KodkodError(
            f"{where} has only pickled weights (such as pytorch_model.bin), which can run code and are never loaded. "
            "Download a safetensors version of the model."
        )
    if inner := sorted({name.split("/")[0] for name in names if "/" in name and name.endswith(".safetensors")}):
        raise KodkodError(f"{where} holds no weights itself. Choose one of the folders in it: {', '.join(inner[:10])}.")
    if not names:
        raise KodkodError(f"{where} is empty. Download a model into it, or give a Hugging Face id instead.")
    raise KodkodError(
        f"{where} holds no weights (*.safetensors). EXL2 and EXL3 repositories usually leave the main branch empty "
        "and keep each bitrate on a branch of its own, such as 4.0bpw: download one by giving it as the revision."
    )


def _list_folder(folder: Path) -> list[str]:
    """The visible names in the folder, and the weights one level down."""
    try:
        if folder.is_file():
            raise KodkodError(f"{folder} is a file. Give the folder that holds the model, such as {folder.parent}.")
        if not folder.exists():
            raise KodkodError(f"The model folder {folder} does not exist. Check the path, or give a Hugging Face id.")
        names = [path.name for path in folder.iterdir()]
        if UNFINISHED in names and "config.json" not in names:
            raise KodkodError(f"{folder} is an unfinished conversion. Run its 'kodkod convert' command to finish it.")
        names += [path.relative_to(folder).as_posix() for path in folder.glob("*/*.safetensors")]
    except OSError as error:
        raise KodkodError(f"{folder} cannot be read: {error.strerror}. Check the path and permissions.") from error
    return sorted(name for name in names if not name.startswith("."))


def _check_shards(folder: Path, weights: list[str]) -> None:
    for name in weights:
        if shard := _SHARD.fullmatch(name):
            stem, digits, total = shard[1], len(shard[2]), shard[3]
            # Most writers count from 1, a few from 0.
            first = 0 if f"{stem}-{0:0{digits}}-of-{total}.safetensors" in weights else 1
            for number in range(first, first + int(total)):
                if (wanted := f"{stem}-{number:0{digits}}-of-{total}.safetensors") not in weights:
                    raise KodkodError(f"{folder} lacks the shard {wanted}. Finish the download.")


def check_draft(options: LoadOptions) -> None:
    """Raise `KodkodError` unless `options.draft` can guess for the model.

    Added tokens may differ, as they do between a base model and its fine-tunes. That only costs some guesses.
    """
    if (draft := options.draft) is None or draft.folder is None:
        return
    check_folder(draft.folder)
    (ours, our_added), (theirs, their_added) = _pieces(options.folder), _pieces(draft.folder)
    ordinary = (ours.keys() | theirs.keys()) - our_added - their_added
    if differing := [token for token in ordinary if ours.get(token) != theirs.get(token)]:
        first = min(differing)
        own, other = (f"{pieces[first]!r:.40}" if first in pieces else "missing" for pieces in (ours, theirs))
        raise KodkodError(
            f"The draft model {draft.folder.name} has another vocabulary than {options.folder.name}: "
            f"{len(differing)} of {len(ordinary)} tokens differ. Token {first} is {other} in the draft, and {own} in "
            "the model. Choose a smaller model of the same family as the draft, or set draft_mode to ngram."
        )


def _pieces(folder: Path) -> tuple[dict[int, str], set[int]]:
    """A tokenizer's pieces by id, and the ids of its added tokens."""
    if model := gguf_at(folder):
        tokens = read_tokens(model.keys)
        return dict(enumerate(tokens.texts)), {token for token, kind in enumerate(tokens.kinds) if kind in NOT_PIECES}
    content = read_json(path := folder / "tokenizer.json")
    try:
        added = {entry["id"] for entry in content.get("added_tokens") or ()}
        if isinstance(vocabulary := content["model"]["vocab"], dict):
            return {int(token): piece for piece, token in vocabulary.items()}, added
        return {token: piece for token, (piece, _) in enumerate(vocabulary)}, added
    except (KeyError, TypeError, ValueError) as error:
        raise KodkodError(f"{path} has no vocabulary that can be read. Download it again.") from error
