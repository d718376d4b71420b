"""What is particular to Granite. The tests of every family cover it too."""

import json
import warnings

import pytest
import torch

from kodkod.errors import KodkodError
from kodkod.models.registry import read_architecture
from kodkod.protocol.types import Adapter
from tests import families
from tests.engine.forward import load, logits
from tests.engine.lora import adapters
from tests.engine.parallel.threads import Ranks
from tests.granite import granite, original  # noqa: F401
from tests.kernels.device import DEVICE, WIDE, marked
from tests.models.published import PUBLISHED
from tests.models.test_family_serving import FP16_TOLERANCE, TOKENS, TOLERANCE, assert_close

PROMPT = TOKENS[:40]
MULTIPLIERS = ["embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"]


@pytest.mark.wide
def test_the_tiny_model_shows_each_multiplier(tmp_path):
    """Otherwise the comparisons with transformers could pass with one of them left out."""
    folder = families.build(tmp_path, "granite4")
    expected, config = families.expected_logits(folder, PROMPT), json.loads((folder / "config.json").read_text())
    scaled_epsilon = {"rms_norm_eps": config["rms_norm_eps"] * config["residual_multiplier"] ** 2}
    for change in [*({key: 1.0} for key in MULTIPLIERS), scaled_epsilon]:
        (folder / "config.json").write_text(json.dumps(config | change))
        assert (logits(load(folder), PROMPT) - expected).abs().max() > 5 * TOLERANCE, change


@pytest.mark.wide
def test_a_tied_model_without_position_encoding(tmp_path):
    folder = families.build(tmp_path, "granite4", position_embedding_type="nope", tie_word_embeddings=True)
    assert_close(logits(load(folder), PROMPT), families.expected_logits(folder, PROMPT), "granite4")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["mamba", "conv"] * 14}, "'layer_types' .* mamba or attention for each layer"),
        ({"layer_types": None}, "mamba or attention for each layer"),
        ({"layer_types": ["linear_attention"] * 28}, "at least one full_attention"),
        ({"layer_types": ["mamba", "attention"] * 14, "hidden_act": "relu2"}, "'hidden_act' to 'relu2'"),
        ({"residual_multiplier": 1e-9}, "'residual_multiplier' to 1e-09"),
        ({"logits_scaling": 0}, "'logits_scaling' to 0"),
    ],
)
def test_what_cannot_run_is_refused_by_name(changes, message):
    with pytest.raises(KodkodError, match=message):
        read_architecture(PUBLISHED["granite-4.0-350m"] | changes, "granite")


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("granite4", ["q_proj", "o_proj", "input_linear", "output_linear", "lm_head"]),
        pytest.param("phi3", ["qkv_proj", "gate_up_proj"], marks=pytest.mark.wide),
    ],
)
def test_an_adapter_of_fused_matrices_and_norms_equals_pefts(tmp_path, name, targets):
    import peft
    from transformers import AutoModelForCausalLM

    folder, saved = families.build(tmp_path / "model", name), ["model.norm", "input_layernorm"]
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, modules_to_save=saved)
        theirs = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"), config)
        for parameter in (each for each in theirs.parameters() if each.requires_grad):
            parameter += 0.05 * torch.randn_like(parameter)
        theirs.save_pretrained(tmp_path / "lora")
        expected = theirs.eval()(torch.tensor([PROMPT])).logits[0]
    assert (expected - families.expected_logits(folder, PROMPT)).abs().max() > 1
    stack = (Adapter(tmp_path / "lora"),)
    assert_close(logits(load(folder, max_seq_len=64, adapters=stack), PROMPT), expected, name)
    assert_close(Ranks(folder, (1, 1), adapters=stack).run(lambda share: logits(share, PROMPT)), expected, name)


def test_a_bias_on_the_scaled_head_is_refused(tmp_path):
    folder, vocab = families.build(tmp_path / "model", "granite"), families._SIZES["vocab_size"]
    shapes = {"lora_A.weight": (4, 128), "lora_B.weight": (vocab, 4), "lora_B.bias": (vocab,)}
    head = {f"lm_head.{name}": torch.ones(shape) for name, shape in shapes.items()}
    with pytest.raises(KodkodError, match="head cannot take a bias"):
        load(folder, adapters=(Adapter(adapters.random_adapter(tmp_path / "lora", folder, tensors=head)),))


@pytest.mark.slow
@marked(WIDE)
def test_the_gpu_kernels_match_transformers(tmp_path):
    folder = families.quantized(tmp_path, "granite4", "exl2")
    got = logits(load(folder, devices=(str(DEVICE),), max_seq_len=64, kernels="tuned"), PROMPT[:12], decodes=2)
    assert_close(got, families.expected_logits(folder / "twin", PROMPT[:12]), "granite4", FP16_TOLERANCE)


@pytest.mark.slow
def test_the_real_model_matches_transformers_and_calls_a_tool_when_quantized(granite):  # noqa: F811
    from transformers import AutoTokenizer

    folder = original()
    tokenizer, city = AutoTokenizer.from_pretrained(folder), {"city": {"type": "string"}}
    function = {"name": "get_weather", "description": "The weather in a city."}
    function["parameters"] = {"type": "object", "properties": city, "required": ["city"]}
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "What is the weather in Paris?"}],
        tools=[{"type": "function", "function": function}],
        add_generation_prompt=True,
        return_dict=False,
    )
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call><|end_of_text|>'
    reply = tokenizer.encode(call)
    tokens, rows = prompt + reply[:-1], slice(-len(reply), None)
    expected = families.expected_logits(folder, tokens)
    ours, theirs = logits(load(folder, max_seq_len=256), tokens).log_softmax(1), expected.log_softmax(1)
    assert (theirs.exp() * (theirs - ours)).sum(1).max() < 1e-3  # transformers with an FP16 cache differs by 1e-4
    assert expected[rows].argmax(1).tolist() == reply
    assert logits(load(granite, max_seq_len=256, kernels="auto"), tokens)[rows].argmax(1).tolist() == reply
