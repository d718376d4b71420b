"""Which checks a device gets, and running one of them. This runs in children."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from kodkod.commands.doctor import cases, reference
from kodkod.commands.doctor.findings import Finding
from kodkod.commands.doctor.replay import Setup, check_replay

Check = Callable[[torch.device], None]

_BACKENDS = ("tuned", "portable")
_GRAPHS = {"EXL2, Q4 cache": Setup("exl2", "Q4"), "EXL3, FP16 cache": Setup("exl3", "FP16")}
_GPU_GRAPHS = {**_GRAPHS, "FP16, Q8 cache, portable": Setup("fp16", "Q8", "portable")}


class _NotApplicable(Exception):
    pass


def list_checks(device: str, triton: bool) -> list[tuple[str, str]]:
    """The group and name of each check, the slowest first."""
    return [(group, name) for group, checks in _checks(device, triton).items() for name in checks]


def run_check(device: str, triton: bool, group: str, name: str) -> Finding:
    """Runs one check, and raises if it fails."""
    torch.manual_seed(0)
    target = torch.device(device)
    if target.type == "cuda":
        torch.cuda.set_device(target)  # or pinned memory would make a context on the first card
    try:
        _checks(device, triton)[group][name](target)
    except _NotApplicable as reason:
        return Finding(f"{device} {group}", name, "skip", str(reason))
    except torch.OutOfMemoryError:
        fix = "Close the programs that use the GPU, or pass a smaller --jobs."
        return Finding(f"{device} {group}", name, "warn", "not checked, for lack of GPU memory", fix)
    if target.type == "cuda":
        torch.cuda.synchronize(target)  # a fault must surface here, and not in the next check
        torch.cuda.empty_cache()
    return Finding(f"{device} {group}", name, "ok")


def _checks(device: str, triton: bool) -> dict[str, dict[str, Check]]:
    groups: dict[str, dict[str, Check]] = {}
    if device == "cpu":
        groups["graphs"] = {name: partial(check_replay, replace(s, kernels="reference")) for name, s in _GRAPHS.items()}
        groups["kernels"] = {"replay": partial(check_replay, Setup("exl2", "FP16")), **reference.CPU_CHECKS}
    elif triton:
        from kodkod.kernels.checks.ptx import PROBES

        groups["graphs"] = {name: partial(check_replay, setup) for name, setup in _GPU_GRAPHS.items()}
        groups |= {
            backend: {name: partial(_check_case, backend, name) for name in cases.CASES} for backend in _BACKENDS
        }
        groups["PTX"] = {name: partial(_check_primitive, name) for name in PROBES}
    return groups | {"reference": reference.CHECKS}


def _check_case(backend: str, name: str, device: torch.device) -> None:
    from kodkod.kernels.gpu.backend import triton_backend
    from kodkod.kernels.gpu.runtime.launch import Target

    cases.CASES[name](triton_backend(backend, Target.of(device)), device)


def _check_primitive(name: str, device: torch.device) -> None:
    from kodkod.kernels.checks.ptx import PROBES, check_primitive
    from kodkod.kernels.gpu.runtime.launch import Target

    if Target.of(device).capability < PROBES[name].capability:
        raise _NotApplicable(f"needs sm_{PROBES[name].capability}; this card uses the Turing form")
    check_primitive(name, device)
