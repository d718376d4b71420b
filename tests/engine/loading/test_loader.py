"""Whole checkpoints through the loader: reference logits, splits, odd folders and refusals."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.loading.loader import load_model
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.protocol.types import CacheMode, LoadOptions
from tests import tiny
from tests.engine.forward import greedy, load, logits, make_batch, step
from tests.tiny import ABSENT

EXL2, EXL3 = (tiny.VECTORS / name / "tiny-llama" for name in ("exl2", "exl3"))
TOKENS = list(range(40, 120))


def check_logits(folder, source, tolerance, **options):
    expected = load_file(source / "expected.safetensors")
    got = logits(load(folder, **options), expected["input_ids"][0].tolist(), chunk=17)
    torch.testing.assert_close(got, expected["logits"][0], atol=tolerance, rtol=0)
    assert (got - expected["logits"][0]).norm() / got.norm() < 5e-3


@pytest.mark.parametrize(("folder", "tolerance"), [(EXL2, 0.02), (EXL3, 0.05)], ids=["exl2", "exl3"])
@pytest.mark.parametrize("devices", [("cpu",), ("cpu", "cpu")])
def test_converted_checkpoints_give_their_logits(folder, tolerance, devices):
    check_logits(folder, folder, tolerance, devices=devices)


def test_exl2_checkpoint_gives_its_text():
    expected = json.loads((EXL2 / "expected.json").read_text())
    tokens, _ = greedy(load(EXL2), expected["prompt_ids"], 16)
    assert tokens == expected["greedy_ids"]
    assert Tokenizer.from_file(str(EXL2 / "tokenizer.json")).decode(tokens) == expected["greedy_text"]


def test_exl3_checkpoint_gives_its_tokens():
    ids = load_file(EXL3 / "expected.safetensors")["input_ids"][0].tolist()
    assert greedy(load(EXL3), ids[:-16], 16)[0] == ids[-16:]


def test_stale_index_and_a_layer_spread_over_shards(tmp_path):
    folder = shutil.copytree(EXL2, tmp_path / "model", ignore=shutil.ignore_patterns("output.*"))
    tensors = list(load_file(EXL2 / "output.safetensors").items())
    for shard in range(2):
        save_file(dict(tensors[shard::2]), folder / f"output-0000{shard + 1}-of-00002.safetensors")
    index = {"weight_map": {"model.norm.weight": "model-00001-of-00004.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    check_logits(folder, EXL2, 0.02)


def test_cache_snapshot_of_links(tmp_path):
    snapshot = tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(EXL2.iterdir()):
        shutil.copyfile(path, tmp_path / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    check_logits(snapshot, EXL2, 0.02)


def nibbles(codes):
    """[..., 8 n] to int32 [..., n], lowest nibble first."""
    return (codes.unflatten(-1, (-1, 8)) << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def gptq_pair(root, label, stored_zero, act_order):
    """A GPTQ model whose zero points are 8, and a plain model with the same weights."""
    packed, plain = tiny.dense(root / "gptq"), tiny.dense(root / "plain")
    generator = torch.Generator().manual_seed(0)
    changes, weights = {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            outputs, inputs = weight.shape
            groups = (torch.randperm(inputs, generator=generator) if act_order else torch.arange(inputs)) // 32
            scales = (0.04 + 0.02 * torch.rand(inputs // 32, outputs, generator=generator)).half()
            codes = (weight / scales[groups].T).round().long().clamp(-8, 7)
            weights[name] = (codes * scales[groups].T).half().contiguous()
            tensors = {
                "weight": ABSENT,
                "qweight": nibbles(codes + 8).T.contiguous(),
                "qzeros": nibbles(torch.full(scales.shape, stored_zero)),
                "scales": scales,
                "g_idx": groups.int(),
            }
            changes |= {name.replace("weight", suffix): tensor for suffix, tensor in tensors.items()}
    tiny.edit_tensors(packed, changes)
    tiny.edit_tensors(plain, weights)
    settings = {"bits": 4, "group_size": 32, "sym": True, "desc_act": act_order, "checkpoint_format": label}
    tiny.edit_config(packed, quantization_config={"quant_method": "gptq"} | settings)
    return packed, plain


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize(("label", "stored_zero"), [("gptq", 7), ("gptq_v2", 8)])
def test_gptq_versions_give_the_plain_logits(tmp_path, caplog, label, stored_zero, act_order):
    packed, plain = gptq_pair(tmp_path, label, stored_zero, act_order)
    torch.testing.assert_close(logits(load(packed), TOKENS), logits(load(plain), TOKENS), atol=0.02, rtol=0)
    assert not caplog.records


@pytest.mark.parametrize(("label", "stored_zero"), [("gptq", 8), ("gptq_v2", 7)])
def test_mislabelled_gptq_gives_the_plain_logits_and_one_warning(tmp_path, caplog, label, stored_zero):
    packed, plain = gptq_pair(tmp_path, label, stored_zero, act_order=False)
    torch.testing.assert_close(logits(load(packed), TOKENS), logits(load(plain), TOKENS), atol=0.02, rtol=0)
    assert len(caplog.records) == 1 and "zero" in caplog.text


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("layers", "devices"), [(1, 2), (1, 3), (2, 2), (5, 3)])
def test_a_split_gives_the_same_logits(tmp_path, layers, devices, tied):
    folder = tiny.dense(tmp_path, num_hidden_layers=layers, tie_word_embeddings=tied)
    split = load(folder, devices=("cpu",) * devices)
    assert len(split.segments) == devices
    assert layers < devices or all(segment.blocks for segment in split.segments)
    torch.testing.assert_close(logits(split, TOKENS), logits(load(folder), TOKENS), atol=1e-5, rtol=0)


def test_segments_pass_a_float32_residual_and_leave_it_alone(tmp_path):
    model = load(tiny.dense(tmp_path, num_hidden_layers=3), devices=("cpu",) * 3)
    batch = make_batch(model, TOKENS, 0)
    hidden = model.segments[0](None, batch)
    for segment in model.segments[1:]:
        assert (hidden.dtype, hidden.shape) == (torch.float32, (80, 64))
        before = hidden.clone()
        after = segment(hidden, batch)
        assert torch.equal(hidden, before)
        hidden = after


def test_logits_come_only_for_the_rows_asked(tmp_path):
    model = load(tiny.dense(tmp_path))
    torch.testing.assert_close(step(model, TOKENS, logit_rows=[79, 3]), step(model, TOKENS)[[79, 3]])
    assert step(model, TOKENS, logit_rows=[]).shape == (0, 384)


def test_the_whole_context_is_usable(tmp_path):
    model = load(tiny.dense(tmp_path), max_seq_len=128)
    longer = load(tmp_path, max_seq_len=512)
    tokens = list(range(128))
    torch.testing.assert_close(logits(model, tokens), logits(longer, tokens))


def test_info_and_progress():
    calls = []
    options = LoadOptions(EXL2, max_seq_len=100, cache_mode=CacheMode(4, 4), devices=("cpu",))
    info = load_model(options, lambda done, total: calls.append((done, total))).info
    assert (info.max_seq_len, info.cache_size, info.vocab_size) == (100, 128, 384)
    assert all(word in info.summary for word in ("Llama", "EXL2", "2 layers on cpu", "Q4"))
    assert calls == [(done, 4) for done in range(5)]


@pytest.mark.parametrize("build", [tiny.exl2, tiny.exl3])
@pytest.mark.parametrize("bits", [16, 4])
def test_tiny_quantized_models_have_clear_margins(tmp_path, build, bits):
    prompt = Tokenizer.from_file(str(EXL2 / "tokenizer.json")).encode(tiny.PROMPT).ids
    tokens, margin = greedy(load(build(tmp_path), cache_mode=CacheMode(bits, bits)), prompt, 8)
    assert margin > 0.25 and len(set(tokens)) > 4


@pytest.fixture
def no_reading(monkeypatch):
    monkeypatch.setattr(Checkpoint, "read", lambda self, name, device="cpu": pytest.fail(f"{name} was read"))


@pytest.mark.usefixtures("no_reading")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Qwen2MoeForCausalLM"]}, "'Qwen2MoeForCausalLM'.*Qwen2ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": ABSENT, "model_type": "mamba"}, "'mamba'"),
        ({"architectures": ABSENT, "model_type": ABSENT}, "names no architecture"),
        ({"rope_scaling": {"type": "xdrope"}}, "rope type 'xdrope'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "rope type 'dynamic'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "differs by layer"),
        ({"rope_scaling": {"type": "linear"}}, "under 'rope_scaling', lacks 'factor'"),
        ({"rope_scaling": {"factor": 2.0}}, "no rope type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"hidden_size": ABSENT}, "lacks 'hidden_size'"),
        ({"hidden_size": "64"}, "'hidden_size' to '64'"),
        ({"num_key_value_heads": 3}, "divisor of num_attention_heads"),
        ({"intermediate_size": 128}, "layers.0.mlp.gate_proj"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"vocab_size": 500}, "embed_tokens"),
        ({"architectures": ["Qwen2ForCausalLM"]}, "q_proj.bias"),
    ],
)
def test_bad_config_is_refused_from_headers(tmp_path, changes, message):
    tiny.edit_config(tiny.dense(tmp_path), **changes)
    with pytest.raises(KodkodError, match=message):
        load(tmp_path)


@pytest.mark.usefixtures("no_reading")
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("lm_head", ABSENT),
        ("model.layers.1.mlp.down_proj", ABSENT),
        ("model.norm", torch.ones(63)),
        ("model.layers.1.self_attn.k_norm", torch.ones(4, 32)),
    ],
)
def test_bad_tensor_is_refused_from_headers(tmp_path, name, tensor):
    tiny.edit_tensors(tiny.dense(tmp_path, "qwen3"), {f"{name}.weight": tensor})
    with pytest.raises(KodkodError, match=name):
        load(tmp_path)


@pytest.mark.usefixtures("no_reading")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_size": 2**40}, "Not enough memory.*Lower cache_size to"),
        ({"gpu_split": (0.0001,)}, "Not enough memory.*Allow 0.1 GB more on cpu.*gpu_split"),
        ({"devices": ("tpu",)}, "'tpu' is not a device"),
        ({"devices": ("cuda:99",)}, "cuda:99"),
        ({"devices": ("cpu",) * 5}, "only 4 parts"),
        ({"chunk_size": 0}, "chunk_size is 0"),
    ],
)
def test_bad_options_are_refused_from_headers(tmp_path, options, message):
    with pytest.raises(KodkodError, match=message):
        load(tiny.dense(tmp_path), **options)


def test_a_sliced_mlp_is_not_taken_for_a_missing_shard(tmp_path):
    name = "model.layers.0.mlp.gate_proj"
    tiny.edit_tensors(tiny.exl3(tmp_path), {f"{name}.trellis": ABSENT, f"{name}.slice.0.trellis": torch.zeros(1)})
    with pytest.raises(KodkodError, match="in slices"):
        load(tmp_path)


def test_model_type_stands_in_for_architectures(tmp_path):
    assert load(tiny.dense(tmp_path, "qwen3", architectures=ABSENT)).info.summary.startswith("Qwen3")


def test_a_failed_allocation_becomes_advice(tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "read", lambda self, name, device="cpu": torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(KodkodError, match=r"cpu ran out of memory.*lower cache_size"):
        load(tiny.dense(tmp_path))


def test_other_errors_are_not_taken_for_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "read", lambda self, name, device="cpu": torch.empty(-1))
    with pytest.raises(RuntimeError, match="negative dimension"):
        load(tiny.dense(tmp_path))


@pytest.mark.parametrize("operation", ["add_norm", "swiglu", "attend"])
def test_kernels_that_are_checked_on_first_use_fail_the_load(tmp_path, monkeypatch, operation):
    def fail(*arguments):
        raise KodkodError("failed its check")

    monkeypatch.setattr(Kernels, operation, fail)
    monkeypatch.setattr("kodkod.engine.loading.loader.Kernels", partial(Kernels, self_check=True))
    with pytest.raises(KodkodError, match="failed its check"):
        load(tiny.dense(tmp_path))
