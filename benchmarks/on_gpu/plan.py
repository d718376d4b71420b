"""What runs, in which order, and for how long."""

import importlib.util
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.on_gpu.schedule import ROOT, Stage, Wave

_GB = 1 << 30
_PROCESS_BYTES = 3 * _GB // 2  # of the card, for a context and a small test
_VARIABLES = {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
_SHARING = {**_VARIABLES, "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Host:
    card: str | None  # None rehearses
    card_bytes: int
    cores: int

    @property
    def short(self) -> int:
        return 128 if self.card else 4

    @property
    def long(self) -> int:
        return 16384 if self.card else 72


@dataclass(frozen=True)
class _Model:
    name: str
    shape: str
    format: str
    cache_mode: str
    batches: str
    long_context: bool
    gigabytes: int
    budget: float
    flags: tuple[str, ...] = ()  # which need a card


_OFFLOADS = "--gpu-layers", "2", "--cpu-moe-offload-layers", "2"  # a layer on the CPU, one in part, and one not
_MODELS = (
    _Model("exl2", "llama-2-7b", "exl2", "FP16", "1,8,32", False, 10, 45),
    _Model("exl3", "llama-3.1-8b", "exl3", "FP16", "1,8", True, 7, 50),
    _Model("27b", "qwen3.5-27b", "exl3", "FP16", "1,8", False, 20, 60),
    _Model("exl3-q4", "llama-3.1-8b", "exl3", "Q4", "1,8", True, 7, 40),
    _Model("experts", "qwen3-moe-slice", "exl2", "FP16", "1", False, 4, 30, _OFFLOADS),
)
_COMPILING_SECONDS, _CHECKING_SECONDS, _VERIFY_SECONDS, _SWEEP_LEAST = 90.0, 140.0, 14.0, 60.0
_CHECK_SECONDS = 120  # so that a check that hangs is reported, with its traceback, before the wave ends


def waves(host: Host, scratch: Path) -> list[Wave]:
    """The budgets come to 469 s. The last two are too small, so those waves need time that the others leave."""
    timing = [Wave((Stage(m.name, f"{m.name}.log", _bench(m, host), _VARIABLES),), m.budget) for m in _MODELS]
    # A sweep saves its result, which must not change how this machine serves.
    variables = {**_VARIABLES, "XDG_CACHE_HOME": str(scratch)}
    command = (*_loading(_MODELS[0], host), "--batch", "1,8", "--sweep", *(() if host.card else ("--quick",)))
    sweep = Stage("sweep", f"{_MODELS[0].name}.log", command, variables, required=False)
    first = Wave(_compiling(host), _COMPILING_SECONDS), Wave(_checking(host), _CHECKING_SECONDS)
    command = sys.executable, "-m", "benchmarks.verification", *(() if host.card else ("--rehearse",))
    verify = Stage("verify", "27b.log", command, {**_VARIABLES, "KODKOD_CANDIDATES": "standard"}, required=False)
    return [*first, *timing, Wave((verify,), _VERIFY_SECONDS), Wave((sweep,), 0, _SWEEP_LEAST)]


def _compiling(host: Host) -> tuple[Stage, ...]:
    """Each model is loaded once, and timed later from Triton's cache. Beside the checks, this would starve them.
    The loads share the card, so the times of their contests must not be recorded."""
    loads, room = [], host.card_bytes
    variables = {**_SHARING, "MAX_JOBS": str(max(host.cores // (len(_MODELS) - 1), 1))}  # two share most kernels
    for model in _MODELS:
        if not host.card or room >= model.gigabytes * _GB:
            room -= model.gigabytes * _GB
            command = (*_loading(model, host), "--batch", model.batches, "--quick", "--retime")
            loads.append(Stage(f"compile {model.name}", f"{model.name}.log", command, variables, required=False))
    return tuple(loads)


def _checking(host: Host) -> tuple[Stage, ...]:
    """The doctor's checks have a time limit, so the tests get only the cores that it leaves."""
    processes = min(host.cores, host.card_bytes // _PROCESS_BYTES // 2) if host.card else host.cores // 2
    jobs = str(max(min(processes, 16), 1))
    command = _kodkod("doctor", "--json", "--jobs", jobs, "--timeout", str(_CHECK_SECONDS))
    variables = {**_SHARING, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    yielding = 10 if host.card else 0  # a rehearsal may share its machine with other work
    tests = Stage("tests", "tests.log", _pytest(host, jobs), variables, yielding)
    return Stage("doctor", "doctor.log", command, _SHARING), tests


def _kodkod(*arguments: str) -> tuple[str, ...]:
    return sys.executable, "-m", "kodkod", *arguments


def _loading(model: _Model, host: Host) -> tuple[str, ...]:
    shape, own = (model.shape, model.flags) if host.card else ("tiny", ())
    flags = "--synthetic", shape, "--format", model.format, "-b", "4.0", "--cache-mode", model.cache_mode
    return _kodkod("bench", "--json", *flags, *own)


def _bench(model: _Model, host: Host) -> tuple[str, ...]:
    contexts = f"{host.short},{host.long}" if model.long_context else str(host.short)
    quick = () if host.card else ("--quick",)
    return *_loading(model, host), "--batch", model.batches, "--context", contexts, "--retime", *quick


def selected_files() -> list[str]:
    """Those that may have a test for a card. The server's are left out, since they need the web packages."""
    sources = {path.relative_to(ROOT).as_posix(): path.read_text() for path in sorted(ROOT.glob("tests/**/test_*.py"))}
    return [
        name
        for name, text in sources.items()
        if re.search(r"^from tests.kernels.device |mark\.gpu", text, re.MULTILINE)
        and not name.startswith(("tests/server/", "tests/virtual_gpu/"))
    ]


def _pytest(host: Host, jobs: str) -> tuple[str, ...]:
    command = [sys.executable, "-m", "benchmarks.on_gpu.testing", "-m", "gpu and not slow"]
    if not host.card:
        command[-1] += " and not wide"  # which would spend the time in compiling for the virtual GPU
    if importlib.util.find_spec("xdist"):
        command += ["-p", "xdist.plugin", "-n", jobs, "--maxschedchunk", "2", "--max-worker-restart", "64"]
    return *command, *selected_files()
