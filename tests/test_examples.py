"""Runs the manual's examples as they are written, apart from `PLACEHOLDERS`.

A page's blocks run in order, in a folder of their own, with tiny models and a fake Hub. `kodkod serve` stays up for the
commands after it. If a request comes first, `kodkod serve MODEL` is started for it.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path

import pytest
import yaml

from kodkod.cli import parse_arguments
from kodkod.server.generation.presets import Presets
from kodkod.server.http.keys import KeyFile
from kodkod.settings import flags
from kodkod.settings.load import load_settings
from tests import tiny
from tests.embeddings.tiny import embedding_model
from tests.engine.lora.adapters import random_adapter
from tests.gguf_files.samples import unpacked
from tests.hub.fake_hub import hub_with
from tests.manual import PAGES, README, ROOT, code_spans, tokens
from tests.server.running import KODKOD, PATIENCE, environment, serving

URL = "http://127.0.0.1:5000"  # becomes the address of the test's own server
PLACEHOLDERS = {
    "ORG": "owner",
    "NAME": "model",
    "MODEL": "large",
    "SMALL_MODEL": "small",
    "sentence-transformers/all-MiniLM-L6-v2": "owner/model@embedder --folder-name all-MiniLM-L6-v2",
}
NOT_RUN = {
    r"sudo apt ": "changes the machine",
    r"\./install\.sh|\. \.venv/bin/activate|.* pip install ": "installs packages; see test_install and test_packaging",
    r"docker |kubectl ": "needs Docker or a cluster; see test_deploy",
    r".*192\.168\.1\.10": "needs a second machine; see engine/parallel/test_hosts",
    r"kodkod bench --synthetic llama": "needs a real card",
    r"ANTHROPIC_BASE_URL=.* claude$": "starts Claude Code; see clients/agents",
}
QUICK = {"tasks.md", "python.md", "download.md", "docker.md", "extending.md"}  # the others are slow tests


def blocks(page, *languages):
    placeholder = re.compile(rf"\b({'|'.join(PLACEHOLDERS)})\b")
    return [
        (token.info, placeholder.sub(lambda match: PLACEHOLDERS[match[0]], token.content))
        for token in tokens(page)
        if token.type == "fence" and token.info in languages
    ]


def commands(script):
    return [line for line in script.replace("\\\n", "").splitlines() if not line.startswith("#")]


def runs_here(command):
    return not any(re.match(pattern, command) for pattern in NOT_RUN)


def kodkod_arguments(command):
    """What `kodkod` is given, also behind install.sh, Docker or the virtual GPU. Otherwise None."""
    names = "serve|join|plan|download|convert|eval|bench|doctor"
    match = re.search(rf"(?:\bkodkod |install\.sh (?=serve))((?:{names}).*)", command)
    return match and shlex.split(match[1], comments=True)


def write_yaml(text):
    """Writes a block to the file that its first line names, and has kodkod read it if it is kodkod's."""
    path = Path(re.match(r"# (\S+\.ya?ml)\n", text)[1])
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o600)
    assert yaml.safe_load(text)
    if path.name == "config.yml":
        load_settings({}, {}, None)
    elif path.name == "api_tokens.yml":
        assert KeyFile(path).keys().admin
    elif path.parent.name == "sampler_overrides":
        Presets(path.stem)


