"""A host whose engines are scripted, for tests of loading that need no worker."""

import asyncio
import shutil
from dataclasses import replace
from pathlib import Path

from tests.server.embedded import ScriptedEngine  # isort: split

from kodkod.errors import KodkodError
from kodkod.protocol.types import Failed, Finished, ModelInfo, Output, TokenLogprob

TINY = Path(__file__).parents[1] / "data/vectors/exl2/tiny-llama"


def model_folder(folder):
    """The tiny checkpoint, as links to its files."""
    shutil.copytree(TINY, folder, copy_function=lambda source, target: Path(target).symlink_to(source))
    return folder


def replace_file(path, text):
    path.unlink(missing_ok=True)  # it may be a link to the test data
    path.write_text(text)


class FakeEngine(ScriptedEngine):
    """Replies with its model's name. A request with `min_tokens` then stays open until `finish` is set."""

    def __init__(self, options):
        super().__init__(self._reply)
        self.options, self.adapters = options, options.adapters
        self.info = ModelInfo(options.max_seq_len or 4096, options.cache_size or 4096, 384, "fake")
        steps = {"chunk_size": options.chunk_size, "max_batch_size": options.batch_size}
        self.info = replace(self.info, cache_mode=options.cache_mode, **steps)
        if options.draft and options.draft.folder:
            self.info = replace(self.info, draft=ModelInfo(64, 64, 384, "fake"))
        self.finish, self._dead, self._cause = asyncio.Event(), asyncio.Event(), None
        self.exited = asyncio.Event()  # cleared, it makes `close` wait
        self.exited.set()

    async def _reply(self, request):
        scores = () if request.logprobs is None else (TokenLogprob(5, -1.0, ()),)
        yield Output(request.id, self.options.folder.name, (5,), scores)
        if request.min_tokens:
            await self.finish.wait()
        yield Finished(request.id, "stop", 1, 0) if self.alive else Failed(request.id, self._cause)

    async def set_adapters(self, adapters):
        if any(adapter.folder.name == "foreign" for adapter in adapters):
            raise KodkodError("It is for another model.")
        self.adapters = adapters

    async def close(self, cause="Closed."):
        self.alive, self._cause = False, self._cause or cause
        self.finish.set()
        self._dead.set()
        await self.exited.wait()

    async def wait_dead(self):
        await self._dead.wait()
        return self._cause


class FakeEngines:
    """Stands in for the class `EngineClient`. Loads wait while `gate` is clear, and fail if `refuse(options)`."""

    def __init__(self):
        self.started, self.loading = [], 0
        self.refuse = lambda options: options.folder.name == "huge"
        self.gate = asyncio.Event()
        self.gate.set()

    @property
    def names(self):
        return [engine.options.folder.name for engine in self.started]

    async def start(self, options, progress):
        assert not self.loading and not any(engine.alive for engine in self.started), "two models at once"
        self.loading += 1
        try:
            for done in range(3) if options.draft and options.draft.folder else ():
                progress(done, 2)
            progress(0, 2)
            progress(1, 2)
            await self.gate.wait()
            if self.refuse(options):
                raise KodkodError("Not enough memory.")
            progress(2, 2)
        finally:
            self.loading -= 1
        self.started.append(FakeEngine(options))
        return self.started[-1]
