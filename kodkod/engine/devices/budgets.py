"""The devices that a load may use, and the memory that it may take on each."""

import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from kodkod.errors import KodkodError
from kodkod.protocol.types import LoadOptions
from kodkod.system.ram import available_ram
from kodkod.system.units import GB, MB, size_text

logger = logging.getLogger(__name__)

CUDA_OVERHEAD = 256 * MB  # library workspaces, compiled kernels and the allocator's rounding
WSL_RESERVE = GB  # Windows moves what a full card cannot hold into system memory, and then crawls
_UNLIMITED = 2**62
_RAM_SHARE = 0.9  # the rest is for the server process and for unpacking while loading
_WSL_DRIVER = Path("/dev/dxg")
_NVIDIA_DRIVER = (Path("/proc/driver/nvidia/version"), Path("/usr/lib/wsl/lib/libcuda.so.1"))


def find_budgets(options: LoadOptions) -> list[tuple[str, int]]:
    """Each device of this machine that a load may use, with the bytes that it may hold."""
    gpus = gpu_count()
    if not gpus and not options.devices and driver_installed():
        logger.warning(f"An NVIDIA driver is installed, but the model will run on the CPU: {why_no_gpu()}")
    device_names(options)  # refuses cards that are too old
    return choose_budgets(options, gpus, free_bytes)


def device_names(options: LoadOptions, gpus: int | None = None) -> list[str]:
    """The names of the devices in use. None is touched, since asking a card for its free memory takes some."""
    count = gpu_count() if gpus is None else gpus
    quiet = options if count or options.devices else replace(options, gpu_split=())
    names = [name for name, _ in choose_budgets(quiet, count, lambda name: _UNLIMITED)]
    return _without_old_cards(options, names) if gpus is None else names


def _without_old_cards(options: LoadOptions, names: list[str]) -> list[str]:
    """Drops cards that are too old for torch. Only the automatic split may do so, and other settings are refused."""
    old = [name for name in names if _too_old(name)]
    if old and (old == names or options.devices or options.gpu_split or options.tensor_parallel):
        raise KodkodError(
            f"{_too_old(old[0])} Hide this card with CUDA_VISIBLE_DEVICES, or set devices to other cards or to cpu."
        )
    return [name for name in names if name not in old]


def _too_old(name: str) -> str:
    """Why torch has no kernels for this card, or an empty string if it has. Asking makes no CUDA context."""
    if name == "cpu" or not (built := re.findall(r"sm_([0-9]+)", " ".join(torch.cuda.get_arch_list()))):
        return ""
    (major, minor), oldest = torch.cuda.get_device_capability(name), min(map(int, built))
    if 10 * major + minor >= oldest:
        return ""
    return f"{name} is too old: it is sm_{major}{minor}, and this torch needs sm_{oldest} or later."


def own_budget(options: LoadOptions, index: int) -> tuple[int, int]:
    """The budget of one of `device_names`, and its claim. No other device is touched."""
    own = device_names(options)[index]
    budgets = choose_budgets(options, gpu_count(), lambda name: free_bytes(name) if name == own else _UNLIMITED)
    return budgets[index][1], claims(options, budgets)[index]


def claims(options: LoadOptions, budgets: Sequence[tuple[str, int]]) -> list[int]:
    """The bytes that gpu_split gives each device in use, or 0 where it does not apply."""
    if not options.gpu_split or (budgets[0][0] == "cpu" and not options.devices):
        return [0] * len(budgets)
    return [int(size * GB) for size in options.gpu_split if size]


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def check_room(options: LoadOptions, weight_bytes: int) -> None:
    """Refuse a model that is known only by its size, if its weights alone could not fit."""
    budgets = find_budgets(options)  # this checks the devices too
    on_gpus = all(name != "cpu" for name, _ in budgets)
    offloads = options.gpu_layers is not None or options.cpu_moe_offload_layers > 0
    if on_gpus and offloads:
        budgets.append(("cpu", free_bytes("cpu")))
    if not options.tensor_parallel_remote_ranks and weight_bytes > sum(budget for _, budget in budgets):
        room = ", ".join(f"{size_text(budget)} on {name}" for name, budget in budgets)
        fix = "raise gpu_split" if options.gpu_split else "free some memory"
        if on_gpus and not offloads and weight_bytes < free_bytes("cpu") + sum(dict(budgets).values()):
            alone = "tensor_parallel to false and " if options.tensor_parallel else ""
            fix = f"set {alone}gpu_layers to auto so that the CPU takes the rest, {fix}"
        raise KodkodError(
            f"Not enough memory: the model's weights alone need at least {size_text(weight_bytes)}, and it may use "
            f"{room}. They were not downloaded. Choose a lower bitrate or a smaller model, {fix}, or add a device."
        )


