"""Launch settings that only timing can choose, and the file that keeps them for each model of card."""

import dataclasses
import json
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from kodkod.errors import KodkodError
from kodkod.system.files import write_whole

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning:
    matmul_warps: int = 8  # warps that share 64 columns in a program of a tuned product
    split_fill: int = 16  # split-K: the depth is split until each multiprocessor has this many warps
    direct_rows: int = 64  # the prefill threshold: above it, a matrix is decoded once for the library's product
    fuse_tails: bool = True  # a product's last program runs its epilogue, which saves a launch


TUNABLE: dict[str, tuple[int, ...]] = {
    "matmul_warps": (4, 8),
    "split_fill": (8, 16, 32, 64),
    "direct_rows": (32, 64, 128, 256),
    "fuse_tails": (False, True),
}
"""The values that a sweep tries, and that a file may hold."""


def tuning_path(card: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # a user may have no home
    return cache / "kodkod" / "tuning" / f"{re.sub(r'[^a-z0-9]+', '-', card.lower()).strip('-')}.json"


def load_tuning(card: str) -> Tuning:
    """The settings saved for the card of this name. Any that the file lacks, or that are unknown, do no harm."""
    path = tuning_path(card)
    try:
        saved = json.loads(path.read_bytes())
        known = {name: saved[name] for name in TUNABLE if name in dict(saved)}
        if wrong := [name for name, value in known.items() if value not in TUNABLE[name]]:
            raise ValueError(f"{wrong[0]} must be one of {json.dumps(TUNABLE[wrong[0]])}")
    except FileNotFoundError:
        return Tuning()
    except (OSError, ValueError, TypeError) as error:
        log.warning(f"Using the default launch settings, since {path} is unusable: {error}. Delete it, or sweep again.")
        return Tuning()
    defaults = Tuning()
    return Tuning(**{name: type(getattr(defaults, name))(value) for name, value in known.items()})


def save_tuning(card: str, tuning: Tuning) -> Path:
    path = tuning_path(card)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps(dataclasses.asdict(tuning), indent=2) + "\n")
    except OSError as error:
        raise KodkodError(
            f"The launch settings cannot be saved in {path}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder."
        ) from error
    return path


def tuning_of(device: torch.device) -> Tuning:
    return load_tuning(torch.cuda.get_device_name(device)) if device.type == "cuda" else Tuning()
