"""Finds a config's family. Free of torch, so a download can be refused from its config alone."""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

from kodkod.errors import KodkodError
from kodkod.models.config import Config
from kodkod.models.families.cohere import cohere, cohere2, cohere2_vision
from kodkod.models.families.deci import deci
from kodkod.models.families.deepseek import deepseek_v3, glm4_moe_lite, mistral4
from kodkod.models.families.ernie import ernie4_5
from kodkod.models.families.gemma import gemma2, gemma3
from kodkod.models.families.gemma4 import gemma4, gemma4_unified
from kodkod.models.families.glm import glm, glm4
from kodkod.models.families.glm_moe import dots1, glm4_moe, solar_open
from kodkod.models.families.gpt_oss import gpt_oss
from kodkod.models.families.granite import granite, granite_hybrid
from kodkod.models.families.hyperclovax import hyperclovax, hyperclovax_vision
from kodkod.models.families.llama import iquest_coder, llama, seed_oss
from kodkod.models.families.mimo import mimo
from kodkod.models.families.mistral import ministral3, mistral, mistral3, mixtral
from kodkod.models.families.muse import muse_glimmer
from kodkod.models.families.nemotron_h import nemotron_h
from kodkod.models.families.olmo import exaone4, olmo2, olmo3
from kodkod.models.families.phi import phi3
from kodkod.models.families.qwen import qwen2, qwen3, qwen3_moe
from kodkod.models.families.qwen3_5 import qwen3_5, qwen3_5_moe, qwen3_next
from kodkod.models.families.qwen4 import qwen4, qwen4_exp, qwen4_moe
from kodkod.models.families.qwen_vl import qwen2_5_vl, qwen2_vl, qwen3_vl, qwen3_vl_moe
from kodkod.models.families.smollm import smollm3
from kodkod.models.families.ungated import apertus, arcee
from kodkod.models.specs import Architecture
from kodkod.models.window import per_layer_values
from kodkod.protocol.types import RopeScaling
from kodkod.system.nearest import nearest_families

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "ApertusForCausalLM": apertus,
    "ArceeForCausalLM": arcee,
    "Cohere2ForCausalLM": cohere2,
    "Cohere2VisionForConditionalGeneration": cohere2_vision,
    "CohereForCausalLM": cohere,
    "DeciLMForCausalLM": deci,
    "DeepseekV3ForCausalLM": deepseek_v3,
    "Dots1ForCausalLM": dots1,
    "Ernie4_5_ForCausalLM": ernie4_5,
    "Ernie4_5ForCausalLM": ernie4_5,
    "Exaone4ForCausalLM": exaone4,
    "Gemma2ForCausalLM": gemma2,
    "Gemma3ForCausalLM": gemma3,
    "Gemma3ForConditionalGeneration": gemma3,
    "Gemma4ForCausalLM": gemma4,
    "Gemma4ForConditionalGeneration": gemma4,
    "Gemma4UnifiedForCausalLM": gemma4_unified,
    "Gemma4UnifiedForConditionalGeneration": gemma4_unified,
    "GlmForCausalLM": glm,
    "Glm4ForCausalLM": glm4,
    "Glm4MoeForCausalLM": glm4_moe,
    "Glm4MoeLiteForCausalLM": glm4_moe_lite,
    "GptOssForCausalLM": gpt_oss,
    "GraniteForCausalLM": granite,
    "GraniteMoeHybridForCausalLM": granite_hybrid,
    "HCXVisionV2ForCausalLM": hyperclovax_vision,
    "HyperCLOVAXForCausalLM": hyperclovax,
    "HyperCLOVAXVisionV2ForConditionalGeneration": hyperclovax_vision,
    "IQuestCoderForCausalLM": iquest_coder,
    "LlamaForCausalLM": llama,
    "MiMoForCausalLM": mimo,
    "Ministral3ForCausalLM": ministral3,
    "MistralForCausalLM": mistral,
    "Mistral3ForConditionalGeneration": mistral3,
    "Mistral4ForCausalLM": mistral4,
    "MixtralForCausalLM": mixtral,
    "MuseGlimmerForConditionalGeneration": muse_glimmer,
    "NemotronH_Nano_Omni_Reasoning_V3": nemotron_h,
    "NemotronH_Omni_Reasoning_V3": nemotron_h,
    "NemotronHForCausalLM": nemotron_h,
    "NemotronHPuzzleForCausalLM": nemotron_h,
    "Olmo2ForCausalLM": olmo2,
    "Olmo3ForCausalLM": olmo3,
    "Phi3ForCausalLM": phi3,
    "Qwen2_5_VLForConditionalGeneration": qwen2_5_vl,
    "Qwen2ForCausalLM": qwen2,
    "Qwen2VLForConditionalGeneration": qwen2_vl,
    "Qwen3ForCausalLM": qwen3,
    "Qwen3MoeForCausalLM": qwen3_moe,
    "Qwen3NextForCausalLM": qwen3_next,
    "Qwen3_5ForCausalLM": qwen3_5,
    "Qwen3_5ForConditionalGeneration": qwen3_5,
    "Qwen3_5MoeForCausalLM": qwen3_5_moe,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5_moe,
    "Qwen3VLForConditionalGeneration": qwen3_vl,
    "Qwen3VLMoeForConditionalGeneration": qwen3_vl_moe,
    "Qwen4ExpForCausalLM": qwen4_exp,
    "Qwen4ExpForConditionalGeneration": qwen4_exp,
    "Qwen4ForCausalLM": qwen4,
    "Qwen4ForConditionalGeneration": qwen4,
    "Qwen4MoeForCausalLM": qwen4_moe,
    "Qwen4MoeForConditionalGeneration": qwen4_moe,
    "SeedOssForCausalLM": seed_oss,
    "SmolLM3ForCausalLM": smollm3,
    "SolarOpenForCausalLM": solar_open,
}

