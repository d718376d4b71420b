"""The launch settings that are saved for a card."""

import pwd
import types

import pytest
import torch

from kodkod.errors import KodkodError
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.ops.tuning import Tuning, load_tuning, save_tuning, tuning_path

CARD = "NVIDIA GeForce RTX 3090"
SWEPT = Tuning(matmul_warps=4, split_fill=32, direct_rows=128, fuse_tails=False)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_saved_settings_reach_the_launches_of_that_card_alone(monkeypatch):
    save_tuning(CARD, SWEPT)
    properties = types.SimpleNamespace(major=8, minor=6, multi_processor_count=82)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: (CARD, CARD + " Ti")[device.index])
    assert [Target.of(torch.device("cuda", index)).tuning for index in (0, 1)] == [SWEPT, Tuning()]


def test_a_file_may_lack_settings_and_have_unknown_ones(tmp_path, caplog):
    path = tmp_path / "kodkod/tuning/nvidia-geforce-rtx-3090.json"
    path.parent.mkdir(parents=True)
    path.write_text('{"direct_rows": 256.0, "fuse_tails": false, "later": 3}')
    assert (load_tuning(CARD), caplog.text) == (Tuning(direct_rows=256, fuse_tails=False), "")


@pytest.mark.parametrize(
    "text", [b"", b"{", b"7", b"null", b"\xff\xfe\xfd", b'{"matmul_warps": 3}', b'{"split_fill": []}']
)
def test_a_damaged_file_gives_the_defaults_and_a_warning(text, caplog):
    save_tuning(CARD, SWEPT).write_bytes(text)
    assert load_tuning(CARD) == Tuning()
    assert str(tuning_path(CARD)) in caplog.text


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "kodkod").touch()
    with pytest.raises(KodkodError, match="XDG_CACHE_HOME"):
        save_tuning(CARD, SWEPT)


def test_a_user_without_a_home_gets_the_defaults(monkeypatch):
    for name in ("XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert load_tuning(CARD) == Tuning()
