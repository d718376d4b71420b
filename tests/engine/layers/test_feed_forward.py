"""Each kind of routing, expert and activation on every backend, against transformers' modules."""

import json
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.layers.mlp import StoredMlp
from kodkod.engine.layers.moe import StoredMoe
from kodkod.engine.sharding.shards import Shard, Sharder
from kodkod.errors import KodkodError
from kodkod.kernels.choice.chooser import PIN_VARIABLE
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.activations import ClampedSwiglu
from kodkod.kernels.ops.costs import STREAMED_ROWS
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.moe import read_grouped_moe, read_moe
from kodkod.models.specs import MatrixSpec, XieluSpec
from tests.engine.layers import moes
from tests.engine.layers.moes import CPU, error, inputs
from tests.engine.layers.targets import load_target
from tests.kernels.device import DEVICE

STEM = "model.layers.0.mlp"
SIZES = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 96, "moe_intermediate_size": 96}
GROUPS = {"n_routed_experts": 9, "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}


def theirs(kind, name, **settings):
    """One of transformers' modules, and the parts that kodkod builds from the same settings."""
    from transformers import AutoConfig, models

    config = AutoConfig.for_model(kind, **SIZES | settings, experts_implementation="eager")
    package = kind.removesuffix("_text")
    module = getattr(getattr(getattr(models, package), f"modeling_{package}"), name)
    return partial(module, config), Decoder(Config(SIZES | settings | {"hidden_act": "silu"}, "config.json"))


def glm(**settings):
    module, parts = theirs("glm4_moe", "Glm4MoeMoE", **GROUPS | {"n_shared_experts": 2} | settings)
    return module(), read_grouped_moe(parts, 0)


def mistral(**settings):
    module, parts = theirs("mistral4", "Mistral4MoE", **GROUPS, norm_topk_prob=False)
    return module(), replace(read_grouped_moe(parts, 0, sigmoid=False), **settings)


def nemotron():
    sizes = {"moe_latent_size": 64, "moe_shared_expert_intermediate_size": 32, "mlp_bias": True}
    module, parts = theirs("nemotron_h", "NemotronHMoE", **GROUPS, **sizes)
    parts.activation = "relu2"
    spec = read_grouped_moe(parts, 0, matrices=("up_proj", "down_proj"), latent=64, shared_width=32)
    latent = MatrixSpec(f"{STEM}.fc1_latent_proj", 128, 64), MatrixSpec(f"{STEM}.fc2_latent_proj", 64, 128)
    return module(), replace(spec, latent=latent)


def gpt_oss():
    module, parts = theirs("gpt_oss", "GptOssMLP", num_local_experts=5, num_experts_per_tok=2, swiglu_limit=0.75)
    parts.activation = ClampedSwiglu(1.702, 0.75)
    spec = read_moe(parts, 0, "intermediate_size", normalised=True)
    return module(), replace(spec, router=replace(spec.router, name=f"{STEM}.router"), biased=True)


class GemmaExperts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        settings = {"num_experts": 5, "top_k_experts": 2, "num_experts_per_tok": 2}
        (router, _), (experts, self.parts) = (
            theirs("gemma4_text", f"Gemma4Text{name}", **settings) for name in ("Router", "Experts")
        )
        self.router, self.experts = router(), experts()

    def router_input(self, x):
        return (self.router.norm(x) * self.router.scale * self.router.scalar_root_size * 8).half().float()

    def forward(self, x):
        hook = self.router.proj.register_forward_pre_hook(lambda *_: self.router_input(x[0]))
        _, weights, chosen = self.router(x[0])
        hook.remove()
        return self.experts(x[0], chosen, weights)[None]


def gemma():
    module = GemmaExperts()
    module.parts.activation = "gelu_tanh"
    spec = read_moe(module.parts, 0, "moe_intermediate_size", normalised=True)
    router = replace(spec.router, name=f"{STEM}.router.proj")
    return module, replace(spec, router=router, expert_scales=f"{STEM}.router.per_expert_scale")


def ungated(kind, name, activation, **settings):
    module, parts = theirs(kind, name, **settings)
    return module(), replace(parts.mlp(0), gate=None, activation=activation)


def gated(activation):
    module, parts = theirs("llama", "LlamaMLP", hidden_act=activation)
    return module(), replace(parts.mlp(0), activation=activation)


LAYERS = {
    "glm": glm,
    "glm, 300 experts": partial(glm, n_routed_experts=300, num_experts_per_tok=10, n_group=1, topk_group=1),
    "mistral": mistral,
    "mistral, divided": partial(mistral, up_divisor=128.0),
    "nemotron": nemotron,
    "gpt-oss": gpt_oss,
    "gemma": gemma,
    "relu2": partial(ungated, "arcee", "ArceeMLP", "relu2", mlp_bias=True),
    "silu": partial(ungated, "arcee", "ArceeMLP", "silu", hidden_act="silu"),
    "sigmoid": partial(gated, "sigmoid"),
    "gated relu2": partial(gated, "relu2"),
    "xielu": partial(ungated, "apertus", "ApertusMLP", XieluSpec(f"{STEM}.act_fn"), dtype=torch.float32),
}


def by_matrix(module):
    """Views of a module's tensors, under the names that converters give them."""
    tensors, interleaved = {}, hasattr(getattr(module, "experts", None), "gate_up_proj_bias")
    for key, tensor in module.state_dict().items():
        if not (found := re.fullmatch(r"experts\.(\w+?)_proj(_bias)?", key)):
            tensors[f"{STEM}.{key}"] = tensor
            continue
        names, suffix = found[1].split("_"), "bias" if found[2] else "weight"
        for index, own in enumerate(tensor.mT if interleaved and not found[2] else tensor):
            for at, name in enumerate(names):
                rows = own[at :: len(names)] if interleaved else own.chunk(len(names))[at]
                tensors[f"{STEM}.experts.{index}.{name}_proj.{suffix}"] = rows
    return tensors


def written(folder, name, formats=(), gain=1):
    """A module with random weights, its spec and its checkpoint. `formats` pack gate, up and down, if given. `gain`
    multiplies the unpacked down matrices."""
    torch.manual_seed(0)
    module, spec = LAYERS[name]()
    tensors = by_matrix(module.eval())
    for key, tensor in tensors.items():
        size = tensor.shape[1] ** -0.5 if tensor.ndim == 2 else 1.0 if "scale" in key else 0.3
        tensor.copy_((torch.randn(tensor.shape) * size * (gain if "down_proj.weight" in key else 1)).half())
    stored, packed = {key: tensor.half().contiguous() for key, tensor in tensors.items()}, []
    for mlp in spec.experts or [spec]:
        for matrix, make in zip(mlp.matrices[::-1], formats[::-1], strict=False):
            packed.append(matrix)
            del stored[f"{matrix.name}.weight"]
            stored = {f"{matrix.name}.{suffix}": x for suffix, x in make(matrix).items()} | stored
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({}))
    checkpoint = Checkpoint(folder)
    for matrix, linear in zip(packed, find_linears(checkpoint, packed), strict=True):
        weight = dequantize(linear.read(CPU)) if linear.format.quantized else linear.layer.read("weight")
        divided = linear.layer.has("trellis") and ".up_proj" in matrix.name
        tensors[f"{matrix.name}.weight"].copy_(weight * (getattr(spec, "up_divisor", 1) if divided else 1))
    return module, spec, checkpoint


