"""`kodkod plan` on the newer families' published configs, against sizes worked out by hand."""

import json

import pytest

from kodkod.errors import KodkodError
from kodkod.models.shapes import SHAPES
from kodkod.system.units import GB, MB
from tests.commands.plan.test_command import (
    plan,  # noqa: F401
    text,  # noqa: F401
)
from tests.models.published import BILLIONS, PUBLISHED


@pytest.fixture
def planned(plan, tmp_path, monkeypatch):  # noqa: F811
    def run(name, *flags, ram=64):
        monkeypatch.setattr("kodkod.engine.devices.budgets.available_ram", lambda: ram * GB)
        (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
        return plan(tmp_path / "config.json", "--bpw", "4", *flags)

    return run


def test_gemmas_window_layers_do_not_grow_with_the_context(planned):
    short, long = (planned("gemma-3-27b-it", "--gpus", "48", "--cache-size", length) for length in (32768, 65536))
    assert long["cache_bytes"] - short["cache_bytes"] == 10 * 32768 * 16 * 128 * 2 * 2  # 10 of its 62 layers


def test_gemma_4_31b_at_4_bits_has_32768_tokens_on_24_gb(planned):
    found = planned("gemma-4-31B-it", "--gpus", "24")
    assert found["fits"] and found["max_seq_len"] >= 32768 and not found["changes"]


@pytest.mark.slow
def test_gemma_4_e2b_keeps_its_table_off_the_card_and_caches_only_15_layers(planned):
    flags = "gemma-4-E2B-it", "--gpus", "8", "--cache-mode", "FP16", "--cache-size"
    short, long = (planned(*flags, length, "--max-seq-len", length) for length in (32768, 65536))
    assert long["cache_bytes"] - short["cache_bytes"] == 3 * 32768 * 512 * 2 * 2
    assert short["host_bytes"] == 262144 * (1536 + 35 * 256) * 2 and short["weight_bytes"] < 1.5 * GB
    with pytest.raises(KodkodError, match="last 22 layers share caches"):
        planned(*flags, 4096, "--gpu-layers", 21)
    assert planned(*flags, 4096, "--gpu-layers", 22)["fits"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "flags", "first"),
    [
        ("E2B", ("2.5", "--gpu-layers", "auto"), {35}),
        ("E2B", ("2,3",), {13}),
        ("E4B", ("4", "--gpu-layers", "auto"), range(1, 23)),
    ],
)
def test_gemma_4_is_never_cut_between_layers_that_share_caches(planned, size, flags, first):
    found = planned(f"gemma-4-{size}-it", "--gpus", *flags, "--max-seq-len", 8192)
    assert found["fits"] and found["devices"][0]["layers"] in first


def test_a_recurrent_model_has_a_state_for_each_sequence_and_four_more(planned):
    flags = "Qwen3.5-9B", "--gpus", "24", "--cache-size", 4096, "--draft-mode", "disabled"
    few, many = planned(*flags, "--max-batch-size", 4), planned(*flags)
    assert many["max_batch_size"] == 32
    state = (many["cache_bytes"] - few["cache_bytes"]) / 28
    assert state == pytest.approx(24 * 32 * 128 * 128 * 2, rel=0.08)
    assert few["cache_bytes"] == 8 * state + 8 * (4096 + 64) * 4 * 256 * 2 * 2


def test_the_advice_to_offload_experts_is_the_least_that_fits(planned):
    flags = "Mixtral-8x7B", "--gpus", "12", "--max-seq-len", 8192
    (layers,) = (c["settings"]["cpu_moe_offload_layers"] for c in planned(*flags)["changes"] if "cpu_moe" in c["text"])
    enough, short = (planned(*flags, "--cpu-moe-offload-layers", count) for count in (layers, layers - 1))
    assert enough["fits"] and not short["fits"]
    assert short["weight_bytes"] - enough["weight_bytes"] == pytest.approx(8 * 3 * 4096 * 14336 / 2, abs=4 * MB)
    assert f"The experts of {layers} layers stay on the CPU" in " ".join(enough["notes"])


@pytest.mark.slow
def test_glm_air_and_its_mtp_head_fit_24_gb_with_experts_in_system_memory(planned):
    flags = "--gpus", "24", "--max-seq-len", 32768, "--cache-mode", "Q8", "--draft-mode", "mtp"
    found = planned("GLM-4.5-Air", *flags, "--cpu-moe-offload-layers", 36)
    assert found["fits"] and found["drafts"][0] == "mtp"


def test_offloaded_experts_must_fit_in_system_memory(planned):
    found = planned("Mixtral-8x7B", "--gpus", "12", "--max-seq-len", 8192, "--cpu-moe-offload-layers", 32, ram=8)
    assert not found["fits"] and "more of system memory" in found["changes"][-1]["text"]


def test_offloaded_experts_are_refused_beside_tensor_parallelism(planned):
    with pytest.raises(KodkodError, match="cpu_moe_offload_layers does not work with tensor_parallel"):
        planned("Mixtral-8x7B", "--gpus", "12,12", "--tensor-parallel", "--cpu-moe-offload-layers", 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PUBLISHED if BILLIONS[name] < 50 and "A3B" not in name])
def test_every_family_can_be_shared_by_unequal_cards(planned, name):
    found = planned(name, "--gpus", "24,16", "--tensor-parallel", "--max-seq-len", 4096, "--cache-mode", "Q4")
    assert found["fits"] and found["tensor_parallel"]


def test_an_8b_at_6_bits_has_a_useful_context_on_8_gb(text, plan, tmp_path):  # noqa: F811
    (config := tmp_path / "config.json").write_text(
        json.dumps({"architectures": ["LlamaForCausalLM"]} | SHAPES["llama-3.1-8b"])
    )
    found = plan(config, "--bpw", "6", "--gpus", "8")
    assert found["max_seq_len"] > 8192 and not found["changes"]
    assert [found[key] for key in ("max_batch_size", "chunk_size", "cache_mode")] == [4, 512, "Q8"]
    assert "cache_mode is Q8 instead of FP16" in found["notes"][0]
    cramped = text(config, "--bpw", "7.35", "--gpus", "8", "--cache-mode", "FP16")
    assert "It fits" not in cramped and "too few for most uses" in cramped and "  - Set cache_mode to Q" in cramped


def test_the_second_tier_gets_its_share_of_what_the_table_leaves(planned, monkeypatch):
    monkeypatch.setattr("kodkod.commands.plan.report.available_ram", lambda: 8 * GB)
    found = planned("Qwen3.5-9B", "--gpus", "24", "--draft-mode", "ngram")
    assert found["host_bytes"] == 248320 * 4096 * 2
    assert found["tier_bytes"] == (8 * GB - found["host_bytes"]) // 4
