"""Nemotron's Puzzle models, such as 3.5 Bolt, whose layers have experts of their own number and size.

transformers cannot build one, so the oracle is one of its models with a layer of another.
"""

import copy
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kodkod.checkpoint.reader import Checkpoint
from kodkod.commands.bench.source import first_layers
from kodkod.errors import KodkodError
from kodkod.models.registry import read_architecture
from tests import families
from tests.engine.forward import load, logits
from tests.engine.scripted import run
from tests.gguf_files.editing import rewrite, tensors_of
from tests.gguf_files.samples import check, unpacked
from tests.models.test_family_serving import FP16_TOLERANCE, TOKENS, assert_close, request, start, stepped_down
from tests.models.test_recurrent import NANO

NAME, PROMPT = "nemotron-h-latent", TOKENS[:60]
FIRST = {"n_routed_experts": 6, "moe_intermediate_size": 64, "num_experts_per_tok": 2}
LAST = {"n_routed_experts": 9, "moe_intermediate_size": 96, "num_experts_per_tok": 3}
LAYERS = [
    {"block_type": "mamba"},
    {"block_type": "moe", **FIRST},
    {"block_type": "attention"},
    {"block_type": "moe", **LAST},
]


@pytest.fixture(scope="module")
def bolt(tmp_path_factory):
    """A folder with Bolt's names and keys, and its oracle."""
    folder, other = (families.build(tmp_path_factory.mktemp("model"), NAME, **sizes) for sizes in (FIRST, LAST))
    oracle = copy.deepcopy(families._loaded(folder))
    oracle.model.layers[3] = families._loaded(other).model.layers[3]
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    tensors |= {key: x for key, x in load_file(other / "model.safetensors").items() if ".layers.3." in key}
    renamed = {f"language_model.{key.replace('backbone', 'model')}": x for key, x in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    text = {key: x for key, x in json.loads((folder / "config.json").read_text()).items() if key not in FIRST}
    text |= {"model_type": "nemotron_h_puzzle", "block_configs": LAYERS, "mtp_block_configs": []}
    text |= {"num_experts": 512, "num_local_experts": 512}
    (folder / "config.json").write_text(
        json.dumps({"architectures": ["NemotronH_Omni_Reasoning_V3"], "llm_config": text})
    )
    return folder, torch.no_grad()(lambda tokens: oracle(torch.tensor([tokens])).logits[0])


@pytest.mark.wide
def test_logits_match_transformers_layers(bolt):
    folder, expected = bolt
    assert_close(logits(load(folder, kernels="auto"), PROMPT), expected(PROMPT), NAME)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("offloaded", [0, 1])
def test_it_decodes_in_graphs(bolt, caplog, offloaded):
    (folder, expected), prompt = bolt, PROMPT[:34]
    settings = {"max_seq_len": 64, "chunk_size": 64, "max_batch_size": 1, "cpu_moe_offload_layers": offloaded}
    engine = start(folder, devices=("cuda:0",), **settings)
    (reply,) = run(engine, request(0, prompt, 4))
    own = expected(prompt + reply.tokens)[33:-1].log_softmax(-1)[range(4), reply.tokens]
    assert_close(torch.tensor([entry.logprob for entry in reply.logprobs]), own, NAME, FP16_TOLERANCE)
    assert engine._runner._graphs and not stepped_down(caplog)


@pytest.mark.wide
def test_the_bench_can_take_its_first_blocks(bolt):
    whole = Checkpoint(bolt[0])
    whole.config["llm_config"]["block_configs"] *= 2
    assert read_architecture(first_layers(whole, 3).config, "").blocks == read_architecture(whole.config, "").blocks[:3]


@pytest.mark.wide
def test_a_gguf_may_have_sizes_by_layer(tmp_path):
    """Idle features widen one layer's experts and leave the logits as they are."""
    stored = tensors_of(path := unpacked("nemotron-h-moe", tmp_path))
    names = [f"blk.3.ffn_{part}_exps.weight" for part in ("up", "down")]
    up, down = (stored[name][0] for name in names)
    wider = dict(zip(names, (np.concatenate([up, 0 * up], 1), np.concatenate([down, down], 2)), strict=True))

    def puzzle(last):
        keys = {"expert_feed_forward_length": [0, 32, 0, 64, 32], "expert_used_count": [0, 2, 0, last, 2]}
        keys = {f"nemotron_h_moe.{key}": each for key, each in keys.items()}
        return rewrite(path, tmp_path / str(last) / "x.gguf", keys, wider)

    check("nemotron-h-moe", puzzle(2))
    assert [block.mlp.active for block in read_architecture(Checkpoint(puzzle(1)).config, "").blocks] == [2, 1]


@pytest.mark.parametrize(
    ("layer", "key"),
    [
        ({"block_type": "conv"}, "block_configs"),
        ("moe", "block_configs"),
        ({"block_type": "attention", "sliding_window": 128}, "sliding_window"),
        ({"block_type": "moe", "n_routed_experts": 0}, "n_routed_experts"),
    ],
)
def test_what_else_a_layer_asks_for_is_refused_by_its_key(layer, key):
    with pytest.raises(KodkodError, match=f"sets '{key}'"):
        read_architecture(
            NANO | {"architectures": ["NemotronHPuzzleForCausalLM"], "block_configs": [*LAYERS, layer]}, ""
        )
