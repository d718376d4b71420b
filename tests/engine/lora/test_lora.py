"""Adapted models against PEFT, which runs them in transformers on the dequantized weights."""

import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from kodkod.engine.batch import Batch
from kodkod.errors import KodkodError
from kodkod.hub.cache import fetch_model
from kodkod.hub.repository import Repository
from kodkod.kernels.checks.dense import synthetic_step
from kodkod.protocol.types import PAGE_SIZE, Adapter
from kodkod.quantize.exl2.fast import convert_fast
from kodkod.text.tokenizer import Tokenizer
from tests import families, tiny
from tests.engine.forward import load, logits
from tests.engine.lora.adapters import EVERY_MATRIX, dequantized, gptq, peft_adapter, peft_logits, random_adapter
from tests.engine.test_graphs import DEVICES, decode_logits
from tests.kernels.compiling.test_ahead_of_time import output_of
from tests.kernels.device import DEVICE, WIDE, marked, wide

TOKENS = torch.randint(tiny.VOCAB_SIZE, (70,), generator=torch.Generator().manual_seed(0)).tolist()
TOLERANCE = 0.02  # the cache rounds keys and values to FP16; logits have a spread of 3
HALF_TOLERANCE = 0.06  # with FP16 activations too
SLOW = pytest.mark.slow

ENDS = ["embed_tokens", "lm_head"]
SETTINGS = {
    "some layers and modules": {"target_modules": ["k_proj", "v_proj", "up_proj"], "layers_to_transform": [1]},
    "rslora": {"use_rslora": True, "r": 9, "lora_alpha": 5},
    "patterns": {
        "rank_pattern": {"layers.0.self_attn.q_proj": 7, "q_proj": 2, "proj": 5, r"^model\.layers\.1\.mlp\..*": 1},
        "alpha_pattern": {"v_proj": 20, "layers.1.mlp.down_proj": 3},
    },
    "bias": {"lora_bias": True},
    "embedding and head": {"target_modules": ENDS},
    "saved modules": {"modules_to_save": [*ENDS, "input_layernorm", "post_attention_layernorm", "model.norm"]},
}


@pytest.fixture(scope="module")
def peft():
    return pytest.importorskip("peft")


def check(folder, adapters, **options):
    expected = peft_logits(folder, adapters, TOKENS)
    model = load(folder, adapters=tuple(adapters), **options)
    torch.testing.assert_close(logits(model, TOKENS, decodes=2), expected, atol=TOLERANCE, rtol=0)
    assert (logits(load(folder), TOKENS, decodes=0) - expected).abs().max() > 50 * TOLERANCE
    return model


def crowded_logits(model, tokens):
    """As one step of decodes, which is the step that the fused kernels serve."""
    ids, hidden = torch.tensor(tokens, dtype=torch.int32, device=DEVICE), None
    batch = Batch(ids, synthetic_step(len(ids), 0, PAGE_SIZE, DEVICE), torch.arange(len(ids), device=DEVICE).int())
    for segment in model.segments:
        hidden = segment(hidden, batch)
    return hidden.cpu()


@pytest.mark.parametrize("build", [tiny.dense, tiny.exl2, tiny.exl3, gptq])
def test_each_format(peft, tmp_path, build):
    folder = build(tmp_path / "model", "qwen2")
    check(folder, [Adapter(peft_adapter(tmp_path / "lora", folder))])


def rename_tensors(adapter, rename):
    """`rename` gives a tensor's new name, or None to drop it."""
    path = adapter / "adapter_model.safetensors"
    save_file({rename(name): tensor.clone() for name, tensor in load_file(path).items() if rename(name)}, path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["gemma3-vision", "mistral3"])
def test_a_multimodal_checkpoint_takes_an_adapter_from_transformers_layout(peft, tmp_path, caplog, family):
    from transformers import AutoModelForImageTextToText

    folder, lora = families.build(tmp_path / "model", family), tmp_path / "lora"
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    pattern = {r"^model\.language_model\.layers\.1\..*": 2}
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj", "lm_head"], rank_pattern=pattern, alpha_pattern=pattern, init_lora_weights=False
    )
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(lora, save_embedding_layers=False)
    with torch.no_grad():
        expected = adapted(torch.tensor([TOKENS])).logits[0]
    found = logits(load(folder, adapters=(Adapter(lora),)), TOKENS, decodes=0)
    torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=0)
    assert (families.expected_logits(folder, TOKENS) - expected).abs().max() > 50 * TOLERANCE
    assert caplog.text.count("for the vision tower") == 1
    rename_tensors(lora, lambda name: name if "vision" in name else None)
    with pytest.raises(KodkodError, match="only the vision tower"):
        load(folder, adapters=(Adapter(lora),))


