"""The application on a thread of the test's own process, for tests that supply or inspect the engine."""

import asyncio
import itertools
import socket
import threading
from contextlib import contextmanager

from tests.server.running import PATIENCE, Api  # isort: split

from kodkod.protocol.types import Finished, ModelInfo, Output
from kodkod.server.app import create_app
from kodkod.server.http.connections import HttpServer
from kodkod.server.services import Services
from kodkod.settings.schema import Settings


class Embedded(Api):
    def __init__(self, url, services, app, loop):
        super().__init__(url)
        self.services, self.host, self.app = services, services.host, app
        self._loop = loop

    def call(self, coroutine):
        """Run a coroutine on the server's loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE)


@contextmanager
def embedded(key_file=None, ping_interval=0, **settings):
    services, loop = Services(Settings(sse_ping_interval=ping_interval, **settings)), asyncio.new_event_loop()
    app = create_app(services, key_file)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = HttpServer(app, listener)
        api = Embedded(f"http://127.0.0.1:{listener.getsockname()[1]}", services, app, loop)
        thread = threading.Thread(target=loop.run_until_complete, args=[server.answer()], daemon=True)
        thread.start()
        try:
            with api.http:
                yield api
        finally:
            api.call(services.host.close())
            api.call(services.embeddings.close())
            server.should_exit = True
            thread.join()
            for task in asyncio.all_tasks(loop):
                task.cancel()
            loop.run_until_complete(asyncio.sleep(0))
            loop.close()


async def say_ok(request):
    yield Output(request.id, "ok", (5,), ())
    yield Finished(request.id, "stop", 1, 0)


class ScriptedEngine:
    """Stands in for `EngineClient`: keeps each request, and answers it with the events of `script(request)`."""

    info = ModelInfo(max_seq_len=4096, cache_size=4096, vocab_size=384, summary="")
    alive = True
    load = None

    def __init__(self, script=say_ok):
        self.requests = []
        self.next_id = itertools.count().__next__
        self._script = script

    async def generate(self, requests):
        self.requests += requests
        for request in requests:
            async for event in self._script(request):
                yield event