def loaded(checkpoint, spec, kernels, shard=None, **options):
    stored = (StoredMoe if spec.experts else StoredMlp)(checkpoint, spec, Sharder(shard or Shard()))
    return stored.load(load_target(kernels, **options))


def result(module, layer, x):
    there = partial(torch.Tensor.to, device=layer.kernels.device, dtype=layer.kernels.dtype)
    extra = [there(module.router_input(x))] if isinstance(module, GemmaExperts) else []
    return layer(layer.entry.start(there(x)), *extra).values()[0]


def expected(module, x):
    out = module(x[None])
    return (out[0] if isinstance(out, tuple) else out)[0]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("choice", ["reference", pytest.param("auto", marks=pytest.mark.wide)])
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.wide] * ("300" in n)) for n in LAYERS])
def test_on_the_cpu(tmp_path, name, choice):
    (module, spec, checkpoint), x = written(tmp_path, name), inputs(40)
    assert error(result(module, loaded(checkpoint, spec, Kernels(CPU, choice)), x), expected(module, x)) < 1e-5


EXL2, EXL3 = (moes.exl2,) * 3, (moes.exl3,) * 3
MIXED = moes.gptq, moes.exl2, moes.dense


def mxfp4(matrix):
    """With a few outputs of down as large as gpt-oss-120b's."""
    shape = matrix.out_features, matrix.in_features // 32
    scales = torch.randint(120, 123, shape, dtype=torch.uint8)
    scales[::16] += 18 * ("down" in matrix.name)
    return {"weight_packed": torch.randint(256, (shape[0], 16 * shape[1]), dtype=torch.uint8), "weight_scale": scales}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "formats"),
    [("gpt-oss", EXL3), ("gpt-oss", MIXED), ("nemotron", EXL2), ("nemotron", EXL3), ("mistral, divided", EXL3)],
)
def test_packed_on_the_cpu(tmp_path, name, formats):
    (module, spec, checkpoint), x = written(tmp_path, name, formats), inputs(9)
    assert error(result(module, loaded(checkpoint, spec, Kernels(CPU, "auto")), x), expected(module, x)) < 3e-2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "formats"),
    [
        *(pytest.param(name, (), marks=pytest.mark.wide if name == "glm" else pytest.mark.slow) for name in LAYERS),
        pytest.param("gpt-oss", EXL2, marks=pytest.mark.slow),
        pytest.param("gpt-oss", EXL3, marks=pytest.mark.slow),
        pytest.param("gpt-oss", MIXED, marks=pytest.mark.slow),
        pytest.param("nemotron", EXL2, marks=pytest.mark.slow),
        pytest.param("xielu", EXL2, marks=pytest.mark.slow),
    ],
)
def test_on_a_gpu(tmp_path, name, formats):
    module, spec, checkpoint = written(tmp_path, name, formats)
    layer = loaded(checkpoint, spec, Kernels(DEVICE, "tuned", self_check=False))
    for x in inputs(7).split([1, 6]):
        assert error(result(module, layer, x), expected(module, x)) < 5e-3


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["nemotron", "gpt-oss"])
def test_offloaded(tmp_path, name):
    (module, spec, checkpoint), x = written(tmp_path, name), inputs(3)
    layer = loaded(checkpoint, spec, Kernels(DEVICE, "portable").unfused(), offload=Kernels(CPU, "auto"))
    assert error(result(module, layer, x), expected(module, x)) < 5e-3


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "formats", "size", "gain"),
    [
        ("relu2", (), 300, 1),
        ("relu2", EXL2, 300, 1),
        ("xielu", (), 300, 1),
        ("nemotron", (), 200, 1),
        ("gpt-oss", (), 1, 100000),
        ("gpt-oss", (mxfp4,) * 3, 1, 1),
    ],
)
@pytest.mark.parametrize("where", ["tuned", "reference", "visiting"])
def test_values_may_pass_the_range_of_fp16(tmp_path, monkeypatch, name, formats, size, gain, where):
    """A square passes it from 256, and so do the results of gpt-oss-120b's last experts."""
    (module, spec, checkpoint), x = written(tmp_path, name, formats, gain), (inputs(7) * size).half().float()
    if where == "visiting":
        monkeypatch.setenv(PIN_VARIABLE, "pinned-uploads,visiting-experts")
        x, kernels = x.repeat(STREAMED_ROWS // 7 + 1, 1), Kernels(CPU, "auto", helper=Kernels(DEVICE, "portable"))
    else:
        kernels = Kernels(DEVICE, where, self_check=False)
    layer, wanted = loaded(checkpoint, spec, kernels), expected(module, x)
    assert wanted.abs().max() > 65504
    assert error(result(module, layer, x), wanted) < 1e-2
    assert error(result(module, layer, x[:1]), wanted[:1]) < 1e-2


@pytest.mark.parametrize("name", ["nemotron", "gpt-oss", "relu2"])
def test_the_shards_add_up_with_each_bias_once(tmp_path, name):
    (module, spec, checkpoint), x = written(tmp_path, name), inputs(9)
    layers = [loaded(checkpoint, spec, Kernels(CPU, "reference"), Shard(rank, (0.5, 0.5))) for rank in range(2)]
    assert error(sum(result(module, layer, x) for layer in layers), expected(module, x)) < 1e-5


@pytest.mark.wide
@pytest.mark.parametrize("name", ["glm", "mistral", "gpt-oss"])
def test_the_self_check_follows_a_choice_that_its_scores_do_not_make(tmp_path, name):
    _, spec, checkpoint = written(tmp_path, name)
    loaded(checkpoint, spec, kernels := Kernels(CPU, "auto", self_check=True))
    assert "reference" not in kernels.describe()


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"n_group": 2}, "n_group"),
        ({"n_group": 9}, "n_group"),
        ({"topk_group": 4}, "topk_group"),
        ({"topk_group": 1, "num_experts_per_tok": 4}, "topk_group"),
    ],
)
def test_groups_that_cannot_be_are_refused_by_name(settings, key):
    with pytest.raises(KodkodError, match=f"sets '{key}'"):
        read_grouped_moe(Decoder(Config(SIZES | GROUPS | settings, "config.json")), 0)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("glm", "gate.e_score_correction_bias", torch.ones(8), r"implies floats of shape \[9\]"),
        ("glm", "gate.e_score_correction_bias", torch.full((9,), torch.nan), "is not finite"),
        ("gpt-oss", "experts.3.up_proj.bias", None, "experts.3.up_proj .* lacks its bias"),
        ("gpt-oss", "router.bias", None, "router .* lacks its bias"),
        ("xielu", "act_fn.alpha_n", None, "alpha_n"),
    ],
)
def test_a_damaged_vector_is_refused(tmp_path, name, key, value, message):
    _, spec, checkpoint = written(tmp_path, name)
    tensors = {each: checkpoint.read(each).clone() for each in checkpoint} | {f"{STEM}.{key}": value}
    save_file({each: x for each, x in tensors.items() if x is not None}, tmp_path / "model.safetensors")
    with pytest.raises(KodkodError, match=message):
        loaded(Checkpoint(tmp_path), spec, Kernels(CPU, "reference"))
