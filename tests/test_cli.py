"""The command line, in a Python that cannot import the web packages."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kodkod import __version__
from kodkod.checkpoint.folder import check_folder
from kodkod.cli import parse_arguments
from kodkod.settings import flags
from kodkod.settings.schema import Settings
from tests import tiny

ROOT = Path(__file__).parents[1]
BARE = """
import runpy, sys
sys.modules.update(dict.fromkeys("fastapi httpx pydantic pydantic_core rich sse_starlette starlette uvicorn".split()))
{prelude}
runpy.run_module("kodkod", run_name="__main__")
"""
FAST = ("-b", "4.2", "--format", "exl2", "--fast")


def kodkod(*arguments, cwd, prelude=""):
    command = [sys.executable, "-c", BARE.format(prelude=prelude), *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env={**os.environ, "PYTHONPATH": str(ROOT)}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--disable-auth folder", {"disable_auth": "true", "model": "folder"}),
        ("--disable-auth False folder", {"disable_auth": "False", "model": "folder"}),
        ("folder --disable-auth", {"disable_auth": "true", "model": "folder"}),
        ("--disable-auth --port 1", {"disable_auth": "true", "port": "1", "model": None}),
        ("--gpu-split 20 23.5 70B", {"gpu_split": "20,23.5", "model": "70B"}),
        ("--gpu-split=20,24 folder", {"gpu_split": "20,24", "model": "folder"}),
        ("--devices cuda:0 cpu folder --max-seq-len -1", {"devices": "cuda:0,cpu", "max_seq_len": "-1"}),
        (
            "--use-as-default cache_mode rope_scale folder",
            {"use_as_default": "cache_mode,rope_scale", "model": "folder"},
        ),
        ("--api-servers OAI Kobold folder", {"api_servers": "OAI,Kobold", "model": "folder"}),
        ("--vision folder --draft-gpu-split 1 2", {"vision": "true", "model": "folder", "draft_gpu_split": "1,2"}),
        ("folder --loras a b:0.5 --dummy-model-names x y", {"loras": "a,b:0.5", "dummy_model_names": "x,y"}),
    ],
)
def test_switches_and_lists_leave_the_model_alone(line, expected):
    options = vars(parse_arguments(["serve", *line.split()]))
    assert {name: options[name] for name in expected} == expected


def test_a_tabbyapi_command_line_keeps_its_flags_beside_config(tmp_path, monkeypatch, caplog):
    load_settings = pytest.importorskip("kodkod.settings.load").load_settings
    monkeypatch.chdir(tmp_path)
    Path("other.yml").write_text("network:\n  port: 1\n  host: mine\n")
    line = "--port 2 --config other.yml --vision True --rope-scale 1.0 --prompt true --gpu-lib cu12 -nw"
    options = parse_arguments([*line.split(), "--dummy-model-names", "GPT 4", "--template-vars-force", '{"a": true}'])
    assert load_settings(flags.given(options), {}, options.config) == Settings(
        host="mine", port=2, log_prompt=True, dummy_model_names=("GPT 4",), template_vars_force={"a": True}
    )
    assert [message.split()[0] for message in caplog.messages] == ["--vision", "--gpu-lib", "--nowheel"]


def test_the_log_level_applies(tmp_path):
    report = "lambda _: [logging.getLogger('kodkod.x').log(level, 'at %d', level) for level in (10, 20, 30)]"
    prelude = f"""import logging, os, types; os.environ["TABBY_LOG_LEVEL"] = "{{}}"
