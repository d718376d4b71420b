"""An adapter as its header describes it: every tensor matched to a part of the model, but not yet read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from kodkod.checkpoint.headers import read_header
from kodkod.checkpoint.reader import ALL, Checkpoint, Index
from kodkod.engine.lora.config import MERGE_INSTEAD, read_lora_config
from kodkod.errors import KodkodError
from kodkod.models.specs import Architecture, MatrixSpec
from kodkod.protocol.types import Adapter
from kodkod.system.files import is_present

_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
# transformers holds a text model under one of several such prefixes, by its class and its release.
_WRAPPERS = re.compile(r"(?:(?:model|language_model|backbone)\.)*")
_DECODER = ("layers", "embed_tokens", "norm", "embeddings", "norm_f")
_VISION = ("vision_tower", "vision_model", "visual", "multi_modal_projector")
_LINEAR_PAIR = ("lora_A.weight", "lora_B.weight")
_EMBEDDING_PAIR = ("lora_embedding_A", "lora_embedding_B")
_BIAS = "lora_B.bias"
# A module of modules_to_save, and the copy that PEFT keeps of an embedding or head that has a LoRA.
_WHOLE = ("weight", "base_layer.weight")
_FLOATS = ("F16", "BF16", "F32", "F64")
_MAX_SCALING = 100

LARGEST = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Pair:
    """A module's low-rank tensors, by their names in the file."""

    down: str  # [rank, in_features]
    up: str  # [out_features, rank]
    bias: str | None  # [out_features]
    rank: int
    scale: float  # multiplies the whole update, and includes the adapter's `scaling`


def _renamed(name: str, architecture: Architecture) -> str | None:
    """An adapter's tensor under the checkpoint's prefix, or None if it is for the vision tower."""
    inner = _WRAPPERS.sub("", name, count=1)
    part = inner.partition(".")[0]
    if part in _DECODER:
        return f"{architecture.embedding.rpartition('.')[0]}.{inner}"
    if part == "lm_head":
        return architecture.head.name.removesuffix("lm_head") + inner
    return None if part in _VISION else name


