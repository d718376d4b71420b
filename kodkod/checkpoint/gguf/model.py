"""A model in one or several GGUF files, as a config and tensors under transformers' names."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from kodkod.checkpoint.gguf.entries import entries_of
from kodkod.checkpoint.gguf.families.registry import FAMILIES
from kodkod.checkpoint.gguf.header import Header, StoredTensor, Value, damaged
from kodkod.checkpoint.gguf.keys import Keys, ModelKeys
from kodkod.checkpoint.gguf.names import bitrate_of
from kodkod.checkpoint.headers import Entry
from kodkod.errors import KodkodError
from kodkod.system.nearest import nearest_families

logger = logging.getLogger(__name__)

_NOT_MODELS = {"adapter": "a LoRA adapter", "mmproj": "a vision tower", "imatrix": "an importance matrix"}
_SAMPLERS = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}


@dataclass(frozen=True)
class GgufModel:
    path: Path  # of the first file
    values: Mapping[str, Value]
    config: dict[str, Any]
    entries: dict[str, Entry]

    @property
    def keys(self) -> Keys:
        return Keys(self.path, self.values, "")

    @property
    def samplers(self) -> dict[str, Any]:
        """The values that the converter took from generation_config.json, under their names there."""
        keys = self.keys.under("general.sampling.")
        found = {name: keys.number(key) for key, name in _SAMPLERS.items() if keys.has(key)}
        return found | ({"top_k": keys.count("top_k", minimum=-1)} if keys.has("top_k") else {})


def assemble(parts: Sequence[Header], mtp: Header | None = None, *, readable: bool = True) -> GgufModel:
    """The model in these files. `mtp` may hold its MTP head. Unless they are `readable`, only the headers are used."""
    whole = Header(parts[0].path, parts[0].values, _joined(parts))
    _check_kind(whole)
    if mtp is None or whole.values.get(f"{whole.values.get('general.architecture')}.nextn_predict_layers"):
        return _translated(whole, readable)
    try:
        return _translated(_with_mtp(whole, mtp), readable)
    except KodkodError as error:
        model = _translated(whole, readable)
        logger.warning("%s is not used as the MTP head of %s. %s", mtp.path.name, whole.path.name, error)
        return model


def _translated(whole: Header, readable: bool) -> GgufModel:
    keys = ModelKeys(whole.path, whole.values, whole.tensors, readable=readable)
    if keys.architecture not in FAMILIES:
        raise KodkodError(
            f"{whole.path} has the architecture '{keys.architecture:.80}', which kodkod does not read from GGUF. "
            f"{nearest_families(keys.architecture, FAMILIES)}"
        )
    if keys.has("pooling_type") and keys.count("pooling_type", minimum=-1) > 0:
        raise KodkodError(f"{whole.path} is an embedding model or a reranker. For those, use the safetensors version.")
    Keys(whole.path, whole.values, "prism.").refuse_unread()  # weights that need rotated activations
    if not any(name.startswith("blk.0.") for name in whole.tensors):
        what = "an MTP head" if any(".nextn." in name for name in whole.tensors) else "a part of a model"
        raise KodkodError(f"{whole.path} holds only {what}. Name the model's own file, and keep this one beside it.")
    layout = FAMILIES[keys.architecture](keys)
    keys.refuse_unread()
    quantization = {"quant_method": "gguf", "file_type": _file_type(whole)}
    config = layout.config | {"quantization_config": quantization}
    return GgufModel(whole.path, whole.values, config, entries_of(keys, layout))


def _joined(parts: Sequence[Header]) -> dict[str, StoredTensor]:
    """The tensors of all parts, which must be those of one split."""
    tensors: dict[str, StoredTensor] = {}
    for number, part in enumerate(parts):
        split = Keys(part.path, part.values, "split.")
        place = split.count("no", 0, minimum=0) + 1, split.count("count", 1, minimum=0) or 1
        if place != (number + 1, len(parts)):
            raise KodkodError(
                f"{part.path} is part {place[0]} of {place[1]}, which its name does not say. Put all the parts in one "
                f"folder under their own names, which end like -{place[0]:05}-of-{place[1]:05}.gguf."
            )
        if shared := tensors.keys() & part.tensors.keys():
            raise damaged(part.path, f"it has the tensor '{min(shared)}', as an earlier part does")
        tensors |= part.tensors
    first = parts[0]
    if (promised := Keys(first.path, first.values, "split.").count("tensors.count", 0, 0)) not in (0, len(tensors)):
        raise KodkodError(
            f"The parts of {first.path} hold {len(tensors)} tensors, and not its {promised}. They may be of different "
            "uploads: download them all again."
        )
    return tensors


def _check_kind(whole: Header) -> None:
    general = Keys(whole.path, whole.values, "general.")
    kind = "mmproj" if general.text("architecture", "") == "clip" else general.text("type", "model")
    if kind in _NOT_MODELS:
        raise KodkodError(f"{whole.path} is {_NOT_MODELS[kind]}, and not a language model. Name the model's own file.")


def _with_mtp(whole: Header, mtp: Header) -> Header:
    """The model as if it had been converted with the head that `mtp` holds."""
    own, head = (ModelKeys(each.path, each.values, each.tensors, readable=False) for each in (whole, mtp))
    sizes = [(keys.architecture, keys.layers, keys.count("embedding_length")) for keys in (own, head)]
    if sizes[0] != sizes[1]:
        raise KodkodError("It was made for another model, or is a model of its own.")
    blocks = tuple(f"blk.{layer}." for layer in range(own.layers, head.count("block_count")))
    counts = {f"{own.architecture}.{key}": head.count(key) for key in ("block_count", "nextn_predict_layers")}
    tensors = {name: tensor for name, tensor in mtp.tensors.items() if name.startswith(blocks)}
    lists = {  # by block, and so longer with the head
        key: np.append(before, longer[len(before) :])
        for key, longer in mtp.values.items()
        if isinstance(longer, np.ndarray) and isinstance(before := whole.values.get(key), np.ndarray)
        if (len(before), len(longer)) == (own.layers, head.count("block_count"))
    }
    return replace(whole, values={**whole.values, **counts, **lists}, tensors={**whole.tensors, **tensors})


def _file_type(whole: Header) -> str:
    """The bitrate's name, as the quantizer recorded it."""
    import gguf

    names = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
    number = whole.values.get("general.file_type")
    return (names.get(number) if isinstance(number, int) else None) or bitrate_of(whole.path.name) or "unknown"
