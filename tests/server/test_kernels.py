"""The server really runs the Triton tiers: in the interpreter, they answer with the reference's tokens."""

import pytest

import kodkod
from tests import tiny
from tests.server.running import serving
from tests.vectors import VECTORS

INTERPRETED = {"TRITON_INTERPRET": "1"}


def check(folder, tier, cache_mode, prompt, tokens):
    with kodkod.load(folder, kernels="reference", cache_mode=cache_mode, devices=["cpu"]) as reference:
        expected = reference.generate(prompt, max_tokens=tokens, temperature=0)
    with serving(folder, "--kernels", tier, "--cache-mode", cache_mode, "--devices", "cpu", env=INTERPRETED) as server:
        reply = server.complete(prompt=prompt, max_tokens=tokens, temperature=0, n=2)
        assert f", {tier})" in server.output()
    assert [choice["text"] for choice in reply["choices"]] == [expected, expected]
    assert reply["usage"]["completion_tokens"] == 2 * tokens


@pytest.mark.slow  # by default, tests/cpu/test_offload.py runs Triton's blocks in an engine
@pytest.mark.parametrize("cache_mode", ["Q4", "FP16"])
@pytest.mark.parametrize("tier", ["tuned", "portable"])
@pytest.mark.parametrize("build", [tiny.exl2, tiny.exl3])
def test_a_very_small_model(build, tier, cache_mode, tmp_path):
    check(build(tmp_path), tier, cache_mode, tiny.PROMPT, 4)


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["tuned", "portable"])
@pytest.mark.parametrize("converter", ["exl2", "exl3"])
def test_the_real_converters_checkpoints(converter, tier):
    # After this prompt, each greedy token leads by 0.15 or more in both checkpoints, well clear of FP16's rounding.
    check(VECTORS / converter / "tiny-llama", tier, "FP16", "Hello", 4)
