"""Opens a GGUF model's files on this machine."""

import logging
from collections.abc import Hashable
from functools import lru_cache, partial
from pathlib import Path

from kodkod.checkpoint.gguf.data import read_bytes
from kodkod.checkpoint.gguf.header import Header, parse_header
from kodkod.checkpoint.gguf.model import GgufModel, assemble
from kodkod.checkpoint.stamps import stamp_of
from kodkod.errors import KodkodError
from kodkod.system.files import read_start

logger = logging.getLogger(__name__)


def open_model(parts: list[Path], mtp: Path | None) -> GgufModel:
    return _opened(tuple(parts), mtp, tuple(map(stamp_of, [*parts, *filter(None, [mtp])])))


def read_header(path: Path) -> Header:
    read_start(path, 64)  # says what is wrong with a broken link or an LFS pointer
    return parse_header(path, path.stat().st_size, partial(read_bytes, path))


@lru_cache(maxsize=2)  # a model and its draft. One load asks many times, and a header may have 16 MB
def _opened(parts: tuple[Path, ...], mtp: Path | None, stamps: Hashable) -> GgufModel:
    headers = list(map(read_header, parts))
    try:
        head = read_header(mtp) if mtp else None
    except KodkodError as error:
        logger.warning("The MTP head beside %s is not used. %s", parts[0].name, error)
        head = None
    return assemble(headers, head)
