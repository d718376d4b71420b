"""The newer families' names and configs, and their way through the planner, adapters and `kodkod eval`."""

import contextlib

import pytest
import torch
from safetensors.torch import load_file, save_file

from kodkod.checkpoint.reader import Checkpoint
from kodkod.commands.eval import forward
from kodkod.commands.eval.subject import EvalSubject
from kodkod.engine.core import Engine
from kodkod.engine.loading.loader import load_base
from kodkod.errors import KodkodError
from kodkod.kernels.cpu.offloaded_experts import OffloadedExperts
from kodkod.models.registry import read_architecture
from kodkod.protocol.types import Adapter, CacheMode, LoadOptions
from kodkod.text.tokenizer import Tokenizer
from tests import families, tiny
from tests.cases import slow_but
from tests.engine.forward import load, logits
from tests.engine.loading.test_footprint import Peak, heavy_traffic, held_bytes, options_for, planned
from tests.engine.lora import adapters
from tests.engine.parallel.threads import Ranks
from tests.kernels.device import DEVICE, WIDE, marked, unlaunched
from tests.models.test_family_serving import FP16_TOLERANCE, TOKENS, assert_close, each

PROMPT = TOKENS[:40]


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", metadata={"format": "pt"})


def test_the_other_multimodal_prefix_is_found(tmp_path):
    folder = families.build(tmp_path, "mistral3")
    expected = families.expected_logits(folder, PROMPT)

    def renamed(name):
        return name.replace("language_model.model.", "model.language_model.").removeprefix("language_model.")

    rewrite(folder, lambda tensors: {renamed(name): tensor for name, tensor in tensors.items()})
    assert_close(logits(load(folder), PROMPT), expected, "mistral3")


def stack_experts(tensors):
    """As Qwen3.5 is published."""
    for stem in {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{stem}.{index}.{part}_proj.weight") for index in range(6)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 1), f"{stem}.down_proj": down}
    return tensors


def test_experts_may_be_stacked_but_not_transposed(tmp_path):
    folder = families.build(tmp_path, "qwen3.5-moe", moe_intermediate_size=32)
    rewrite(folder, stack_experts)
    assert_close(logits(load(folder), PROMPT), families.expected_logits(folder, PROMPT), "qwen3.5-moe")
    rewrite(folder, lambda tensors: {n: x.mT.contiguous() if "experts.down" in n else x for n, x in tensors.items()})
    with pytest.raises(KodkodError, match=r"experts\.down_proj' .* has shape \[6, 32, 128\]"):
        load(folder)


def test_gptq_keeps_phis_matrices_fused(tmp_path):
    split, fused = (adapters.gptq(tmp_path / name) for name in ("split", "fused"))
    groups = {"self_attn.qkv_proj": ("q", "k", "v"), "mlp.gate_up_proj": ("gate", "up")}
    stored = {name: tensor.clone() for name, tensor in load_file(split / "model.safetensors").items()}
    joined = dict(stored)
    for whole, parts in groups.items():
        names = [f"model.layers.0.{whole.partition('.')[0]}.{part}_proj" for part in parts]
        for suffix in ("qweight", "qzeros", "scales"):
            joined[f"model.layers.0.{whole}.{suffix}"] = torch.cat([joined.pop(f"{n}.{suffix}") for n in names], 1)
        joined[f"model.layers.0.{whole}.g_idx"] = order = [joined.pop(f"{name}.g_idx") for name in names][0]  # noqa: RUF015
        stored |= {f"{name}.g_idx": order.clone() for name in names}
    rewrite(split, lambda _: stored)
    rewrite(fused, lambda _: joined)
    tiny.edit_config(fused, architectures=["Phi3ForCausalLM"], model_type="phi3")
    expected = logits(load(split), PROMPT)
    assert torch.equal(logits(load(fused), PROMPT), expected)
    assert_close(Ranks(fused, (1, 1)).run(lambda share: logits(share, PROMPT)), expected, "phi3")


def test_longrope_takes_its_short_factors_in_a_short_context(tmp_path):
    folder = families.build(tmp_path, "phi4-mini")
    got = logits(load(folder, max_seq_len=32), PROMPT[:32])
    assert_close(got, families.expected_logits(folder, PROMPT[:32]), "phi4-mini")


def test_the_first_glm_4_has_no_result_norms(tmp_path):
    folder = families.build(tmp_path, "glm", head_dim=32)
    assert_close(logits(load(folder), PROMPT), families.expected_logits(folder, PROMPT), "glm")


def test_qwen3_moe_may_have_dense_layers(tmp_path):
    folder = families.build(tmp_path, "qwen3-moe", mlp_only_layers=[0], norm_topk_prob=True)
    assert_close(logits(load(folder), PROMPT), families.expected_logits(folder, PROMPT), "qwen3-moe")


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("mistral3", {"text_config": {"model_type": "llama"}}, "text model of type 'llama'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "false in a model that generates text"),
        ("gemma2", {"layer_types": ["sliding_attention"]}, "for each layer"),
        (
            "phi3",
            {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}},
            "16 positive numbers",
        ),
        ("phi3", {"partial_rotary_factor": 0.1}, "whole pairs"),
        ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 3}, r"at most the number of experts \(2\)"),
        ("smollm3", {"no_rope_layers": [1]}, "for each layer"),
        ("qwen3_5_text", {}, "at least one full_attention"),
        ("qwen3_5_text", {"linear_num_key_heads": 5}, "a divisor of linear_num_value_heads"),
    ],
)
def test_a_wrong_config_is_refused_by_its_key(kind, settings, message):
    with pytest.raises(KodkodError, match=message):
        read_architecture(families._SIZES | {"model_type": kind} | settings, "tiny")


