"""Every kernel compiles for every supported card. Each run is a process of its own, without the interpreter."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CAPABILITIES = ["75", "80", "86", "89", "90", "120"]


def compile_all(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.compile_all", *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    sources = "".join(path.read_text() for path in (ROOT / "kodkod/kernels").rglob("*.py"))
    kernels = set(re.findall(r"launch\((?:\w+\.)?(\w+),", sources))
    assert {line.split()[1] for line in result.stdout.splitlines()} == kernels


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_kernel_compiles(capability):
    compile_all(capability)


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_variant_compiles(capability):
    compile_all("--every-variant", capability)
