"""A conversion quantizes a model's MTP head."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from kodkod.errors import KodkodError
from kodkod.quantize.exl2.fast import convert_fast
from tests import families, tiny
from tests.commands.convert.decoders import decode, read_tensors
from tests.commands.convert.runs import TEXT, convert, digests, stop_at
from tests.engine.draft.mtp.heads import lawful_prompt, random_head, right_head
from tests.engine.draft.mtp.test_accepted import assert_all_accepted, engine_for, request
from tests.vectors import relative_error

SHORT = TEXT[:1000]


def with_head(folder, name="qwen3.5", **sizes):
    families.build(folder, name, **sizes)
    tiny.edit_tensors(folder, head := random_head(folder))
    return folder, head


def assert_has(output, head, error):
    """Read by the tests' own decoders, each matrix has 4 bits and is near its source. All else is as it was."""
    tensors = read_tensors(output)
    for key, part in (pair for entry in head.items() for pair in families._split(*entry, {})):
        if key.endswith(("_proj.weight", "fc.weight")):
            stem = key.removesuffix("weight")
            assert relative_error(decode(tensors, stem)[: len(part), : part.shape[1]], part) < error, key
            trellis = tensors.get(f"{stem}trellis")
            assert (tensors[f"{stem}q_groups"][::2] == 4).all() if trellis is None else trellis.shape[2] == 4 * 16
        else:
            assert (tensors[key] == part).all(), key
    assert json.loads((output / "config.json").read_text())["quantization_config"]["mtp_bits"] == 4


def test_a_fast_conversion_has_the_head_with_its_experts(tmp_path, caplog):
    source, head = with_head(tmp_path / "source", "qwen3.5-moe", num_experts=2)
    convert_fast(source, tmp_path / "out", 6.0)
    assert_has(tmp_path / "out", head, 0.11)
    assert "leaves out" not in caplog.text


def test_a_head_that_cannot_be_stored_is_refused_before_the_work(tmp_path):
    source, head = with_head(tmp_path / "source")
    tiny.edit_tensors(source, {"mtp.fc.weight": head["mtp.fc.weight"] * torch.nan})
    with pytest.raises(KodkodError, match=r"'mtp\.fc\.weight' .* holds NaN"):
        convert(source, tmp_path / "out", "exl2", bars=stop_at("calibration", 0))


@pytest.mark.wide
def test_a_converted_head_is_still_right(tmp_path):
    convert_fast(right_head(tmp_path / "source"), tmp_path / "out", 8.0, 8)
    assert_all_accepted(engine_for(tmp_path / "out"), request(lawful_prompt(130), 40))


@pytest.mark.wide
def test_a_conversion_that_began_without_the_head_ends_with_it(tmp_path):
    """Earlier releases left the head out, and so made the same job and parts as if the source had none."""
    source, head = with_head(tmp_path / "source")
    shutil.copytree(source, headless := tmp_path / "headless")
    tiny.edit_tensors(headless, dict.fromkeys(head, tiny.ABSENT))
    for folder, stage in ((headless, "5/5"), (source, "MTP head")):
        with pytest.raises(KeyboardInterrupt):
            convert(folder, tmp_path / "out", "exl2", text=SHORT, bars=stop_at(stage, 0.5))
    resumed, unbroken = (convert(source, tmp_path / name, "exl2", text=SHORT) for name in ("out", "unbroken"))
    assert digests(resumed) == digests(unbroken)
    assert_has(resumed, head, 0.11)


@pytest.mark.slow
def test_an_exl3_conversion_has_the_head(tmp_path):
    source, head = with_head(tmp_path / "source")
    output = convert(source, tmp_path / "out", "exl3", 3, text=SHORT)
    assert_has(output, head, 0.08)  # the trellis leaves 0.067 of Gaussian weights at 4 bits
    assert "mtp.fc.trellis" in load_file(output / "model.safetensors")
