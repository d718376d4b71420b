"""The two clients as programs: installed on first use, then run offline on a free loopback port."""

import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.server.running import httpx, wait_for

SILLYTAVERN = "1.19.0"
OPEN_WEBUI = "0.12.4"
FIRST_START = 1200  # seconds; one client compiles its front end, and the other imports thousands of modules


@contextmanager
def _installing(name, release):
    """A folder, and whether it still needs installing. A stamp marks success, so a broken install is taken up again."""
    folder = Path(os.environ.get("KODKOD_CLIENTS") or "~/.cache/kodkod-clients").expanduser().absolute() / name
    folder.mkdir(parents=True, exist_ok=True)
    stamp = folder / f"installed-{release}"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against other pytest workers
        yield folder, not stamp.exists()
        stamp.touch()


def _run(*command):
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, f"{' '.join(done.args)} failed:\n{done.stdout[-4000:]}"


def install_sillytavern():
    """The folder that holds server.js."""
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("SillyTavern needs node and npm on PATH")
    with _installing("sillytavern", SILLYTAVERN) as (folder, needed):
        if needed:
            quiet = ("--ignore-scripts", "--no-audit", "--no-fund")
            _run("npm", "install", "--prefix", folder, *quiet, f"sillytavern@{SILLYTAVERN}")
    return folder / "node_modules/sillytavern"


def install_open_webui():
    """The `open-webui` command, in a virtual environment of its own."""
    with _installing("open-webui", OPEN_WEBUI) as (folder, needed):
        if needed:
            _run(sys.executable, "-m", "venv", folder)
            install, torch = (folder / "bin/python", "-m", "pip", "install"), version("torch")
            # Left to itself, Open WebUI would bring a CUDA build of torch, which is several GB larger.
            cpu = f"torch=={torch.partition('+')[0]}+cpu"
            try:
                _run(*install, cpu)
            except AssertionError:
                _run(*install, "--index-url", "https://download.pytorch.org/whl/cpu", cpu)
            _run(*install, f"open-webui=={OPEN_WEBUI}")
    return folder / "bin/open-webui"


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _running(command, cwd, variables, data, probe):
    """Give `command` a port, and yield its URL once the path `probe` answers."""
    port, log = _free_port(), data / "output.txt"
    url = f"http://127.0.0.1:{port}"
    # None of the caller's proxies, keys or settings for these programs may reach them.
    (home := data / "home").mkdir(exist_ok=True)
    bare = {"PATH": os.defpath, "HOME": str(home), "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1"}
    with log.open("wb") as file:
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)],
            cwd=cwd,
            env=bare | variables,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )

    def answers():
        with suppress(subprocess.TimeoutExpired):
            pytest.fail(f"{command[0]} exited with {process.wait(1)}:\n{log.read_text(errors='replace')[-4000:]}")
        with suppress(httpx.TransportError):
            return httpx.get(url + probe, timeout=60, trust_env=False).is_success

    try:
        wait_for(answers, FIRST_START)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its data is thrown away
        process.wait()


def reset_sillytavern(data, server_url):
    """Write the default settings, less what uses the internet: a new profile would call AI Horde as its page loads."""
    settings = json.loads((install_sillytavern() / "default/content/settings.json").read_text(encoding="utf-8"))
    settings.update(firstRun=False, main_api="textgenerationwebui", api_server=server_url)
    settings["textgenerationwebui_settings"].update(type="tabby", server_urls={"tabby": server_url})
    settings["oai_settings"].update(chat_completion_source="custom", custom_url=f"{server_url}/v1")
    online = [
        "assets",
        "caption",
        "expressions",
        "gallery",
        "memory",
        "stable-diffusion",
        "translate",
        "tts",
        "vectors",
    ]
    settings["extension_settings"].update(notifyUpdates=False, disabledExtensions=online)
    profile = data / "default-user"
    profile.mkdir(exist_ok=True)
    (profile / "settings.json").write_text(json.dumps(settings), encoding="utf-8")
    (profile / "secrets.json").unlink(missing_ok=True)


def sillytavern(data, server_url, kobold_key=None):
    """It has no field for a key to KoboldAI Classic, so that goes in its configuration."""
    reset_sillytavern(data, server_url)
    off = ("EXTENSIONS_AUTOUPDATE", "EXTENSIONS_MODELS_AUTODOWNLOAD", "ENABLEDOWNLOADABLETOKENIZERS")
    off += ("ENABLESERVERPLUGINSAUTOUPDATE", "WHITELISTDOCKERHOSTS")
    command = [shutil.which("node"), "server.js", "--configPath", data / "config.yaml", "--dataRoot", data]
    command += ["--listen=false", "--browserLaunchEnabled=false"]
    variables = {f"SILLYTAVERN_{name}": "false" for name in off}
    if kobold_key:
        override = {"hosts": [urlsplit(server_url).netloc], "headers": {"Authorization": f"Bearer {kobold_key}"}}
        (data / "config.yaml").write_text(json.dumps({"requestOverrides": [override]}))
    return _running(command, install_sillytavern(), variables, data, "/")


def open_webui(data, server_url, key, **changes):
    """`changes` are further variables for it."""
    off = ("WEBUI_AUTH", "ENABLE_VERSION_UPDATE_CHECK", "ENABLE_OLLAMA_API", "ENABLE_PERSISTENT_CONFIG")
    off += ("ENABLE_COMMUNITY_SHARING", "ENABLE_EVALUATION_ARENA_MODELS", "ANONYMIZED_TELEMETRY")
    off += ("ENABLE_PIP_INSTALL_FRONTMATTER_REQUIREMENTS",)
    variables = dict.fromkeys(off, "false") | {
        "DATA_DIR": str(data),
        "WEBUI_SECRET_KEY": "signs-the-sessions-of-one-test-run",
        "OFFLINE_MODE": "true",
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "true",
        "OLLAMA_BASE_URL": server_url,  # or it probes Ollama's usual ports, even with Ollama off
        "OPENAI_API_BASE_URL": f"{server_url}/v1",
        "OPENAI_API_KEY": key,
        "RAG_EMBEDDING_ENGINE": "openai",
        "RAG_OPENAI_API_BASE_URL": f"{server_url}/v1",
        "RAG_OPENAI_API_KEY": key,
    }
    return _running([install_open_webui(), "serve", "--host", "127.0.0.1"], data, variables | changes, data, "/health")
