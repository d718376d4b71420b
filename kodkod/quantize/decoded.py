"""Lets a model that is published only in FP8 or MXFP4 stand for its original."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint, Index, TensorInfo
from kodkod.engine.formats.registry import find_linear, format_of
from kodkod.engine.formats.stored import LayerTensors, StoredLinear
from kodkod.errors import KodkodError
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.models.specs import BlockSpec, MatrixSpec


def add_decoded_views(
    plain: Checkpoint, stored: Checkpoint, others: Iterable[MatrixSpec], blocks: Iterable[BlockSpec]
) -> set[str]:
    """Gives `plain` a `weight` of floats for each matrix of the `blocks` and `others` that is quantized in `stored`,
    and returns their names. The two are of one folder, and have the views of its fused matrices."""
    dtypes = dict.fromkeys(others, torch.float16)
    for block in blocks:
        dtypes |= dict.fromkeys(block.matrices, torch.float32)
        for name, shape in block.plain.items():  # such as routers, which are copied as they are
            if name.endswith(".weight") and len(shape) == 2:
                dtypes[MatrixSpec(name.removesuffix(".weight"), shape[1], shape[0])] = torch.float16
    decoded = set()
    for matrix, dtype in dtypes.items():
        sizes = matrix.in_features, matrix.out_features
        if (format := format_of(LayerTensors(stored, matrix.name, *sizes))) is None or not format.quantized:
            continue
        if not format.convertible:
            raise KodkodError(
                f"{stored.folder} is already quantized, as {format.name}, and rounding it again would add to its "
                "error. Convert the original model, in FP16, BF16, FP8 or MXFP4."
            )
        _add_view(plain, find_linear(stored, matrix.name, *sizes), dtype)
        decoded.add(matrix.name)
    return decoded


def _add_view(plain: Checkpoint, linear: StoredLinear, dtype: torch.dtype) -> None:
    def read(rows: Index) -> Tensor:
        return dequantize(linear.read(torch.device("cpu")))[rows].to(dtype)

    inputs, outputs = linear.shape
    plain.add_view(
        f"{linear.layer.name}.weight", TensorInfo(dtype, (outputs, inputs), outputs * inputs * dtype.itemsize), read
    )
