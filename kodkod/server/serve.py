"""The life of the serving process: check what is quick to check, listen, get the model, announce it, stop."""

import asyncio
import ctypes
import errno
import ipaddress
import logging
import os
import resource
import signal
import socket
from contextlib import suppress
from pathlib import Path

from kodkod.checkpoint.folder import check_folder
from kodkod.errors import KodkodError, OutOfMemory
from kodkod.hub.locate import locate
from kodkod.hub.repository import Repository
from kodkod.server.app import create_app
from kodkod.server.hosting.obtain import obtain, wants_default
from kodkod.server.hosting.served import check_named
from kodkod.server.http.connections import HttpServer
from kodkod.server.http.keys import KEY_FILE, KeyFile
from kodkod.server.services import Services
from kodkod.server.welcome import welcome
from kodkod.settings.schema import Settings
from kodkod.system.logs import use_format

logger = logging.getLogger(__name__)

_FILES = 65536
_M_ARENA_MAX = -8  # in glibc's malloc.h


def serve(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM."""
    allow_many_connections()
    share_one_heap()
    with _listen(settings.host, settings.port) as listener:
        source = None
        if settings.model_name:
            source = locate(settings.model_name, settings.revision, settings.model_dir)
        elif settings.revision:
            raise KodkodError(f"The revision '{settings.revision}' has no model. Run: kodkod serve ORG/NAME@REVISION")
        if isinstance(source, Path):
            check_folder(source)
        elif source is not None:
            check_named(settings)  # before the download
        key_file = None if settings.disable_auth else KeyFile(KEY_FILE)
        use_format(settings.log_format == "json", key_file.secrets if key_file else ())
        asyncio.run(_run(settings, source, listener, key_file))


def allow_many_connections() -> None:
    """Raise the limit on open files. The usual 1,024 would be met before the queue is full, and stop the probes too."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _FILES if hard == resource.RLIM_INFINITY else min(hard, _FILES)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def share_one_heap() -> None:
    """Limit glibc to one heap. It would use eight a core, each of which keeps the most that it ever held.

    Unlike the variable, this does not reach the engine's process.
    """
    if "MALLOC_ARENA_MAX" not in os.environ and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)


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
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # or a peer that vanished would stay for good
    return listener


async def _run(
    settings: Settings, source: Path | Repository | None, listener: socket.socket, key_file: KeyFile | None
) -> None:
    services, (address, port) = Services(settings), listener.getsockname()[:2]
    server = HttpServer(create_app(services, key_file), listener)

    async def keep_models() -> None:
        try:
            await _load_embedding_model(services)  # first, so that the model is placed in the memory that is left
            await _load_model(services, source)
            welcome(services, _url({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address), port), key_file)
            await asyncio.Event().wait()
        finally:
            services.drain.shut()  # or a host that has let go of its model would look healthy
            await services.host.close()
            await services.embeddings.close()

    answering, hosting = asyncio.create_task(server.answer()), asyncio.create_task(keep_models())
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, stop.set)
    loop.add_signal_handler(signal.SIGTERM, services.drain.begin, settings.drain_seconds, stop.set)
    for task in (answering, hosting):
        task.add_done_callback(lambda _: stop.set())
    _announce(address, port, key_file is not None)
    await stop.wait()
    hosting.cancel()
    try:
        with suppress(asyncio.CancelledError):
            await hosting
    finally:
        server.should_exit = True
        await answering


async def _load_embedding_model(services: Services) -> None:
    settings = services.settings
    names = settings.embedding_model_name, settings.rerank_model_name
    model, reranker = (settings.embedding_model_dir / os.path.expanduser(name) if name else None for name in names)
    await services.embeddings.load_configured(model, reranker, settings.embeddings_device)


async def _load_model(services: Services, source: Path | Repository | None) -> None:
    settings = services.settings
    if source is not None or wants_default(settings):
        name, folder = await obtain(source, settings)
        target = services.catalog.configure(name, folder)
        try:
            await services.host.load(lambda _: target)
        except OutOfMemory as error:  # unlike a refusal, it may pass, and the admin routes can load with less
            services.host.out_of_memory = str(error)
            logger.error("%s was not loaded. %s", name, error)
    services.host.starting = False


def _announce(address: str, port: int, keys_required: bool) -> None:
    logger.info("Listening on %s", _url(address, port))
    if not (bound := ipaddress.ip_address(address)).is_loopback:
        where = "any address of this one" if bound.is_unspecified else "that address"
        logger.info("Other machines can connect, at %s. To shut them out, use --host 127.0.0.1.", where)
        if not keys_required:
            logger.warning("Authentication is off, so anyone who can reach this machine can use the server.")


def _url(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
