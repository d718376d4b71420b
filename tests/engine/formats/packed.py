"""Layers that the formats' own packers wrote, and tiny models that are made of them."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from kodkod.engine.formats.registry import find_linear
from kodkod.kernels.reference.dequantize import dequantize
from tests import tiny
from tests.vectors import VECTORS, as_checkpoint, relative_error

CPU = torch.device("cpu")
FOLDER = VECTORS.parent / "packed"
LAYERS = sorted(path.stem for path in FOLDER.glob("*.safetensors") if path.stem != "gguf")
BLOCKS = load_file(FOLDER / "gguf.safetensors")
SQUARE = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}


class Layer:
    def __init__(self, name):
        self.tensors = {key: x.clone() for key, x in load_file(FOLDER / f"{name}.safetensors").items()}
        self.x, self.expected = self.tensors.pop("x").float(), self.tensors.pop("expected_y")
        self.inputs, self.outputs = self.x.shape[1], self.expected.shape[1]
        with safe_open(FOLDER / f"{name}.safetensors", "pt") as file:
            self.settings = json.loads(file.metadata()["quantization_config"])

    def checkpoint(self, folder):
        tensors = {f"layer.{key}": x.contiguous() for key, x in self.tensors.items()}
        return as_checkpoint(folder, tensors, {"quantization_config": self.settings})

    def stored(self, folder):
        return find_linear(self.checkpoint(folder), "layer", self.inputs, self.outputs)

    def weight(self, folder):
        """The decoded matrix, which has been held to the packer's product."""
        weight = dequantize(self.stored(folder).read(CPU))
        assert relative_error(self.x @ weight.T, self.expected) < 1e-3
        return weight


def gguf_sizes(kind):
    gguf = pytest.importorskip("gguf")
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def gguf_decoded(kind, rows):
    gguf = pytest.importorskip("gguf")
    return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[kind]))


def gguf_rows(kind, outputs, inputs, generator=None):
    """A matrix of llama.cpp's blocks, drawn at random."""
    weights, size = gguf_sizes(kind)
    blocks = BLOCKS[kind].view(-1, size)
    return blocks[torch.randint(len(blocks), (outputs, inputs // weights), generator=generator)].flatten(1)


def gguf_stored(folder, kind, rows, **others):
    weights, size = gguf_sizes(kind)
    tensors = {f"a.{suffix}": x for suffix, x in ({f"gguf_{kind.lower()}": rows} | others).items()}
    return find_linear(as_checkpoint(folder, tensors), "a", rows.shape[1] // size * weights, len(rows))


def twins(folder, quantize, settings=None, build=tiny.dense, **overrides):
    """A quantized model and its plain twin. `quantize(name, shape)` gives a matrix's tensors and weight, or None."""
    packed, plain = (build(folder / name, **overrides) for name in ("packed", "plain"))
    edits, weights = {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if weight.dim() == 2 and (made := quantize(module, weight.shape)):
            edits |= {name: tiny.ABSENT} | {f"{module}.{suffix}": x.clone() for suffix, x in made[0].items()}
            weights[name] = made[1].clone()
    tiny.edit_tensors(packed, edits)
    tiny.edit_tensors(plain, weights)
    if settings:
        tiny.edit_config(packed, quantization_config=settings)
    return packed, plain


def layer_twins(folder, name, ignored=("lm_head", "embed_tokens", "1.self_attn.k_proj", "mlp.gate"), **overrides):
    """Every matrix but the `ignored` ones is the same square layer."""
    layer = Layer(name)
    made = layer.tensors, layer.weight(folder / "layer")
    quantize = lambda module, shape: None if module.endswith(ignored) else made  # noqa: E731
    return twins(folder, quantize, layer.settings, **SQUARE | overrides)


def gguf_twins(folder, kinds, **overrides):
    """`kinds` has the type of the matrices whose names end in each key."""
    generator = torch.Generator().manual_seed(0)

    def quantize(module, shape):
        if kind := next((kind for ending, kind in kinds.items() if module.endswith(ending)), None):
            rows = gguf_rows(kind, *shape, generator)
            return {f"gguf_{kind.lower()}": rows}, gguf_decoded(kind, rows)
        return None

    return twins(folder, quantize, **overrides)
