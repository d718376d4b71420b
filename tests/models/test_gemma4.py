"""What only Gemma 4 has: refusals of its config, and layers that share caches across a split."""

import pytest

from kodkod.errors import KodkodError
from kodkod.models.registry import read_architecture
from kodkod.protocol.types import CacheMode
from tests import families
from tests.engine.forward import load, logits
from tests.models.test_family_serving import TOKENS, assert_near

_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
_FAR = {"rope_type": "proportional", "partial_rotary_factor": 2}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 1}, "an earlier layer of its kind"),
        ({"num_kv_shared_layers": 5}, "an earlier layer of its kind"),
        ({"per_layer_config": {"1": {"sliding_window": 7}}}, "'sliding_window' to 7"),
        ({"per_layer_config": {"last": {}}}, "numbers of layers"),
        ({"vocab_size_per_layer_input": 100}, "at least vocab_size"),
        ({"rope_parameters": {"full_attention": _FAR}}, "'partial_rotary_factor' to 2"),
        ({"enable_moe_block": True, "num_experts": 2, "top_k_experts": 3, "moe_intermediate_size": 8}, "top_k_experts"),
    ],
)
def test_a_config_that_asks_for_more_is_refused_by_its_key(settings, message):
    with pytest.raises(KodkodError, match=message):
        read_architecture(families._SIZES | _LAYERS | {"model_type": "gemma4_text"} | settings, "tiny")


@pytest.mark.slow
def test_a_split_keeps_layers_with_the_caches_that_they_read(tmp_path):
    folder = families.build(tmp_path, "gemma4-e")
    model = load(folder, devices=("cpu", "cpu"), max_seq_len=128, kernels="auto", cache_mode=CacheMode(8, 8))
    assert [len(segment.blocks) for segment in model.segments] == [1, 4]
    assert_near(logits(model, TOKENS[:70]), families.expected_logits(folder, TOKENS[:70]), "gemma4-e")
    with pytest.raises(KodkodError, match="cannot be split between 3 devices"):
        load(folder, devices=("cpu",) * 3, max_seq_len=128)
