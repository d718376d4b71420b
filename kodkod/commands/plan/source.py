"""A checkpoint to plan with: a folder's headers, a repository's, or those that a bitrate implies."""

from pathlib import Path

from kodkod.checkpoint.folder import is_weights
from kodkod.checkpoint.gguf.files import gguf_at
from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.synthetic.checkpoint import outline_at
from kodkod.errors import KodkodError
from kodkod.hub.repository import Repository
from kodkod.system.files import read_json
from kodkod.text.gguf.patterns import splitting_of

_GIVE_BITS = "To plan from config.json alone, add --bpw, such as --bpw 4.0."


def open_source(source: Path | Repository, bits: float | None) -> Checkpoint:
    if isinstance(source, Repository):
        from kodkod.hub.cache import fetch_config, fetch_headers

        if bits is not None:
            config = fetch_headers(source)[0] if source.names_gguf else read_json(fetch_config(source))
            return outline_at(source.full_name, config, bits)
        return Checkpoint.of_headers(Path(source.full_name), *fetch_headers(source))
    if gguf := gguf_at(source):
        splitting_of(gguf.keys)
        return Checkpoint(source) if bits is None else outline_at(str(source), gguf.config, bits)
    path = source if source.is_file() and source.suffix == ".json" else source / "config.json"
    if bits is not None:
        if not path.is_file():
            raise KodkodError(f"There is no {path}. Give a model's folder or its config.json, or a Hugging Face id.")
        return outline_at(str(source), read_json(path), bits)
    if path == source or (path.is_file() and not any(is_weights(entry.name) for entry in source.glob("*"))):
        raise KodkodError(f"{source} has no safetensors weights to take the sizes from. {_GIVE_BITS}")
    return Checkpoint(source)
