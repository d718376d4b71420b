"""A conversion that is stopped: it goes on to the same files, and nothing else may touch its folder."""

import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from kodkod.checkpoint.folder import check_folder
from kodkod.errors import KodkodError, OutOfMemory
from kodkod.quantize.exl2 import gptq
from kodkod.quantize.exl2.fast import convert_fast
from tests import tiny
from tests.cases import slow_but
from tests.commands.convert.decoders import read_tensors
from tests.commands.convert.runs import (
    SCHEMES,
    TEXT,
    TOKENS,
    convert,
    digests,
    divergence,
    original,
    scores,
    stop_at,
    watching,
)
from tests.engine.forward import load, logits
from tests.test_cli import kodkod

STORED = tiny.VECTORS.parent / "conversion-v1"
KILL_AT = """
import os, pathlib
def rename(path, target, real=pathlib.Path.rename):
    if target.name == {name!r}:
        os.kill(os.getpid(), {number:d})
    return real(path, target)
pathlib.Path.rename = rename
"""


@pytest.fixture
def source(tmp_path):
    return tiny.dense(tmp_path / "source", "qwen2")


@pytest.fixture
def stopped(tmp_path, source):
    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "out", "exl2", bars=stop_at("Quantizing", 0.5))
    return tmp_path / "out"


@pytest.mark.parametrize("name", ["exl2", pytest.param("exl3", marks=pytest.mark.slow)])
def test_stopping_in_every_stage_changes_nothing(tmp_path, source, name):
    out, starts = tmp_path / "out", []
    (source / "additional_chat_templates").mkdir()
    (source / (template := "additional_chat_templates/tool_use.jinja")).write_text("{{ tools }}")
    for stop in [("sensitivity", 0.5), ("widths", 0.5), ("Quantizing", 0.5), ("Resuming", 0), ("Quantizing", 0.9)]:
        with pytest.raises(KeyboardInterrupt):
            convert(source, out, name, bars=stop_at(*stop))
        with pytest.raises(KodkodError, match="unfinished conversion"):
            check_folder(out)
    convert(source, out, name, bars=watching(lambda label, done, total: starts.append((label[0], done / total))))
    assert min(share for stage, share in starts if stage == "5") > 0.6 and not {"3", "4"} & dict(starts).keys()
    assert digests(out) == digests(convert(source, tmp_path / "unbroken", name))
    assert (out / template).read_text() == "{{ tools }}"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["exl2", "exl3"])
def test_the_command_goes_on_after_kills(tmp_path, name):
    source = tiny.dense(tmp_path / "source", max_position_embeddings=64)
    command = ("convert", "-i", source, "-b", 4.2, *(("--format", "EXL2") if name == "exl2" else ()), "-o")
    for file, number in [("part-2.safetensors", signal.SIGKILL), ("config.json", signal.SIGTERM)]:
        result = kodkod(*command, "out", cwd=tmp_path, prelude=KILL_AT.format(name=file, number=number))
        assert result.returncode in (-9, 130) and not (tmp_path / "out/config.json").exists(), result.stderr
    assert "Run the same command" in result.stderr and "Traceback" not in result.stderr
    resumed, unbroken = (kodkod(*command, folder, cwd=tmp_path) for folder in ("out", "unbroken"))
    assert resumed.stdout.startswith("Wrote out at 4.") and "5/5 Quantizing: 100%" in unbroken.stderr
    assert digests(tmp_path / "out") == digests(tmp_path / "unbroken")
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["quant_method"] == name


def test_another_job_is_refused_and_changes_nothing(tmp_path, source, stopped):
    before, same = digests(stopped), {"folder": source, "output": stopped, "name": "exl2"}
    for change, message in [
        ({"name": "exl3"}, "with --format exl2"),
        ({"bits": 5}, r"with -b 4\.2"),
        ({"head_bits": 8}, "with -hb 6"),
        ({"text": TEXT + "."}, "with other calibration text"),
        ({"folder": tiny.dense(tmp_path / "other", "qwen2", seed=1)}, "of another model"),
    ]:
        with pytest.raises(KodkodError, match=f"unfinished conversion {message}, and nothing is overwritten"):
            convert(**same | change)
    with pytest.raises(KodkodError, match="unfinished conversion"):
        convert_fast(source, stopped, 4.2)
    assert digests(stopped) == before
    check_folder(convert(source.rename(tmp_path / "moved"), stopped, "exl2"))


def test_a_second_conversion_cannot_share_the_folder(tmp_path, source):
    def intrude(label, done, total):
        if "widths" in label and done == total:
            convert(source, tmp_path / "out", "exl2")

    with pytest.raises(KodkodError, match="Another conversion is writing"):
        convert(source, tmp_path / "out", "exl2", bars=watching(intrude))


def test_nothing_is_overwritten(source, stopped):
    (stopped / "tokenizer.json").write_text("mine")
    with pytest.raises(KodkodError, match=r"tokenizer\.json is in the way"):
        convert(source, stopped, "exl2")
    assert (stopped / "tokenizer.json").read_text() == "mine"
    (stopped / "tokenizer.json").unlink()
    before = digests(convert(source, stopped, "exl2")), digests(source)
    for taken in (stopped, source, source / "config.json"):
        with pytest.raises(KodkodError, match="already exists"):
            convert(source, taken, "exl2")
    assert (digests(stopped), digests(source)) == before


@pytest.mark.parametrize("file", slow_but(["calibration", "plan", "part-0", "part-1"], "part-0"))
def test_a_damaged_file_is_named_and_made_again_once_deleted(tmp_path, source, stopped, file):
    path = stopped / ".conversion" / f"{file}.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(KodkodError, match=rf"{file}\.safetensors is damaged.*Delete it"):
        convert(source, stopped, "exl2")
    path.unlink()
    assert digests(convert(source, stopped, "exl2")) == digests(convert(source, tmp_path / "unbroken", "exl2"))


@pytest.mark.parametrize(("content", "message"), [('{"version": 2}', "newer kodkod"), ("[", "damaged"), (None, "lost")])
def test_a_job_that_cannot_be_read_is_kept(source, stopped, content, message):
    path = stopped / ".conversion/job.json"
    path.write_text(content) if content else path.unlink()
    before = digests(stopped)
    with pytest.raises(KodkodError, match=message):
        convert(source, stopped, "exl2")
    assert digests(stopped) == before


def test_running_out_of_memory_is_explained_and_loses_nothing(source, stopped, monkeypatch):
    before = digests(stopped)
    monkeypatch.setattr(gptq, "quantize", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(OutOfMemory, match="the same command goes on"):
        convert(source, stopped, "exl2")
    assert digests(stopped) == before


@pytest.mark.parametrize("name", SCHEMES)
def test_a_conversion_stored_in_version_1_is_finished(tmp_path, name):
    source = tmp_path / "source"
    shutil.copytree(STORED / "source", source)
    shutil.copy(tiny.TOKENIZER / "tokenizer.json", source)
    shutil.copytree(STORED / name, tmp_path / "out/.conversion")
    flags = ["--format", "exl2", "-c", STORED / "text.txt"] if name == "exl2" else []
    result = kodkod("convert", "-i", source, "-o", "out", "-b", 6, *flags, cwd=tmp_path)
    assert result.returncode == 0 and "sensitivity" not in result.stderr, result.stderr
    tensors = read_tensors(tmp_path / "out")
    for part in (STORED / name).glob("part-*"):
        assert all(torch.equal(tensors[key], tensor) for key, tensor in load_file(part).items())
    assert divergence(scores(original(source)), logits(load(tmp_path / "out"), TOKENS)) < 0.05