class _AdapterFile(Checkpoint):
    """An adapter's weights file, whose tensors go by the model checkpoint's names."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self.folder, self.config = folder, {}
        if not is_present(folder / _WEIGHTS):
            if is_present(folder / "adapter_model.bin"):
                raise KodkodError(
                    f"{folder} has only pickled weights (adapter_model.bin), which can run code and are never loaded. "
                    "Download a safetensors version of the adapter."
                )
            raise KodkodError(f"{folder} has no {_WEIGHTS}. Download the adapter's whole folder.")
        header = read_header(folder / _WEIGHTS)
        if not header:
            raise KodkodError(f"{folder / _WEIGHTS} holds no tensors. Save the adapter again.")
        for name, entry in header.items():
            if entry.dtype not in _FLOATS:
                raise KodkodError(f"'{name}' in {folder} is {entry.dtype}. Use an adapter in FP16, BF16 or FP32.")
        self._entries = {}
        self.own_names: dict[str, str] = {}
        for stored, entry in header.items():
            own = stored.removeprefix(_PREFIX)
            if (renamed := _renamed(own, architecture)) in self._entries:
                raise KodkodError(f"{folder} holds '{own}' under two prefixes. Save the adapter again.")
            if renamed is not None:
                self._entries[renamed], self.own_names[renamed] = [entry], own
        self.skipped = len(header) - len(self._entries)
        if not self._entries:
            raise KodkodError(f"{folder} adapts only the vision tower, which kodkod does not run. Leave it out.")


class StoredAdapter:
    """A checked adapter. The constructor refuses a tensor with no place in the model or its vision tower."""

    def __init__(self, adapter: Adapter, architecture: Architecture) -> None:
        self.folder, self.scaling = adapter.folder, adapter.scaling
        if not abs(self.scaling) <= _MAX_SCALING:  # NaN fails too
            raise KodkodError(
                f"The scaling of {self.folder} is {self.scaling:g}, but it must be from -{_MAX_SCALING} to "
                f"{_MAX_SCALING}. At 1, the adapter has the strength that it was trained with."
            )
        try:
            if not self.folder.is_dir():
                raise KodkodError(f"The LoRA folder {self.folder} does not exist. Check its name, and lora_dir.")
            self._config = read_lora_config(self.folder)
            self._file = _AdapterFile(self.folder, architecture)
        except OSError as error:
            raise KodkodError(f"{self.folder} cannot be read: {error.strerror}. Check its permissions.") from error
        self.skipped = self._file.skipped  # the count of tensors for the vision tower
        self._unclaimed = set(self._file)
        self.pairs: dict[str, Pair] = {}
        self.wholes: dict[str, str] = {}  # by module, the tensor that replaces the model's own
        self._match(architecture)

    def read(self, name: str, rows: Index = ALL, columns: Index = ALL) -> Tensor:
        """Reads a tensor to the CPU in the file's dtype, and refuses values beyond FP16."""
        tensor = self._file.read_part(name, rows, columns)
        if not all(bound.abs() <= LARGEST for bound in tensor.aminmax()):  # NaN fails too
            raise KodkodError(
                f"'{name}' in {self.folder} is not finite in FP16, so its training probably diverged. "
                "Use an earlier checkpoint, or download it again."
            )
        return tensor

    def _match(self, architecture: Architecture) -> None:
        hidden, vocab, head = architecture.hidden_size, architecture.vocab_size, architecture.head
        adaptable_in = (block.attention if block.mlp.experts else block for block in architecture.blocks)
        matrices = [head, *(matrix for each in adaptable_in for matrix in each.matrices)]
        norms = [architecture.norm, *(n for b in architecture.blocks for n in (b.attention_norm, b.mlp_norm))]
        for matrix in matrices:
            self._claim_pair(matrix.name, _LINEAR_PAIR, matrix.in_features, matrix.out_features)
        self._claim_fused(matrices)
        if (pair := self.pairs.get(head.name)) and architecture.norm.factor != 1 and pair.bias:
            raise KodkodError(
                f"{self.folder} holds '{pair.bias}', but this model's head cannot take a bias. Train without lora_bias."
            )
        self._claim_pair(architecture.embedding, _EMBEDDING_PAIR, vocab, hidden)
        for module in (architecture.embedding, head.name):
            self._claim_whole(module, vocab, hidden)
        for norm in dict.fromkeys(norms):  # parallel halves may share one
            self._claim_whole(norm.name, hidden)
        if not self._unclaimed:
            return
        name = min(self._unclaimed)
        known = [matrix.name for matrix in matrices] + [architecture.embedding]
        for block in architecture.blocks:
            known += [norm.name for norm in block.norms] + [name.removesuffix(".weight") for name in block.plain]
            known += [each.name for matrix in block.matrices for each in (matrix, matrix.fused) if each]
        module, paired = name.partition(".lora_")[0].removesuffix(".base_layer"), ".lora_" in name
        adaptable = {matrix.name for matrix in matrices} | {architecture.embedding}
        if paired and module not in adaptable and any(f"{each}.".startswith(f"{module}.") for each in known):
            raise KodkodError(
                f"{self.folder} holds '{name}', but kodkod cannot adapt experts, routers, kv_b_proj or the "
                f"small tensors of a recurrent layer. {MERGE_INSTEAD}"
            )
        if name.startswith(tuple(f"{module}." for module in known)):
            raise KodkodError(
                f"{self.folder} holds '{name}', which kodkod cannot apply. Beside LoRA pairs, an adapter may replace "
                f"only the embedding, the head and the layers' norms. {MERGE_INSTEAD}"
            )
        raise self._foreign(f"this model has no place for its '{name}'")

    def _claim_pair(self, module: str, suffixes: tuple[str, str], inputs: int, outputs: int) -> None:
        down, up = (f"{module}.{suffix}" for suffix in suffixes)
        if down not in self._file and up not in self._file:
            return
        if lost := [name for name in (down, up) if name not in self._file]:
            raise KodkodError(f"{self.folder} lacks '{lost[0]}', which is half of a pair. Download it again.")
        own = self._file.own_names[down].removesuffix(f".{suffixes[0]}")  # the config's patterns are for this name
        shape, rank = self._file.info(down).shape, self._config.rank.of(own)
        if shape[:1] != (rank,) or rank < 1:
            raise KodkodError(
                f"'{down}' in {self.folder} has shape {list(shape)}, but adapter_config.json gives it rank {rank:g}. "
                "Download both files again, from one revision."
            )
        self._claim(down, shape[0], inputs)
        self._claim(up, outputs, shape[0])
        bias = f"{module}.{_BIAS}" if suffixes == _LINEAR_PAIR and f"{module}.{_BIAS}" in self._file else None
        if bias:
            self._claim(bias, outputs)
        self.pairs[module] = Pair(down, up, bias, shape[0], self._config.scale(own) * self.scaling)

    def _claim_fused(self, matrices: Sequence[MatrixSpec]) -> None:
        """Gives each part of a fused matrix the pair's down-projection, and its own rows of the up-projection."""
        parts = [(matrix, matrix.fused) for matrix in matrices if matrix.fused]
        shapes = {fused.name: (matrix.in_features, fused.first + matrix.out_features) for matrix, fused in parts}
        for module, shape in shapes.items():
            self._claim_pair(module, _LINEAR_PAIR, *shape)
        wholes = {module: self.pairs.pop(module) for module in shapes if module in self.pairs}
        for matrix, fused in parts:
            if (pair := wholes.get(fused.name)) is None:
                continue
            if matrix.name in self.pairs:
                raise KodkodError(f"{self.folder} adapts both {fused.name} and {matrix.name}. Save the adapter again.")
            up, bias = f"{matrix.name}.{_LINEAR_PAIR[1]}", pair.bias and f"{matrix.name}.{_BIAS}"
            for view, whole in ((up, pair.up), (bias, pair.bias)):
                if view and whole:
                    self._file.add_rows(view, whole, range(fused.first, fused.first + matrix.out_features))
            self.pairs[matrix.name] = replace(pair, up=up, bias=bias)

    def _claim_whole(self, module: str, *shape: int) -> None:
        if name := next((f"{module}.{suffix}" for suffix in _WHOLE if f"{module}.{suffix}" in self._file), None):
            self._claim(name, *shape)
            self.wholes[module] = name

    def _claim(self, name: str, *shape: int) -> None:
        if (found := self._file.info(name).shape) != shape:
            raise self._foreign(f"its '{name}' has shape {list(found)}, where this one needs {list(shape)}")
        self._unclaimed.remove(name)

    def _foreign(self, evidence: str) -> KodkodError:
        base = self._config.trained_on
        return KodkodError(
            f"The adapter {self.folder} is for another model: {evidence}. "
            f"Use it with the model that it was trained on{f' ({base})' if base else ''}."
        )
