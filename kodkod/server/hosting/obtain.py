"""Getting the model's folder: as it is, by a download, or by preparing the default model."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from kodkod.checkpoint.folder import check_folder
from kodkod.engine.process.client import EngineClient
from kodkod.errors import KodkodError
from kodkod.hub.locate import fetched
from kodkod.hub.repository import Repository
from kodkod.ipc.spawn import spawn_async
from kodkod.settings.schema import Settings

logger = logging.getLogger(__name__)

DEFAULT_REPOSITORY = Repository("HuggingFaceTB/SmolLM2-360M-Instruct")
DEFAULT_FOLDER = "SmolLM2-360M-Instruct-exl2-6bpw"
_EXIT_SECONDS = 5  # for an interrupted conversion to remove its partial folder


def wants_default(settings: Settings) -> bool:
    """Whether to serve the default model if none is named. Someone with other models, or who loads them, gets none."""
    if os.path.exists(settings.model_dir / DEFAULT_FOLDER):
        return True
    has_files = any(not entry.name.startswith(".") for entry in settings.model_dir.glob("*"))
    others = settings.embedding_model_name or settings.rerank_model_name
    return not (has_files or settings.inline_model_loading or others)


async def obtain(source: Path | Repository | None, settings: Settings) -> tuple[str, Path]:
    """The name to serve the model under, and its folder."""
    if isinstance(source, Path):
        path, directory = Path(os.path.abspath(source)), Path(os.path.abspath(settings.model_dir))
        return path.relative_to(directory).as_posix() if directory in path.parents else path.name, source
    check_room = partial(EngineClient.check_room, settings.load_options(Path()))
    if isinstance(source, Repository):
        loop = asyncio.get_running_loop()

        def admit(weight_bytes: int) -> None:
            asyncio.run_coroutine_threadsafe(check_room(weight_bytes), loop).result()

        return source.name, await _download(source, admit)
    folder = settings.model_dir / DEFAULT_FOLDER
    if not folder.exists():
        logger.info("No model is configured, so a small one is being prepared. This happens once.")
        await check_room(0)  # the devices only, since the download is larger than what will be loaded
        await _convert(await _download(DEFAULT_REPOSITORY), folder)
    check_folder(folder)
    return DEFAULT_FOLDER, folder


async def _download(repository: Repository, admit: Callable[[int], None] | None = None) -> Path:
    logger.info("Fetching %s from Hugging Face", repository.name)
    # Not the loop's own executor, which it waits for when it closes: a download cannot be interrupted.
    download = ThreadPoolExecutor(1).submit(fetched, repository, admit)
    return await asyncio.wrap_future(download)


async def _convert(source: Path, output: Path) -> None:
    """Convert the default model in a child process, so that the server never imports torch."""
    arguments = ["convert", f"--input={source}", f"--output={output}", "--bits=6", "--format=exl2", "--fast"]
    child = await spawn_async("kodkod", *arguments)
    try:
        status = await child.wait()
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):
            child.terminate()
            try:
                await asyncio.wait_for(child.wait(), _EXIT_SECONDS)
            except TimeoutError:
                child.kill()
                await child.wait()
        raise
    if status != 0:
        cause = "It was killed, probably for lack of memory" if status == -signal.SIGKILL else "The cause is above"
        raise KodkodError(f"Converting the default model failed. {cause}. Mend that, or run: kodkod serve MODEL")
