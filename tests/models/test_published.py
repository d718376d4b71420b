"""The config readers on published models' values, against what transformers builds of them without weights."""

import copy
import json
import math
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from kodkod.checkpoint.headers import Entry
from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.views import architecture_of
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.models.latent import LatentAttentionSpec
from kodkod.models.registry import read_architecture
from kodkod.models.specs import DeltaNetSpec, MoeSpec
from tests.models.published import BILLIONS, PUBLISHED

MANY_EXPERTS = (
    "GLM-4.5",
    "GLM-4.5-Air",
    "GLM-4.7-Flash",
    "gpt-oss-120b",
    "Mistral-Small-4",
    "Qwen3-30B-A3B",
    "Qwen3.5-35B-A3B",
    "Qwen3.5-122B-A10B",
)
LARGE = (*MANY_EXPERTS, "gemma-4-E2B-it", "gemma-4-E4B-it", "gemma-4-12B-it", "gemma-4-26B-A4B-it")
NAMES = [pytest.param(name, marks=pytest.mark.slow) if name in LARGE else name for name in PUBLISHED]
VISION = ("vision_tower.", "multi_modal_projector.", "visual.")


def transformers_config(values):
    return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))


def resaved(values):
    return json.loads(transformers_config(values).to_json_string())


def shallow(values):
    """With as many layers as the longest pattern has."""
    values = copy.deepcopy(values)
    text = values.get("text_config", values)
    if text.get("num_kv_shared_layers"):
        return values
    text["num_hidden_layers"] = layers = 6 if values["model_type"].startswith("gemma") else 4
    text |= {key: text[key][:layers] for key in ("layer_types", "no_rope_layers") if key in text}
    return values


def _saved_buffers(model):
    return {key: x for key, x in model.named_buffers() if key in model.state_dict()}


@cache
def built(name):
    """The model, and the shapes of the text model's tensors under the names that it is saved with."""
    values = shallow(PUBLISHED[name])
    config = transformers_config(values)
    if getattr(config, "vision_config", None):
        config.vision_config.num_hidden_layers = config.vision_config.depth = 1
    if name.startswith("Mistral-Small"):  # its config has no flag. transformers unties it on finding a stored head
        config.tie_word_embeddings = False
    with torch.device("meta"):
        kind = getattr(transformers, values["architectures"][0], None)  # IQuest-Coder has no class of its own
        model = (kind or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])(config)
    saved = revert_weight_conversion(model, dict(model.named_parameters()) | _saved_buffers(model))
    return model, {key: tuple(x.shape) for key, x in saved.items() if not key.removeprefix("model.").startswith(VISION)}


def weights_in(model, *, own_head):
    """But for biases and a delta-net's constants."""
    norms = [model.norm, *(norm for block in model.blocks for norm in block.norms)]
    matrices = [model.head] * (1 + own_head) + [matrix for block in model.blocks for matrix in block.matrices]
    for block in model.blocks:
        if isinstance(block.mlp, MoeSpec):
            matrices += filter(None, (block.mlp.router, block.mlp.shared_gate))
        if isinstance(block.attention, DeltaNetSpec):
            matrices += block.attention.strength, block.attention.decay
        if isinstance(block.attention, LatentAttentionSpec):
            matrices.append(block.attention.up)
        if own := getattr(block, "per_layer", None):
            matrices += own.gate, own.output
    others = sum(map(math.prod, model.plain.values()))
    return sum(norm.width for norm in norms) + sum(matrix.size for matrix in matrices) + others


def check_rope(rope, decoder, layer):
    """The sines and cosines at position 1, in a short context and in the longest."""
    rotary, config = type(decoder.rotary_emb)(decoder.config), decoder.config
    kind = [config.layer_types[layer]] if config.model_type.startswith(("gemma3", "gemma4", "olmo3")) else []
    copies = 1 if config.model_type == "gpt_oss" else 2  # of each pair in a table
    for length in (2, config.max_position_embeddings):
        positions = torch.tensor([[1, length - 1]])
        positions = positions.expand(3, 1, 2) if "mrope_section" in config.rope_parameters else positions
        cos, sin = (table[0, 0].chunk(copies)[0].double() for table in rotary(torch.ones(1), positions, *kind))
        frequencies = torch.tensor(rope.within(length).frequencies, dtype=torch.float64)
        torch.testing.assert_close(frequencies, torch.atan2(sin, cos), rtol=1e-5, atol=0)
        assert torch.hypot(sin, cos).tolist() == pytest.approx([rope.magnitude] * len(sin))
    parameters = config.rope_parameters
    growth = parameters.get("llama_4_scaling_beta"), parameters.get("original_max_position_embeddings")
    assert rope.query_growth == (growth if growth[0] else None)


