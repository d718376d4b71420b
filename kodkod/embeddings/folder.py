"""Says what is wrong with an embedding model's folder, without importing the library that would load it."""

from pathlib import Path

from kodkod.checkpoint.folder import is_weights
from kodkod.checkpoint.headers import read_header
from kodkod.errors import KodkodError
from kodkod.system.files import is_present, parse_json, read_json, read_optional_json, read_start

_ANOTHER = "Choose another, such as sentence-transformers/all-MiniLM-L6-v2."


def is_embedding_model(folder: Path) -> bool:
    """Whether sentence-transformers saved the folder. The library would take any, and invent the weights that it
    cannot find in a quantized chat model."""
    return is_present(folder / "modules.json")


def is_reranker(folder: Path) -> bool:
    """Whether the folder holds a cross-encoder. Older ones are plain classifiers, with none of the library's files."""
    try:
        if is_embedding_model(folder):
            return read_optional_json(folder / "config_sentence_transformers.json").get("model_type") == "CrossEncoder"
        names = read_optional_json(folder / "config.json").get("architectures")
    except (KodkodError, OSError):
        return False  # loading it says what is wrong
    return isinstance(names, list) and any(str(name).endswith("ForSequenceClassification") for name in names)


def check_embedding_folder(folder: Path) -> None:
    """Raise a KodkodError unless the folder holds a dense embedding model or a reranker, without pickles or modules
    of its own."""
    try:
        if not folder.is_dir():
            raise KodkodError(f"The embedding model's folder {folder} does not exist. Check its name.")
        if not (reranks := is_reranker(folder)) and not is_embedding_model(folder):
            raise KodkodError(f"{folder} is not a sentence-transformers model: it has no modules.json. {_ANOTHER}")
        if not reranks and is_present(settings := folder / "config_sentence_transformers.json"):
            kind = read_json(settings).get("model_type", "SentenceTransformer")
            if kind != "SentenceTransformer":
                raise KodkodError(f"{folder} holds a {kind}, which does not give a vector for each text. {_ANOTHER}")
        if not sum(_check_module(part) for part in _module_folders(folder)):
            raise KodkodError(f"{folder} holds no weights (*.safetensors). Download the model's whole folder.")
    except OSError as error:
        raise KodkodError(f"{folder} cannot be read: {error.strerror}. Check the path and permissions.") from error


def types_with_own_code(folder: Path) -> list[str]:
    """The model_type of each module whose config.json names code under auto_map."""
    configs = (read_optional_json(part / "config.json") for part in sorted(_module_folders(folder)))
    return [str(config.get("model_type", "")) for config in configs if config.get("auto_map")]


def own_code_refusal(folder: Path, sign: str) -> KodkodError:
    return KodkodError(f"{folder} needs code of its own ({sign}), which is never run. {_ANOTHER}")


def pickle_refusal(folder: Path) -> KodkodError:
    return KodkodError(
        f"{folder} has only pickled weights (such as pytorch_model.bin), which can run code and are never loaded. "
        "Download a safetensors version of the model."
    )


def _module_folders(folder: Path) -> set[Path]:
    if not is_present(listing := folder / "modules.json"):
        return {folder}
    try:
        modules = [(str(module["type"]), folder / module["path"]) for module in parse_json(read_start(listing))]
    except (ValueError, TypeError, KeyError) as error:
        raise KodkodError(f"{listing} is not a list of modules. Download it again.") from error
    for kind, _ in modules:
        if not kind.startswith("sentence_transformers."):
            raise own_code_refusal(folder, kind)
    # A router keeps its modules one level down.
    return {part for _, path in modules for part in (path, *_routes(path))}


def _routes(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_dir()] if is_present(folder / "router_config.json") else []


def _check_module(folder: Path) -> int:
    """Check a module's weight files, and return their number."""
    weights = [path for path in folder.glob("*.safetensors") if is_weights(path.name)]
    if not weights and any(folder.glob("*model*.bin")):
        raise pickle_refusal(folder)
    for path in weights:
        read_header(path)
    return len(weights)
