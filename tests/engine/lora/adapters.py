"""Adapters for the tests: written by hand, or made and run by PEFT on a model's dequantized weights."""

import json
import warnings

import torch
from safetensors.torch import save_file

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.registry import find_linear, has_linear
from kodkod.engine.formats.views import architecture_of
from kodkod.kernels.reference.dequantize import dequantize
from tests import tiny

EVERY_MATRIX = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def architecture_in(model):
    return architecture_of(Checkpoint(model))


def random_adapter(folder, model, *, seed=0, rank=4, tensors=None, **config):
    """A strong LoRA on every matrix of the blocks of the `model` folder, made without PEFT.

    `tensors` adds or replaces tensors by their name in the model, or removes them with `tiny.ABSENT`.
    """
    generator, made = torch.Generator().manual_seed(seed), {}
    for matrix in (matrix for block in architecture_in(model).blocks for matrix in block.matrices):
        down = torch.randn(rank, matrix.in_features, generator=generator) / matrix.in_features**0.5
        made[f"{matrix.name}.lora_A.weight"] = down
        made[f"{matrix.name}.lora_B.weight"] = torch.randn(matrix.out_features, rank, generator=generator) / rank**0.5
    made = {f"base_model.model.{name}": x for name, x in (made | (tensors or {})).items() if x is not tiny.ABSENT}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(made, folder / "adapter_model.safetensors")
    values = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": EVERY_MATRIX}
    (folder / "adapter_config.json").write_text(json.dumps(values | config))
    return folder


def gptq(folder, family="llama", **overrides):
    """Like `tiny.exl2`, in groups of 32 behind a permutation."""

    def linear(inputs, outputs, gains, generator):
        groups = inputs // 32
        return {
            "qweight": torch.randint(-(2**31), 2**31, (inputs // 8, outputs), generator=generator, dtype=torch.int32),
            "qzeros": torch.full((groups, outputs // 8), 0x67676767, dtype=torch.int32),
            "scales": (gains * (0.5 + torch.rand(groups, outputs, generator=generator)) / 4.6).half(),
            "g_idx": torch.randperm(inputs, generator=generator, dtype=torch.int32) // 32,
        }

    sizes = tiny._QUANTIZED_SIZES | {"num_hidden_layers": 1, "quantization_config": {"quant_method": "gptq"}}
    return tiny._build(folder, tiny._config(family, sizes | overrides), linear, torch.float16, seed=0)


def dequantized(folder):
    """Transformers' float32 model with the weights in this folder."""
    from transformers import AutoConfig, AutoModelForCausalLM

    checkpoint, architecture = Checkpoint(folder), architecture_in(folder)
    stored_head = has_linear(checkpoint, "lm_head")
    values = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    config = AutoConfig.for_model(**values | {"tie_word_embeddings": not stored_head})
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    matrices = [matrix for block in architecture.blocks for matrix in block.matrices]
    weights = {}
    for matrix in matrices + [architecture.head] * stored_head:
        linear = find_linear(checkpoint, matrix.name, matrix.in_features, matrix.out_features)
        if linear.format.quantized:
            weights[f"{matrix.name}.weight"] = dequantize(linear.read(torch.device("cpu")))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(weights[name] if name in weights else checkpoint.read(name)[: len(parameter)])
    return model.eval()


def peft_adapter(folder, model, *, seed=0, spread=0.05, **config):
    """Has PEFT save an adapter for the `model` folder, after noise has stood in for training."""
    import peft

    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": EVERY_MATRIX}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = peft.get_peft_model(dequantized(model), peft.LoraConfig(**defaults | config))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += spread * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
    return folder


def peft_logits(model, adapters, tokens):
    import peft

    names = [f"adapter{index}" for index in range(len(adapters))]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = peft.PeftModel.from_pretrained(dequantized(model), adapters[0].folder, names[0])
        for name, adapter in zip(names[1:], adapters[1:], strict=True):
            adapted.load_adapter(adapter.folder, name)
        adapted.base_model.set_adapter(names)
        for layer in adapted.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                for name, adapter in zip(names, adapters, strict=True):
                    layer.set_scale(name, adapter.scaling)
        return adapted.eval()(torch.tensor([tokens])).logits[0]
