"""The original model that a conversion reads, a tensor at a time."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from kodkod.checkpoint.folder import check_folder, read_headers
from kodkod.checkpoint.gguf.files import gguf_at
from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.views import add_block_views, architecture_of
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.errors import KodkodError
from kodkod.kernels.ops.projection import rms_norm
from kodkod.models.gemma4 import Gemma4BlockSpec
from kodkod.models.latent import LatentAttentionSpec
from kodkod.models.mamba import MambaSpec
from kodkod.models.specs import (
    Absent,
    Architecture,
    BlockSpec,
    DeltaNetSpec,
    MatrixSpec,
    MlpSpec,
    MoeSpec,
    SelfAttentionSpec,
)
from kodkod.models.streams import SparseAttentionSpec, StreamBlockSpec
from kodkod.quantize.decoded import add_decoded_views
from kodkod.quantize.targets import MTP_BITS
from kodkod.system.progress import Progress, no_progress

logger = logging.getLogger(__name__)

Copies = Mapping[MatrixSpec, int]
"""The matrices that get a layout of their own, and how many are stored in each."""

CONVERTIBLE = {  # the blocks and layers that `forward/` can run
    Absent,
    BlockSpec,
    DeltaNetSpec,
    Gemma4BlockSpec,
    LatentAttentionSpec,
    MambaSpec,
    MlpSpec,
    MoeSpec,
    SelfAttentionSpec,
    SparseAttentionSpec,
    StreamBlockSpec,
}
_VISION = (
    "vision_tower.",
    "multi_modal_projector.",
    "visual.",
    "vision_adapter.",
    "vision_model.",
    "vision_projector.",
    "vision_embedder.",
    "vision_projection.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
)
_RESPELLED = ".mm_input_projection_weight", ".mm_input_projection.weight"  # by both of ExLlama's converters


def expert_sets(block: BlockSpec) -> list[tuple[MatrixSpec, ...]]:
    """The gates, the ups and the downs of a block's routed experts, if it has any."""
    return list(zip(*(expert.matrices for expert in block.mlp.experts or ()), strict=True))


def _ends(model: Architecture) -> tuple[MatrixSpec, MatrixSpec]:
    return model.head, MatrixSpec(model.embedding, model.head.in_features, model.head.out_features)


