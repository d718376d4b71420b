"""The model being served: loading it, saying whether it can generate, and loading it again if its worker dies."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from kodkod.engine.client import EngineClient
from kodkod.engine.tokenizer import Tokenizer
from kodkod.engine.types import LoadOptions
from kodkod.errors import KodkodError
from kodkod.progress import progress_bar
from kodkod.server.chat.template import ChatTemplate, load_template
from kodkod.server.errors import ApiError

logger = logging.getLogger(__name__)

FIRST_DELAY = 1.0
LONGEST_DELAY = 60.0  # also how long a worker must live for the delay to start over


@dataclass(frozen=True)
class Model:
    name: str
    tokenizer: Tokenizer
    template: ChatTemplate | None
    engine: EngineClient
    created: int


async def load_model(name: str, options: LoadOptions, template_name: str | None) -> Model:
    tokenizer = await asyncio.to_thread(Tokenizer, options.folder)
    template = load_template(options.folder, tokenizer.special_tokens, template_name)
    logger.info("Loading %s", name)
    with progress_bar("Loading", terminal_only=True) as progress:
        engine = await EngineClient.start(options, progress)
    logger.info("%s", engine.info.summary)
    if template is None:
        logger.warning("%s has no chat template, so it serves /v1/completions only. See --prompt-template.", name)
    elif fault := template.syntax_fault():
        logger.warning("%s serves /v1/completions only. %s", name, fault)
    return Model(name, tokenizer, template, engine, int(time.time()))


class Host:
    def __init__(self) -> None:
        self.model: Model | None = None
        self.changed_at = datetime.now(UTC)

    @property
    def problem(self) -> str | None:
        """Why nothing can be generated just now. Anyone may read it, so the cause goes only to the log."""
        if self.model is None:
            return "The model is still loading."
        return None if self.model.engine.alive else "The engine has stopped and is being restarted."

    def ready_model(self) -> Model:
        if self.model is None or self.problem:
            raise ApiError(503, f"{self.problem} Try again when /health answers 200.", code="model_not_ready")
        return self.model

    async def run(self, load: Callable[[], Awaitable[Model]], on_ready: Callable[[Model], None]) -> None:
        """Keep a model loaded until cancelled. Only the first load may fail; later ones are tried again."""
        self.model = await load()
        delay = FIRST_DELAY
        try:
            on_ready(self.model)
            while True:
                started = time.monotonic()
                cause = await self.model.engine.wait_dead()
                self.changed_at = datetime.now(UTC)
                await self.model.engine.close()
                if time.monotonic() - started > LONGEST_DELAY:
                    delay = FIRST_DELAY
                while not self.model.engine.alive:
                    logger.error("%s Restarting the engine in %.0f s.", cause, delay)
                    await asyncio.sleep(delay)
                    delay = min(2 * delay, LONGEST_DELAY)
                    try:
                        self.model = await load()
                    except (KodkodError, OSError) as error:
                        cause = str(error)
        finally:
            await self.model.engine.close()