@pytest.mark.parametrize(
    ("decoder", "head"),
    [("model.language_model.", ""), ("language_model.model.", "language_model."), ("language_model.", ""), ("", "")],
)
def test_an_adapter_applies_under_any_prefix(peft, tmp_path, decoder, head):
    folder = tiny.dense(tmp_path / "model")
    lora = peft_adapter(tmp_path / "lora", folder, target_modules=["q_proj", *ENDS], modules_to_save=["model.norm"])
    expected = peft_logits(folder, [Adapter(lora)], TOKENS)
    moved = partial(re.sub, r"(?<=^base_model\.model\.)model\.", decoder)
    rename_tensors(lora, lambda name: moved(name).replace("lm_head", f"{head}lm_head"))
    found = logits(load(folder, adapters=(Adapter(lora),)), TOKENS, decodes=0)
    torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_each_setting(peft, tmp_path, settings):
    folder = tiny.dense(tmp_path / "model")
    check(folder, [Adapter(peft_adapter(tmp_path / "lora", folder, spread=0.1, **settings))])


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ENDS, "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_a_tied_head(peft, tmp_path, settings):
    folder = tiny.dense(tmp_path / "model", tie_word_embeddings=True)
    check(folder, [Adapter(peft_adapter(tmp_path / "lora", folder, spread=0.1, **settings))])


def test_scaled_adapters_add_up_over_split_devices(peft, tmp_path):
    folder = tiny.exl2(tmp_path / "model", num_hidden_layers=3)
    first = peft_adapter(tmp_path / "first", folder, target_modules=[*EVERY_MATRIX, *ENDS])
    second = peft_adapter(tmp_path / "second", folder, seed=1, r=3, target_modules=["v_proj", "down_proj"])
    model = check(folder, [Adapter(first, 0.5), Adapter(second, -1.5)], devices=("cpu",) * 3)
    assert len(model.segments) == 3


