"""What the names of GGUF files say: which make one model, at which bitrate, and which only go with a model."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from kodkod.errors import KodkodError

USUAL_BITRATE = "Q4_K_M"  # the default of Ollama and llama.cpp
MTP_FOLDER = "MTP"

_PART = re.compile(r"(.+)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
_BITRATE = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:(?:I|T)?Q[0-9](?:_(?:[0-9]|K|P|NL|X{0,2}[SML]))+|B?F16|F32|FP16|FP32|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)
_NO_MODEL = re.compile(r"(^|[-_.])mmproj|(^|[-_.])imatrix(_\w+)?\.gguf$|^mtp-", re.IGNORECASE)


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
    """The first file of each model. Vision towers, MTP heads and importance matrices are not models."""
    found = (path for path in paths if is_gguf(path) and not _NO_MODEL.search(PurePosixPath(path).name))
    return sorted({first_part(path) for path in found}, key=str.casefold)


def bitrate_of(path: str) -> str:
    """The label in a file's name, or else in its folder's, such as UD-Q4_K_XL. It is empty if there is none."""
    labels = _BITRATE.findall(path)
    return labels[-1].upper() if labels else ""


def stem_of(path: str) -> str:
    """A file's name without its part and its suffix."""
    name = PurePosixPath(path).name
    part = _PART.fullmatch(name)
    return part[1] if part else name[: -len(".gguf")] if is_gguf(name) else name


def choices_among(models: Collection[str]) -> list[str]:
    """What a user would write to choose each model: its bitrate, or its path if that does not tell it apart."""
    labels = [bitrate_of(path) for path in models]
    return [label if label and labels.count(label) == 1 else path for label, path in zip(labels, models, strict=True)]


def choose(where: str, models: Collection[str], wanted: str = "") -> str:
    """The model with the bitrate or the name `wanted`. Without one, the only model, or its usual bitrate."""
    if not wanted and len(models) == 1:
        return next(iter(models))
    asked = (wanted or USUAL_BITRATE).upper()
    tests = (
        lambda path: asked in (path.upper(), PurePosixPath(path).name.upper(), stem_of(path).upper()),
        lambda path: bitrate_of(path) == asked,
        lambda path: bitrate_of(path) == f"UD-{asked}",
    )
    found = next(filter(None, (list(filter(test, models)) for test in tests)), [])
    if len(found) == 1 and (wanted or len(set(map(_model_name, models))) == 1):
        return found[0]
    fault = f"has no GGUF '{wanted:.80}'" if wanted and not found else f"holds {len(found if wanted else models)} GGUFs"
    choices = choices_among(found if wanted and found else models)
    raise KodkodError(f"{where} {fault}. Choose one, as in {where}:{choices[0]}. There are: {', '.join(choices[:40])}.")


def mtp_for(model: str, paths: Collection[str]) -> str | None:
    """The `mtp-*.gguf` that goes with a model: one of its name, or any if there is no other model."""
    heads = sorted(path for path in paths if is_gguf(path) and PurePosixPath(path).name.lower().startswith("mtp-"))
    if len(set(map(_model_name, models_among(paths)))) > 1:
        heads = [path for path in heads if _model_name(path) == f"mtp{_model_name(model)}"]
    liked = bitrate_of(model), "Q8_0"
    return min(heads, key=lambda path: [bitrate_of(path) != label for label in liked], default=None)


def _model_name(path: str) -> str:
    """What the names of a model's bitrates have in common."""
    return re.sub(r"[-_.]", "", _BITRATE.sub("", stem_of(path))).casefold()
