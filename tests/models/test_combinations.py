"""The families with their own kinds of attention, experts or blocks, under the settings that move or round them."""

import pytest
from safetensors.torch import load_file

from kodkod.kernels.cpu.offloaded_experts import OffloadedExperts
from kodkod.protocol.types import Adapter, CacheMode
from tests import families, tiny
from tests.engine.forward import load, logits
from tests.engine.lora import adapters
from tests.engine.scripted import run
from tests.engine.test_alike_rows import assert_alike
from tests.kernels.device import DEVICE
from tests.models.test_family_loading import rewrite
from tests.models.test_family_serving import FP16_TOLERANCE, TOKENS, assert_close, assert_replies_match, request, start

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["gemma4-e", "gemma4-moe", "glm4-moe", "gpt-oss", "mistral4"])
def test_drafts_change_no_bit_under_a_quantized_cache(tmp_path, name):
    assert_alike(families.build(tmp_path, name), 16, kernels="auto", cache_mode=CacheMode(4, 4))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("glm4-moe-lite", {"cpu_moe_offload_layers": 9}),
        ("glm4-moe-lite", {"gpu_layers": 1}),
        ("gemma4-e", {"gpu_layers": 4}),
        ("gemma4-moe", {"cpu_moe_offload_layers": 9}),
        ("gpt-oss", {"cpu_moe_offload_layers": 9}),
        ("gpt-oss", {"gpu_layers": 1}),
    ],
    ids=str,
)
def test_offloaded(tmp_path, caplog, name, settings):
    folder, sizes = families.build(tmp_path, name), {"max_seq_len": 1024, "chunk_size": 64, "max_batch_size": 1}
    engine = start(folder, devices=(str(DEVICE),), kernels="tuned", **sizes, **settings)
    segments, requests = engine._runner._segments, [request(0, TOKENS[:50], 4)]
    if "gpu_layers" in settings:
        assert [each.device.type for each in segments] == ["cpu", "cuda"]
    else:
        assert isinstance(segments[0].blocks[-1].mlp.experts, OffloadedExperts)
    assert_replies_match(requests, run(engine, *requests), folder, "llama", FP16_TOLERANCE)
    assert engine._runner._graphs and "slower" not in caplog.text


@pytest.mark.parametrize(
    ("name", "settings"), [("gemma3", {"hidden_activation": "relu2"}), ("glm4-moe", {"hidden_act": "relu2"})], ids=str
)
def test_a_shrunk_layer_under_a_norm_or_beside_a_shared_expert(tmp_path, name, settings):
    folder, requests = families.build(tmp_path, name, **settings), [request(0, TOKENS[:20], 6)]
    assert_replies_match(requests, run(start(folder), *requests), folder, "llama")


def test_an_adapters_bias_on_a_shrunk_layer(tmp_path):
    folder, stem = tiny.dense(tmp_path / "model", hidden_act="relu2", mlp_bias=True), "model.layers.0.mlp.down_proj"
    lora = adapters.random_adapter(tmp_path / "lora", folder, lora_bias=True)
    made = {
        key.removeprefix("base_model.model."): x for key, x in load_file(lora / "adapter_model.safetensors").items()
    }
    down, up = (made[f"{stem}.lora_{side}.weight"] for side in "AB")
    own = {key: x if key.startswith(stem) else tiny.ABSENT for key, x in made.items()} | {
        f"{stem}.lora_B.bias": up[:, 0].clone()
    }
    lora = adapters.random_adapter(tmp_path / "lora", folder, lora_bias=True, tensors=own)
    got = logits(load(folder, adapters=(Adapter(lora),)), TOKENS[:20])
    rewrite(
        folder,
        lambda x: x | {f"{stem}.weight": x[f"{stem}.weight"] + up @ down, f"{stem}.bias": x[f"{stem}.bias"] + up[:, 0]},
    )
    assert_close(got, families.expected_logits(folder, TOKENS[:20]), "llama")
