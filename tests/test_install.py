"""install.sh's decisions, with stand-ins for Python, pip and nvidia-smi. Nothing is downloaded."""

import shutil
import signal
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Files in $STATE say what the machine is like, and "log" collects what was installed or run.
PYTHON = """#!/bin/bash
case "$*" in
    *"import ensurepip"*) [ ! -e "$STATE/no-venv" ] ;;
    "-m venv --clear "*)
        rm -rf "$4" "$STATE/torch" "$STATE/damaged"; echo venv >>"$STATE/log"
        mkdir -p "$4/bin"; cp "$0" "$4/bin/python" ;;
    *"pip"*"--version") ;;
    *"pip"*" show "*) [ -e "$STATE/torch" ] ;;
    *"pip"*" index "*--index-url*) cat "$STATE/pytorch-index" ;;
    *"pip"*" index "*) cat "$STATE/own-index" ;;
    *"pip"*" install "*)
        echo "${*:4}" >>"$STATE/log"
        [ ! -e "$STATE/ctrl-c" ] || { kill -INT $PPID; exit 1; }
        [ ! -e "$STATE/offline" ] && touch "$STATE/torch" && cp "$0" "$(dirname "$0")/kodkod" ;;
    *is_available*) [ -e "$STATE/torch" ] && [ ! -e "$STATE/blind" ] ;;
    *"import torch"*) [ ! -e "$STATE/damaged" ] ;;
    *sysconfig*) echo "$STATE" ;;
    serve* | "-m pytest"*) echo "$PWD: $*" >>"$STATE/log" ;;
    *) exec "$REAL_PYTHON" "$@" ;;
esac
"""
NVIDIA_SMI = """#!/bin/bash
echo "GPU 0: Test card"
echo "| NVIDIA-SMI 1.2   Driver Version: 1.2   CUDA Version: {cuda}   |"
"""
TOOLS = "bash cat cksum cp dirname grep head mkdir readlink rm sed tee touch"


class Machine:
    def __init__(self, folder):
        self.folder, self.clone = folder, folder / "a clone"
        self.clone.mkdir()
        for name in ("install.sh", "pyproject.toml"):
            shutil.copy(ROOT / name, self.clone)
        for name in TOOLS.split():
            (folder / name).symlink_to(shutil.which(name))
        for name, content in (("python3", PYTHON), ("gcc", ""), ("Python.h", "")):
            self.add(name, content)

    def add(self, name, content=""):
        (self.folder / name).write_text(content)
        (self.folder / name).chmod(0o755)

    def run(self, *arguments, status=0):
        """The actions taken. What the script said is left in `said`."""
        self.add("log")
        variables = {"PATH": self.folder, "STATE": self.folder, "REAL_PYTHON": sys.executable}
        variables["WSL_LIB"] = self.folder / "wsl"
        command = [self.clone / "install.sh", *arguments]
        heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits it ignored
        result = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True, preexec_fn=heed
        )
        assert result.returncode == status, result.stderr
        self.said = result.stderr
        return (self.folder / "log").read_text().replace(str(self.clone), "CLONE").splitlines()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_it_installs_once_and_passes_arguments_on(machine):
    assert machine.run() == ["venv", "install --editable CLONE"]
    assert machine.run("serve", "./model", "--port", "1") == [f"{machine.folder}: serve ./model --port 1"]
    install, tests = machine.run("test", "-k", "x")
    assert (
        install == "install --editable CLONE[dev]" and tests.startswith("CLONE: -m pytest") and tests.endswith("-k x")
    )
    assert len(machine.run("test")) == len(machine.run("serve")) == 1
    assert machine.run("sever", status=2) == [] and "Usage" in machine.said


def test_a_tested_cpu_build_is_preferred_from_the_nearest_source(machine):
    machine.add("own-index", "Available versions: 2.14.0, 2.13.0")
    machine.add("pytorch-index", "Available versions: 2.14.0+cpu, 2.13.0+cpu")
    assert "/whl/cpu" in (action := machine.run()[1]) and action.endswith("==2.13.0+cpu")
    shutil.rmtree(machine.clone / ".venv")
    machine.add("own-index", "Available versions: 2.14.0, 2.13.0+cpu, 2.13.0")
    assert machine.run()[1] == "install torch>=2.11,<2.14,==2.13.0+cpu"


def test_ctrl_c_does_not_move_on_to_the_next_source(machine):
    machine.add("own-index", "Available versions: 2.13.0+cpu")
    machine.add("ctrl-c")
    assert len(machine.run(status=130)) == 2


def test_an_interrupted_install_is_taken_up_and_a_damaged_one_rebuilt(machine):
    machine.add("offline")
    machine.run("serve", status=1)
    (machine.folder / "offline").unlink()
    machine.add("damaged")
    assert machine.run() == ["install --editable CLONE", "venv", "install --editable CLONE"]


@pytest.mark.parametrize(("cuda", "build"), [("12.4", "cu126"), ("12.9", "cu128"), ("13.0", None)])
def test_the_torch_build_suits_the_driver(machine, cuda, build):
    machine.add("nvidia-smi", NVIDIA_SMI.format(cuda=cuda))
    _, *torch, _ = machine.run()
    assert [f"/whl/{build} torch>=2.11,<2.14 triton>=3.6,<3.10" in action for action in torch] == [True] * bool(build)


def test_wsls_nvidia_smi_is_found_though_it_is_not_on_the_path(machine):
    (machine.folder / "wsl").mkdir()
    machine.add("wsl/nvidia-smi", NVIDIA_SMI.format(cuda="12.9"))
    assert "/whl/cu128" in machine.run()[1]


def test_every_dependency_has_a_floor_and_a_ceiling():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [line for line in dependencies if ">=" not in line or ",<" not in line] == []


@pytest.mark.parametrize(("cuda", "flaw"), [("11.8", "none"), ("13.0", "blind")])
def test_an_unusable_driver_is_explained(machine, cuda, flaw):
    machine.add("nvidia-smi", NVIDIA_SMI.format(cuda=cuda))
    machine.add(flaw)
    machine.run(status=1)
    assert "version 580" in machine.said


@pytest.mark.parametrize(("file", "message"), [("gcc", "a C compiler"), ("Python.h", "Python's headers")])
def test_a_missing_toolchain_is_fatal_only_with_a_gpu(machine, file, message):
    (machine.folder / file).unlink()
    machine.run()
    machine.add("nvidia-smi", NVIDIA_SMI.format(cuda="13.0"))
    assert machine.run(status=1) == [] and message in machine.said and "apt install gcc python3." in machine.said


def test_a_missing_python_or_venv_module_is_explained(machine):
    machine.add("no-venv")
    machine.run(status=1)
    assert "lacks the venv module" in machine.said
    machine.add("python3", "#!/bin/bash\nexit 1")
    machine.run(status=1)
    assert "Python 3.11 or 3.12 was not found" in machine.said
