"""A model for a benchmark, and a real `kodkod serve` for it on a loopback port."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kodkod.errors import KodkodError
from kodkod.hub.cache import fetch_model
from kodkod.hub.repository import Repository
from kodkod.server.http.keys import KEY_FILE, KeyFile


def model_folder(model: str) -> Path:
    return Path(model) if Path(model).is_dir() else fetch_model(Repository(model))


@contextmanager
def serving(folder: Path, context: int, *flags: str) -> Iterator[tuple[int, str]]:
    """Gives the port and the key. It runs in an empty folder and without TABBY_ variables, so no setting reaches it.
    It does not draft, so its speed does not depend on what the reply says."""
    options = ["--host", "127.0.0.1", "--port", "0", "--max-seq-len", str(context), "--cache-size", str(context)]
    command = [
        sys.executable,
        "-m",
        "kodkod",
        "serve",
        str(folder.resolve()),
        *options,
        "--draft-mode=disabled",
        *flags,
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TABBY_")}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with (
        tempfile.TemporaryDirectory() as scratch,
        open(Path(scratch, "log"), "w+") as log,
        subprocess.Popen(
            command, cwd=scratch, env=environment, stdout=subprocess.PIPE, stderr=log, text=True
        ) as server,
    ):
        try:
            welcome = ""
            for line in server.stdout or ():
                welcome += line
                if found := re.search(r"URL: +\S+:(\d+)/v1\n", welcome):
                    break
            else:
                log.seek(0)
                raise KodkodError(f"The server did not start:\n{log.read()}")
            yield int(found[1]), KeyFile(Path(scratch, KEY_FILE)).keys().api[0]
        finally:
            server.terminate()
