"""The Dockerfile, the compose file and the Kubernetes manifest agree with the server, and with each other."""

import fnmatch
import os
import re
import shlex
import socket
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.server.embedded import embedded  # isort: split

import yaml

from deploy import healthcheck, requirements
from kodkod.cli import parse_arguments
from kodkod.server.http.keys import KEY_FILE, KeyFile, Keys
from kodkod.settings.load import load_settings

ROOT = Path(__file__).parents[1]
STEPS = re.findall(r"^([A-Z]+) +(.*)", (ROOT / "Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE)
COMPOSE = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
REPLICAS, SERVICE, *OTHERS = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
POD = REPLICAS["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]
TO_STOP_THE_ENGINE = 10  # seconds, after the drain


def step(name):
    [arguments] = [arguments for instruction, arguments in STEPS if instruction == name]
    return arguments


IMAGE_VARIABLES = dict(word.split("=") for word in shlex.split(step("ENV")))
POD_VARIABLES = {each["name"]: each["value"] for each in CONTAINER["env"] if "value" in each}
WORKDIR = Path(step("WORKDIR"))


@pytest.fixture
def settings_with(tmp_path, monkeypatch, caplog):
    """The settings in a container, none of which may be unknown or misplaced."""
    monkeypatch.chdir(tmp_path)

    def load(variables):
        settings = load_settings({}, IMAGE_VARIABLES | variables)
        assert caplog.messages == []
        return settings

    return load


def test_the_image_serves_on_its_port_with_keys(settings_with):
    settings = settings_with({})
    assert (settings.host, settings.port, settings.disable_auth) == ("0.0.0.0", int(step("EXPOSE")), False)
    assert yaml.safe_load(step("ENTRYPOINT")) == ["kodkod"]  # no shell, which would keep signals from the server
    assert parse_arguments(yaml.safe_load(step("CMD"))).run is parse_arguments(["serve"]).run


def test_an_existing_data_volume_keeps_its_place_and_owner():
    # A second VOLUME under /data would hide that folder of it.
    assert (step("VOLUME"), step("WORKDIR"), IMAGE_VARIABLES["HOME"], step("USER")) == (*["/data"] * 3, "1000:1000")
    overriding = [name for name in IMAGE_VARIABLES if name.startswith("TABBY_")]  # they beat config.yml
    assert overriding == ["TABBY_NETWORK_HOST"]


def test_the_build_is_given_all_that_it_copies():
    admitted = [line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line.startswith("!")]
    copies = [arguments.split() for name, arguments in STEPS if name == "COPY" and "--from" not in arguments]
    placed = [f"{target}{Path(source).name}" for *sources, target in copies for source in sources]
    for source in (source for *sources, _ in copies for source in sources):
        assert (ROOT / source).exists() and any(fnmatch.fnmatch(source, pattern) for pattern in admitted)
    assert yaml.safe_load(step("HEALTHCHECK").partition("CMD")[2])[-1] in placed


def test_the_requirements_are_those_of_the_package(capsys):
    file = ROOT / "pyproject.toml"
    project = tomllib.loads(file.read_text())["project"]
    requirements.main(str(file), "embeddings")
    lines = capsys.readouterr().out.splitlines()
    assert lines == project["dependencies"] + project["optional-dependencies"]["embeddings"]
    assert sum(line.startswith("torch") for line in lines) == 1  # the Dockerfile picks it out so
    with pytest.raises(SystemExit, match=r"no extra 'embedding'.*embeddings"):
        requirements.main(str(file), "embedding")


def test_compose_fits_the_image(settings_with):
    server, client = COMPOSE["kodkod"], COMPOSE["open-webui"]
    settings = settings_with(server["environment"])
    assert server["ports"] == [f"127.0.0.1:{settings.port}:{settings.port}"]
    assert all(port.startswith("127.0.0.1:") for port in client["ports"])
    assert client["environment"]["OPENAI_API_BASE_URL"] == f"http://kodkod:{settings.port}/v1"
    assert client["environment"]["OPENAI_API_KEY"] == server["environment"]["KODKOD_API_KEY"]
    assert int(server["stop_grace_period"].removesuffix("s")) >= settings.drain_seconds + TO_STOP_THE_ENGINE
    [kernels] = {Path(IMAGE_VARIABLES[name]).parent for name in ("TRITON_CACHE_DIR", "NUMBA_CACHE_DIR")}
    mounted = [volume.rpartition(":")[2] for volume in server["volumes"]]
    assert mounted == [str(WORKDIR), str(WORKDIR / settings.model_dir), str(kernels)]
    assert any(f"-o 1000 -g 1000 {' '.join(mounted)}" in arguments for _, arguments in STEPS)


def test_compose_hands_its_keys_to_the_server(tmp_path):
    program = tmp_path / "kodkod"
    program.write_text('#!/bin/sh\necho $$ "$@"\n')
    program.chmod(0o755)
    command = [word.replace("$$", "$") for word in COMPOSE["kodkod"]["entrypoint"] + COMPOSE["kodkod"]["command"]]
    variables = {"PATH": f"{tmp_path}:{os.defpath}", "KODKOD_API_KEY": "0012e3", "KODKOD_ADMIN_KEY": "%s: #x"}
    with subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, text=True) as shell:
        assert shell.stdout.read() == f"{shell.pid} serve\n"  # the same process, so it gets the signals
    assert (tmp_path / KEY_FILE).stat().st_mode & 0o777 == 0o600
    assert KeyFile(tmp_path / KEY_FILE).keys() == Keys(("0012e3",), ("%s: #x",))


def test_the_manifest_fits_the_image(settings_with):
    settings = settings_with(POD_VARIABLES)
    assert not settings.disable_auth and settings.model_name
    [port] = CONTAINER["ports"]
    assert port["containerPort"] == settings.port
    assert [each["targetPort"] for each in SERVICE["spec"]["ports"]] == [port["name"]]
    assert SERVICE["spec"]["sessionAffinity"] == "ClientIP"
    for selector in (each["spec"]["selector"] for each in (REPLICAS, SERVICE, *OTHERS)):
        assert selector.get("matchLabels", selector) == REPLICAS["spec"]["template"]["metadata"]["labels"]
    _, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    assert POD["terminationGracePeriodSeconds"] >= int(pause) + settings.drain_seconds + TO_STOP_THE_ENGINE
    assert "{runAsUser}:{runAsGroup}".format(**POD["securityContext"]) == step("USER")

    mounts = {Path(each["mountPath"]): each["name"] for each in CONTAINER["volumeMounts"]}
    volumes = {each["name"]: each for each in POD["volumes"]}
    assert "secret" in volumes[mounts[WORKDIR / KEY_FILE]]
    assert volumes[mounts[Path("/dev/shm")]]["emptyDir"]["medium"] == "Memory"
    assert [claim["metadata"]["name"] for claim in REPLICAS["spec"]["volumeClaimTemplates"]] == [mounts[WORKDIR]]


def test_the_probes_need_no_key_and_a_server_without_a_model_is_alive_but_not_ready(tmp_path):
    probes = {name: CONTAINER[f"{name}Probe"]["httpGet"] for name in ("startup", "liveness", "readiness")}
    assert {probe["port"] for probe in probes.values()} == {CONTAINER["ports"][0]["name"]}
    with embedded(KeyFile(tmp_path / KEY_FILE)) as server:
        statuses = {name: server.http.get(probe["path"]).status_code for name, probe in probes.items()}
    assert statuses == {"startup": 503, "liveness": 200, "readiness": 503}


@contextmanager
def holding(listener, *words):
    """The folder in /proc of a process that has this socket, and these words in its command line."""
    command = [sys.executable, "-IS", "-c", "input('up\\n')", *words]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, pass_fds=[listener.fileno()], **pipes) as process:
        try:
            process.stdout.readline()
            yield Path(f"/proc/{process.pid}")
        finally:
            process.kill()


def test_the_health_check_finds_the_server_on_any_port(tmp_path, monkeypatch):
    listeners, create = [], socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda *a, **k: listeners.append(create(*a, **k)) or listeners[0])
    with embedded(KeyFile(tmp_path / KEY_FILE)) as server:
        with holding(listeners[0], "/usr/local/bin/kodkod", "serve") as process:
            server.host.starting = True
            healthy, said = healthcheck.check([tmp_path / "ended", process])
            assert not healthy and said.startswith("503") and "still loading" in said
            server.host.starting = False
            assert healthcheck.check([process])[0]
        with holding(listeners[0], "kodkod", "--port", "0") as process:  # TabbyAPI's command line
            assert healthcheck.check([process])[0]
        with holding(listeners[0], "kodkod", "join") as process:
            assert healthcheck.check([process]) == (False, "No 'kodkod serve' is listening.")


@pytest.mark.parametrize(("family", "host"), [(socket.AF_INET, "127.0.0.2"), (socket.AF_INET6, "::1")])
def test_the_health_check_fails_when_the_server_is_silent(monkeypatch, family, host):
    monkeypatch.setattr(healthcheck, "_TIMEOUT", 0.05)
    try:
        listener = socket.create_server((host, 0), family=family)
    except OSError:
        pytest.skip(f"this machine has no {host}")
    with listener, holding(listener, "kodkod", "serve") as process:
        assert healthcheck.check([process]) == (False, f"Port {listener.getsockname()[1]} does not answer: timed out")
