"""`kodkod join`: lends this machine's devices to a server on another, again after each reload."""

import logging
import socket
import subprocess
import time
from pathlib import Path
from typing import NoReturn

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.budgets import device_names
from kodkod.engine.parallel import network
from kodkod.engine.parallel.admission import introduce, read_secret
from kodkod.engine.parallel.launch import RankConfig, start_rank
from kodkod.models.registry import read_architecture
from kodkod.protocol.types import LoadOptions

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_CONNECT_SECONDS = 5.0


def join(address: str, options: LoadOptions, lora_dir: Path) -> NoReturn:
    """Offer the devices until interrupted. Each gets a process, once the server has accepted a connection for it."""
    leader, port = network.resolve(address)
    secret = read_secret(options.tensor_parallel_secret_file)
    read_architecture(Checkpoint(options.folder).config, str(options.folder))
    names = device_names(options)
    logger.info("Offering %s to the server at %s:%d", ", ".join(names), leader, port)
    ranks: dict[int, subprocess.Popen[bytes]] = {}
    obstacle = None
    try:
        while True:
            ranks = {index: process for index, process in ranks.items() if process.poll() is None}
            try:
                for index in (index for index in range(len(names)) if index not in ranks):
                    with socket.create_connection((leader, port), _CONNECT_SECONDS) as link:
                        introduce(link, secret)
                        config = RankConfig.of(options, index, link.getsockname()[0], leader, lora_dir)
                        ranks[index], obstacle = start_rank(config, link), None
            except OSError as error:
                if obstacle != (obstacle := error.strerror or str(error)):
                    logger.info("Waiting until the server loads its model (%s)", obstacle)
            time.sleep(_RETRY_SECONDS)
    finally:
        for process in ranks.values():
            process.kill()
            process.wait()