class SourceModel:
    def __init__(self, folder: Path) -> None:
        check_folder(folder)
        if gguf_at(folder):
            raise KodkodError(f"{folder} is a GGUF, which runs as it is. Convert the original safetensors model.")
        self.folder, self.checkpoint, files = folder, Checkpoint(folder), Checkpoint(folder)
        self.architecture = architecture_of(files)
        architecture_of(self.checkpoint)
        inputs = self.architecture.per_layer_inputs
        others = *_ends(self.architecture), *([inputs.projection] if inputs else [])
        decoded = add_decoded_views(self.checkpoint, files, others, self.architecture.blocks)
        halves = {type(half) for block in self.architecture.blocks for half in (block, block.attention, block.mlp)}
        if halves - CONVERTIBLE:
            family = self.architecture.family
            raise KodkodError(
                f"The layers of {family} cannot be converted yet. Download a quantized copy of the model."
            )
        model, mtp = StoredModel(files, self.architecture), self.architecture.mtp  # checks every header
        usable = mtp is not None and mtp.is_among(files) and model.with_mtp(required=False).mtp is not None
        self.mtp = mtp if usable else None
        if self.mtp is not None:
            add_block_views(self.checkpoint, self.mtp.block)
            decoded |= add_decoded_views(self.checkpoint, files, self.mtp.matrices, [self.mtp.block])
        self.mtp_settings = {"mtp_bits": MTP_BITS} if usable else {}
        """What the quantization config says of the MTP head."""
        self.matrices = [matrix for block in self.architecture.blocks for matrix in block.matrices]
        """The matrices that a bitrate counts, so not the head."""
        self.leaders = {matrix: matrix for matrix in self.matrices}
        """The matrix whose layout each takes. Expert kernels want one for all of a layer's gates, ups or downs."""
        for block in self.architecture.blocks:
            self.leaders |= {matrix: alike[0] for alike in expert_sets(block) for matrix in alike}
        self.copies: Copies = Counter(self.leaders.values())
        divided = [b.mlp for b in self.architecture.blocks if isinstance(b.mlp, MoeSpec) and b.mlp.up_divisor != 1]
        self.divisors = {expert.up: moe.up_divisor for moe in divided for expert in moe.experts}
        """The matrices that EXL3 stores divided, and by what."""
        stored = {name: entry for header in read_headers(folder) for name, entry in header.items()}
        vision = [name for name in sorted(stored) if name.removeprefix("model.").startswith(_VISION)]
        self.carried = {name.replace(*_RESPELLED): stored[name] for name in vision}
        self._tower_bytes = sum(entry.nbytes for entry in self.carried.values())
        ngrams = (block.ngrams for block in self.architecture.blocks if isinstance(block, StreamBlockSpec))
        stems = tuple(f"{each.table}." for each in ngrams if each)
        tables = [name for name in sorted(stored) if name.startswith(stems)]
        self._table_bytes = sum(stored[name].nbytes for name in tables)
        tables += [f"{inputs.table.name}.weight"] if inputs else []
        self.carried |= {name: stored[name] for name in tables}
        """What is copied as it is: looked-up tables, and the vision tower, since config.json still describes it."""
        self.first_modules = [
            self.architecture.embedding,
            *([inputs.projection.name, inputs.norm.name] if inputs else []),
        ]
        """The others before the first block, which stay unquantized."""
        matrices = *self.matrices, *(self.mtp.matrices if self.mtp else ())
        fused = tuple({m.fused.name for m in matrices if m.fused})
        unused = stored.keys() - {*vision, *tables, *self._names(), *self._mtp_names()}
        self.left_out = sorted(n for n in unused if not n.startswith(fused) and n.rpartition(".")[0] not in decoded)

    def weight(self, matrix: MatrixSpec) -> Tensor:
        """A matrix's weight [out_features, in_features], in the stored type."""
        return self.checkpoint.read(self._weight_name(matrix))[: matrix.out_features, : matrix.in_features]

    def bias(self, matrix: MatrixSpec) -> Tensor | None:
        name = f"{matrix.name}.bias"
        return self.checkpoint.read(name)[: matrix.out_features] if name in self.checkpoint else None

    def plain(self, module: str) -> Tensor:
        """The weight of the embedding or of a norm."""
        return self.checkpoint.read(f"{module}.weight")

    def embed(self, tokens: Tensor) -> Tensor:
        """The first block's input for int64 tokens [...], as float32 [..., width] on the CPU."""
        model = self.architecture
        rows = self.checkpoint.read_part(f"{model.embedding}.weight", tokens.flatten()).float() * model.embedding_scale
        if (norm := model.embedding_norm) is not None:
            rows = rms_norm(rows, torch.tensor(norm.factor), norm.eps)
        columns = [rows] * model.streams
        if carried := max(block.carried for block in model.blocks):
            columns += [tokens.reshape(-1, 1).float(), rows.new_zeros(len(rows), carried - 1)]
        return torch.cat(columns, 1).view(*tokens.shape, -1)

    def inspect(self, progress: Progress) -> str:
        """Refuses weights that cannot be stored, and returns a digest of the model without its MTP head."""
        _ = self.mtp_digest  # so that a damaged head is refused before the work, and not after it
        return self._digest(self._names(), progress)

    @cached_property
    def mtp_digest(self) -> str:
        return self._digest(self._mtp_names(), no_progress)

    def _digest(self, names: Iterable[str], progress: Progress) -> str:
        sizes = {name: self.checkpoint.info(name).nbytes for name in sorted(set(names))}
        digest = hashlib.sha256(json.dumps(self.checkpoint.config, sort_keys=True).encode())
        done, total = 0, sum(sizes.values())
        for name, size in sizes.items():
            tensor = self.checkpoint.read(name)
            if tensor.dtype == torch.float8_e4m3fn:
                raise KodkodError(f"'{name}' in {self.folder} is FP8, but no matrix. Convert a BF16 copy of the model.")
            if not all(abs(float(extreme)) <= torch.finfo(torch.float16).max for extreme in tensor.aminmax()):
                raise KodkodError(
                    f"'{name}' in {self.folder} holds NaN or values beyond FP16's range, which cannot be stored. "
                    "The weights are probably damaged: download them again."
                )
            digest.update(tensor.view(-1).view(torch.uint8).numpy().data)
            progress(done := done + size, total)
        return digest.hexdigest()

    def announce(self) -> None:
        """Says what becomes of the tensors that the text model does not use."""
        if size := self._table_bytes:
            logger.info(f"The table of n-grams ({size / 1e6:,.0f} MB) is copied unquantized. It is read from the disk.")
        if size := self._tower_bytes:
            logger.info(f"The vision tower ({size / 1e6:,.0f} MB) is copied unquantized. kodkod does not run it.")
        if self.left_out:
            more = f" and {len(self.left_out) - 1:,} more" if len(self.left_out) > 1 else ""
            logger.warning(f"The output leaves out tensors that kodkod does not use: {self.left_out[0]}{more}.")

    def _weight_name(self, matrix: MatrixSpec) -> str:
        name = f"{matrix.name}.weight"
        tied = matrix == self.architecture.head and name not in self.checkpoint
        return f"{self.architecture.embedding}.weight" if tied else name

    def _names(self) -> Iterator[str]:
        model = self.architecture
        norms = [model.norm, *(norm for block in model.blocks for norm in block.norms)]
        yield from (f"{module}.weight" for module in (model.embedding, *(norm.name for norm in norms)))
        yield from (*model.plain, *model.norm.plain, *(name for block in model.blocks for name in block.plain))
        yield from self._matrix_names((*self.matrices, model.head))

    def _mtp_names(self) -> Iterator[str]:
        if self.mtp is not None:
            yield from (f"{norm.name}.weight" for norm in self.mtp.norms)
            yield from (*self.mtp.block.plain, *self.mtp.norm.plain)
            yield from self._matrix_names(self.mtp.matrices)

    def _matrix_names(self, matrices: Iterable[MatrixSpec]) -> Iterator[str]:
        for matrix in matrices:
            yield self._weight_name(matrix)
            if f"{matrix.name}.bias" in self.checkpoint:
                yield f"{matrix.name}.bias"
