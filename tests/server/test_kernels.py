"""The server on a GPU: compiled kernels, graphs and a quantized cache, from an HTTP request to its logprobs."""

import json

import pytest
import torch
from safetensors.torch import load_file

from kodkod.hub.cache import fetch_model
from kodkod.hub.repository import Repository
from kodkod.kernels.choice.results import NAMES
from kodkod.protocol.types import CacheMode
from kodkod.quantize.exl2.fast import convert_fast
from tests.engine.forward import load, logits
from tests.kernels.device import VIRTUAL, slow_if_virtual, wide
from tests.server.running import serving
from tests.vectors import VECTORS

pytestmark = pytest.mark.gpu
SMALL = "--max-batch-size", 2, "--max-seq-len", 128
EVERY_CANDIDATE = ",".join(NAMES)
DECODED = range(8, 40, 2)  # positions


def token_logprobs(reply):
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def assert_on_the_fast_path(output, backend_name, report):
    assert " on cuda:0 (" in output and f", {backend_name})" in output and "WARNING" not in output, output
    assert not VIRTUAL or sum(json.loads(line)["replays"] for line in report.read_text().splitlines()) > 8


def asked_of(server, ids):
    """The logprobs of a prefill, and of replayed decode steps. A bias holds those to the token that is named."""
    scored = token_logprobs(server.complete(prompt=ids, max_tokens=0, echo=True, logprobs=0))[1:]
    forced = {"max_tokens": 2, "logprobs": 0, "temperature": 0}
    decoded = [token_logprobs(server.complete(prompt=ids[:n], logit_bias={ids[n]: 100}, **forced))[1] for n in DECODED]
    return torch.tensor(scored), torch.tensor(decoded)


def distance(got, logits, ids):
    """The mean, of the prefill or of the decodes."""
    logprobs = logits.log_softmax(-1)
    expected = logprobs[range(len(ids) - 1), ids[1:]], logprobs[DECODED, [ids[n] for n in DECODED]]
    return max(float((a - b).abs().mean()) for a, b in zip(got, expected, strict=True))


@pytest.mark.parametrize(
    ("backend_name", "cache_mode"), [("tuned", "Q4"), wide("tuned", "FP16"), slow_if_virtual("portable", "FP16")]
)
@pytest.mark.parametrize("converter", ["exl2", "exl3"])
def test_a_real_converters_checkpoint_gives_exllamas_logprobs(converter, backend_name, cache_mode, tmp_path):
    """On these random weights, a Q4 cache costs up to 0.6 on any kernels, so the reference's result counts too."""
    folder, report = VECTORS / converter / "tiny-llama", tmp_path / "report"
    expected = load_file(folder / "expected.safetensors")
    ids = expected["input_ids"][0].tolist()
    flags = "--kernels", "auto" if backend_name == "tuned" else backend_name, "--cache-mode", cache_mode, *SMALL
    with serving(folder, *flags, env={"VIRTUAL_GPU_REPORT": str(report)}) as server:
        got, output = asked_of(server, ids), server.output()
    reference = load(folder, devices=("cpu",), kernels="reference", cache_mode=CacheMode.parse(cache_mode))
    assert distance(got, expected["logits"][0], ids) < (0.7 if cache_mode == "Q4" else 0.02)
    assert distance(got, logits(reference, ids), ids) < 0.1
    assert_on_the_fast_path(output, backend_name, report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("converter", "candidates"),
    [
        pytest.param("exl2", "", id="exl2-contests"),
        pytest.param("exl2", EVERY_CANDIDATE, id="exl2-pinned"),
        pytest.param("exl3", EVERY_CANDIDATE, id="exl3-pinned", marks=pytest.mark.gpu(cards="5090")),
    ],
)
def test_the_candidates_together_give_exllamas_logprobs(converter, candidates, tmp_path):
    folder, report = VECTORS / converter / "tiny-llama", tmp_path / "report"
    expected = load_file(folder / "expected.safetensors")
    ids = expected["input_ids"][0].tolist()
    env = {"VIRTUAL_GPU_REPORT": str(report), "KODKOD_CANDIDATES": candidates, "XDG_CACHE_HOME": str(tmp_path)}
    with serving(folder, *SMALL, env=env) as server:
        got, output = asked_of(server, ids), server.output()
    assert distance(got, expected["logits"][0], ids) < 0.02
    assert_on_the_fast_path(output, "tuned", report)
    assert any(tmp_path.rglob("*.choices/*")) == (not candidates)
    assert not candidates or all(name in output for name in ("fused-attention", "fused-sampling", "prefill-graphs"))


@pytest.mark.slow
@pytest.mark.parametrize("candidates", ["standard", EVERY_CANDIDATE], ids=["standard", "pinned"])
def test_a_real_model_streams_the_right_answer(candidates, tmp_path):
    folder, report = tmp_path / "model", tmp_path / "report"
    convert_fast(fetch_model(Repository("HuggingFaceTB/SmolLM2-135M-Instruct")), folder, 4.2)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    env = {"VIRTUAL_GPU_REPORT": str(report), "KODKOD_CANDIDATES": candidates}
    with serving(folder, "--cache-mode", "Q4", *SMALL, "--chunk-size", 64, env=env) as server:
        chunks = server.stream(messages=question, max_tokens=12, temperature=0)
        output = server.output()
    assert "Paris" in "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    assert_on_the_fast_path(output, "tuned", report)
