"""kodkod's matrix product beside torch's FP16 and int4 products, at a model's shapes.

Products cycle through copies of the weights that fill the L2 cache three times, in one graph.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F

from kodkod.commands.bench.cells import Skipped
from kodkod.commands.bench.device import graph_seconds, last_cache_bytes
from kodkod.commands.bench.plan import BenchPlan
from kodkod.commands.bench.report import Machine, ProductTiming
from kodkod.commands.bench.source import BenchModel
from kodkod.engine.formats.registry import find_linear, has_linear
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.weights import Linear
from kodkod.models.specs import Architecture, MatrixSpec
from kodkod.system.units import ceil_div

_CACHE_FILLS = 3  # the copies of a matrix are this many times the device's last cache
_MOST_COPIES = 128


@dataclass(frozen=True)
class Contender:
    make: Callable[[], Linear]  # each call gives a product with weights of its own
    nbytes: int
    dtype: torch.dtype


def measure_products(source: BenchModel, kernels: Kernels, plan: BenchPlan, machine: Machine) -> list[ProductTiming]:
    """Each product's time, and its share of the rates that `machine` has reached."""
    architecture, device = source.architecture, kernels.device
    contenders: dict[str, Callable[[MatrixSpec], Contender]] = {
        "kodkod": partial(_ours, source, kernels),
        "fp16": partial(fp16, device=device),
        "int4": partial(int4, device=device),
    }
    products = []
    for matrix in _distinct(architecture):
        # A prefill sends only its last token through the head.
        counts = sorted({*plan.batches} if matrix == architecture.head else {*plan.batches, plan.prefill})
        for kernel, contender in contenders.items():
            cell = partial(ProductTiming, matrix.name.rpartition(".")[2], matrix.in_features, matrix.out_features)
            try:
                with _skipping():
                    made = contender(matrix)
                    times = _time(made, matrix, counts, device, plan.quick)
                cells = (cell(rows, kernel, seconds) for rows, seconds in zip(counts, times, strict=True))
                products += [with_shares(each, made.nbytes, machine) for each in cells]
            except Skipped as cause:
                products += [cell(rows, kernel, skipped=str(cause)) for rows in counts]
    return products


def with_shares(cell: ProductTiming, weight_bytes: int, machine: Machine) -> ProductTiming:
    """Few rows are bound by the memory's rate, and a prefill by the tensor cores'. The larger share says which."""

    def share(amount: int, rate: float | None) -> float | None:
        return amount / cell.seconds / rate if cell.seconds and rate else None

    return replace(
        cell,
        bandwidth_share=share(weight_bytes, machine.copy_bytes_per_second),
        tensor_share=share(2 * cell.rows * cell.in_features * cell.out_features, machine.flops),
    )


def fp16(matrix: MatrixSpec, device: torch.device) -> Contender:
    def make() -> Linear:
        weight = torch.empty(matrix.out_features, matrix.in_features, dtype=torch.float16, device=device)
        return partial(F.linear, weight=weight.uniform_(-0.03, 0.03))

    return Contender(make, 2 * matrix.size, torch.float16)


def int4(matrix: MatrixSpec, device: torch.device) -> Contender:
    """torch's int4 product, in groups of up to 128 with a BF16 scale and zero each: 4.25 bits per weight."""
    depth, columns, aten = matrix.in_features, matrix.out_features, torch.ops.aten
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise Skipped("torch's int4 product needs compute capability 8.0.")
    if depth % 32 or columns % 16:
        raise Skipped("torch's int4 product needs inputs in multiples of 32, and outputs in multiples of 16.")
    group = min(128, depth & -depth)
    multiply = aten._weight_int4pack_mm if device.type == "cuda" else aten._weight_int4pack_mm_for_cpu

    def make() -> Linear:
        if device.type == "cuda":  # takes two codes in a byte, and the tiles of 16 inputs that one load holds
            pairs = torch.randint(256, (columns, depth // 2), dtype=torch.uint8, device=device)
            packed = aten._convert_weight_to_int4pack(pairs, group // 16)
        else:
            packed = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (columns, depth), dtype=torch.int32), 1)
        scales = (torch.rand(depth // group, columns, 2, device=device) / 256).bfloat16()
        return lambda x: multiply(x, packed, group, scales)

    return Contender(make, matrix.size // 2 + 4 * matrix.size // group, torch.bfloat16)


def _ours(source: BenchModel, kernels: Kernels, matrix: MatrixSpec) -> Contender:
    if has_linear(source.checkpoint, matrix.name):
        stored = find_linear(source.checkpoint, matrix.name, matrix.in_features, matrix.out_features)
        if stored.format.quantized:
            size = stored.nbytes(kernels.costs)
            return Contender(lambda: kernels.linear(stored.read(kernels.device)), size, kernels.dtype)
    raise Skipped("The matrix is not quantized, so kodkod uses torch's own product.")


def _distinct(architecture: Architecture) -> list[MatrixSpec]:
    """The first matrix of each shape from the middle layer on, since converters give the outer layers more bits."""
    shapes: dict[tuple[int, int], MatrixSpec] = {}
    for matrix in (each for block in architecture.blocks[len(architecture.blocks) // 2 :] for each in block.matrices):
        shapes.setdefault((matrix.in_features, matrix.out_features), matrix)
    return [*shapes.values(), architecture.head]


@torch.inference_mode()
def _time(
    contender: Contender, matrix: MatrixSpec, counts: Sequence[int], device: torch.device, quick: bool
) -> list[float]:
    """Seconds for each count of rows. Copies take turns, so that weights come from memory as they do in a model."""
    copies = 1 if quick else min(ceil_div(_CACHE_FILLS * last_cache_bytes(device), contender.nbytes), _MOST_COPIES)
    linears = [contender.make() for _ in range(copies)]

    def multiply(x: torch.Tensor, turns: list[Linear]) -> None:
        for linear in turns:
            linear(x)

    times = []
    for rows in counts:
        x = torch.randn(rows, matrix.in_features, device=device).to(contender.dtype)
        # With more rows a CPU is bound by arithmetic, and a whole round would take seconds.
        turns = linears if device.type == "cuda" else linears[: max(1, copies // rows)]
        times.append(graph_seconds(partial(multiply, x, turns), device, quick=quick) / len(turns))
    return times


@contextmanager
def _skipping() -> Iterator[None]:
    """A product that torch's build lacks, or that does not fit, must not cost the rest of the report."""
    try:
        yield
    except Exception as error:  # torch, Triton and the driver each have their own kinds
        raise Skipped((str(error).strip() or type(error).__name__).splitlines()[0][:200]) from error
