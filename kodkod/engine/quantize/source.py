"""The unquantized model that a conversion reads, a tensor at a time."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.folder import check_folder
from kodkod.engine.layers.specs import Matrix
from kodkod.engine.models.families import read_architecture
from kodkod.engine.models.stored import StoredModel
from kodkod.errors import KodkodError
from kodkod.progress import Progress


class Source:
    def __init__(self, folder: Path) -> None:
        check_folder(folder)
        self.folder, self.checkpoint = folder, Checkpoint(folder)
        if any(name.endswith((".q_weight", ".trellis", ".qweight")) for name in self.checkpoint):
            raise KodkodError(
                f"{folder} is already quantized, and rounding it again would add to its error. "
                "Convert the original FP16 or BF16 model."
            )
        self.architecture = read_architecture(self.checkpoint.config, str(folder))
        StoredModel(self.checkpoint, self.architecture)  # checks every tensor's header
        self.matrices = [matrix for block in self.architecture.blocks for matrix in block.matrices]
        """Those that a bitrate counts, so not the head."""

    def weight(self, matrix: Matrix) -> Tensor:
        """[out_features, in_features], in the stored type."""
        return self.checkpoint.read(self._weight_name(matrix))[: matrix.out_features, : matrix.in_features]

    def bias(self, matrix: Matrix) -> Tensor | None:
        name = f"{matrix.name}.bias"
        return self.checkpoint.read(name)[: matrix.out_features] if name in self.checkpoint else None

    def plain(self, module: str) -> Tensor:
        """The weight of the embedding or of a norm."""
        return self.checkpoint.read(f"{module}.weight")

    def embed(self, tokens: Tensor) -> Tensor:
        """int64 [...] -> float32 [..., hidden], on the CPU."""
        rows = self.checkpoint.read_part(f"{self.architecture.embedding}.weight", tokens.flatten())
        return rows.float().view(*tokens.shape, -1)

    def inspect(self, progress: Progress) -> str:
        """Refuses weights that cannot be stored, and returns a digest of the model."""
        sizes = {name: self.checkpoint.info(name).nbytes for name in sorted(set(self._names()))}
        digest = hashlib.sha256(json.dumps(self.checkpoint.config, sort_keys=True).encode())
        done, total = 0, sum(sizes.values())
        for name, size in sizes.items():
            tensor = self.checkpoint.read(name)
            if not all(abs(float(extreme)) <= torch.finfo(torch.float16).max for extreme in tensor.aminmax()):
                raise KodkodError(
                    f"'{name}' in {self.folder} holds NaN or values beyond FP16's range, which cannot be stored. "
                    "The weights are probably damaged: download them again."
                )
            digest.update(tensor.view(-1).view(torch.uint8).numpy().data)
            progress(done := done + size, total)
        return digest.hexdigest()

    def _weight_name(self, matrix: Matrix) -> str:
        name = f"{matrix.name}.weight"
        tied = matrix == self.architecture.head and name not in self.checkpoint
        return f"{self.architecture.embedding}.weight" if tied else name

    def _names(self) -> Iterator[str]:
        model = self.architecture
        norms = [model.norm, *(norm for block in model.blocks for norm in block.norms)]
        yield from (f"{module}.weight" for module in (model.embedding, *(norm.name for norm in norms)))
        for matrix in (*self.matrices, model.head):
            yield self._weight_name(matrix)
            if f"{matrix.name}.bias" in self.checkpoint:
                yield f"{matrix.name}.bias"
