"""Every kernel compiles for every supported card. Each run is a process of its own, without the interpreter."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.vectors import VECTORS

ROOT = Path(__file__).parents[2]
CAPABILITIES = ["75", "80", "86", "89", "90", "120"]


def output_of(module, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def compile_all(*arguments):
    lines = output_of("benchmarks.compile_all", *arguments).splitlines()
    sources = "".join(path.read_text() for path in (ROOT / "kodkod/kernels").rglob("*.py"))
    assert {line.split()[1] for line in lines} == set(re.findall(r"launch\((?:\w+\.)?(\w+),", sources))


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_kernel_compiles(capability):
    compile_all(capability)


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_variant_compiles(capability):
    compile_all("--every-variant", capability)


@pytest.mark.parametrize("tier", ["tuned", pytest.param("portable", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("converter", "cache_mode"), [("exl2", "Q4"), ("exl3", "FP16")])
def test_requests_use_only_the_variants_that_were_tried_at_load(converter, cache_mode, tier):
    folder = VECTORS / converter / "tiny-llama"
    assert output_of("tests.kernels.late_compiles", folder, tier, cache_mode).split() == []