_WRAPPED = (
    ("language_model.model", "language_model.lm_head"),
    ("model.language_model", "lm_head"),
    ("model.language_model.model", "model.language_model.lm_head"),
    ("backbone", "lm_head"),
    ("language_model.backbone", "language_model.lm_head"),
)
"""Where a checkpoint may keep its decoder and its head, if not under Llama's names."""

_INNER_HEAD = "model.language_model.lm_head"  # HyperCLOVA X Vision's, under either prefix
_MATRIX_SUFFIXES = "weight", "weight_packed", "qweight", "q_weight", "trellis"


def read_architecture(
    values: Mapping[str, Any], where: str, tensors: Container[str] = (), rope: RopeScaling | None = None
) -> Architecture:
    """The layers that a config.json describes. `where` names the model in messages, and the names of its `tensors`
    tell which prefix they have. Of a multimodal model, this is the part for text."""
    config = Config(values, f"The config.json of {where}")
    family = _family(config, where)
    if key := next(filter(config.has, ("text_config", "llm_config")), None):
        text = config.section(key)
        config = text.varied(tie_word_embeddings=True) if config.flag("tie_word_embeddings", False) else text
    for prefix, head in _WRAPPED:
        if any(
            f"{prefix}.{name}" in tensors
            for name in ("embed_tokens.weight", "norm.weight", "norm_f.weight", "hyper_connection_mixer.hc_norm.weight")
        ):
            config = replace(config, prefix=prefix, head=head)
    if any(f"{_INNER_HEAD}.{suffix}" in tensors for suffix in _MATRIX_SUFFIXES):
        config = replace(config, head=_INNER_HEAD)
    _check_common_keys(config, sizes_by_layer=family in (gemma4, gemma4_unified))
    return family(replace(config, rope=rope or config.rope))


def _family(config: Config, where: str) -> Callable[[Config], Architecture]:
    model_type, names = config.text("model_type", ""), config.texts("architectures")
    if not names and not model_type:
        raise KodkodError(f"{config.where} names no architecture. Restore the model's own config.json.")
    stem = model_type.removesuffix("_text").replace("_", "")
    for name, family in FAMILIES.items():
        # model_type alone cannot tell a language model from a classifier, so it is only the fallback.
        if name.lower() == names[0].lower() if names else name.split("For")[0].replace("_", "").lower() == stem:
            return family
    unknown = names[0] if names else model_type
    raise KodkodError(
        f"{where} has the architecture '{unknown:.80}', which kodkod does not support. "
        f"{nearest_families(unknown, FAMILIES)}"
    )


def _check_common_keys(config: Config, *, sizes_by_layer: bool) -> None:
    """The keys by which transformers lets any model attend otherwise, or differ by layer."""
    config.only("is_causal", True)
    config.only("attention_chunk_size")
    config.only("clip_qkv")
    if config.has("per_layer_config") and not sizes_by_layer:
        for layer in range(config.count("num_hidden_layers")):
            per_layer_values(config, layer, ())
