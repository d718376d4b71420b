"""A damaged checkpoint loads and runs, or is refused with a message that says where the damage is."""

import json
import os
from contextlib import contextmanager

import pytest
import safetensors
import torch
from safetensors.torch import load_file, save

import kodkod
from kodkod.checkpoint.folder import check_folder, read_config
from kodkod.checkpoint.headers import read_header
from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.lora.config import read_lora_config
from kodkod.engine.lora.stored import StoredAdapter
from kodkod.errors import KodkodError
from kodkod.models.registry import FAMILIES, read_architecture
from kodkod.protocol.types import Adapter
from tests import families, tiny
from tests.engine import forward
from tests.engine.lora import adapters
from tests.fuzz.test_tensors import damaged_tensors
from tests.fuzz.trials import counts, damaged_json, run, spliced

ROPES = [
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"type": "yarn", "factor": 4.0, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 0.7},
    {"rope_type": "yarn", "original_max_position_embeddings": 64, "llama_4_scaling_beta": 0.1, "attention_factor": 1},
    {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "factor": 4},
]
CONFIG_KEYS = {
    "head_dim": 16,
    "sliding_window": 8,
    "use_sliding_window": True,
    "sliding_window_pattern": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "full_attention_interval": 2,
    "no_rope_layers": [1, 0],
    "mlp_only_layers": [0],
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "linear_num_key_heads": 2,
    "linear_conv_kernel_dim": 4,
    "partial_rotary_factor": 0.5,
    "original_max_position_embeddings": 64,
    "query_pre_attn_scalar": 16,
    "final_logit_softcapping": 30.0,
    "rope_parameters": {"rope_theta": 1e4, "rope_type": "default"},
    "text_config": {},
    "eos_token_id": [2, 3],
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"},
}
LORA_KEYS = {
    "rank_pattern": {r"layers\.[01]\..*q_proj": 4},
    "alpha_pattern": {"(up|down)_proj": 2},
    "use_rslora": True,
    "peft_type": "LORA",
    "init_lora_weights": "gaussian",
    "base_model_name_or_path": "tiny",
}


@contextmanager
def replaced(path, data):
    original = path.read_bytes() if path.exists() else None
    path.write_bytes(data)
    try:
        yield
    finally:
        path.unlink() if original is None else path.write_bytes(original)


def damaged_header(chance, data):
    end = 8 + int.from_bytes(data[:8], "little")
    if chance.random() < 0.1:
        return spliced(chance, data[:end], [b"\xff" * 8, bytes(8)]) + data[end : chance.choice([None, -1, end])]
    header = damaged_json(chance, json.loads(data[8:end]), {"dtype": "F8_E4M3", "shape": [0, 4], "__metadata__": {}})
    return len(header).to_bytes(8, "little") + header + data[end:]


def with_header(header, data=b""):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@counts(200, 2000)
def test_headers_are_read_as_the_library_reads_them(count, tmp_path):
    tensors = {
        "a": torch.arange(6.0).view(2, 3),
        "b": torch.arange(6).int(),
        "c": torch.zeros(0, 2),
        "d": torch.ones(()),
    }
    whole, path = save(tensors), tmp_path / "model.safetensors"
    (tmp_path / "config.json").write_text("{}")

    def trial(chance):
        path.write_bytes(data := damaged_header(chance, whole))
        try:
            theirs = {name: bytes(entry["data"]) for name, entry in safetensors.deserialize(data)}
        except safetensors.SafetensorError:
            theirs = None
        checkpoint = Checkpoint(tmp_path)
        ours = {name: checkpoint.read(name).flatten().view(torch.uint8).numpy().tobytes() for name in checkpoint}
        assert ours == theirs or theirs is None
        assert sum(map(len, ours.values())) <= 52
        return "unchecked" if theirs is None else "agreed"

    outcomes = run(trial, count, [path])
    assert outcomes["agreed"] and outcomes["refused"]


