"""`kodkod eval` as a user runs it."""

import argparse
import errno
import io
import json
import re
import shutil
import tempfile
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.commands.eval import command, subject
from kodkod.commands.eval.report import EvalReport
from kodkod.engine.runner.runner import Runner
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.tuning import Tuning
from tests import tiny
from tests.commands.eval.oracle import TEXT
from tests.hub.fake_hub import REPO, hub_with, point_client_at
from tests.test_cli import ROOT, kodkod

EXL3 = tiny.VECTORS / "exl3" / "tiny-llama"
SHORT = "--text text.txt --rows 2 --length 16 --devices cpu"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)
    tiny.dense(tmp_path / "models/plain")


@pytest.fixture
def unread(monkeypatch):
    read = Checkpoint.read

    def only_markers(self, name, device="cpu"):
        assert name.endswith(".mul1"), f"{name} was read"
        return read(self, name, device)

    monkeypatch.setattr(Checkpoint, "read", only_markers)


def run(line):
    parser = argparse.ArgumentParser()
    command.add_flags(parser)
    command.run(parser.parse_args(f"{SHORT} {line}".split()))


def refusal(line):
    with pytest.raises(KodkodError) as caught:
        run(line)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit_tokenizer(folder, change):
    content = json.loads((folder / "tokenizer.json").read_text())
    change(content)
    (folder / "tokenizer.json").write_text(json.dumps(content))


def add_token(text):
    return lambda content: content["added_tokens"].append(content["added_tokens"][0] | {"id": 384, "content": text})


@pytest.mark.parametrize(("flag", "seen"), [("", True), ("--int8-prefill false", False)])
def test_int8_is_seen_against_a_reference_without_it_at_any_prefill_threshold(monkeypatch, capsys, flag, seen):
    dense = Kernels.dense

    def contested(kernels, weights, biases):
        ways = dict.fromkeys(("standard", "int8"), lambda: lambda: None)
        lossy = kernels.chooser.choose("product", "any", ways) == "int8"
        exact, other = dense(kernels, weights, biases), dense(kernels, [1.1 * each for each in weights], biases)
        return SimpleNamespace(start=lambda x: (other if lossy and len(x) > 256 else exact).start(x))

    monkeypatch.setenv("KODKOD_CANDIDATES", "int8")
    monkeypatch.setattr(Kernels, "dense", contested)
    monkeypatch.setattr(subject, "tuning_of", lambda _: Tuning(direct_rows=256))
    tiny.dense(Path("long"), max_position_embeddings=512)
    Path("text.txt").write_text(TEXT * 9)
    run(f"long --reference long --kernels reference --rows 1 --length 260 --json {flag}")
    found = json.loads(capsys.readouterr().out)
    assert (found["kl"] > 0) == seen and found["candidates"] == ["int8"] * seen


