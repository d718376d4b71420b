"""A lone mixture-of-experts layer in a folder, and transformers' block with the same weights."""

import json

import torch
from safetensors.torch import save_file

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.exl2 import QuantGroup
from kodkod.engine.formats.registry import find_linear
from kodkod.engine.layers.moe import StoredMoe
from kodkod.engine.sharding.shards import Shard, Sharder
from kodkod.engine.synthetic import tensors
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.models.specs import MatrixSpec, MlpSpec, MoeSpec

CPU = torch.device("cpu")


def spec_of(family, total=6, active=2, hidden=128, inner=128):
    def mlp(name, width):
        entries = (MatrixSpec(f"{name}.{part}_proj", hidden, width) for part in ("gate", "up"))
        return MlpSpec(*entries, MatrixSpec(f"{name}.down_proj", width, hidden))

    experts = tuple(mlp(f"experts.{index}", inner) for index in range(total))
    shared = (
        (mlp("shared_expert", 3 * inner), MatrixSpec("shared_expert_gate", hidden, 1)) if family == "qwen3.5" else ()
    )
    return MoeSpec(MatrixSpec("gate", hidden, total), experts, active, family != "qwen3", *shared)


def made(name, recipes):
    return {suffix: recipe.make(f"{name}.{suffix}", "cpu") for suffix, recipe in recipes.items()}


def dense(matrix, dtype=torch.float16):
    return {"weight": made(matrix.name, tensors.dense(matrix))["weight"].to(dtype)}


def exl2(matrix, bits=4, shared=True):
    """As from a converter, gates and ups share a permutation."""
    groups = [QuantGroup(bits=8 if first == 0 else bits, rows=32) for first in range(0, matrix.in_features, 32)]
    return made(matrix.name, tensors.exl2(matrix, groups, "entry" if shared and "down" not in matrix.name else ""))


def exl3(matrix, rate=4):
    return made(matrix.name, tensors.exl3(matrix, rate))


def gptq(matrix):
    """With act-order, and the bias of zeros that older quantizers write."""
    inputs, outputs = matrix.in_features, matrix.out_features
    return {
        "qweight": torch.randint(-(2**31), 2**31, (inputs // 8, outputs), dtype=torch.int32),
        "qzeros": torch.randint(-(2**31), 2**31, (inputs // 32, outputs // 8), dtype=torch.int32),
        "scales": (torch.rand(inputs // 32, outputs) / (4 * inputs**0.5)).half(),
        "g_idx": (torch.randperm(inputs) // 32).int(),
        "bias": torch.zeros(outputs).half(),
    }


FORMATS = {
    "fp16": dense,
    "fp32": lambda matrix: dense(matrix, torch.float32),
    "exl2": exl2,
    "exl3": exl3,
    "gptq": gptq,
    "uneven exl2": lambda matrix: exl2(matrix, 8 if ".1." in matrix.name else 4, ".2." not in matrix.name),
    "uneven exl3": lambda matrix: exl3(matrix, 2.5 if ".1." in matrix.name else 4),
}


def write(folder, spec, make, changes=None):
    torch.manual_seed(0)
    parts = [(matrix, make(matrix)) for matrix in spec.matrices]
    parts += [(matrix, dense(matrix)) for matrix in (spec.router, spec.shared_gate) if matrix]
    named = {f"{matrix.name}.{suffix}": x for matrix, own in parts for suffix, x in own.items()} | (changes or {})
    save_file({name: x for name, x in named.items() if x is not None}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({}))
    return Checkpoint(folder)


def stored(checkpoint, spec, share=None):
    return StoredMoe(checkpoint, spec, Sharder(share or Shard()))


def run(moe, x):
    return moe(moe.entry.start(x)).values()[0]


def error(got, expected):
    """Of the worst row."""
    return float(((got.cpu().float() - expected).norm(dim=1) / expected.norm(dim=1)).max())


def inputs(rows, hidden=128):
    return torch.randn(rows, hidden, generator=torch.Generator().manual_seed(1)).half().float()


def expected(family, checkpoint, spec, x):
    def plain(matrix):
        linear = find_linear(checkpoint, matrix.name, matrix.in_features, matrix.out_features)
        return linear.layer.read("weight").float() if linear.layer.has("weight") else dequantize(linear.read(CPU))

    others = (spec.router, spec.shared_gate, *spec.shared.matrices) if spec.shared else (spec.router,)
    weights = {f"{matrix.name}.weight": plain(matrix) for matrix in others}
    weights["experts.gate_up_proj"] = torch.stack([torch.cat([plain(e.gate), plain(e.up)]) for e in spec.experts])
    weights["experts.down_proj"] = torch.stack([plain(expert.down) for expert in spec.experts])
    block = _block(family, spec).eval()
    block.load_state_dict(weights)
    with torch.no_grad():
        return block(x[None])[0]


def _block(family, spec):
    total, (inner, hidden) = len(spec.experts), (spec.experts[0].down.in_features, spec.router.in_features)
    sizes = {"hidden_size": hidden, "num_experts_per_tok": spec.active, "experts_implementation": "eager"}
    if family == "mixtral":
        from transformers.models.mixtral import modeling_mixtral as m

        return m.MixtralSparseMoeBlock(m.MixtralConfig(num_local_experts=total, intermediate_size=inner, **sizes))
    sizes |= {"num_experts": total, "moe_intermediate_size": inner}
    if family == "qwen3":
        from transformers.models.qwen3_moe import modeling_qwen3_moe as m

        return m.Qwen3MoeSparseMoeBlock(m.Qwen3MoeConfig(norm_topk_prob=False, **sizes))
    from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as m

    width = spec.shared.down.in_features
    return m.Qwen3_5MoeSparseMoeBlock(m.Qwen3_5MoeTextConfig(shared_expert_intermediate_size=width, **sizes))