class Terminal:
    """A user's shell, in the working directory."""

    def __init__(self, hub, servers):
        self._servers, self._server = servers, None
        programs = Path(".venv/bin").absolute()
        programs.mkdir(parents=True)
        for name, command in {"kodkod": KODKOD, "python": [sys.executable]}.items():
            (programs / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            (programs / name).chmod(0o755)
        Path(".curlrc").write_text("fail-with-body\n")
        self._variables = {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "CURL_HOME": os.getcwd(),
            "HF_HOME": os.path.abspath("hf"),
            "HF_HUB_CACHE": os.path.abspath("hf/hub"),
            "HF_ENDPOINT": hub.url,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
            "OMP_NUM_THREADS": "1",
        }

    def enter(self, command):
        words = shlex.split(command, comments=True)
        if (arguments := kodkod_arguments(command)) and arguments[0] == "serve":
            self._serve(words[: -len(arguments)], arguments[1:])
        else:
            self.run("bash", command)

    def run(self, interpreter, code):
        if URL in code:
            if self._server is None:
                self._serve(["kodkod"], [PLACEHOLDERS["MODEL"]])
            code = code.replace(URL, self._server.url)
        command = [interpreter, "-c", code]
        result = subprocess.run(command, env=environment(self._variables), capture_output=True, timeout=PATIENCE)
        assert result.returncode == 0 and b'"error"' not in result.stdout, (code, result.stdout, result.stderr)

    def _serve(self, program, arguments):
        self._servers.close()
        self._server = self._servers.enter_context(self._serving(program, arguments))
        self._variables |= {"API_KEY": self._server.key, "ADMIN_KEY": self._server.admin_key}

    @contextmanager
    def _serving(self, program, arguments):
        """A server that must log no error, and stop with status 0. The virtual GPU reports faults by that status."""
        with serving(*arguments, env=self._variables, cwd=".", command=program) as server:
            yield server
            output = server.output()
        assert " ERROR " not in output and server.process.returncode == 0, output


def files_of(folder, prefix=""):
    return {f"{prefix}{path.relative_to(folder)}": path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def terminal(tmp_path):
    """`main` has the original model, a GGUF and a folder with one bitrate. The other bitrates are branches."""
    if missing := [program for program in ("curl", "openssl") if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    work, long = tmp_path / "work", {"max_position_embeddings": 4096}
    large = tiny.exl2(work / "models/large", **long)
    tiny.exl3(work / "models/small", **long)
    random_adapter(work / "loras/my-lora", large)
    (work / "wiki.txt").write_text("The kodkod is the smallest cat in the Americas. " * 200)
    with chdir(work), hub_with(large) as hub, ExitStack() as servers:
        hub.branches["main"] = files_of(tiny.dense(tmp_path / "original", **long)) | files_of(large, "8.0bpw/")
        hub.branches["main"]["model-Q4_K_M.gguf"] = unpacked("llama", tmp_path / "gguf").read_bytes()
        hub.branches["6.0bpw"] = files_of(work / "models/small")
        hub.branches["embedder"] = files_of(embedding_model(tmp_path / "embedder"))
        yield Terminal(hub, servers)


def steps(page):
    """A page's runnable commands, programs and files, each with its language."""
    for language, text in blocks(page, "sh", "python", "yaml"):
        yield from ((language, step) for step in (filter(runs_here, commands(text)) if language == "sh" else [text]))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[] if page.name in QUICK else [pytest.mark.slow])
        for page in (README, *PAGES)
        if any(language != "yaml" for language, _ in steps(page))
    ],
)
def test_the_examples_run(page, terminal):
    for language, step in steps(page):
        if language == "yaml":
            write_yaml(step)
        elif language == "python":
            terminal.run("python", step)
        else:
            terminal.enter(step)


@pytest.mark.parametrize(
    ("interpreter", "code"),
    [
        ("bash", "kodkod download owner/model --no-such-flag"),
        ("bash", "curl $HF_ENDPOINT/absent"),
        ("bash", """echo 'data: {"error": {}}'"""),
        ("python", "from kodkod import absent"),
    ],
)
def test_a_wrong_example_fails(terminal, interpreter, code):
    with pytest.raises(AssertionError):
        terminal.run(interpreter, code)


def test_the_family_that_is_shown_is_the_real_one():
    ((_, shown),) = blocks(ROOT / "docs/internals/extending.md", "python")
    assert shown in (ROOT / "kodkod/models/families/llama.py").read_text()


def test_every_block_is_of_a_kind_that_is_checked():
    kinds = {token.info for page in (README, *PAGES) for token in tokens(page) if token.type in ("fence", "code_block")}
    assert kinds <= {"sh", "python", "yaml", "json", "toml", "text"}


def test_every_file_is_read_without_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    readers = {"yaml": write_yaml, "json": json.loads, "toml": tomllib.loads}
    for language, text in (block for page in PAGES for block in blocks(page, *readers)):
        readers[language](text)
    assert [record.message for record in caplog.records if record.levelname != "INFO"] == []


def test_every_command_parses_even_if_it_cannot_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [line for page in (README, *PAGES) for _, text in blocks(page, "sh") for line in commands(text)]
    for arguments in filter(None, map(kodkod_arguments, lines)):
        options = parse_arguments(arguments)
        if arguments[0] == "serve":
            load_settings(flags.given(options), {}, None)
    assert [pattern for pattern in NOT_RUN if not any(re.match(pattern, line) for line in lines)] == []


def test_commands_in_the_prose_have_real_flags(capsys):
    spans = {span for page in (README, *PAGES) for span in code_spans(page)}
    for command, *words in filter(None, map(kodkod_arguments, spans)):
        with suppress(SystemExit):
            parse_arguments([command, "--help"])
        real = re.findall(r"--[\w-]+", capsys.readouterr().out)
        assert [word for word in words if word.startswith("--") and word not in real] == []
