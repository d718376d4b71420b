"""Checkpoints in each format, with enough heads and features for three ranks."""

import torch

from tests import tiny
from tests.engine.lora import adapters

EXL2, EXL3 = (tiny.VECTORS / name / "tiny-llama" for name in ("exl2", "exl3"))
ROUNDING = 2e-3
"""Of a logit. Ranks add in another order, which moves a few values of the FP16 cache by one step."""
SPLITS = [(1, 1), (3, 1), (1, 1, 1), (1, 4, 2)]
SIZES = {
    "hidden_size": 192,
    "intermediate_size": 448,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "num_hidden_layers": 2,
}


def gptq_in_order(folder, family="llama", **overrides):
    """Groups of 128, so that a cut between heads of 64 falls inside one."""

    def linear(inputs, outputs, gains, generator):
        groups = -(-inputs // 128)
        return {
            "qweight": torch.randint(-(2**31), 2**31, (inputs // 8, outputs), generator=generator, dtype=torch.int32),
            "qzeros": torch.randint(0, 2**31, (groups, outputs // 8), generator=generator, dtype=torch.int32)
            & 0x11111111
            | 0x66666666,
            "scales": (gains * (0.5 + torch.rand(groups, outputs, generator=generator)) / 4.6).half(),
            "g_idx": torch.arange(inputs, dtype=torch.int32) // 128,
        }

    settings = {"quantization_config": {"quant_method": "gptq", "group_size": 128}}
    return tiny._build(folder, tiny._config(family, settings | overrides), linear, torch.float16, seed=0)


BUILDERS = {
    "plain": tiny.dense,
    "exl2": tiny.exl2,
    "exl3": tiny.exl3,
    "gptq": gptq_in_order,
    "act-order": adapters.gptq,
}


def build(folder, format, family="llama", **overrides):
    return BUILDERS[format](folder, family, **SIZES | overrides)
