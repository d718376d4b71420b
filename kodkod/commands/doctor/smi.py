"""Asks nvidia-smi about the driver and the cards, which works whatever state torch is in."""

import re
import shutil
import subprocess

from kodkod.commands.doctor.facts import Driver

_WSL_FOLDER = "/usr/lib/wsl/lib"  # not on the PATH under sudo or ssh


def read_driver(limit: float) -> Driver | None:
    """Describes the driver, or returns None if there is no nvidia-smi."""
    program = shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=_WSL_FOLDER)
    if program is None:
        return None
    try:
        table = _output(limit, program, "--query-gpu=driver_version,compute_mode,name", "--format=csv,noheader")
        banner = _output(limit, program)
    except subprocess.CalledProcessError as error:
        said = (error.stdout + error.stderr).strip().splitlines()
        return Driver("", "", (), False, said[0] if said else f"it exited with status {error.returncode}")
    except subprocess.TimeoutExpired:
        return Driver("", "", (), False, f"no answer in {limit:g} s")
    except OSError as error:
        return Driver("", "", (), False, str(error))
    rows = re.findall(r"^(\d[\d.]*), ([^,]*), (.*)$", table, re.MULTILINE)
    if not rows:
        return Driver("", "", (), False, "it lists no GPU")
    cuda = re.search(r"CUDA [A-Za-z ]*Version *: *(\d[\d.]*)", banner)
    exclusive = any(mode.startswith("Exclusive") for _, mode, _ in rows)
    return Driver(rows[0][0], cuda[1] if cuda else "", tuple(name.strip() for *_, name in rows), exclusive)


def _output(limit: float, *command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True, timeout=limit).stdout
