"""Text from a model's files reaches a terminal as text."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kodkod
from kodkod import cli
from kodkod.errors import KodkodError
from tests import tiny

CODES, SHOWN = "\x1b]0;owned\x07\x9b2J\u202e", r"\x1b]0;owned\x07\x9b2J\u202e"


def is_text(output):
    return output.replace("\n", "").isprintable()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.dense(tmp_path_factory.mktemp("terminal") / "model")


@pytest.fixture
def spoiled(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "_on_stop_signal", lambda _: None)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    folder = shutil.copytree(model, tmp_path / "spoiled")
    config = json.loads((folder / "config.json").read_text()) | {"model_type": CODES, "architectures": [CODES]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("command", ["plan spoiled", "convert -i spoiled -o out -b 4 --fast --format exl2"])
def test_a_command_quotes_a_config_as_text(spoiled, capsys, command):
    assert cli.main(command.split()) == 1
    assert SHOWN in (error := capsys.readouterr().err) and is_text(error)


def test_the_library_quotes_a_config_as_text(spoiled):
    with pytest.raises(KodkodError) as refusal:
        kodkod.load(spoiled)
    assert SHOWN in str(refusal.value) and is_text(str(refusal.value))


def test_a_report_quotes_a_folder_as_text(spoiled, model, capsys):
    assert cli.main(["plan", str(shutil.copytree(model, spoiled.with_name(f"m{CODES}"))), "--gpus", "24"]) == 0
    assert SHOWN in (report := capsys.readouterr().out) and is_text(report)


@pytest.mark.parametrize(
    "program",
    [
        "from kodkod import cli; cli.plan.run = lambda _: exec('raise ValueError(codes)'); cli.main(['plan', 'x'])",
        "from kodkod.terminal import guard_output; guard_output(); print(codes); raise ValueError(codes)",
    ],
)
def test_a_traceback_and_what_a_worker_prints_are_text(program):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", f"codes = {CODES!a}\n{program}"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.returncode == 1 and f"ValueError: {SHOWN}" in ended.stderr and is_text(ended.stdout + ended.stderr)