def test_json_without_web_packages(tmp_path):
    result = kodkod("eval", "plain", *SHORT.split(), "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert list(found)[:4] == ["perplexity", "kl", "top1_agreement", "bpw"]
    assert (found["kl"], found["top1_agreement"], found["bpw"], found["cache_mode"]) == (None, None, 32, "FP16")


def test_the_table_for_a_repository(tmp_path, monkeypatch, capsys):
    with hub_with(EXL3) as hub:
        point_client_at(hub, tmp_path / "cache", monkeypatch)
        run(f"{REPO}@4.0bpw --reference {EXL3} --cache-mode 8,4 --reference-devices cpu,cpu")
    lines = dict(re.split(r"  +", line) for line in capsys.readouterr().out.splitlines())
    assert lines["Model"].startswith(f"{REPO}@4.0bpw: EXL3, 4.19 bits per weight, head 6.09")
    assert (lines["Cache"], lines["Text"]) == ("8,4", "2 rows of 16 tokens")
    assert float(lines["KL divergence"].split()[0]) > 0 and lines["Top-1 agreement"].endswith("%")


def test_a_servers_config_gives_the_folder_but_changes_no_figure(tmp_path, capsys):
    run("plain --json")
    expected = capsys.readouterr().out
    (tmp_path / "models").rename(tmp_path / "shelf")
    (tmp_path / "config.yml").write_text(
        "model: {model_dir: shelf, model_name: other, cache_mode: Q4, max_seq_len: 8, gpu_split: [1, 1], "
        "tensor_parallel: true}\nlora: {loras: [{name: absent}]}\n"
    )
    run("plain --json")
    assert capsys.readouterr().out == expected


def test_every_json_key_is_documented():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/guide/quality.md").read_text()))
    assert {field.name for field in fields(EvalReport)} <= documented


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--text absent.txt", "absent.txt cannot be read: No such file"),
        ("--text models", "Is a directory"),
        ("--rows 0", "--rows is 0, but it must be at least 1"),
        ("--rows 1.5", "must be a whole number"),
        ("--length 1", "at least 2 tokens"),
        ("--length -5", "at least 2 tokens"),
        ("--rows 999999999999", "Lower --rows or --length"),
        ("--length 513", "context of models/plain is 512 tokens. Use --length 512"),
        ("--rows 50 --length 500", r"too short: it has \d+ tokens.* use --rows \d --length 500"),
        ("--cache-mode Q5", "not a cache mode. Use FP16"),
        ("--reference plane", "Did you mean 'plain'"),
        ("--reference=", "--reference is empty"),
        (f"--reference {EXL3}", "different tokenizers: their vocabularies differ"),
        ("--reference-devices cpu", "Add --reference"),
        ("--reference plain --reference-devices tpu", "--reference-devices: .*tpu"),
        ("--gpu-split 0.0001", r"plain: Not enough memory: .* on cpu\. Free some memory, lower --length"),
    ],
)
def test_bad_flags_are_refused_before_weights_are_read(unread, line, message):
    assert re.search(message, refusal(f"plain {line}"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it has 0 tokens"),
        ("café au lait".encode("latin-1"), "not UTF-8 text: byte 3"),
        (TEXT.encode("utf-16-le"), "not UTF-8 text: it holds zero bytes"),
    ],
    ids=["empty", "Latin-1", "UTF-16"],
)
def test_bad_text(unread, tmp_path, content, message):
    (tmp_path / "text.txt").write_bytes(content)
    assert message in refusal("plain")


def test_both_models_are_checked_before_either_is_read(unread, tmp_path):
    tiny.dense(tmp_path / "short", max_position_embeddings=8)
    assert "context of short is 8" in refusal("plain --reference short")
    tiny.edit_tensors(tiny.dense(tmp_path / "torn"), {"model.layers.1.mlp.up_proj.weight": tiny.ABSENT})
    assert "has no weights for" in refusal("torn --reference plain")
    edit_tokenizer(tiny.dense(tmp_path / "unmerged"), lambda content: content["model"].update(merges=[]))
    assert "cut the text into different tokens" in refusal("plain --reference unmerged")
    edit_tokenizer(tiny.dense(tmp_path / "grown"), add_token("kodkod"))
    assert "has token 384, but the weights of grown have only 384" in refusal("grown")


def test_an_added_token_that_the_text_lacks_does_no_harm(tmp_path, capsys):
    edit_tokenizer(tiny.dense(tmp_path / "tuned"), add_token("<|tool|>"))
    run("tuned --reference plain --json")
    assert json.loads(capsys.readouterr().out)["kl"] == 0


@pytest.mark.parametrize("line", ["broken", "broken --reference plain", "plain --reference broken"])
def test_nan_logits_name_their_model(tmp_path, line):
    tiny.edit_tensors(tiny.dense(tmp_path / "broken"), {"model.norm.weight": torch.full((64,), torch.nan)})
    assert refusal(line).startswith("broken gives NaN or infinite logits at token 1 of row 1")


def test_a_hopeless_model_still_gives_valid_json(tmp_path, capsys):
    tiny.edit_tensors(tmp_path / "models/plain", {"model.norm.weight": torch.full((64,), 1e4)})
    run("plain --json")
    assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["perplexity"] > 1e300


def test_a_small_disk_is_refused_at_once(unread, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    assert "Set TMPDIR" in refusal("plain --reference plain")


def test_a_disk_that_fills_up(monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda buffering: Full())
    assert "No space left on device. Set TMPDIR" in refusal("plain --reference plain")


def test_memory_that_runs_out_in_a_step(monkeypatch):
    def forward(self, plan):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Runner, "forward", forward)
    assert "Memory ran out while models/plain was being scored" in refusal("plain")
