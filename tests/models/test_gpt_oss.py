"""gpt-oss in each form in which it is published, at widths that EXL3 must pad, and what the 20B takes of a card."""

import json
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from kodkod.quantize.exl2.fast import convert_fast
from kodkod.system.units import GB
from tests import families, tiny
from tests.commands.convert.runs import TEXT, TOKENS, convert, divergence
from tests.commands.plan.test_command import (
    plan,  # noqa: F401
    text,  # noqa: F401
)
from tests.engine.forward import load, logits
from tests.kernels.device import DEVICE
from tests.models.published import PUBLISHED
from tests.vectors import relative_error

# Every expert is active, so that no rounding can change a token's choice.
UNEVEN = {"hidden_size": 160, "intermediate_size": 160, "num_local_experts": 3, "num_experts_per_tok": 3}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"]}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A model in BF16 with experts in MXFP4, and its twin, whose experts transformers has decoded."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    root, generator = tmp_path_factory.mktemp("gpt-oss"), torch.Generator().manual_seed(0)
    twin = families.build(root / "twin", "gpt-oss", **UNEVEN)
    plain = {key: x.bfloat16() for key, x in load_file(twin / "model.safetensors").items()}
    packed = dict(plain)
    for key in [key for key in plain if key.endswith("_proj")]:
        experts, inputs, outputs = plain[key].shape
        shape = experts, outputs, inputs // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(120, 123, shape, dtype=torch.uint8, generator=generator)
        packed |= {key: tiny.ABSENT, f"{key}_blocks": blocks, f"{key}_scales": scales}
        plain[key] = convert_moe_packed_tensors(blocks, scales).contiguous()
    tiny.edit_tensors(twin, plain)
    tiny.edit_tensors(folder := shutil.copytree(twin, root / "mxfp4"), packed)
    tiny.edit_config(folder, quantization_config=MXFP4)
    return folder, twin


def worst_error(got, expected):
    return max(map(relative_error, got, expected))


@pytest.mark.parametrize(
    ("form", "kernels", "tolerance"),
    [
        pytest.param(0, "reference", 2e-3, id="mxfp4"),
        pytest.param(1, "reference", 2e-3, id="bf16", marks=pytest.mark.wide),
        pytest.param(0, "auto", 3e-2, id="mxfp4 on the CPU's kernels", marks=pytest.mark.wide),
        pytest.param(0, "tuned", 5e-3, id="mxfp4 on a GPU", marks=[pytest.mark.slow, pytest.mark.gpu]),
    ],
)
def test_as_it_is_published(published, form, kernels, tolerance):
    device, tokens = str(DEVICE) if kernels == "tuned" else "cpu", TOKENS[:60]
    got = logits(load(published[form], kernels=kernels, devices=(device,), max_seq_len=128), tokens)
    assert worst_error(got, families.expected_logits(published[1], tokens)) < tolerance


@pytest.mark.wide
def test_exl3_pads_its_matrices_and_their_biases(tmp_path):
    folder = families.quantized(tmp_path, "gpt-oss", "exl3", **UNEVEN)
    stored = load_file(next(folder.glob("*.safetensors")))
    biases = {key: x for key, x in stored.items() if key.endswith("_proj.bias")}
    tiny.edit_tensors(folder, {key: F.pad(x, (0, -len(x) % 128)) for key, x in biases.items()})
    assert stored["model.layers.0.mlp.experts.0.up_proj.trellis"].shape[:2] == (16, 16)
    assert worst_error(logits(load(folder), TOKENS), families.expected_logits(folder / "twin", TOKENS)) < 2e-3


@pytest.mark.parametrize(
    "format", [pytest.param(None, marks=pytest.mark.wide), pytest.param("exl3", marks=pytest.mark.slow)]
)
def test_it_is_converted_from_mxfp4(tmp_path, published, caplog, format):
    (folder, twin), out = published, tmp_path / "out"
    if format:
        convert(folder, out, format, 6, 8, text=TEXT[:2000])
    else:
        convert_fast(folder, out, 8, 8)
    assert json.loads((out / "config.json").read_text())["quantization_config"]["quant_method"] == (format or "exl2")
    assert "leaves out" not in caplog.text
    assert divergence(families.expected_logits(twin, TOKENS), logits(load(out), TOKENS)) < 0.05


def published_headers(folder):
    """gpt-oss-20b's tensors as OpenAI's files list them, in a sparse file that takes no space."""
    layer = {"input_layernorm.weight": (2880,), "post_attention_layernorm.weight": (2880,), "self_attn.sinks": (64,)}
    matrices = {"self_attn.q_proj": (4096, 2880), "self_attn.k_proj": (512, 2880), "self_attn.v_proj": (512, 2880)}
    for name, shape in (matrices | {"self_attn.o_proj": (2880, 4096), "mlp.router": (32, 2880)}).items():
        layer |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    for name, outputs in (("gate_up", 5760), ("down", 2880)):
        parts = {"bias": (32, outputs), "blocks": (32, outputs, 90, 16), "scales": (32, outputs, 90)}
        layer |= {f"mlp.experts.{name}_proj_{part}": shape for part, shape in parts.items()}
    shapes = dict.fromkeys(("lm_head.weight", "model.embed_tokens.weight"), (201088, 2880))
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(24) for name, shape in layer.items()}
    table, end = {}, 0
    for name, shape in (shapes | {"model.norm.weight": (2880,)}).items():
        dtype, item = ("U8", 1) if name.endswith(("_blocks", "_scales")) else ("BF16", 2)
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + item * math.prod(shape)]}
    assert (len(table), round(end / GB, 2)) == (459, 12.82)
    header = json.dumps(table).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    (folder / "config.json").write_text(json.dumps(PUBLISHED["gpt-oss-20b"] | {"quantization_config": MXFP4}))
    return folder


def test_the_20b_fits_16_gb_as_it_is_published(plan, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("kodkod.engine.devices.budgets.available_ram", lambda: 16 * GB)
    found = plan(published_headers(tmp_path), "--gpus", "16")
    assert found["fits"] and min(found["max_seq_len"], found["largest_context"]["FP16"]) >= 32768
    assert [row["name"] for row in found["devices"]] == ["cuda:0"]
    assert found["weight_bytes"] + found["host_bytes"] == pytest.approx(12.82 * GB, rel=0.03)
