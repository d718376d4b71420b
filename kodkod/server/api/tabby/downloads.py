"""Downloading a model or an adapter into its folder."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from fastapi import Request
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from kodkod.hub.download import Download, download
from kodkod.server.api.routes import Routes
from kodkod.server.generation.sampler_fields import Strings
from kodkod.server.http.body import unless_disconnected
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


class Downloaded(TypedDict):
    download_path: str


def download_routes(routes: Routes, services: Services) -> None:
    settings = services.settings

    @routes.add("POST", "/v1/download", "Download a model or an adapter")
    async def fetch(request: Request, body: DownloadBody) -> Downloaded:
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
