"""`kodkod bench` as a user runs it."""

import json
import re
from dataclasses import fields, is_dataclass

import pytest

from kodkod.cli import parse_arguments
from kodkod.commands.bench import command, report
from kodkod.commands.bench.report import BenchReport, Decode, ModelFacts, PrefillTiming
from kodkod.commands.bench.table import render_bench
from kodkod.errors import KodkodError
from kodkod.kernels.cpu.jit.isa import best_isa
from tests.commands.bench.mock_server import Habits, serving
from tests.kernels.device import SLOW_IF_VIRTUAL, marked
from tests.test_cli import ROOT, kodkod

BLOCKED = "sys.modules.update(dict.fromkeys('huggingface_hub jinja2 safetensors tokenizers tqdm yaml {}'.split()))"


def run(line):
    options = parse_arguments(["bench", *line.split()])
    return command.run(options)


def test_a_synthetic_model_needs_only_torch(tmp_path):
    line = "bench --synthetic tiny -b 3.5 --cache-mode q4 --quick --json"
    result = kodkod(*line.split(), cwd=tmp_path, prelude=BLOCKED.format(""))
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert " ".join(found) == "kodkod quick model machine decode prefill memory products sweep notes baseline choices"
    assert (found["model"]["format"], found["model"]["cache_mode"]) == ("EXL3", "Q4")
    assert [(cell["context"], cell["batch"], cell["skipped"]) for cell in found["decode"]] == [
        (context, batch, None) for context in (4, 72) for batch in (1, 2)
    ]
    baseline = found["baseline"]
    assert baseline["ratio"] == baseline["tokens_per_second"] / baseline["fp16_tokens_per_second"]
    assert not list(tmp_path.iterdir())


def test_a_server_is_timed_without_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("KODKOD_API_KEY", "secret")
    with serving(Habits(key="secret", stops_after=1)) as url:
        result = kodkod("bench", "--url", url, "--quick", cwd=tmp_path, prelude=BLOCKED.format("torch numpy"))
    assert result.returncode == 1 and f"mock at {url}/v1" in result.stdout, result.stderr
    assert "[1] The server ended a reply too soon" in result.stdout and "secret" not in result.stdout + result.stderr


def test_a_name_under_models_with_warnings_among_the_notes(tmp_path, monkeypatch, capsys):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/small").symlink_to(ROOT / "tests/data/vectors/exl2/tiny-llama")
    monkeypatch.chdir(tmp_path)
    positions = json.loads((tmp_path / "models/small/config.json").read_text())["max_position_embeddings"]
    assert run(f"small --quick --batch 1 --context {positions} --devices cpu") == 0
    text = capsys.readouterr().out
    assert "small: EXL2" in text and f"Kernels    {best_isa().name}" in text and f"made for {positions} tokens" in text


def test_the_table():
    decode = [Decode(128, 8, 1000.04, 1, 0.5), Decode(16384, 8, skipped="No room.")]
    text = render_bench(
        BenchReport("1", False, ModelFacts("m", "u"), None, decode, [PrefillTiming(128, 6400.2, 0.02)], notes=("Hm.",))
    )
    assert text.splitlines()[3:] == [
        "Decode",
        "  context  batch     tokens/s   each  bandwidth",
        "      128      8       1000.0  125.0        50%",
        "    16384      8  skipped [1]      -          -",
        "",
        "Prefill",
        "  context  tokens/s  first token, ms",
        "      128      6400             20.0",
        "",
        "[1] No room.",
        "Hm.",
    ]


def test_the_tables_of_shares_and_choices():
    ways = [report.CandidateTiming("standard", 2e-5), report.CandidateTiming("int8", skipped="It failed.")]
    found = BenchReport(
        *("1", False, ModelFacts("m", "u")),
        products=[report.ProductTiming("q_proj", 4, 8, 1, "kodkod", 1e-5, None, 0.8, 0.01)],
        baseline=report.Baseline(2048, 8, 900.0, 1000.0, 0.9),
        choices=[report.ContestResult("cuda:0", "product", "4x8", "standard", ways)],
    )
    lines = {" ".join(line.split()) for line in render_bench(found).splitlines()}
    assert {"2048 900 1000 0.90", "q_proj 4 x 8 1 10.0 80% 1%", "[1] It failed."} < lines
    assert "cuda:0, product, 4x8: standard (standard 20.0, int8 skipped [1])" in lines


def test_every_json_key_is_documented():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/reference/bench.md").read_text()))
    keys = {field.name for kind in vars(report).values() if is_dataclass(kind) for field in fields(kind)}
    assert keys <= documented


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Say what to measure"),
        ("folder --synthetic tiny", "two models"),
        ("folder -b 0", "--bits describes a --synthetic model"),
        ("folder --api-key k", "Add --url"),
        ("http://example.test:5000", "write: kodkod bench --url http"),
        ("--url ftp://example.test", "not the URL of a server"),
        ("--url example.test:port", "not the URL of a server"),
        ("--url http://me:secret@example.test", "cannot hold a user"),
        ("--url example.test --cache-mode Q4", "--cache-mode cannot change a server"),
        ("--url example.test --int8-prefill false", "--int8-prefill cannot change a server"),
        ("--synthetic tiny --sweep --retime", "--retime has no effect"),
        ("--synthetic tiny --format fp16 -b 4", "no meaning with --format fp16"),
        ("--synthetic tiny -b nan", "Ask for 1 to 8"),
        ("--synthetic tiny --format fp16 --sweep", "for quantized matrices"),
        ("--synthetic llama-3.1-8b --devices cpu --kernels reference", "needs a GPU"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(KodkodError, match=message):
        run(line)


@pytest.mark.parametrize(
    ("line", "message"),
    [("--batch 0", "from 1 to 256"), ("--context 16k", "whole numbers"), ("--cache-mode Q9", "Use FP16, Q8")],
)
def test_bad_values(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(line)
    assert message in capsys.readouterr().err


@marked(SLOW_IF_VIRTUAL)
@pytest.mark.parametrize("format", ["exl2", "exl3"])
def test_nothing_is_skipped_or_falls_back_on_a_gpu(format, capsys):
    assert run(f"--synthetic tiny --format {format} --quick --json") == 0
    found = json.loads(capsys.readouterr().out)
    assert found["model"]["kernels"] == ["tuned"] and len(found["notes"]) == 1, found["notes"]
    cells = found["decode"] + found["prefill"] + [cell for cell in found["products"] if cell["kernel"] != "int4"]
    assert [cell for cell in cells if cell["skipped"]] == []
