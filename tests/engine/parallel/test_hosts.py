"""A server and `kodkod join` in two network namespaces, which reach each other and nothing else."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.engine.lora.adapters import random_adapter
from tests.engine.parallel.models import EXL2, build
from tests.server.running import KODKOD, environment, starting, wait_for

psutil = pytest.importorskip("psutil")
pytestmark = pytest.mark.slow

EXPECTED = json.loads((EXL2 / "expected.json").read_text())
ADDRESS = "10.77.0.1:29500"

POST = """
import sys, urllib.request, urllib.error
request = urllib.request.Request(sys.argv[1], sys.argv[2].encode(), {"Content-Type": "application/json"})
try:
    print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read().decode())
except urllib.error.HTTPError as error:
    print(error.read().decode())
"""
STRANGER = """
import socket
from kodkod import __version__
from kodkod.engine.parallel import messages
link = socket.create_connection(("10.77.0.1", 29500))
link.sendall(messages.encode(messages.Hello(__version__)))
link.recv(1)
"""
PASSER_BY = """
import contextlib, socket, sys
for port in sys.argv[1:]:
    for sent in (b"", b"G", b"GET / HTTP/1.1\\r\\n\\r\\n"):
        there, here = ("10.77.0.1", port), ("10.77.0.3", 0)
        with contextlib.suppress(TimeoutError), socket.create_connection(there, 2, here) as link:
            link.sendall(sent)
            print(port)
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """The command prefix for each."""
    names = [f"kodkod-{os.getpid()}-{side}" for side in "ab"]
    with ExitStack() as stack:
        for name in names:
            try:
                ip("netns", "add", name)
            except (OSError, subprocess.CalledProcessError):
                pytest.skip("needs root, and ip from iproute2")
            stack.callback(ip, "netns", "delete", name)
        ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1])
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield [("ip", "netns", "exec", name) for name in names]


@contextmanager
def joining(host, folder, *arguments):
    with (folder / "join.log").open("ab") as log:
        command = *host, *KODKOD, "join", ADDRESS, *map(str, arguments)
        process = subprocess.Popen(command, cwd=folder, env=environment(), stdout=log, stderr=log)
    try:
        yield process
    finally:
        ranks = psutil.Process(process.pid).children()
        process.terminate()
        assert process.wait(60) == 0 and not any(rank.is_running() for rank in ranks)


def leading(host, folder, *arguments):
    """The secret is created in `folder`, where `joining` finds it."""
    flags = "--tensor-parallel", "--tensor-parallel-address", ADDRESS, "--tensor-parallel-timeout", "5"
    flags += "--tensor-parallel-secret-file", folder / "tensor_parallel.secret"
    return starting(*arguments, *flags, "--disable-auth", command=(*host, *KODKOD))


def post(host, server, route, **body):
    command = *host, sys.executable, "-c", POST, f"{server.url}/v1/{route}", json.dumps(body)
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def greedy(host, server):
    reply = post(host, server, "completions", prompt=EXPECTED["prompt_ids"], max_tokens=16, temperature=0)
    return reply["choices"][0]["text"] if "choices" in reply else reply["error"]["message"]


def test_three_ranks_on_two_hosts(hosts, tmp_path):
    here, there = hosts
    copy, adapter = shutil.copytree(EXL2, tmp_path / "copy"), random_adapter(tmp_path / "own" / "style", EXL2)
    flags = "--devices", "cpu", "--gpu-split", "2", "--tensor-parallel-remote-ranks", "2", "--lora-dir", adapter.parent
    with leading(here, tmp_path, EXL2, *flags, "--model-dir", tmp_path) as server:
        server.expect(f"run: kodkod join {ADDRESS} MODEL")
        subprocess.run([*there, sys.executable, "-c", STRANGER], check=True, env=environment())
        server.expect("A connection from 10.77.0.2 was dropped")
        (guess := tmp_path / "guess").write_text("0" * 64)
        command = *there, *KODKOD, "join", ADDRESS, copy, "--devices", "cpu", "--tensor-parallel-secret-file", guess
        refused = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
        assert refused.returncode == 1 and "The server has another secret" in refused.stderr
        with joining(there, tmp_path, copy, "--devices", "cpu,cpu", "--gpu-split", "1,1"):
            server.expect(r"(?s)50% of 2 layers on cpu \(.*25% of 2 layers on cpu on 10\.77\.0\.2.*Try it")
            assert greedy(here, server) == EXPECTED["greedy_text"]
            listening = subprocess.run([*here, "ss", "-Hltn"], capture_output=True, text=True).stdout.splitlines()
            assert {line.split()[3].rpartition(":")[0] for line in listening} == {"127.0.0.1", "10.77.0.1"}

            # A third machine is not heard by the rendezvous, and does no harm at the collectives' own ports.
            ports = {line.split()[3].rpartition(":")[2] for line in listening if "10.77.0.1:" in line}
            ip("-n", there[-1], "address", "add", "10.77.0.3/24", "dev", "wire")
            heard = subprocess.run([*there, sys.executable, "-c", PASSER_BY, *ports], check=True, capture_output=True)
            assert len(ports - set(heard.stdout.decode().split())) == 1
            assert greedy(here, server) == EXPECTED["greedy_text"] and "Restarting" not in server.output()

            wanted = {"loras": [{"name": "style"}]}
            assert "not a copy of the server's adapter" in str(post(here, server, "lora/load", **wanted))
            assert greedy(here, server) == EXPECTED["greedy_text"]
            shutil.copytree(adapter, tmp_path / "loras" / "style")
            assert post(here, server, "lora/load", **wanted)["success"] == ["style"]
            adapted = greedy(here, server)
            assert adapted != EXPECTED["greedy_text"]

            ip("-n", there[-1], "link", "set", "wire", "down")  # a pulled cable: nothing is closed, and nothing arrives
            assert "on 10.77.0.2) has stalled" in greedy(here, server)
            ip("-n", there[-1], "link", "set", "wire", "up")
            wait_for(lambda: greedy(here, server) == adapted)

        # The other host has left for good. Nobody is kept waiting for it, and the server can go on alone.
        server.expect(r"(?s)closed its connection.*Waiting for 2 more")
        assert "is being restarted" in greedy(here, server)
        command = *here, sys.executable, "-c", POST, f"{server.url}/v1/model/load", json.dumps({"model_name": "copy"})
        subprocess.run(command, check=True, capture_output=True, timeout=120)
        assert greedy(here, server) == EXPECTED["greedy_text"]


def test_a_fine_tune_of_the_same_shape_is_refused(hosts, tmp_path):
    model, other = build(tmp_path / "model", "plain"), build(tmp_path / "other", "plain", seed=1)
    assert (model / "config.json").read_text() == (other / "config.json").read_text()
    flags = "--devices", "cpu", "--tensor-parallel-remote-ranks", "1"
    with leading(hosts[0], tmp_path, model, *flags) as server:
        server.expect("Waiting for 1 more")
        with joining(hosts[1], tmp_path, other, "--devices", "cpu"):
            server.expect(r"kodkod: Rank 1 \(cpu on 10\.77\.0\.2\) has another model")
            wait_for(lambda: "has another model" in (tmp_path / "join.log").read_text())