@pytest.mark.parametrize(
    "entry",
    [
        {"shape": [True, 2], "data_offsets": [8, 16]},
        {"shape": [0, 2**63], "data_offsets": [8, 8]},
        {"shape": [0, 2**40, 2**40], "data_offsets": [8, 8]},
        {"shape": [1] * 100, "data_offsets": [8, 12]},
        {"shape": [2], "data_offsets": [4, 12]},
    ],
)
def test_entries_that_no_tensor_can_have(entry, tmp_path):
    header = {"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}, "y": {"dtype": "F32", **entry}}
    (path := tmp_path / "model.safetensors").write_bytes(with_header(header, bytes(16)))
    with pytest.raises(KodkodError, match=r"model\.safetensors is damaged.*'y'"):
        read_header(path)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_pipe_in_place_of_a_file_is_not_waited_for(name, tmp_path):
    (tiny.dense(tmp_path) / name).unlink()
    os.mkfifo(tmp_path / name)
    with pytest.raises(KodkodError, match=f"{name} is not an ordinary file"):
        check_folder(tmp_path)


def test_the_index_is_never_read(tmp_path):
    expected = set(load_file(tiny.dense(tmp_path) / "model.safetensors"))
    for index in (b"\xff[", json.dumps({"weight_map": {"lm_head.weight": "../other.safetensors"}}).encode()):
        (tmp_path / "model.safetensors.index.json").write_bytes(index)
        assert set(Checkpoint(tmp_path)) == expected


@counts(300, 4000)
def test_the_config_of_any_family(count, tmp_path):
    plain = json.loads((tiny.dense(tmp_path) / "config.json").read_text())
    plain |= {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "full_attention_interval": 2}
    plain |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "model_type": "mistral"}

    def trial(chance):
        config = plain | {"architectures": [chance.choice(list(FAMILIES))]}
        if chance.random() < 0.6:
            config["rope_scaling"] = chance.choice(ROPES)
        if chance.random() < 0.3:  # a mutation seldom finds its way in there
            rope = chance.choice(ROPES)
            data = json.dumps(config).encode()[:-1] + b', "rope_scaling": ' + damaged_json(chance, rope) + b"}"
        else:
            data = damaged_json(chance, config, CONFIG_KEYS)
        (tmp_path / "config.json").write_bytes(data)
        architecture = read_architecture(read_config(tmp_path), str(tmp_path))
        rope = getattr(architecture.blocks[-1].attention, "rope", None)
        assert rope is None or torch.tensor([*rope.frequencies, rope.magnitude]).isfinite().all()
        return "read"

    outcomes = run(trial, count, [tmp_path])
    assert outcomes["read"] > count / 10 < outcomes["refused"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_hidden_layers", 10**9),
        ("head_dim", 10**9),
        ("num_experts", 10**9),
        ("vocab_size", 10**400),
        ("rope_scaling", {"type": "yarn", "factor": 1e308}),
        ("rope_scaling", {"type": "linear", "factor": 1e-320}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_sizes_that_no_model_has(key, value):
    config = tiny._config("qwen3", {"architectures": ["Qwen3MoeForCausalLM"], "moe_intermediate_size": 8, key: value})
    with pytest.raises(KodkodError, match=rf"config\.json.*'{key}'.*must be"):
        read_architecture(config, "a model")


def damage_one_file(chance, folder):
    """A context in which one of the folder's files is damaged."""
    weights, kind = folder / "model.safetensors", chance.random()
    if kind < 0.1:
        return replaced(weights, damaged_header(chance, weights.read_bytes()))
    if kind < 0.5:
        return replaced(weights, save(damaged_tensors(chance, safetensors.torch.load(weights.read_bytes()))))
    path = folder / chance.choice(["config.json"] * 6 + ["generation_config.json", "quantize_config.json"])
    content = json.loads(path.read_text()) if path.exists() else CONFIG_KEYS["quantization_config"]
    return replaced(path, damaged_json(chance, content, CONFIG_KEYS | {"rope_scaling": chance.choice(ROPES)}))


@counts(30, 300)
def test_a_damaged_model_runs_or_is_refused(count, tmp_path):
    folders = [make(tmp_path / make.__name__) for make in (tiny.dense, tiny.exl2, tiny.exl3, adapters.gptq)]

    def trial(chance):
        with damage_one_file(chance, folder := chance.choice(folders)):
            model = forward.load(folder, cache_size=64)
            assert forward.step(model, [5]).shape == (1, tiny.VOCAB_SIZE)
        return "ran"

    outcomes = run(trial, count, [tmp_path])
    assert outcomes["ran"] > count / 10 < outcomes["refused"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3-vision", "phi4-mini", "mixtral", "qwen3.5-moe"])
def test_a_damaged_model_of_another_family_generates_or_is_refused(family, tmp_path):
    pytest.importorskip("transformers")
    folder = families.build(tmp_path, family)

    def trial(chance):
        with (
            damage_one_file(chance, folder),
            kodkod.load(folder, devices="cpu", kernels="reference", cache_size=64) as m,
        ):
            m.generate("Hello", max_tokens=2, top_p=0.9, seed=0)
        return "ran"

    assert run(trial, 15, [tmp_path, "context", "logits that are not finite"])["ran"]


@counts(80, 1000)
def test_a_damaged_adapter_is_read_or_refused(count, tmp_path):
    model = tiny.dense(tmp_path / "model", num_hidden_layers=1)
    folder, architecture = adapters.random_adapter(tmp_path / "lora", model), adapters.architecture_in(model)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"

    def trial(chance):
        if chance.random() < 0.6:
            path, data = config, damaged_json(chance, json.loads(config.read_text()), LORA_KEYS)
        else:
            path, data = weights, save(damaged_tensors(chance, safetensors.torch.load(weights.read_bytes())))
        with replaced(path, data):
            adapter = StoredAdapter(Adapter(folder, 1.0), architecture)
            for pair in adapter.pairs.values():
                update = adapter.read(pair.up).float() @ adapter.read(pair.down).float()
                assert (update * pair.scale).isfinite().all()
        return "read"

    outcomes = run(trial, count, [folder])
    assert outcomes["read"] > count / 10 < outcomes["refused"]


@pytest.mark.parametrize(
    "pattern", ["(.*)*x", "(.|.)+x", ".*" * 12 + "x", ".?" * 40 + "x", "(" * 900, "a{99999999999}"]
)
def test_a_pattern_of_modules_that_could_match_for_ever_is_refused(pattern, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"rank_pattern": {pattern: 4}}))
    with pytest.raises(KodkodError, match=r"'rank_pattern' in .*adapter_config\.json has a"):
        read_lora_config(tmp_path)


@pytest.mark.parametrize(
    "pattern", ["^model.layers.12.mlp.up_proj", r".*layers\.(\d+)\..*?(?:up|down)_proj", "(mlp.)?up_proj"]
)
def test_patterns_as_people_write_them_match(pattern, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 8, "rank_pattern": {pattern: 4}}))
    rank = read_lora_config(tmp_path).rank
    assert (rank.of("model.layers.12.mlp.up_proj"), rank.of("model.layers.12.mlp.gate_proj")) == (4, 8)
