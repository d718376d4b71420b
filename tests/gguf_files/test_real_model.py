"""A real Q4_K_M that llama.cpp made, as a new user runs it.

It is the 135M model: at this bitrate the 360M one declines the question, in llama.cpp too.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from kodkod.errors import KodkodError
from kodkod.hub.locate import fetched, locate
from tests.server.running import KODKOD, ROOT, environment, serving

pytestmark = pytest.mark.slow
SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def q4_k_m():
    """KODKOD_GGUF may name a file from llama.cpp's convert_hf_to_gguf.py and llama-quantize."""
    if made := os.environ.get("KODKOD_GGUF"):
        return Path(made).absolute()
    try:
        return fetched(locate("bartowski/SmolLM2-135M-Instruct-GGUF:Q4_K_M"))
    except KodkodError as error:
        pytest.skip(f"Set KODKOD_GGUF to a Q4_K_M of {SOURCE}. {error}")


def test_it_is_served_with_one_command_and_answers_paris(q4_k_m):
    with serving(q4_k_m) as server:
        (choice,) = server.complete(messages=QUESTION, temperature=0, max_tokens=60)["choices"]
    assert choice["message"]["content"].startswith("The capital of France is Paris.")
    assert choice["finish_reason"] == "stop"


@pytest.mark.gpu
def test_it_answers_paris_on_a_gpu(q4_k_m):
    with serving(q4_k_m, "--max-batch-size", 1, "--max-seq-len", 128, "--chunk-size", 64) as server:
        (choice,) = server.complete(messages=QUESTION, temperature=0, max_tokens=7)["choices"]
        output = server.output()
    assert "Paris" in choice["message"]["content"]
    assert " on cuda:0 (" in output and ", tuned)" in output and "WARNING" not in output, output


def test_eval_compares_it_with_its_source(q4_k_m):
    flags = "--reference", SOURCE, "--text", ROOT / "README.md", "--rows", "1", "--length", "256", "--json"
    done = subprocess.run([*KODKOD, "eval", q4_k_m, *flags], env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert "Q4_K" in report["formats"] and report["file_bytes"] == q4_k_m.stat().st_size
    assert 0.01 < report["kl"] < 0.15 and report["top1_agreement"] > 0.7
