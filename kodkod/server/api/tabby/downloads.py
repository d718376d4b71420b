"""Downloading a model or an adapter into its folder."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from kodkod.hub.download import Download, download
from kodkod.server.generation.sampler_fields import Strings
from kodkod.server.http.body import read_body, unless_disconnected
from kodkod.server.services import Services
from kodkod.system.progress import progress_bar

logger = logging.getLogger(__name__)


class DownloadBody(BaseModel):
    repo_id: str = Field(min_length=1)
    repo_type: Literal["model", "lora"] = "model"
    folder_name: str = ""
    revision: str = ""
    token: str = ""
    include: Strings = []
    exclude: Strings = []
    timeout: float = Field(0, ge=0)


def download_routes(services: Services) -> APIRouter:
    router, settings = APIRouter(prefix="/v1"), services.settings

    @router.post("/download")
    async def fetch(request: Request) -> dict[str, str]:
        body = await read_body(request, DownloadBody)
        parent = settings.lora_dir if body.repo_type == "lora" else settings.model_dir
        wanted = Download(
            repo_id=body.repo_id,
            revision=body.revision or None,
            folder_name=body.folder_name or None,
            token=body.token or None,
            include=tuple(body.include) or ("*",),
            exclude=tuple(body.exclude),
            timeout=body.timeout or None,
        )
        cancelled = threading.Event()

        def work() -> str:
            logger.info("Downloading %.200r", body.repo_id)
            with progress_bar("Downloading", terminal_only=True) as progress:
                return str(download(wanted, parent, progress, cancelled))

        async def wait() -> str:
            # Not the loop's own executor, which it waits for when it closes: a silent peer would hold up the exit.
            return await asyncio.wrap_future(ThreadPoolExecutor(1).submit(work))

        try:
            return {"download_path": await unless_disconnected(request, wait())}
        finally:
            cancelled.set()

    return router
