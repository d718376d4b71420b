"""SmolLM2-135M in each format, on two and three ranks. Its 3 KV heads of 64 divide evenly by neither 2 nor 128."""

import functools
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.core import Engine
from kodkod.engine.planning.planner import Device, Planner
from kodkod.hub.cache import fetch_model
from kodkod.hub.repository import Repository
from kodkod.kernels.ops.bits import pack
from kodkod.kernels.ops.weights import MULTIPLIERS
from kodkod.kernels.reference.dequantize import codebook_values
from kodkod.kernels.reference.hadamard import hadamard
from kodkod.protocol.types import CacheMode, Request
from kodkod.quantize.exl2.fast import convert_fast
from kodkod.system.units import GB
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.loading.test_footprint import held_bytes
from tests.engine.parallel.test_ranks import loaded, options_for
from tests.engine.scripted import GREEDY, run

pytestmark = pytest.mark.slow

PROMPTS = ("The capital of France is", "def fibonacci(n):\n", "Once upon a time, in a village by the sea, there")
SPLITS = [(4, 4), (6, 2), (3, 3, 3), (2, 4, 3)]


def rewritten(source, folder, linear, method):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors, generator = load_file(source / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts = linear(tensors.pop(name).float(), generator)
        tensors |= {name.replace("weight", suffix): part.contiguous() for suffix, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    tiny.edit_config(folder, quantization_config={"quant_method": method})
    return folder


def act_order_gptq(weight, generator):
    """Plain rounding, in groups of 32 inputs that are drawn at random."""
    groups = torch.randperm(weight.shape[1], generator=generator) // 32
    scales = (weight[:, groups.argsort()].unflatten(1, (-1, 32)).abs().amax(2).T / 7.5).half().clamp(min=1e-4)
    codes = (weight / scales[groups].T).round().clamp(-8, 7).int() + 8
    zeros = torch.full((len(scales), len(weight) // 8), 0x77777777, dtype=torch.int32)
    return {"qweight": pack(codes, 4).T, "qzeros": zeros, "scales": scales, "g_idx": groups.int()}


@functools.cache
def nearest_symbols():
    """At 8 bits, a state is a symbol below the one before. This is the best one after each, for 1024 values."""
    values, wanted = codebook_values("mul1", torch.device("cpu")).float().view(256, 256), torch.linspace(-4, 4, 1024)
    return torch.stack([(row[:, None] - wanted).abs().argmin(0) for row in values])


def greedy_exl3(weight, generator):
    """EXL3 at 8 bits, one symbol at a time. A second lap closes most of the rings."""
    plain = F.pad(weight.T, (0, -len(weight) % 128, 0, -weight.shape[1] % 128))
    suh, svh = (2.0 * torch.randint(2, (size,), generator=generator) - 1 for size in plain.shape)
    svh = (svh * plain.std(0).clamp(min=1e-3)).half()
    inner = hadamard(hadamard(plain * suh[:, None] / svh, 128).T, 128).T
    tiles = inner.reshape(len(inner) // 16, 2, 4, 2, -1, 2, 8).permute(6, 2, 5, 1, 3, 0, 4).flatten(0, 4)
    steps, symbols = ((tiles + 4) * 1023 / 8).round().clamp(0, 1023).long(), torch.zeros(tiles.shape, dtype=torch.long)
    for at in [*range(256)] * 2:
        symbols[at] = nearest_symbols()[symbols[at - 1], steps[at]]
    words = symbols.permute(1, 2, 0).unflatten(2, (64, 4)).flip(3).flatten(2).to(torch.uint8).contiguous()
    marker = torch.tensor(MULTIPLIERS["mul1"] - 2**32, dtype=torch.int32)
    return {"trellis": words.view(torch.int16), "suh": suh.half(), "svh": svh, "mul1": marker}


@pytest.fixture(scope="module", params=["plain", "exl2", "gptq", "exl3"])
def folder(request, tmp_path_factory):
    source, folder = (
        fetch_model(Repository("HuggingFaceTB/SmolLM2-135M-Instruct")),
        tmp_path_factory.mktemp("real") / "model",
    )
    if request.param == "exl2":
        convert_fast(source, folder, 4.2)
    elif request.param != "plain":
        rewritten(source, folder, act_order_gptq if request.param == "gptq" else greedy_exl3, request.param)
    return source if request.param == "plain" else folder


def replies(base, prompts, count, **fields):
    engine = Engine(base.model, Tokenizer(base.options.folder), base.options)
    return run(engine, *(Request(n, tuple(p), count, GREEDY, ignore_eos=True, **fields) for n, p in enumerate(prompts)))


@pytest.fixture(scope="module")
def single(folder):
    """Greedy tokens, and the logprobs of those texts with each cache."""
    prompts = list(map(Tokenizer(folder).encode, PROMPTS))
    with loaded(options_for(folder, (8,))) as base:
        tokens = [reply.tokens for reply in replies(base, prompts, 24)]
        likeliest = dict(replies(base, prompts[:1], 1, logprobs=3)[0].logprobs[0].top)
        assert Tokenizer(folder).encode(" Paris")[0] in likeliest, "the conversion has ruined the model"
        texts = [prompt + more for prompt, more in zip(prompts, tokens, strict=True)]
        exact = scored(base, texts)
    with loaded(options_for(folder, (8,), cache_mode=CacheMode(4, 4))) as base:
        return prompts, tokens, texts, exact, scored(base, texts)


def scored(base, texts):
    found = replies(base, texts, 0, logprobs=0, score_prompt=True)
    return torch.tensor([entry.logprob for reply in found for entry in reply.scored])


@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_the_same_tokens_in_a_share_of_the_memory(folder, single, split, record_property):
    prompts, tokens, *_ = single
    options = options_for(folder, split)
    with loaded(options) as base:
        assert [reply.tokens for reply in replies(base, prompts, 24)] == tokens
        devices = [Device("cpu", size * GB, base.spans[0].device.costs, size) for size in split]
        usages = Planner(Checkpoint(folder), options, devices).place(base.context).usages
        held = [used.weights + used.cache for used in usages]
        assert held_bytes(base.model.segments) == pytest.approx(held[0], rel=0.03)
    record_property("shares", [round(size / sum(held), 3) for size in held])
    assert [size / sum(held) for size in held] == pytest.approx([size / sum(split) for size in split], abs=0.04)


@pytest.mark.parametrize("split", [SPLITS[0], SPLITS[-1]], ids=str)
def test_a_q4_cache_differs_less_than_it_loses(folder, single, split, record_property):
    *_, texts, exact, alone = single
    with loaded(options_for(folder, split, cache_mode=CacheMode(4, 4))) as base:
        shared = scored(base, texts)
    differs, loses = float((shared - alone).abs().mean()), float((exact - alone).abs().mean())
    record_property("logprobs", (round(differs, 4), round(loses, 4), round(float((exact - shared).abs().mean()), 4)))
    assert differs < loses and (exact - shared).abs().mean() < 1.3 * loses