def choose_budgets(options: LoadOptions, gpus: int, free_bytes: Callable[[str], int]) -> list[tuple[str, int]]:
    """Each device's name and the bytes that it may hold, in the order in which they are filled."""
    _check_sizes("gpu_split", options.gpu_split, "GB")
    _check_sizes("autosplit_reserve", options.autosplit_reserve, "MB")
    _check_layers(options)
    names = [_device_name(text, gpus) for text in options.devices]
    if options.gpu_split and (names or gpus):
        return _split_budgets(options, names, gpus, free_bytes)
    if options.gpu_split:
        logger.warning("gpu_split is ignored, since there is no GPU.")
    used = gpus if options.gpu_split_auto or options.tensor_parallel else min(gpus, 1)
    names = names or [f"cuda:{index}" for index in range(used)] or ["cpu"]
    reserves = options.autosplit_reserve or (0.0,)
    free = {name: free_bytes(name) for name in dict.fromkeys(names)}
    budgets = []
    for index, name in enumerate(names):
        reserve = int(reserves[min(index, len(reserves) - 1)] * MB)
        budgets.append((name, max(free[name] // names.count(name) - reserve, 0)))
    return budgets


def _split_budgets(
    options: LoadOptions, names: list[str], gpus: int, free_bytes: Callable[[str], int]
) -> list[tuple[str, int]]:
    split = options.gpu_split
    if names and len(split) != len(names):
        raise KodkodError(
            f"gpu_split has {len(split)} sizes, but devices names {len(names)} ({', '.join(names)}). "
            "Give one size in GB for each device."
        )
    if not names and any(split[gpus:]):
        raise KodkodError(
            f"gpu_split has {len(split)} sizes, but {_gpus_text(gpus)}. "
            "Give one size in GB for each GPU, or remove gpu_split."
        )
    if not any(split):
        raise KodkodError("gpu_split gives every device 0 GB. Give at least one of them memory, or remove gpu_split.")
    wanted = [(names[index] if names else f"cuda:{index}", size) for index, size in enumerate(split) if size]
    free = {name: free_bytes(name) for name in dict(wanted)}
    budgets = []
    for index, (name, size) in enumerate(wanted):
        # Where a device is named twice, layers fill its entries in order, but ranks need their proportions.
        rivals = sum(later for other, later in wanted[index:] if other == name) if options.tensor_parallel else size
        budget = min(int(size * GB), int(free[name] * size / rivals))
        if budget < int(size * GB):
            logger.warning(f"gpu_split gives {name} {size:g} GB, but only {size_text(budget)} can be used there.")
        free[name] -= budget
        budgets.append((name, budget))
    return budgets


def _check_sizes(key: str, sizes: Sequence[float], unit: str) -> None:
    if not all(math.isfinite(size) and size >= 0 for size in sizes):
        raise KodkodError(f"{key} is {list(sizes)}, but each entry must be a size in {unit}, 0 or more.")


def _check_layers(options: LoadOptions) -> None:
    if isinstance(options.gpu_layers, int) and options.gpu_layers < 0:
        raise KodkodError(f"gpu_layers is {options.gpu_layers}, but it must be 0 or more, or auto.")
    if options.gpu_layers is not None and options.tensor_parallel:
        raise KodkodError("gpu_layers cannot be combined with tensor_parallel. Remove one of the two.")


def _device_name(text: str, gpus: int) -> str:
    name = text.strip().lower()
    if name == "cpu":
        return name
    if not (match := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise KodkodError(f"'{text}' is not a device. Use cpu, or cuda:0, cuda:1 and so on.")
    index = int(match[1] or 0)
    if not gpus:
        raise KodkodError(f"The device {name} cannot be used: {why_no_gpu()} Or set devices to cpu.")
    if index >= gpus:
        raise KodkodError(f"There is no device {name}: {_gpus_text(gpus)}. Use cuda:{gpus - 1} or lower.")
    return f"cuda:{index}"


def _gpus_text(gpus: int) -> str:
    return "only 1 GPU is visible" if gpus == 1 else f"only {gpus} GPUs are visible"


def driver_installed() -> bool:
    return any(path.exists() for path in _NVIDIA_DRIVER)


def why_no_gpu() -> str:
    """The likeliest reason that torch sees no GPU, and what to do about it."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES is '{visible}', and torch sees no GPU. Unset it, and check nvidia-smi."
    return (
        f"torch sees no GPU. Check that nvidia-smi works and reports CUDA {torch.version.cuda} or later; "
        "if it is older, update the driver. A container needs --gpus all."
    )


def free_bytes(name: str) -> int:
    """The bytes that a model may take on a device. On a card, asking makes a CUDA context."""
    if name == "cpu":
        return int(available_ram() * _RAM_SHARE)
    if fault := _too_old(name):
        logger.warning(f"{fault} It is left out.")
        return 0
    torch.cuda.empty_cache()
    try:
        free, _ = torch.cuda.mem_get_info(name)
    except RuntimeError as error:
        # A card that others have filled has no room even for a context, and the remaining cards may do.
        logger.warning(f"{name} cannot be used: {str(error).splitlines()[0]}")
        return 0
    return max(free - CUDA_OVERHEAD - (WSL_RESERVE if _WSL_DRIVER.exists() else 0), 0)


def spare_bytes(options: LoadOptions, name: str) -> int:
    """What a loaded model could still take on a card. What torch has cached counts as taken, as steps will need it."""
    names, reserves = device_names(options), (not options.gpu_split and options.autosplit_reserve) or (0.0,)
    free = torch.cuda.mem_get_info(name)[0] - (WSL_RESERVE if _WSL_DRIVER.exists() else 0)
    return free // names.count(name) - int(reserves[min(names.index(name), len(reserves) - 1)] * MB)