def check_attention(spec, decoder, layer):
    config, theirs = decoder.config, decoder.layers[layer].self_attn
    window = getattr(theirs, "sliding_window", getattr(config, "sliding_window", None))
    rotates = getattr(theirs, "use_rope", True)
    if config.model_type == "exaone4" and not theirs.is_sliding:
        window, rotates = None, window is None
    longest = config.max_position_embeddings
    assert min(spec.window or longest, longest) == min(window or longest, longest)
    assert (spec.head_dim, spec.heads) == (theirs.head_dim, config.num_attention_heads)
    assert spec.scale == pytest.approx(theirs.scaling)
    assert spec.softcap == getattr(theirs, "attn_logit_softcapping", None)
    if rotates:
        check_rope(spec.rope, decoder, layer)
    else:
        assert not spec.rope.frequencies


@pytest.mark.parametrize("layout", [copy.copy, resaved], ids=["published", "resaved"])
@pytest.mark.parametrize("name", NAMES)
def test_a_reader_describes_what_transformers_builds(name, layout):
    whole, shapes = built(name)
    decoder = whole.get_decoder()
    config = decoder.config
    entries = {key: Entry(Path(name), "BF16", shape, 0, 2 * math.prod(shape)) for key, shape in shapes.items()}
    checkpoint = Checkpoint.of_headers(Path(name), layout(shallow(PUBLISHED[name])), [entries])
    model = architecture_of(checkpoint)
    StoredModel(checkpoint, model)  # finds each tensor, and checks its shape

    plain = {key for block in model.blocks for key in block.plain if len(shapes[key]) != 2}
    own_head = whole.get_output_embeddings().weight is not whole.get_input_embeddings().weight
    stored = sum(math.prod(shapes[key]) for key in shapes.keys() - plain if not key.endswith((".bias", "_proj_bias")))
    assert weights_in(model, own_head=own_head) == stored
    assert model.tied == checkpoint.config.get("tie_word_embeddings", not own_head)
    assert model.positions == {"AFM-4.5B": 20 * 4096}.get(name, config.max_position_embeddings)  # what its YaRN reaches
    assert model.softcap == getattr(config, "final_logit_softcapping", None)
    unit = getattr(config, "residual_multiplier", 1)  # Granite's residual is kept divided by this
    scale = getattr(decoder.embed_tokens, "scalar_embed_scale", getattr(config, "embedding_multiplier", 1))
    assert model.embedding_scale == pytest.approx(scale / unit)
    for layer, (block, theirs) in enumerate(zip(model.blocks, decoder.layers, strict=True)):
        inner = block.attention.norms if isinstance(block.attention, LatentAttentionSpec) else ()
        assert {norm.eps for norm in (model.norm, *block.norms) if norm not in inner} == {config.rms_norm_eps / unit**2}
        if isinstance(spec := block.attention, DeltaNetSpec):
            net = theirs.linear_attn
            assert (spec.key_heads, spec.key_dim, spec.taps) == (net.num_k_heads, net.head_k_dim, net.conv_kernel_size)
        elif isinstance(spec, LatentAttentionSpec):
            own = theirs.self_attn
            assert {norm.eps for norm in inner} == {
                own.q_a_layernorm.variance_epsilon,
                own.kv_a_layernorm.variance_epsilon,
            }
            assert (spec.scale, spec.rope.interleaved) == (pytest.approx(own.scaling), config.rope_interleave)
            check_rope(spec.rope, decoder, layer)
        else:
            check_attention(spec, decoder, layer)
        if isinstance(block.mlp, MoeSpec):
            router = getattr(theirs, "router", None) or getattr(theirs.mlp, "gate", None) or theirs.mlp.router
            assert (block.mlp.active, block.mlp.normalised) == (
                getattr(config, "top_k_experts", None) or router.top_k,
                getattr(router, "norm_topk_prob", True),
            )


@pytest.mark.parametrize("name", NAMES)
def test_a_whole_model_has_its_size_and_reads_the_same_when_resaved(name):
    published, again = (read_architecture(layout(PUBLISHED[name]), name) for layout in (copy.copy, resaved))
    assert weights_in(published, own_head=not published.tied) / 1e9 == pytest.approx(BILLIONS[name], abs=0.006)
    assert again.blocks == published.blocks
