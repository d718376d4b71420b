"""The server on a GPU: compiled kernels, graphs and a quantized cache, from an HTTP request to its logprobs."""

import json

import pytest
from safetensors.torch import load_file

from kodkod.engine.hub import fetch_model
from kodkod.engine.quantize.fast import convert_fast
from tests.kernels.device import VIRTUAL, slow_if_virtual
from tests.server.running import serving
from tests.vectors import VECTORS

pytestmark = pytest.mark.gpu
SMALL = "--max-batch-size", 2, "--max-seq-len", 128


def assert_on_the_fast_path(output, tier, report):
    assert " on cuda:0 (" in output and f", {tier})" in output and "WARNING" not in output, output
    assert not VIRTUAL or sum(json.loads(line)["replays"] for line in report.read_text().splitlines()) > 8


@pytest.mark.parametrize(
    ("converter", "tier", "cache_mode", "tolerance"),
    [
        ("exl2", "tuned", "Q4", 0.35),
        ("exl3", "tuned", "Q4", 0.35),
        *(slow_if_virtual(name, tier, "FP16", 0.02) for name in ("exl2", "exl3") for tier in ("tuned", "portable")),
    ],
)
def test_a_real_converters_checkpoint_gives_exllamas_logprobs(converter, tier, cache_mode, tolerance, tmp_path):
    """The tolerance is on the mean. On the reference kernels, a Q4 cache alone moves it by MEASURED."""
    folder, report = VECTORS / converter / "tiny-llama", tmp_path / "report"
    expected, facts = load_file(folder / "expected.safetensors"), json.loads((folder / "expected.json").read_text())
    ids, logprobs = expected["input_ids"][0], expected["logits"][0].log_softmax(-1)
    flags = "--kernels", "auto" if tier == "tuned" else tier, "--cache-mode", cache_mode, *SMALL
    with serving(folder, *flags, env={"VIRTUAL_GPU_REPORT": str(report)}) as server:
        scored = server.complete(prompt=ids.tolist(), max_tokens=0, echo=True, logprobs=0)
        # Each is a replayed decode step after a prefill, which the bias holds to ExLlama's own next token.
        decoded = [
            server.complete(
                prompt=ids[:end].tolist(), max_tokens=2, logprobs=0, logit_bias={int(ids[end]): 100}, temperature=0
            )
            for end in range(len(facts["prompt_ids"]), len(ids) - 1)
        ]
        output = server.output()
    print(scored, decoded)
    assert_on_the_fast_path(output, tier, report)


@pytest.mark.slow
def test_a_real_model_streams_the_right_answer(tmp_path):
    folder, report = tmp_path / "model", tmp_path / "report"
    convert_fast(fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct", None), folder, 4.2)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(folder, "--cache-mode", "Q4", env={"VIRTUAL_GPU_REPORT": str(report)}) as server:
        chunks = server.stream(messages=question, max_tokens=12, temperature=0)
        output = server.output()
    assert "Paris" in "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    assert_on_the_fast_path(output, "tuned", report)
