"""Installing the clients, and running them where they can reach nothing but the server."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.clients.programs import _installing, _run
from tests.server.running import PATIENCE, environment

AGENTS = {
    "claude-code": ("@anthropic-ai/claude-code", "2.1.358", "@anthropic-ai/claude-code-linux-*/claude"),
    "codex": ("@openai/codex", "0.177.3", "@openai/codex-linux-*/vendor/*/*/codex"),
    "opencode": ("opencode-ai", "1.19.5", "opencode-linux-*/bin/opencode"),
}
SDKS = ("anthropic==2.25.0", "ollama==0.6.5", "openai==3.76.1", "openai-agents==0.30.0")


def install_agent(name):
    """The agent's binary."""
    if not shutil.which("npm"):
        pytest.skip(f"{name} needs npm on PATH")
    package, release, binary = AGENTS[name]
    with _installing(name, release) as (folder, needed):
        if needed:
            quiet = ("--ignore-scripts", "--no-audit", "--no-fund")
            _run("npm", "install", "--prefix", folder, *quiet, f"{package}@{release}")
    return min(path for path in (folder / "node_modules").glob(binary) if path.is_file())


def install_sdks():
    """The Python of a virtual environment that has only the SDKs."""
    with _installing("sdks", "-".join(SDKS)) as (folder, needed):
        if needed:
            _run(sys.executable, "-m", "venv", folder)
            _run(folder / "bin/python", "-m", "pip", "install", "--no-compile", *SDKS)
    return folder / "bin/python"


def in_namespace(function, folder, *arguments):
    """What `function(folder, *arguments)` returns in a process with a network of its own. It gets strings."""
    unshare = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs unshare and ip, and the right to make a network namespace")
    call = f"from {function.__module__} import {function.__name__} as f; from {__name__} import inside; inside(f)"
    command = [*unshare, sys.executable, "-c", call, str(folder), *map(str, arguments)]
    subprocess.run(command, env=environment(), cwd=folder, check=True)
    return json.loads((folder / "result.json").read_text())


def inside(function):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    folder = Path(sys.argv[1])
    (folder / "result.json").write_text(json.dumps(function(folder, *sys.argv[2:])))


def run_client(command, folder, variables):
    """A client's standard output. Its home and its working directory are `home` and `project` in `folder`."""
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    links = subprocess.check_output(["ip", "-brief", "link", "show", "up"], text=True).splitlines()
    assert not routes and [link.split()[0] for link in links] == ["lo"], links
    for name in ("home", "project"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    output, errors = folder / "output.txt", folder / "errors.txt"
    with output.open("wb") as stdout, errors.open("wb") as stderr:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder / "project",
            env={"HOME": str(folder / "home"), "PATH": os.defpath, **variables},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        status = process.wait(PATIENCE)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it left running
    assert status == 0, output.read_text(errors="replace") + errors.read_text(errors="replace")[-4000:]
    return output.read_text(errors="replace")
