"""Where a rank works, and starting its process. Free of torch."""

import json
import socket
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

from kodkod.errors import KodkodError
from kodkod.ipc.spawn import spawn
from kodkod.protocol.types import LoadOptions

_MODULE = "kodkod.engine.parallel.rank_main"


@dataclass(frozen=True)
class RankConfig:
    """What a rank learns from its own machine, and never from rank 0."""

    folder: str
    devices: tuple[str, ...]  # these three as the settings have them, for all the ranks of this machine
    gpu_split: tuple[float, ...]
    autosplit_reserve: tuple[float, ...]
    index: int  # among those ranks
    host: str  # this machine's address
    leader: str  # rank 0's
    lora_dir: str | None = None  # None on rank 0's own machine

    @classmethod
    def of(cls, options: LoadOptions, index: int, host: str, leader: str, lora_dir: Path | None = None) -> "RankConfig":
        places = options.devices, options.gpu_split, options.autosplit_reserve
        return cls(str(options.folder), *places, index, host, leader, None if lora_dir is None else str(lora_dir))

    @property
    def remote(self) -> bool:
        return self.lora_dir is not None

    @property
    def options(self) -> LoadOptions:
        return LoadOptions(
            Path(self.folder),
            devices=tuple(self.devices),
            gpu_split=tuple(self.gpu_split),
            autosplit_reserve=tuple(self.autosplit_reserve),
            tensor_parallel=True,
        )


def start_rank(config: RankConfig, link: socket.socket) -> subprocess.Popen[bytes]:
    """Start a rank in this process's group. It gets `link` to rank 0, and exits when that closes."""
    try:
        with link:
            return spawn(_MODULE, json.dumps(asdict(config)), channel=link.fileno())
    except OSError as error:
        raise KodkodError(f"The process of a rank could not be started: {error}") from error
