"""Reads a checkpoint's architecture, and lets every matrix be found under its own name."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kodkod.checkpoint.reader import ALL, Checkpoint, Index, TensorInfo
from kodkod.engine.formats.registry import FORMATS, has_linear
from kodkod.engine.formats.scales import block_outputs
from kodkod.engine.formats.stored import INPUT_SCALES, Along, LayerTensors
from kodkod.errors import KodkodError
from kodkod.models.registry import read_architecture
from kodkod.models.specs import Architecture, BlockSpec, Fused, MatrixSpec
from kodkod.protocol.types import RopeScaling

_ALONG: dict[str, Along] = {"weight": "rows", "bias": "rows", INPUT_SCALES: "shared"}
_ALONG |= {suffix: along for format in FORMATS for suffix, along in format.fused.items()}
_GPT_OSS = {"weight_packed": "_blocks", "weight_scale": "_scales"}  # never transposed


def architecture_of(checkpoint: Checkpoint, rope: RopeScaling | None = None) -> Architecture:
    """Reads the architecture, and gives `checkpoint` views of the matrices that it stores fused or stacked."""
    architecture = read_architecture(checkpoint.config, str(checkpoint.folder), checkpoint, rope)
    for block in architecture.blocks:
        add_block_views(checkpoint, block)
    return architecture


def add_block_views(checkpoint: Checkpoint, block: BlockSpec) -> None:
    add_views(checkpoint, block.matrices)


def add_views(checkpoint: Checkpoint, matrices: tuple[MatrixSpec, ...]) -> None:
    wanted = [(m, m.fused) for m in matrices if m.fused and not has_linear(checkpoint, m.name)]
    wholes: dict[str, LayerTensors] = {}
    for matrix, fused in wanted:
        outputs = max(_outputs(matrix, fused)[-1] + 1, wholes[fused.name].out_features if fused.name in wholes else 0)
        wholes[fused.name] = LayerTensors(checkpoint, fused.name, matrix.in_features, outputs)
    # transformers has stacked some families' experts both ways round, and a matrix that is not square shows which.
    upright = any(_is_upright(whole) for whole in wholes.values())
    sources: dict[str, list[_Source]] = {}
    for matrix, fused in wanted:
        if fused.name not in sources:
            sources[fused.name] = list(_sources(wholes[fused.name], fused, fused.transposed and not upright))
        for source in sources[fused.name]:
            checkpoint.add_view(f"{matrix.name}.{source.suffix}", *source.view(matrix, fused))


def _outputs(matrix: MatrixSpec, fused: Fused) -> range:
    return range(fused.first, fused.first + matrix.out_features * fused.step, fused.step)


def _is_upright(whole: LayerTensors) -> bool:
    if whole.name not in whole.checkpoint or whole.in_features == whole.out_features:
        return False
    return whole.checkpoint.info(whole.name).shape[1:] == (whole.out_features, whole.in_features)


def _sources(whole: LayerTensors, fused: Fused, transposed: bool) -> Iterator["_Source"]:
    """A stack is a parameter and no module, so each writer names its other tensors in its own way."""
    for suffix in _ALONG:
        endings = [f".{suffix}"]
        if fused.expert is not None and suffix.startswith(("weight", "bias", INPUT_SCALES)):
            endings += [f"_{suffix}", *[suffix.removeprefix("weight")] * suffix.startswith("weight")]
            endings += [_GPT_OSS[suffix]] if suffix in _GPT_OSS else []
        if (ending := next((each for each in endings if whole.name + each in whole.checkpoint), None)) is not None:
            info = whole.checkpoint.info(whole.name + ending)
            turned = transposed and len(info.shape) == 3 and ending not in _GPT_OSS.values()
            yield _Source(whole, suffix, whole.name + ending, info, turned)


@dataclass(frozen=True)
class _Source:
    """A tensor of a fused matrix, or of a stack of them."""

    whole: LayerTensors
    suffix: str
    name: str
    info: TensorInfo
    transposed: bool

    def view(self, matrix: MatrixSpec, fused: Fused) -> tuple[TensorInfo, Callable[[Index], Tensor]]:
        shape, nbytes, total = self.info.shape, self.info.nbytes, self.whole.out_features
        expert, own, along = fused.expert if shape else None, _outputs(matrix, fused), _ALONG[self.suffix]
        if expert is not None:
            if expert >= shape[0]:
                raise self._misfit(matrix)
            shape, nbytes = shape[:0:-1] if self.transposed else shape[1:], nbytes // shape[0]
        shape = (shape[0], math.prod(shape[1:])) if len(shape) > 2 else shape
        read = partial(self._read, expert, shape)
        if along == "shared" or (math.prod(shape) == 1 and self.suffix not in ("weight", "bias")):
            return TensorInfo(self.info.dtype, shape, nbytes), read
        if len(shape) < (2 if along == "columns" else 1):
            raise self._misfit(matrix)
        nbytes = nbytes * len(own) // total
        if along == "columns":
            columns = self._share(matrix, own, shape[1])
            info = TensorInfo(self.info.dtype, (shape[0], len(columns)), nbytes)
            return info, partial(read, columns=_slice(columns))
        rows, height = own, 1
        if along == "tiles":
            height = block_outputs(self.whole, shape[0])
        else:
            rows = self._share(matrix, own, shape[0])
        info = TensorInfo(self.info.dtype, (len(rows), *shape[1:]), nbytes)
        return info, lambda some: read(_picked(rows, some, height))

    def _share(self, matrix: MatrixSpec, own: range, size: int) -> range:
        """A matrix's entries along an axis that has an entry for each output, or packs outputs into words."""
        total = self.whole.out_features
        if size == total:
            return own
        packs = self.info.dtype == torch.int32 and self.suffix != "weight_packed" and own.step == 1 and 0 < size < total
        if not packs or own.start * size % total or own.stop * size % total:
            raise self._misfit(matrix)
        return range(own.start * size // total, own.stop * size // total)

    def _read(self, expert: int | None, shape: tuple[int, ...], rows: Index, columns: Index = ALL) -> Tensor:
        read_part = partial(self.whole.checkpoint.read_part, self.name)
        if expert is None:
            part = read_part(rows, columns)
        elif self.transposed:
            part = read_part(slice(expert, expert + 1))[0].t()[rows][:, columns]
        else:
            part = read_part(slice(expert, expert + 1), rows)[0]
            part = part if columns == ALL else part[:, columns]
        return part.flatten(1) if len(shape) > 1 else part

    def _misfit(self, matrix: MatrixSpec) -> KodkodError:
        return KodkodError(
            f"'{self.name}' in {self.whole.checkpoint.folder} has shape {list(self.info.shape)}, which does not hold "
            f"{matrix.name} as config.json describes it. Check that config.json belongs to these weights."
        )


def _slice(run: range) -> slice:
    return slice(run.start, run.stop, run.step)


def _picked(rows: range, some: Index, height: int) -> Index:
    """Where `some` of the `rows` are in a table that has an entry for each `height` of them."""
    if isinstance(some, slice) and height == 1:
        return _slice(rows[some])
    return torch.arange(rows.start, rows.stop, rows.step)[some] // height