def test_saved_modules_scale_as_their_difference_from_the_models_own(peft, tmp_path):
    folder = tiny.exl3(tmp_path / "model")
    settings = SETTINGS["saved modules"] | {"target_modules": ["q_proj"], "lora_alpha": 0}
    adapters = [
        Adapter(peft_adapter(tmp_path / str(seed), folder, seed=seed, **settings), scaling)
        for seed, scaling in enumerate([0.25, 1.5])
    ]
    reference, saved = dequantized(folder), [load_file(a.folder / "adapter_model.safetensors") for a in adapters]
    with torch.no_grad():
        for name, own in reference.named_parameters():
            if (key := f"base_model.model.{name}") in saved[0]:
                own += 0.25 * (saved[0][key] - own) + 1.5 * (saved[1][key] - own)
        expected = reference(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(logits(load(folder, adapters=tuple(adapters)), TOKENS), expected, atol=TOLERANCE, rtol=0)


ON_TRITON = [
    pytest.param(
        backend_name,
        build,
        modules,
        marks=WIDE if (backend_name, build, modules) == ("tuned", tiny.exl2, "some") else [*WIDE, SLOW],
    )
    for backend_name in ("tuned", "portable")
    for build in (tiny.exl2, tiny.exl3, gptq, tiny.dense)
    for modules in ("some", "others", "all")
]
MODULES = {
    "some": {"target_modules": ["q_proj", "v_proj", "down_proj"]},
    "others": {"target_modules": ["o_proj", "up_proj", "lm_head"], "lora_bias": True},
    "all": {"target_modules": [*EVERY_MATRIX, "embed_tokens"], "modules_to_save": ["lm_head", "input_layernorm"]},
}


@pytest.mark.parametrize(("backend_name", "build", "modules"), ON_TRITON)
def test_decoding_on_the_triton_backends(peft, tmp_path, backend_name, build, modules):
    """With some modules left out, adapted projections stand before and after fused ones."""
    folder = build(tmp_path / "model", num_hidden_layers=1 if modules == "some" else 2)
    adapters, tokens = (Adapter(peft_adapter(tmp_path / "lora", folder, **MODULES[modules])),), TOKENS[:2]
    model = load(folder, adapters=adapters, devices=(str(DEVICE),), kernels=backend_name, max_seq_len=64)
    expected = peft_logits(folder, adapters, tokens)
    torch.testing.assert_close(crowded_logits(model, tokens), expected, atol=HALF_TOLERANCE, rtol=0)
    assert (logits(load(folder), tokens, decodes=0) - expected).abs().max() > 20 * HALF_TOLERANCE


@SLOW
@pytest.mark.parametrize("build", [tiny.exl2, tiny.exl3])
@marked(WIDE)
def test_prefill_after_the_self_checks_that_a_gpu_runs(peft, tmp_path, build, caplog):
    folder = build(tmp_path / "model")
    adapters = (Adapter(peft_adapter(tmp_path / "lora", folder, **MODULES["some"])),)
    model = load(folder, adapters=adapters, devices=(str(DEVICE),), kernels="auto", max_seq_len=128)
    assert model.segments[0].blocks[0].mlp.kernels.describe() == "tuned" and "failed its check" not in caplog.text
    got = logits(model, TOKENS, chunk=70, decodes=1)
    torch.testing.assert_close(got, peft_logits(folder, adapters, TOKENS), atol=2 * HALF_TOLERANCE, rtol=0)


@marked(WIDE)
def test_the_largest_inputs_make_no_nan(tmp_path):
    """One would stay in the cache, and spoil later requests."""
    folder = tiny.dense(tmp_path / "model")
    name = "model.layers.0.mlp.down_proj"
    tensors = {f"{name}.lora_A.weight": torch.ones(4, 96), f"{name}.lora_B.weight": torch.tensor([[1.0, -1] * 2] * 64)}
    adapters = (Adapter(random_adapter(tmp_path / "lora", folder, tensors=tensors)),)
    model = load(folder, adapters=adapters, devices=(str(DEVICE),), kernels="portable")
    x = torch.full((1, 96), 60000.0, dtype=torch.float16, device=DEVICE)
    assert not model.segments[0].blocks[0].mlp.output.start(x).values()[0].isnan().any()


@pytest.mark.parametrize("device", DEVICES)
def test_graphs_replay_the_adapters(tmp_path, device, caplog):
    folder = tiny.dense(tmp_path / "model")
    ends = {"model.embed_tokens.lora_embedding_A": torch.randn(4, 384), "lm_head.weight": torch.randn(384, 64) / 4}
    ends |= {"model.embed_tokens.lora_embedding_B": torch.randn(64, 4)}
    adapters = (Adapter(random_adapter(tmp_path / "lora", folder, tensors=ends), 0.5),)
    model = load(folder, adapters=adapters, devices=(device, device), kernels="auto")
    replayed = decode_logits(model, graphs=True)
    assert all(s.capturable or s.on_cpu_backend for s in model.segments) and "could not be captured" not in caplog.text
    torch.testing.assert_close(replayed, decode_logits(model, graphs=False), atol=TOLERANCE, rtol=0)
    assert (replayed - decode_logits(load(folder), graphs=False)).abs().max() > 1


def test_on_a_cpu_a_row_does_not_depend_on_its_batch(tmp_path):
    folder = tiny.dense(tmp_path / "model")
    entry = load(folder, adapters=(Adapter(random_adapter(tmp_path / "lora", folder)),)).segments[0].blocks[0].mlp.entry
    x = torch.randn(40, 64, generator=torch.Generator().manual_seed(0))
    assert torch.equal(entry.start(x).values()[1][:1], entry.start(x[:1]).values()[1])


@SLOW
def test_a_second_adapter_adds_no_launch():
    assert output_of("tests.engine.lora.count_lora_launches").split() == ["7", "32", "32"] * 2


@SLOW
@pytest.mark.parametrize("kernels", ["reference", wide("tuned")])
def test_a_real_model(peft, tmp_path, kernels):
    """Its first token has massive activations, which random weights never give."""
    folder = tmp_path / "model"
    convert_fast(fetch_model(Repository("HuggingFaceTB/SmolLM2-135M-Instruct")), folder, 4.2)
    modules = EVERY_MATRIX if kernels == "reference" else MODULES["some"]["target_modules"]
    adapters = (
        Adapter(peft_adapter(tmp_path / "lora", folder, spread=0.03, r=16, lora_alpha=32, target_modules=modules)),
    )
    tokens = Tokenizer(folder).encode("<|im_start|>user\nThe capital of France is", add_bos=False)
    expected = peft_logits(folder, adapters, tokens).log_softmax(-1)

    def divergence(got):
        return float((expected.exp() * (expected - got.log_softmax(-1))).sum(-1).max())

    if kernels == "reference":
        got = logits(load(folder, adapters=adapters, max_seq_len=64), tokens)
    else:
        got = crowded_logits(
            load(folder, adapters=adapters, max_seq_len=64, devices=(str(DEVICE),), kernels=kernels), tokens
        )
    error, effect = divergence(got), divergence(logits(load(folder, max_seq_len=64), tokens))
    print(f"KL divergence from PEFT: {error:.1e} with the adapter, {effect:.2f} without")
    assert error < 1e-3 and effect > 0.1
