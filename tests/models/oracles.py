"""Families that transformers lacks, put together from its modules. Importing this makes them known to it."""

import math

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, Qwen2Config, Qwen2ForCausalLM
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP


class MiMoConfig(Qwen2Config):
    model_type = "mimo"


class MiMoForCausalLM(Qwen2ForCausalLM):
    config_class = MiMoConfig


class DeciLMConfig(LlamaConfig):
    model_type = "nemotron-nas"


class _NoAttention(nn.Module):
    def forward(self, hidden_states, **_):
        return torch.zeros_like(hidden_states), None


class _NoMlp(nn.Module):
    def forward(self, hidden_states):
        return torch.zeros_like(hidden_states)


class DeciLMForCausalLM(LlamaForCausalLM):
    config_class = DeciLMConfig

    def __init__(self, config):
        super().__init__(config)
        config.use_cache = False
        usual = {"hidden_size": config.hidden_size, "num_attention_heads": config.num_attention_heads}
        usual |= {"attn_implementation": "eager"}
        for index, (layer, block) in enumerate(zip(self.model.layers, config.block_configs, strict=True)):
            layer.self_attn, layer.mlp = _NoAttention(), _NoMlp()
            if block["attention"]["no_op"]:
                layer.input_layernorm = nn.Identity()
            else:
                kv_heads = config.num_attention_heads // block["attention"]["n_heads_in_group"]
                layer.self_attn = LlamaAttention(LlamaConfig(**usual, num_key_value_heads=kv_heads), index)
            if block["ffn"]["no_op"]:
                layer.post_attention_layernorm = nn.Identity()
            else:
                width = 256 * math.ceil(int(2 * block["ffn"]["ffn_mult"] * config.hidden_size / 3) / 256)
                layer.mlp = LlamaMLP(LlamaConfig(**usual, intermediate_size=width))


for _model in (MiMoForCausalLM, DeciLMForCausalLM):
    AutoConfig.register(_model.config_class.model_type, _model.config_class)
    AutoModelForCausalLM.register(_model.config_class, _model)
