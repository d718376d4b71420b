"""The reference layers in tests/data/vectors, opened the way a model's layers are."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.registry import find_linear

VECTORS = Path(__file__).parent / "data" / "vectors"
LAYERS = sorted(
    f"{path.parent.name}/{path.stem}"
    for path in VECTORS.glob("*/*.safetensors")
    if path.stem not in ("embedding_table", "kv_cache", "viterbi_tiles")
)


def relative_error(got, expected):
    return float((got.double().cpu() - expected.double().cpu()).norm() / expected.double().norm())


def as_checkpoint(folder, tensors, config=None):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **(config or {})}))
    (folder / "tokenizer.json").write_bytes((VECTORS / "exl2/tiny-llama/tokenizer.json").read_bytes())
    return Checkpoint(folder)


@dataclass
class Vector:
    tensors: dict  # as in the file, without any "layer." prefix
    meta: dict

    @classmethod
    def open(cls, name):
        path = VECTORS / f"{name}.safetensors"
        with safe_open(path, "pt") as file:
            meta = file.metadata()
        return cls({key.removeprefix("layer."): value for key, value in load_file(path).items()}, meta)

    def stored(self, folder):
        label = self.meta.get("checkpoint_format")
        config = {"quantization_config": {"quant_method": "gptq", "checkpoint_format": label}} if label else {}
        checkpoint = as_checkpoint(folder, {f"layer.{key}": value for key, value in self.tensors.items()}, config)
        return find_linear(checkpoint, "layer", int(self.meta["in_features"]), int(self.meta["out_features"]))

    def product(self, rows):
        """Inputs, the outputs that they must give, and the tolerance."""
        if "expected_y" in self.tensors:
            pick = torch.arange(rows) % 3
            factor = torch.tensor([1.0, -2.0, 0.5, 4.0, -1.0])[torch.arange(rows) // 3 % 5, None]  # exact in FP16
            if "bias" in self.tensors:
                factor = torch.ones_like(factor)
            return (self.tensors["x"][pick] * factor).half(), self.tensors["expected_y"][pick] * factor, 2e-3
        weight = self.tensors["expected_weight"].float()
        x = torch.randn(rows, weight.shape[1], generator=torch.Generator().manual_seed(rows)).half()
        return x, x.float() @ weight.T + self.tensors.get("bias", 0), 3e-3
