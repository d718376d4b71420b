"""Loads matrices that share an input as one projection, and estimates the temporary memory that they need."""

import math
from collections.abc import Sequence

from kodkod.engine.formats.stored import StoredLinear
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.costs import Costs, unpacking_bytes
from kodkod.kernels.ops.projection import OnlyMatrix, Projection, Separate, Trimmed


def load_projection(linears: Sequence[StoredLinear], kernels: Kernels) -> Projection:
    quantized = {linear.format.quantized for linear in linears}
    if len(linears) > 1 and (not kernels.keeps_packed or len(quantized) > 1):
        return Separate([OnlyMatrix(load_projection([linear], kernels)) for linear in linears])
    if any(quantized):
        projection = kernels.projection([linear.read(kernels.device) for linear in linears])
        margins = linears[0].margins[0], tuple(linear.margins[1] for linear in linears)
        return Trimmed(projection, *margins) if margins[0] or any(margins[1]) else projection
    weights, biases = zip(*(linear.read_dense(kernels) for linear in linears), strict=True)
    return kernels.dense(weights, biases)


def loading_scratch(linears: Sequence[StoredLinear], costs: Costs) -> int:
    """The bytes that `load_projection` needs for a moment: the file's layout beside the kernels' own."""
    sizes, largest = [linear.nbytes(costs) for linear in linears], max(math.prod(each.shape) for each in linears)
    if not any(linear.format.quantized for linear in linears):
        return (sum(sizes) if len(sizes) > 1 else 0) if costs.on_gpu else 2 * max(sizes)
    reading = max(linear.format.read_scratch(linear.layer) for linear in linears)
    return unpacking_bytes(largest) + (sum(sizes) + reading if costs.packed else 2 * max(sizes))


def streaming_scratch(linear: StoredLinear, costs: Costs, rows: int) -> int:
    """The bytes that a GPU needs to multiply by a matrix that is held on the CPU: the packed copy, that copy widened
    to bytes, the temporaries in between, and the results of the two matrices beside it."""
    weights = math.prod(linear.shape)
    held = linear.nbytes(costs) + 2 * weights + 3 * rows * max(linear.shape) * costs.item
    return held + max(product_scratch([linear], costs, rows), unpacking_bytes(weights))


def product_scratch(linears: Sequence[StoredLinear], costs: Costs, rows: int) -> int:
    if not linears:
        return 0
    estimate = costs.product_bytes if any(linear.format.quantized for linear in linears) else costs.dense_bytes
    return estimate(linears[0].shape[0], [linear.shape[1] for linear in linears], rows)
