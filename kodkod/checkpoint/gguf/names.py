"""What the names of GGUF files say: which make one model, at which bitrate, and which only go with a model."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from kodkod.errors import KodkodError

MAGIC = b"GGUF"  # a file's first bytes, which tell a GGUF that has another name
MTP_FOLDER = "MTP"
NO_TAG = "latest"  # what Ollama calls the default

# The first is the default of Ollama and llama.cpp.
_USUAL = ("Q4_K_M", "Q4_K", "Q4_K_XL", "Q4_K_S", "IQ4_XS", "Q4_0", "MXFP4", "MXFP4_MOE", "Q5_K_M", "Q6_K", "Q8_0")
_PART = re.compile(r"(.+)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
_BITRATE = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:(?:I|T)?Q[0-9](?:_(?:[0-9]|K|P|NL|X{0,2}[SML]))+|B?F16|F32|FP16|FP32|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)
_DRAFTERS = "(mtp|dflash|dspark|eagle3|lilicorr)"  # which start a file's name, or have a folder
_NO_MODEL = re.compile(
    rf"(^|[-_./])mmproj[^/]*$|(^|/){_DRAFTERS}(-[^/]*$|/)|f(p?16|32)[-_.]imatrix\.gguf$", re.IGNORECASE
)
_REFUSED = re.compile(r"(UD-)?(TQ.*|Q[12]_0|Q4_0_.*)")


def is_gguf(path: str) -> bool:
    return path.lower().endswith(".gguf") and not any(part.startswith(".") for part in path.split("/"))


def first_part(path: str) -> str:
    part = _PART.fullmatch(path)
    return f"{part[1]}-00001-of-{part[3]}{part[4]}" if part else path


def parts_of(path: str) -> list[str]:
    """All the files of the model that `path` is one of."""
    if not (part := _PART.fullmatch(path)):
        return [path]
    return [f"{part[1]}-{number:05}-of-{part[3]}{part[4]}" for number in range(1, max(int(part[3]), 1) + 1)]


def models_among(paths: Iterable[str]) -> list[str]:
    """The first file of each model. Vision towers, drafters and importance matrices are not models, and one that is
    there both whole and in parts counts once."""
    found = {first_part(path) for path in paths if is_gguf(path) and _is_model(path)}
    doubles = {path for path in found if (part := _PART.fullmatch(path)) and part[1] + part[4] in found}
    return sorted(found - doubles, key=str.casefold)


def bitrate_of(path: str) -> str:
    """The label in a file's name, or else in its folder's, such as UD-Q4_K_XL. It is empty if there is none."""
    labels = _BITRATE.findall(path)
    return labels[-1].upper() if labels else ""


def bitrate_runs(path: str) -> bool:
    """Whether the name gives a bitrate, and not one whose blocks are refused."""
    return bool(label := bitrate_of(path)) and not _REFUSED.fullmatch(label)


def is_folder_of_bitrate(folder: str, file: str) -> bool:
    """Whether a file's folder only sets its bitrate apart: it is named for that, or like the parts that it holds."""
    part = _PART.fullmatch(file)
    return bool(_BITRATE.fullmatch(folder) or (part and part[1] == folder and bitrate_of(folder)))


def stem_of(path: str) -> str:
    """A file's name without its part and its suffix."""
    name = PurePosixPath(path).name
    part = _PART.fullmatch(name)
    return part[1] if part else name[: -len(".gguf")] if is_gguf(name) else name


def choices_among(models: Collection[str]) -> list[str]:
    """What a user would write to choose each model: its bitrate, or its path if that does not tell it apart."""
    labels = [bitrate_of(path) if are_one_model(models) else "" for path in models]
    return [label if label and labels.count(label) == 1 else path for label, path in zip(labels, models, strict=True)]


def choose(where: str, models: Collection[str], wanted: str = "") -> str:
    """The model with the bitrate or the name `wanted`. Without one, the only model, or its most usual bitrate."""
    if wanted:
        found = _matching(models, wanted)
    elif len(models) > 1 and are_one_model(models):
        found = next(filter(None, (_matching(models, label) for label in _USUAL)), list(models))
    else:
        found = list(models)
    if len(found) == 1:
        return found[0]
    fault = f"holds {len(found)} GGUF models" if found else f"has no GGUF '{wanted:.80}'"
    choices = choices_among(found or models)
    raise KodkodError(f"{where} {fault}. Choose one, as in {where}:{choices[0]}. It has: {', '.join(choices[:40])}.")


def are_one_model(models: Iterable[str]) -> bool:
    """Whether the files' names differ only in their bitrates."""
    return len(set(map(_model_name, models))) <= 1


def mtp_for(model: str, paths: Collection[str]) -> str | None:
    """The `mtp-*.gguf` that goes with a model: one of its name, or any if there is no other model."""
    heads = sorted(path for path in paths if is_gguf(path) and PurePosixPath(path).name.lower().startswith("mtp-"))
    if not are_one_model(models_among(paths)):
        heads = [path for path in heads if _model_name(path) == f"mtp{_model_name(model)}"]
    liked = bitrate_of(model), "Q8_0"
    return min(heads, key=lambda path: [bitrate_of(path) != label for label in liked], default=None)


def _is_model(path: str) -> bool:
    """A model's name may mention the importance matrix that it was made with, but then also its bitrate."""
    name = PurePosixPath(path).name
    return not _NO_MODEL.search(path) and ("imatrix" not in name.lower() or bool(bitrate_of(name)))


def _model_name(path: str) -> str:
    """What the names of a model's bitrates have in common."""
    return re.sub(r"[-_.]", "", _BITRATE.sub("", stem_of(path))).casefold()


def _matching(models: Collection[str], wanted: str) -> list[str]:
    """The models that have this name, or else this bitrate, or else Unsloth's variant of it, or else this ending."""
    asked = wanted.upper()
    named = [path for path in models if asked in map(str.upper, (path, PurePosixPath(path).name, stem_of(path)))]
    plain, varied = ([path for path in models if bitrate_of(path) == label] for label in (asked, f"UD-{asked}"))
    ending = [path for path in models if stem_of(path).upper().endswith((f"-{asked}", f".{asked}"))]
    return named or plain or varied or ending
