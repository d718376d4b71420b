import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kodkod.kernels.checks import ptx as ptx_check
from kodkod.kernels.checks.comparison import Disagreement
from kodkod.kernels.checks.ptx import PROBES, check_primitive
from kodkod.kernels.gpu.runtime import ptx_emulation
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.gpu.tuned import ptx
from tests.kernels.device import DEVICE, WIDE, marked


def test_every_modelled_instruction_has_a_probe():
    assert {probe.opcode for probe in PROBES.values()} == set(ptx_emulation._INSTRUCTIONS)


def test_every_primitive_has_a_probe():
    primitives = set(re.findall(r"^def ([a-z]\w*)", inspect.getsource(ptx), re.MULTILINE)) - {"word"}
    assert {name.split(",")[0] for name in PROBES} == primitives


@pytest.mark.parametrize("name", PROBES)
@marked(WIDE)
def test_a_probe_passes_until_one_bit_of_its_instruction_differs(name, monkeypatch):
    if PROBES[name].capability > Target.of(DEVICE).capability:
        pytest.skip("needs a newer card")
    check_primitive(name, DEVICE)

    def spoiled(opcode, *sources):
        if opcode.startswith("st."):
            address, words = sources
            return ptx_emulation.execute(opcode, address, [*words[:-1], words[-1] ^ 1])
        results = ptx_emulation.execute(opcode, *sources)
        results[-1].view("uint32")[77] += 1 << 20
        return results

    monkeypatch.setattr(ptx_check, "execute", spoiled)
    with pytest.raises(Disagreement, match=re.escape(PROBES[name].opcode)):
        check_primitive(name, DEVICE)


@pytest.mark.wide
@pytest.mark.gpu(virtual=True)
@pytest.mark.parametrize("name", PROBES)
def test_a_probe_runs_the_instruction_that_it_names(name, monkeypatch):
    from tests.virtual_gpu.cuda import driver

    listings, run = [], driver._Launcher._run
    monkeypatch.setattr(
        driver._Launcher,
        "_run",
        lambda self, *rest: listings.append(driver.read_ptx(self._metadata)) or run(self, *rest),
    )
    check_primitive(name, DEVICE)
    assert any(PROBES[name].opcode in listing for listing in listings)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 80, 86, 89, 90, 120])
def test_every_probe_compiles(capability):
    command = [sys.executable, "-m", "tests.commands.doctor.compile_probes", str(capability)]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert set(PROBES) - set(result.stdout.splitlines()) == ({"mma_f16", "mma_bytes"} if capability < 80 else set())
