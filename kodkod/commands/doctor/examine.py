"""Runs the doctor's checks in order: the environment, then each device. Nothing here imports torch."""

import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from kodkod.commands.doctor import environment
from kodkod.commands.doctor.facts import CardState, Driver, Torch
from kodkod.commands.doctor.findings import Finding
from kodkod.commands.doctor.smi import read_driver
from kodkod.ipc.pool import Fault, Pool, PoolCall, usable_cores
from kodkod.system.ram import available_ram
from kodkod.system.units import GB

_MOST_JOBS = 16
_CHILD_RAM, _CHILD_GPU_MEMORY = 2 * GB, GB  # torch, a CUDA context and a compiler; that context and a model
_PROGRAM_SECONDS = 30.0  # for nvidia-smi and the C compiler

_REPORT = "Please report this, with the output of kodkod doctor --json."
_FIXES = {
    "tuned": f"Serve with --kernels portable, if that tier passed. {_REPORT}",
    "PTX": f"Serve with --kernels portable, if that tier passed. {_REPORT}",
    "portable": f"Serve with --kernels tuned if that tier passed, or else with --kernels reference. {_REPORT}",
    "kernels": f"Run: pip install --upgrade numba. Or serve with --kernels reference. {_REPORT}",
    "reference": f"The fault may be in torch, the driver or the hardware. Reinstall torch. {_REPORT}",
}


@dataclass(frozen=True)
class Limits:
    jobs: int | None  # None suits the cores and the memory
    seconds: float  # for each check


@dataclass(frozen=True)
class _Device:
    device: str
    triton: bool  # whether its kernels can run there
    capacity: int = _MOST_JOBS  # the processes that it can hold


CheckProgress = Callable[[str, int, int], None]
"""Takes a device, its checks that have ended, and their total."""


def examine(limits: Limits, progress: CheckProgress) -> Generator[Finding, None, None]:
    system = environment.judge_system()
    yield system
    if system.status == "fail":
        return
    devices: list[_Device] = []
    with Pool(2, limits.seconds, _variables()) as pool:
        yield from _survey(pool, min(limits.seconds, _PROGRAM_SECONDS), devices)
    if not any(each.device != "cpu" for each in devices):
        yield Finding("GPU", "checks", "skip", "no usable GPU: PTX, compiled kernels and CUDA graphs were not checked")
    for each in devices:
        yield from _check(each, limits, progress)


def _survey(pool: Pool, seconds: float, devices: list[_Device]) -> Iterator[Finding]:
    """Judges the environment, and adds the devices that can be checked to `devices`."""
    driver = read_driver(seconds)
    facts = dict(pool.run([PoolCall(f"kodkod.commands.doctor.survey:read_{name}") for name in ("torch", "triton")]))
    torch, triton = facts[0], facts[1]
    gpu = environment.has_gpu(driver, torch)
    yield environment.judge_driver(driver, torch)
    yield environment.judge_torch(torch)
    if isinstance(torch, Torch):
        yield environment.judge_cuda(driver, torch)
    toolchain = environment.judge_toolchain(triton, gpu, seconds)
    yield from toolchain + environment.judge_interpreter(gpu)
    if isinstance(torch, Torch):
        yield from _survey_cards(pool, driver, torch, all(found.status != "fail" for found in toolchain), devices)
        if not devices:
            devices.append(_Device("cpu", False))


def _survey_cards(
    pool: Pool, driver: Driver | None, torch: Torch, compiles: bool, devices: list[_Device]
) -> Iterator[Finding]:
    for card in torch.cards:
        if obstacle := environment.card_obstacle(card, torch):
            yield obstacle
            continue
        state = pool.call(PoolCall("kodkod.commands.doctor.survey:read_card", (card.device,)))
        yield from environment.judge_card(card, state)
        if isinstance(state, CardState):
            if compiles:
                version = pool.call(
                    PoolCall("kodkod.kernels.gpu.runtime.toolchain:assembler_version", (card.capability,))
                )
                yield environment.judge_assembler(card, version, driver, torch.cuda)
            capacity = 1 if driver and driver.exclusive else state.free // _CHILD_GPU_MEMORY
            devices.append(_Device(card.device, compiles, capacity))


def _check(target: _Device, limits: Limits, progress: CheckProgress) -> Iterator[Finding]:
    device = target.device
    if device != "cpu" and not target.triton:
        untried = "PTX, the Triton tiers and CUDA graphs"
        yield Finding(f"{device} Triton", "checks", "skip", f"Triton cannot run: {untried} were not checked")
    jobs = limits.jobs or max(min(_MOST_JOBS, usable_cores(), available_ram() // _CHILD_RAM, target.capacity), 1)
    with Pool(jobs, limits.seconds, _variables()) as pool:
        listed = pool.call(PoolCall("kodkod.commands.doctor.checks:list_checks", (device, target.triton)))
        if isinstance(listed, Fault):
            fix = f"Run ./install.sh. If that does not help: {_REPORT}"
            yield Finding(device, "checks", "fail", f"kodkod cannot be loaded: {listed.reason}", fix, listed.log)
            return
        calls = [
            PoolCall("kodkod.commands.doctor.checks:run_check", (device, target.triton, *key), key[0]) for key in listed
        ]
        progress(device, 0, len(calls))
        unfinished = dict(enumerate(listed))
        try:
            for index, result in pool.run(calls):
                group, name = unfinished.pop(index)
                yield _failure(device, group, name, result) if isinstance(result, Fault) else result
                progress(device, len(calls) - len(unfinished), len(calls))
        except KeyboardInterrupt:
            yield from (
                Finding(f"{device} {group}", name, "skip", "interrupted") for group, name in unfinished.values()
            )
            raise


def _failure(device: str, group: str, name: str, fault: Fault) -> Finding:
    if fault.kind == "dropped":
        return Finding(f"{device} {group}", name, "skip", fault.reason)
    fix = _FIXES.get(group, _REPORT)
    if fault.kind == "hung":
        fix = f"On a slow or busy machine, raise --timeout. Otherwise: {fix}"
    return Finding(f"{device} {group}", name, "fail", fault.reason, fix, fault.log)


def _variables() -> dict[str, str]:
    return {**os.environ, "TRITON_INTERPRET": "0", "MAX_JOBS": "1"}  # the checks themselves fill the cores