sys.modules["kodkod.server.serve"] = types.SimpleNamespace(serve={report})"""
    counts = [kodkod("serve", cwd=tmp_path, prelude=prelude.format(level)).stderr for level in ("debug", "WARNING")]
    assert [text.count(" at ") for text in counts] == [3, 1]


def test_a_misspelt_flag_gets_a_suggestion(capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(["serve", "--max_seq_len", "5"])
    assert "Did you mean --max-seq-len?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("serve --model x", "as MODEL"),
        ("-m x", "as MODEL"),
        ("serve --model_dir x", "as MODEL"),
        ("serve -hf org/name", "as MODEL"),
        ("serve x --cache_q4", "--cache-mode Q4"),
        ("serve x --gpu-split 20 24 -ngl 99", "--gpu-layers"),
        ("plan x --n_gpu_layers=99", "--gpu-layers"),
        ("plan x --cache_mode Q4", "--cache-mode"),
        ("serve x -c 8192", "--max-seq-len"),
        ("eval x -c 512", "--length"),
        ("bench x -c 512", "--context"),
        ("bench x --temp 1", "kodkod bench --help"),
        ("serve x --flash-attn", "Remove it"),
        ("download org/name --local-dir x", "--model-dir .*--folder-name"),
        ("convert --in_dir a --out_dir b -b 4", "--input"),
        ("convert -i a --out_dir b -b 4", "--output"),
        ("convert -i a -o work -cf b -b 4", "--output"),
        ("convert -i a -o b -b 4 -cb mcg", "Remove it"),
        ("convert -i a -o b --head_bits 6", "--head-bits"),
    ],
)
def test_another_programs_flag_is_answered_with_ours(capsys, line, advice):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(line.split())
    assert re.fullmatch(f"kodkod: '-.*' is not an argument of this command.* {advice}.*\n", capsys.readouterr().err)


def test_values_that_look_like_flags_are_values():
    assert parse_arguments(["convert", "-ia", "-ob", "-b4"]).bits == 4
    options = parse_arguments(["serve", "--reasoning-budget-message", "--- Enough", "--", "-m"])
    assert (options.reasoning_budget_message, options.model) == ("--- Enough", "-m")


def test_help_and_version(tmp_path):
    assert kodkod("--version", cwd=tmp_path).stdout == f"kodkod {__version__}\n"
    assert "convert" in kodkod("--help", cwd=tmp_path).stdout
    serving = kodkod("serve", "--help", cwd=tmp_path).stdout
    assert "--cache-mode" in serving and "--vision" not in serving


def test_convert(tmp_path):
    result = kodkod("convert", "-i", tiny.dense(tmp_path / "source"), "-o", "out", *FAST, "-hb", 8, cwd=tmp_path)
    assert result.returncode == 0 and "100%" in result.stderr, result.stderr
    check_folder(tmp_path / "out")
    assert '"head_bits": 8' in (tmp_path / "out/config.json").read_text()


def test_an_interrupted_conversion_leaves_nothing(tmp_path):
    stop_at_first_progress = (
        f"import os, tqdm; tqdm.tqdm.update = lambda _, step: step and os.kill(os.getpid(), {signal.SIGTERM:d})"
    )
    source = tiny.dense(tmp_path / "source")
    result = kodkod("convert", "-i", source, "-o", "out", *FAST, cwd=tmp_path, prelude=stop_at_first_progress)
    assert result.returncode == 130 and "Traceback" not in result.stderr
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["convert", "-i", "a", "-o", "b", "-b", "4", "--fast"], "--fast writes only EXL2"),
        (["convert", "-i", "a", "-o", "b", *FAST, "-c", "text"], "-c has no effect"),
        (["convert", "-i", "a", "-o", "b", "-b", "9"], "Ask for 1 to 8"),
        (["convert", "-i", "a", "-o", "b", "-b", "4", "-hb", "16"], "head cannot have 16"),
        (["convert", "-i", "a", "-o", "b", "-b", "4", "-c", "absent.txt"], "absent.txt"),
        (["convert", "-i", "absent", "-o", "b", *FAST], "'absent' was not found"),
        (["convert", "-i", "absent", "-o", ROOT, *FAST], "already exists"),
        (["download"], "No repository is given"),
        (["download", "owner/name", "--folder-name", "../x"], "leads out of its folder"),
        (["serve"], "Run ./install.sh"),
    ],
)
def test_refusals_are_one_line(tmp_path, arguments, message):
    result = kodkod(*arguments, cwd=tmp_path)
    assert result.returncode == 1 and message in result.stderr and result.stderr.count("\n") == 1, result.stderr
