"""With this folder on PYTHONPATH and VIRTUAL_GPU set, a Python process gets the virtual cards as it imports torch."""

import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

_AFTER = {"torch": "cuda.machine:install", "triton": "cuda.driver:install"}
if os.environ.get("VIRTUAL_GPU_HOLLOW") == "1":
    _AFTER |= {
        "kodkod.kernels.checks.comparison": "hollow:waive_self_checks",
        "kodkod.engine.runner.runner": "hollow:waive_replays",
        "kodkod.engine.draft.mtp.chain": "hollow:waive_guesses",
    }


class _AfterImport:
    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _AFTER or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)  # the caller may only be asking whether the module exists
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            execute(module)
            importlib.import_module("torch")  # first, since Triton's driver needs its backend
            pkgutil.resolve_name(f"tests.virtual_gpu.{_AFTER[name]}")()

        spec.loader.exec_module = execute_and_install
        return spec


if os.environ.get("VIRTUAL_GPU"):
    sys.path.append(str(Path(__file__).parents[3]))
    sys.meta_path.insert(0, _AfterImport())
