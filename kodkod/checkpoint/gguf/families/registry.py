"""The reader for each `general.architecture`."""

from collections.abc import Callable

from kodkod.checkpoint.gguf.families.cohere import cohere2, command_r
from kodkod.checkpoint.gguf.families.deci import deci
from kodkod.checkpoint.gguf.families.deepseek import deepseek2, mistral4
from kodkod.checkpoint.gguf.families.gemma import gemma2, gemma3
from kodkod.checkpoint.gguf.families.gemma4 import gemma4
from kodkod.checkpoint.gguf.families.glm import chatglm, glm4
from kodkod.checkpoint.gguf.families.glm_moe import dots1, glm4_moe
from kodkod.checkpoint.gguf.families.gpt_oss import gpt_oss
from kodkod.checkpoint.gguf.families.granite import granite
from kodkod.checkpoint.gguf.families.llama import ernie4_5, llama, mistral3, seed_oss, smollm3
from kodkod.checkpoint.gguf.families.mamba import granite_hybrid, nemotron_h
from kodkod.checkpoint.gguf.families.muse import muse_glimmer
from kodkod.checkpoint.gguf.families.olmo import exaone4, olmo2
from kodkod.checkpoint.gguf.families.phi import phi3
from kodkod.checkpoint.gguf.families.qwen import qwen2, qwen3, qwen3_moe
from kodkod.checkpoint.gguf.families.qwen3_5 import qwen3_5, qwen3_5_moe, qwen3_next
from kodkod.checkpoint.gguf.families.qwen4 import qwen4_exp
from kodkod.checkpoint.gguf.families.qwen_vl import qwen3_vl, qwen3_vl_moe
from kodkod.checkpoint.gguf.families.ungated import apertus, arcee
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout

FAMILIES: dict[str, Callable[[ModelKeys], Layout]] = {
    "apertus": apertus,
    "arcee": arcee,
    "chatglm": chatglm,
    "cohere2": cohere2,
    "command-r": command_r,
    "deci": deci,
    "deepseek2": deepseek2,
    "dots1": dots1,
    "ernie4_5": ernie4_5,
    "exaone4": exaone4,
    "gemma2": gemma2,
    "gemma3": gemma3,
    "gemma4": gemma4,
    "glm4": glm4,
    "glm4moe": glm4_moe,
    "gpt-oss": gpt_oss,
    "granite": granite,
    "granitehybrid": granite_hybrid,
    "llama": llama,
    "mistral3": mistral3,
    "mistral4": mistral4,
    "muse-glimmer": muse_glimmer,
    "nemotron_h": nemotron_h,
    "nemotron_h_moe": nemotron_h,
    "olmo2": olmo2,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen2vl": qwen2,
    "qwen3": qwen3,
    "qwen35": qwen3_5,
    "qwen35moe": qwen3_5_moe,
    "qwen3moe": qwen3_moe,
    "qwen3next": qwen3_next,
    "qwen3vl": qwen3_vl,
    "qwen3vlmoe": qwen3_vl_moe,
    "qwen4exp": qwen4_exp,
    "seed_oss": seed_oss,
    "smollm3": smollm3,
}