@pytest.mark.parametrize("backend_name", slow_but(["reference", "auto", "tuned"], "reference"))
@pytest.mark.parametrize("name", each("gemma3", "qwen3.5-moe"))
def test_planned_memory_is_what_an_engine_holds(tmp_path, name, backend_name):
    folder = families.quantized(tmp_path, name, "exl2")
    options = options_for(folder, backend_name, max_seq_len=1024, max_batch_size=2, cache_mode=CacheMode(8, 4))
    with unlaunched() if backend_name == "tuned" else contextlib.nullcontext():
        base = load_base(Checkpoint(folder), options)
        engine = Engine(base.model, Tokenizer(folder), options, graphs=False)
    assert held_bytes(engine) == pytest.approx(planned(base).held, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("backend_name", ["auto", "reference"])
@pytest.mark.parametrize("name", ["gemma2", "mixtral", "nemotron-h", "qwen3.5-moe", "qwen4-exp"])
def test_steps_stay_within_the_planned_scratch(tmp_path, name, backend_name):
    folder = families.quantized(tmp_path, name, "exl2")
    base = load_base(Checkpoint(folder), options_for(folder, backend_name))
    with Peak() as peak:
        heavy_traffic(Engine(base.model, Tokenizer(folder), base.options, graphs=False), 0)
    assert peak.bytes <= planned(base).scratch


@pytest.mark.parametrize("name", slow_but(["cohere", "gemma3", "muse-glimmer", "qwen3.5"], "gemma3", "qwen3.5"))
def test_an_adapter_equals_its_merged_model(tmp_path, name):
    folder = families.build(tmp_path / "model", name)
    norm = next(key for key in load_file(folder / "model.safetensors") if key.endswith("0.input_layernorm.weight"))
    adapter = adapters.random_adapter(tmp_path / "lora", folder, tensors={norm: torch.linspace(-0.5, 0.5, 128)})
    got = logits(load(folder, max_seq_len=64, adapters=(Adapter(adapter, 0.5),)), PROMPT)
    update = {
        key.removeprefix("base_model.model."): x for key, x in load_file(adapter / "adapter_model.safetensors").items()
    }

    def merged(tensors):
        for key in (key for key in update if "lora_A" in key):
            tensors[key.replace(".lora_A", "")] += 0.5 * update[key.replace("lora_A", "lora_B")] @ update[key]
        return tensors | {norm: (tensors[norm] + update[norm]) / 2}

    rewrite(folder, merged)
    assert_close(got, families.expected_logits(folder, PROMPT), name)


def test_an_adapter_of_experts_is_refused(tmp_path):
    folder = families.build(tmp_path / "model", "mixtral")
    with pytest.raises(KodkodError, match="cannot adapt experts"):
        load(folder, adapters=(Adapter(adapters.random_adapter(tmp_path / "lora", folder)),))


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_eval_sees_every_position(tmp_path, name):
    folder = families.build(tmp_path, name)
    subject = EvalSubject.open(LoadOptions(folder, devices=("cpu",), kernels="reference"), 800)
    model, row = forward.load_subject(subject, 800, lambda done, total: None), TOKENS + TOKENS[:200]
    got = torch.cat([piece for _, _, piece in forward.log_probabilities(subject, model, [row, row])])
    assert_close(got, families.expected_logits(folder, row).log_softmax(-1).repeat(2, 1), name)


@pytest.mark.slow
@marked(WIDE)
def test_the_first_mixtures_may_keep_their_experts_on_the_cpu(tmp_path):
    folder = families.build(tmp_path, "mixtral")
    model = load(folder, devices=(str(DEVICE),), kernels="tuned", max_seq_len=64, cpu_moe_offload_layers=1)
    assert [isinstance(block.mlp.experts, OffloadedExperts) for block in model.segments[0].blocks] == [True, False]
    assert "the experts of 1 layer on cpu" in model.info.summary
    got = logits(model, PROMPT[:8], decodes=2)
    assert_close(got, families.expected_logits(folder, PROMPT[:8]), "mixtral", FP16_TOLERANCE)


@pytest.mark.parametrize(("name", "reason"), [("mixtral", "no GPU is used"), ("glm4", "this model has no experts")])
def test_offloading_experts_warns_where_it_does_nothing(tmp_path, caplog, name, reason):
    load(families.build(tmp_path, name), cpu_moe_offload_layers=1)
    assert f"cpu_moe_offload_layers is ignored, since {reason}" in caplog.text
