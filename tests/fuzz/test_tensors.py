"""A damaged quantized matrix is refused, or reaches the kernels in a form within which they stay."""

import pytest
import torch

from kodkod.engine.formats.registry import find_linear
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.weights import TrellisWeights
from kodkod.kernels.reference.dequantize import dequantize
from tests.fuzz.trials import counts, run
from tests.vectors import LAYERS, Vector, as_checkpoint

CPU = torch.device("cpu")
DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float64]
TABLES = ("q_groups", "q_invperm", "g_idx", "mcg", "mul1")


def damaged_tensors(chance, tensors):
    """A copy in which a tensor or two are missing, or have another name, type, shape or content."""
    tensors = dict(tensors)
    for _ in range(chance.choice([1, 1, 2])):
        tables = [name for name in tensors if name.endswith(TABLES)]
        name = chance.choice(sorted(tables if tables and chance.random() < 0.5 else tensors))
        tensor, kind = tensors.pop(name).clone(), chance.random()
        if kind < 0.1:
            other = chance.choice(["weight", "bias", "q_weight", "trellis", "qweight", "su", "mcg", "g_idx"])
            tensors[f"{name.rpartition('.')[0]}.{other}"] = tensor
        elif kind < 0.2:
            tensors[name] = tensor.to(chance.choice(DTYPES))
        elif kind < 0.5 or not tensor.numel():
            tensors[name] = _reshaped(chance, tensor).contiguous().clone()
        elif kind < 0.95:
            tensors[name] = _spoilt(chance, tensor)
    return tensors


def _reshaped(chance, tensor):
    if not tensor.ndim or chance.random() < 0.3:
        return chance.choice([tensor[None], tensor.flatten(), tensor.new_zeros(()), tensor.transpose(0, -1)])
    axis = chance.randrange(tensor.ndim)
    size = tensor.shape[axis]
    return _resized(tensor, axis, chance.choice([0, 1, size - 1, size + 1, size // 2, size * 2, size - 8, size + 16]))


def _resized(tensor, axis, size):
    return tensor.index_select(axis, torch.arange(max(size, 0) * bool(tensor.shape[axis])) % max(tensor.shape[axis], 1))


def _spoilt(chance, tensor):
    flat = tensor.view(-1)
    here, there = chance.randrange(len(flat)), chance.randrange(len(flat))
    if tensor.is_floating_point():
        flat[here] = chance.choice([0.0, -1.0, 6e4, float("inf"), float("nan")])
    elif chance.random() < 0.3:
        flat[[here, there]] = flat[[there, here]]
    else:
        near = [int(flat[here]) + step for step in (-4, -2, -1, 1, 2, 4)]
        value = chance.choice([0, -1, 2, 3, 4, 8, len(flat), 2**15 - 1, 2**31 - 1, -(2**31), *near])
        flat[here : chance.choice([here + 1, here + 1, None])] = torch.tensor(value % 2**62).to(tensor.dtype)
    return tensor


def check_bounds(weights):
    """What kernels.weights promises. The kernels check nothing, so an index beyond these reads foreign memory."""
    assert weights.columns >= weights.out_features
    assert weights.bias is None or weights.bias.shape == (weights.out_features,)
    if isinstance(weights, TrellisWeights):
        assert weights.depth >= weights.in_features and weights.depth % 128 == weights.columns % 128 == 0
        assert (weights.input_scales.shape, weights.output_scales.shape) == ((weights.depth,), (weights.columns,))
        assert weights.tiles.shape[2] in (8, 12, 16, 20, 24, 28, 32, 40, 48, 56, 64)
        return
    sections, groups = weights.sections, sum(section.groups for section in weights.sections)
    for section in sections:
        assert section.bits in (2, 3, 4, 5, 6, 8) and section.rows % 32 == 0
        assert section.group_size in [2**power for power in range(4, 16)]
    assert len(weights.words) == sum(section.words for section in sections) and weights.columns % 8 == 0
    assert weights.depth == sum(section.rows for section in sections)
    assert [row for row in sorted(weights.order.tolist()) if row != -1] == list(range(weights.in_features))
    assert weights.nibbles.shape == (groups, weights.columns // 8)
    assert weights.scales.shape == ((groups,) if weights.zero_offset is None else (groups, weights.columns))


@pytest.fixture(scope="module")
def vectors():
    return [Vector.open(name) for name in LAYERS]


def read_damaged(chance, vectors, folder):
    wanted = chance.choice(["q_weight", "q_weight", "qweight", "qweight", "trellis"])
    vector = chance.choice([vector for vector in vectors if wanted in vector.tensors])
    tensors = {f"layer.{key}": x for key, x in vector.tensors.items() if not key.startswith(("expected", "x"))}
    widths = [int(vector.meta["in_features"]), int(vector.meta["out_features"])]
    if (kind := chance.random()) < 0.1:  # the config disagrees with the file
        widths[chance.randrange(2)] += chance.choice([-8, -1, 1, 7, 32])
    elif kind < 0.3:  # tensors that agree with each other on a wrong size
        size = chance.choice([size for x in tensors.values() for size in x.shape])
        other = chance.choice([0, 1, size - 1, size + 1, size * 2])
        for key, x in tensors.items():
            tensors[key] = _resized(x, x.shape.index(size), other) if size in x.shape else x
        widths = [max(other, 1) if width == size else width for width in widths]
    else:
        tensors = damaged_tensors(chance, tensors)
    linear = find_linear(as_checkpoint(folder, tensors), "layer", *widths)
    return linear.read(CPU) if linear.format.quantized else None


@counts(150, 2000)
def test_a_damaged_matrix_keeps_the_kernels_within_bounds(count, vectors, tmp_path):
    def trial(chance):
        if weights := read_damaged(chance, vectors, tmp_path):
            check_bounds(weights)
        return "read"

    outcomes = run(trial, count, [tmp_path])
    assert outcomes["read"] > count / 10 < outcomes["refused"]


@pytest.mark.slow
def test_the_cpu_kernels_multiply_a_damaged_matrix_as_the_reference_does(vectors, tmp_path):
    kernels = Kernels(CPU, "auto")
    assert kernels.on_cpu_backend

    def trial(chance):
        if not (weights := read_damaged(chance, vectors, tmp_path)):
            return "plain"
        x = torch.randn(2, weights.in_features, generator=torch.Generator().manual_seed(0))
        expected = x @ dequantize(weights).float().T + (0 if weights.bias is None else weights.bias)
        got = kernels.projection([weights]).start(x).values()[0]
        if not expected.abs().max() < 1e3:
            return "overflowed"
        assert (got - expected).norm() <= 0.05 * expected.norm()
        return "agreed"

    assert run(trial, 300, [tmp_path])["agreed"] > 30


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(64, 16, 0), (68, 16, 2), (64, 20, 2)])
def test_gptq_shapes_that_agree_and_still_hold_no_matrix(inputs, outputs, groups, tmp_path):
    tensors = {
        "layer.qweight": torch.zeros(inputs // 8, outputs, dtype=torch.int32),
        "layer.qzeros": torch.zeros(groups, outputs // 8, dtype=torch.int32),
        "layer.scales": torch.ones(groups, outputs).half(),
    }
    with pytest.raises(KodkodError, match=r"layer in .* cannot be loaded"):
        find_linear(as_checkpoint(tmp_path, tensors), "layer", inputs, outputs)
