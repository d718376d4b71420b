"""The life of the serving process: check what is quick to check, listen, get the model, announce it, stop."""

import asyncio
import errno
import ipaddress
import json
import logging
import shlex
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from kodkod.engine.folder import check_folder
from kodkod.errors import KodkodError
from kodkod.server.app import create_app
from kodkod.server.auth import KEY_FILE, KeyFile
from kodkod.server.host import Host, Model, load_model
from kodkod.server.obtain import obtain
from kodkod.server.settings import Settings
from kodkod.server.source import Repository, locate

logger = logging.getLogger(__name__)

PATIENCE = 5  # seconds that a connection gets to end by itself


def serve(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM."""
    with _listen(settings.host, settings.port) as listener:
        source = None
        if settings.model_name:
            source = locate(settings.model_name, settings.revision, settings.model_dir)
        elif settings.revision:
            raise KodkodError(f"The revision '{settings.revision}' has no model. Run: kodkod serve ORG/NAME@REVISION")
        if isinstance(source, Path):
            check_folder(source)
        key_file = None if settings.disable_auth else KeyFile(KEY_FILE)
        if key_file is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("Authentication is off, so anyone who can reach this machine can use the server.")
        asyncio.run(_run(settings, source, listener, key_file))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 if it has both
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            message = f"Port {port} is already in use. Stop the program that has it, or choose another with --port."
        elif code == errno.EACCES:
            message = f"Port {port} needs root's privileges. Choose one above 1023 with --port."
        else:
            message = f"'{host}' is not an address of this machine. Use --host 127.0.0.1, or 0.0.0.0 for all of them."
        raise KodkodError(message) from error
    # Connections inherit this. asyncio sets it only on sockets that it made, and without it tokens leave in clumps.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,  # longer than clients keep idle connections, so none is closed as it is reused
            timeout_graceful_shutdown=PATIENCE,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # _run takes them, to stop the engine first: open streams then end with an error, not in silence


async def _run(
    settings: Settings, source: Path | Repository | None, listener: socket.socket, key_file: KeyFile | None
) -> None:
    host, url = Host(), _url(listener)
    app = create_app(host, key_file, settings.sse_ping_interval)
    server = _Server(app)

    async def keep_model() -> None:
        name, folder = await obtain(source, settings)
        load = partial(load_model, name, settings.load_options(folder), settings.prompt_template)
        await host.run(load, lambda model: print(_welcome(model, url, key_file), flush=True))

    answering, hosting = asyncio.create_task(server.serve([listener])), asyncio.create_task(keep_model())
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    for task in (answering, hosting):
        task.add_done_callback(lambda _: stop.set())
    logger.info("Listening on %s", url)
    await stop.wait()
    hosting.cancel()
    try:
        with suppress(asyncio.CancelledError):
            await hosting
    finally:
        server.should_exit = True
        await answering


def _url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def _welcome(model: Model, url: str, key_file: KeyFile | None) -> str:
    body: dict[str, object]
    if model.template and not model.template.syntax_fault():
        route, body = "chat/completions", {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    else:
        route, body = "completions", {"prompt": "The capital of France is"}
    curl = ["curl", f"{url}/v1/{route}", "-H", "Content-Type: application/json"]
    lines = ["", f"Serving {model.name}", f"  URL:        {url}/v1"]
    if key_file:
        keys = key_file.keys()
        lines += [f"  API key:    {key}" for key in keys.api] + [f"  Admin key:  {key}" for key in keys.admin]
        lines.append(f"  The keys are kept in {key_file.path.absolute()}")
        curl += ["-H", f"Authorization: Bearer {(keys.api + keys.admin)[0]}"]
    else:
        lines.append("  API key:    none needed")
    curl += ["-d", json.dumps({**body, "max_tokens": 40})]
    return "\n".join([*lines, "", "Try it:", f"  {shlex.join(curl)}", ""])
