"""What a weight format must say about itself, and a matrix in a checkpoint that is checked but not yet read."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Literal

import torch
from torch import Tensor

from kodkod.checkpoint.quantization import WHAT_RUNS
from kodkod.checkpoint.reader import ALL, Checkpoint, Index
from kodkod.engine.formats.cut import Cut, Scattered, index_of, listed
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.weights import Weights
from kodkod.system.units import round_up

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INPUT_SCALES = "pre_quant_scale"

Along = Literal["rows", "columns", "tiles", "shared"]
"""How a tensor of fused matrices holds each one: in some of its rows or columns, which may pack several outputs; in
rows that each serve a block of outputs; or not at all, being the same for all."""


@dataclass(frozen=True)
class LayerTensors:
    """The tensors under one name, and the widths that config.json gives them."""

    checkpoint: Checkpoint
    name: str
    in_features: int
    out_features: int
    cut: Cut | None = None  # None is the whole matrix
    bias_factor: float = 1.0

    @cached_property
    def part(self) -> Cut:
        return self.cut or Cut(range(self.in_features), range(self.out_features))

    @property
    def cuts_inputs(self) -> bool:
        return self.part.inputs != range(self.in_features)

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.checkpoint

    def shape(self, suffix: str) -> tuple[int, ...]:
        return self.checkpoint.info(f"{self.name}.{suffix}").shape

    def dtype(self, suffix: str) -> torch.dtype:
        return self.checkpoint.info(f"{self.name}.{suffix}").dtype

    def read(self, suffix: str, device: torch.device | str = "cpu") -> Tensor:
        return self.checkpoint.read(f"{self.name}.{suffix}", device)

    def read_part(self, suffix: str, rows: Index, columns: Index = ALL, device: torch.device | str = "cpu") -> Tensor:
        return self.checkpoint.read_part(f"{self.name}.{suffix}", rows, columns, device)

    def stored_bytes(self, suffixes: Iterable[str]) -> int:
        return sum(self.checkpoint.info(f"{self.name}.{suffix}").nbytes for suffix in filter(self.has, suffixes))

    def require_plain_inputs(self) -> None:
        if self.has(INPUT_SCALES):
            raise self.refused(f"scales its inputs ({INPUT_SCALES})")

    def require(self, suffix: str, dtypes: tuple[torch.dtype, ...], *shape: int | None) -> int:
        """Checks a tensor's header, where None stands for any size. Returns its size in bytes."""
        info = self.checkpoint.info(f"{self.name}.{suffix}")
        if info.dtype not in dtypes:
            raise self.damaged(f"its {suffix} holds {info.dtype} where {dtypes[0]} is expected")
        if len(shape) != len(info.shape) or any(w not in (None, s) for w, s in zip(shape, info.shape, strict=True)):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.damaged(f"its {suffix} has shape {list(info.shape)} where [{wanted}] is expected")
        return info.nbytes

    def require_bias(self, columns: int) -> int:
        """Checks the bias, if there is one. It may be padded like the matrix. Returns the values that are kept."""
        if not self.has("bias"):
            return 0
        self.require("bias", FLOATS, columns if self.shape("bias") == (columns,) else self.out_features)
        return len(self.part.outputs) if self.part.biased else 0

    def read_bias(
        self, device: torch.device, dtype: torch.dtype = torch.float16, outputs: Index | None = None
    ) -> Tensor | None:
        if not (self.has("bias") and self.part.biased):
            return None
        bias = self.read_part("bias", index_of(self.part.outputs) if outputs is None else outputs)
        return (bias.float() * self.bias_factor).to(device, dtype)

    def refused(self, what: str) -> KodkodError:
        return KodkodError(f"{self.name} in {self.checkpoint.folder} {what}. kodkod does not run that. {WHAT_RUNS}")

    def damaged(self, fault: str) -> KodkodError:
        return KodkodError(
            f"{self.name} in {self.checkpoint.folder} cannot be loaded: {fault}. The weights are damaged or do not "
            "belong to this config.json: download the whole model again, from one revision, into an empty folder."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightFormat:
    """One way of storing a matrix. Its functions work on the part of the matrix that `LayerTensors.cut` keeps."""

    name: str
    tensors: tuple[str, ...]  # the suffixes, without the bias. Every matrix has the first
    matches: Callable[[LayerTensors], bool] = lambda layer: True  # tells apart formats that share that first suffix
    check: Callable[[LayerTensors], int]  # checks the headers, and returns the bytes of what `read` gives
    read: Callable[[LayerTensors, torch.device], Weights] | None  # None if it is not quantized
    by_rows: bool = False  # it reads a few outputs cheaply, as `BlockWeights`, so an embedding can stay in it
    convertible: bool = False  # models are published only so, and `kodkod convert` takes it for the original

    # For planning memory and compiling kernels.
    read_scratch: Callable[[LayerTensors], int] = lambda layer: 0  # bytes that `read` holds beside its result
    group_table: str | None = None  # the suffix of a tensor with a row for each group of inputs
    codebook: Callable[[LayerTensors], str] = lambda layer: ""  # a layer's experts must agree on it
    rate: Callable[[LayerTensors], float] = lambda layer: 0  # bits per weight, if each rate has its own kernel

    # For checkpoints that fuse several matrices along their outputs.
    fused: Mapping[str, Along] = field(default_factory=dict)  # by suffix

    # For tensor parallelism.
    input_unit: int = 8  # inputs can be cut only at multiples of this
    block: int = 1  # inputs and outputs are padded to, and read in, blocks of this size
    join_runs: "Callable[[StoredLinear, Cut, Sequence[range]], tuple[StoredLinear, list[range]]] | None" = None
    permuted: Callable[[LayerTensors], bool] = lambda layer: False  # a run of inputs is then no run of stored rows
    deal: Callable[[LayerTensors, Sequence[int], int], Tensor] | None = None  # a rank's inputs, if permuted

    @property
    def quantized(self) -> bool:
        return self.read is not None


@dataclass(frozen=True)
class StoredLinear:
    format: WeightFormat
    layer: LayerTensors
    packed_bytes: int

    @cached_property
    def margins(self) -> tuple[int, int]:
        """How many inputs and outputs precede the cut in its first block, if it starts inside one."""
        sides = self.layer.part.inputs, self.layer.part.outputs
        inputs, outputs = (side.start % self.format.block if isinstance(side, range) else 0 for side in sides)
        return inputs, outputs

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The inputs and outputs that are loaded, with the margins."""
        return self.margins[0] + len(self.layer.part.inputs), self.margins[1] + len(self.layer.part.outputs)

    @property
    def stored_bytes(self) -> int:
        """The size of the whole matrix in the files, without its bias."""
        return self.layer.stored_bytes(self.format.tensors)

    @property
    def stored_weights(self) -> int:
        """The weight count that a bitrate divides by, with padding: EXL3's converter counts it, unquantized too."""
        layer, block = self.layer, self.format.block
        if not self.format.quantized:
            return math.prod(layer.shape("weight"))
        return round_up(layer.in_features, block) * round_up(layer.out_features, block)

    def nbytes(self, costs: Costs) -> int:
        """The memory that the matrix takes once loaded."""
        (inputs, outputs), layer = self.shape, self.layer
        if costs.on_cpu_backend and self.format.group_table:  # each group has a byte where the files have a nibble
            groups = layer.shape(self.format.group_table)[0]
            return self.packed_bytes + groups * inputs // layer.in_features * outputs // 2
        if self.format.quantized and costs.packed:
            return self.packed_bytes
        item = costs.item if self.format.quantized else costs.plain_item(layer.dtype("weight").itemsize)
        return (inputs * item + (costs.item if layer.has("bias") else 0)) * outputs

    def read(self, device: torch.device) -> Weights:
        assert self.format.read is not None
        return self.format.read(self.layer, device)

    def read_dense(self, kernels: Kernels) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias of an unquantized matrix."""
        layer = self.layer
        via = kernels.device if layer.dtype("weight") == torch.float16 else "cpu"  # or a card would hold both types
        weight = layer.read_part("weight", index_of(layer.part.outputs), index_of(layer.part.inputs), via)
        weight = weight.to(kernels.plain_dtype(weight.dtype))
        return weight.to(kernels.device), layer.read_bias(kernels.device, kernels.dtype)

    def cut(self, cut: Cut) -> "StoredLinear":
        """A rank's shard. Any run of outputs can be cut, and any run of inputs unless they are permuted."""
        layer = replace(self.layer, cut=cut)
        if self.format.block > 1 and not (isinstance(cut.inputs, range) and isinstance(cut.outputs, range)):
            raise KodkodError(
                f"{layer.name} in {layer.checkpoint.folder} is {self.format.name}, but feeds a matrix in another "
                "format, so it cannot be shared between devices. Turn tensor_parallel off."
            )
        return StoredLinear(self.format, layer, self.format.check(layer))

    def with_bias_times(self, factor: float) -> "StoredLinear":
        """The matrix for inputs that are multiplied by `factor`, which its results then are too."""
        return replace(self, layer=replace(self.layer, bias_factor=factor))

    def cut_runs(self, runs: Sequence[range]) -> tuple["StoredLinear", list[range]]:
        """Several runs of outputs as one matrix. A format with blocks joins them itself, and if the runs do not fill
        their blocks, the second result says where they lie among the outputs. Otherwise it is empty."""
        outputs = Scattered(sum(map(len, runs)), lambda: torch.cat([listed(run) for run in runs]))
        cut = Cut(range(self.layer.in_features), outputs)
        return (self.cut(cut), []) if self.format.join_runs is None else self.format.join_runs(self, cut, runs)

    @property
    def permuted(self) -> bool:
        return self.format.permuted(self.layer)

    def deal_inputs(self, counts: Sequence[int], rank: int) -> Scattered:
        """A rank's inputs of a permuted matrix, when each rank takes its count of them."""
        assert self.format.deal is not None
        return Scattered(counts[rank], cache(partial(self.format.deal, self.layer, counts, rank)))
