"""The settings that one model is loaded with."""

from dataclasses import replace
from pathlib import Path

import pytest

from kodkod.errors import KodkodError
from kodkod.protocol.types import Adapter, CacheMode
from kodkod.settings.per_model import settings_for
from kodkod.settings.schema import Settings

SERVER = Settings(port=1, devices=("cpu",), kernels="reference", idle_unload_seconds=5, use_as_default=("cache_mode",))
CONFIG = replace(SERVER, cache_mode=CacheMode(4, 4), max_seq_len=512, reasoning=False, loras=(("one", 0.5),))


def test_a_later_model_inherits_only_what_is_named_or_not_about_one_model(tmp_path):
    first, later = (settings_for(CONFIG, tmp_path, configured=configured) for configured in (True, False))
    assert first == CONFIG and first.load_options(tmp_path).adapters == (Adapter(Path("loras/one"), 0.5),)
    assert later == replace(SERVER, cache_mode=CacheMode(4, 4))


def test_the_folder_beats_the_request_which_beats_the_config(tmp_path, caplog):
    (tmp_path / "tabby_config.yml").write_text(
        "model:\r\n  chunk_size: '3'\r\n  max_batch_size:\r\n  template_vars_force: {c: 3}", encoding="utf-16"
    )
    base = Settings(chunk_size=1, max_batch_size=1, max_seq_len=1, template_vars_force={"a": 1, "b": 1, "c": 1})
    body = {"chunk_size": 2, "max_batch_size": 2.0, "max_seq_len": None, "template_vars_force": {"b": 2, "c": 2}}
    assert settings_for(base, tmp_path, body, configured=True) == Settings(
        chunk_size=3, max_batch_size=2, max_seq_len=1, template_vars_force={"a": 1, "b": 2, "c": 3}
    )
    assert len(caplog.messages) == 1 and "model.chunk_size outranks" in caplog.text


@pytest.mark.parametrize(
    ("base", "body", "expected"),
    [
        ({"cache_size": 4096}, {"max_seq_len": 8192}, {"max_seq_len": 8192, "cache_size": 8192}),
        ({"cache_size": 4096}, {"max_seq_len": 1024}, {"max_seq_len": 1024, "cache_size": 4096}),
        ({"cache_size": 4096}, {"max_seq_len": 8192, "cache_size": 64}, {"max_seq_len": 8192, "cache_size": 64}),
        ({"max_seq_len": 8192}, {"cache_size": 4096}, {"max_seq_len": 4096, "cache_size": 4096}),
        ({"max_seq_len": 8192}, {"max_seq_len": -1}, {}),
        ({"gpu_split": (20,)}, {"gpu_split_auto": True}, {}),
        ({"gpu_split": (20,)}, {"devices": ["cpu", "cpu"]}, {"devices": ("cpu", "cpu")}),
        ({}, {"gpu_split_auto": True, "gpu_split": [20, 2.5]}, {"gpu_split": (20, 2.5)}),
        ({}, {"cache_mode": "q8", "reasoning": False}, {"cache_mode": CacheMode(8, 8), "reasoning": False}),
    ],
)
def test_a_request_is_not_undone_by_weaker_keys(tmp_path, base, body, expected):
    assert settings_for(Settings(**base), tmp_path, body, configured=True) == Settings(**expected)


def test_only_per_model_keys_can_be_set_and_the_others_get_one_warning(tmp_path, caplog):
    (tmp_path / "tabby_config.yml").write_text("network: {disable_auth: true, port: 5000}\nmodel: {model_dir: there}")
    body = {"model_dir": "models", "draft": {"draft_model_dir": "/", "draft_rope_alpha": None}}
    body |= {"name": "m", "vision": False, "rope_scale": 1.0, "fasttensors": True, "cache_mod": "Q4"}
    assert settings_for(Settings(), tmp_path, body, configured=False) == Settings()
    named = ["Did you mean 'cache_mode'", "fasttensors", "draft_model_dir", "disable_auth", "model_dir"]
    assert all(name in message for name, message in zip(named, caplog.messages, strict=True))


@pytest.mark.parametrize(
    "body",
    [{"model_dir": "/"}, {"revision": "6.0bpw"}, {"override_preset": "hot"}, {"lora_dir": "/", "loras": ["x"]},
     {"draft_model_dir": "/", "draft_model_name": "x"}, {"num_experts_per_token": 4}],
)  # fmt: skip
def test_a_field_that_would_change_replies_and_cannot_apply_is_refused(tmp_path, body):
    with pytest.raises(KodkodError, match=f"^{next(iter(body))} .*Remove it"):
        settings_for(Settings(), tmp_path, body, configured=False)


def test_a_request_and_a_folder_set_rope_scaling_and_adapters(tmp_path):
    (tmp_path / "tabby_config.yml").write_text("model: {rope_yarn: 4}\nlora: {loras: [{name: one, scaling: 0.5}]}")
    body = {"rope_scale": 2, "rope_alpha": "auto", "draft_model": {"draft_rope_alpha": 3, "rope_scale": 5}}
    assert settings_for(Settings(), tmp_path, body, configured=False) == Settings(
        rope_scale=2, rope_alpha="auto", rope_yarn=4, draft_rope_alpha=3, draft_rope_scale=5, loras=(("one", 0.5),)
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_seq_len", True), ("cache_size", 1.5), ("chunk_size", float("nan")), ("cache_mode", {"k": 4}),
     ("gpu_split", [[1]]), ("template_vars_force", [1]), ("prompt_template", "../x"), ("loras", ["../x"])],
)  # fmt: skip
def test_a_bad_value_names_its_key(tmp_path, name, value):
    with pytest.raises(KodkodError, match=f"^{name}: "):
        settings_for(Settings(), tmp_path, {name: value}, configured=False)


def test_a_bad_value_in_the_folder_names_its_line(tmp_path):
    (tmp_path / "tabby_config.yml").write_text("model:\n  prompt_template: /outside")
    with pytest.raises(KodkodError, match=r"tabby_config\.yml, line 2: model\.prompt_template: .*absolute"):
        settings_for(Settings(), tmp_path, configured=True)


@pytest.mark.parametrize(
    ("body", "meant"),
    [({"draft_model": "small"}, "draft_model_name"), ({"lora": ["one"]}, "loras"), ({"rope_alfa": 2}, "rope_alpha")],
)
def test_a_slip_in_a_request_that_would_change_replies_is_refused(tmp_path, body, meant):
    with pytest.raises(KodkodError, match=f"Did you mean '{meant}'"):
        settings_for(Settings(), tmp_path, body, configured=False)


def test_a_request_may_hold_a_section_of_the_config(tmp_path):
    body = {"lora": {"loras": ["one"]}, "model": {"chunk_size": 5}, "draft_model": False}
    assert settings_for(Settings(), tmp_path, body, configured=False) == Settings(loras=(("one", 1),), chunk_size=5)
