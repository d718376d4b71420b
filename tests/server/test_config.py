"""Settings from files, variables and flags."""

import re
from pathlib import Path

import pytest
import yaml

from kodkod.engine.types import CacheMode, LoadOptions
from kodkod.errors import KodkodError
from kodkod.server.config import load_settings
from kodkod.server.settings import KEYS, Settings
from kodkod.server.source import Repository, locate

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(content, flags=None, variables=None, file=None):
    Path("config.yml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(flags or {}, variables or {}, file)


def test_the_sample_explains_every_key_and_shows_its_default(caplog):
    sample = (ROOT / "config.sample.yml").read_text()
    listed = {name: section for section, body in yaml.safe_load(sample).items() for name in body}
    assert listed == {name: key.section for name, key in KEYS.items()}
    assert re.findall(r"#.*\n  (\w+):", sample) == list(listed)
    assert load(sample) == Settings() and not caplog.messages


def test_the_manual_lists_every_key():
    manual = (ROOT / "docs/configuration.md").read_text()
    assert [name for name in KEYS if f"| `{name}` |" not in manual] == []


def test_stronger_sources_win():
    Path("extra.yml").write_text("model:\n  chunk_size: 3\n  cache_size: 3\n")
    settings = load(
        "model:\n  max_seq_len: 1\n  max_batch_size: 1\n  chunk_size: 1\n  cache_size: 1\n",
        {"cache_size": "4"},
        {f"TABBY_MODEL_{name}": "2" for name in ("MAX_BATCH_SIZE", "CHUNK_SIZE", "CACHE_SIZE")},
        Path("extra.yml"),
    )
    assert settings.load_options(Path("m")) == LoadOptions(Path("m"), 1, 4, chunk_size=3, max_batch_size=2)


def test_a_revision_belongs_to_its_model():
    content = "model:\n  model_name: org/one\n  revision: 6_5\n"
    assert load(content).revision == load(content, {"model_name": "org/one"}).revision == "6_5"
    assert load(content, {"model_name": "org/two"}).revision is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model:\n  gpu_split:\n    - 20\n   - 24\n", "line 4: .*indented"),
        ('model:\n  model_dir: "D:\\models\\new"\n', "line 2: .*single quotes"),
        ('model:\n  model_dir: "D:\\new\\temp"\n', "line 2: .*single quotes"),
        ("model:\n\tchunk_size: 5\n", "line 2: .*tabs"),
        ("model:\n  model_name: 'one\n\n\n", "line 2: .*Close the quote"),
        ("network:\n  port:5001\n", "line 2: .*space after the colon"),
        ("network:\n  port: {a: 1}\n", "line 2: expected a plain value"),
        ("- model\n", "line 1: expected lines"),
    ],
)
def test_p33_broken_yaml_names_the_line_and_a_fix(content, message):
    with pytest.raises(KodkodError, match=rf"config\.yml, {message}"):
        load(content)


def test_unreadable_files():
    with pytest.raises(KodkodError, match="not UTF-8"):
        load("# modèle".encode("latin-1"))
    with pytest.raises(KodkodError, match=r"absent\.yml cannot be read"):
        load("", file=Path("absent.yml"))


@pytest.mark.parametrize("content", ["", "---\n", "model:\n  model_name:\n  chunk_size: ''\n", "draft_model:\n  # a\n"])
def test_p34_blank_means_default(content, caplog):
    assert load(content, {"port": ""}, {"TABBY_NETWORK_HOST": ""}) == Settings() and not caplog.messages


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_p34_files_from_windows_and_web_pages(encoding):
    assert load("network:\r\n\xa0 port:\xa05001\r\n".encode(encoding)).port == 5001


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("cache_mode", "q4", CacheMode(4, 4)),
        ("cache_mode", "6,4", CacheMode(6, 4)),
        ("gpu_split", "20,23.5", (20, 23.5)),
        ("gpu_split", "[20, 23.5]", (20, 23.5)),
        ("gpu_split", "[]", ()),
        ("devices", "[CUDA:0, cpu]", ("cuda:0", "cpu")),
        ("max_seq_len", "-1", None),
        ("gpu_split_auto", "False", False),
        ("kernels", "Tuned", "tuned"),
        ("model_dir", r"D:\models\new", Path(r"D:\models\new")),
        ("revision", "4.50", "4.50"),
    ],
)
def test_p35_loose_types_from_every_source(name, text, value):
    variable = {f"TABBY_MODEL_{name.upper()}": text}
    sources = [load(f"model:\n  {name}: {text}"), load(f"model:\n  {name}: '{text}'")]
    sources += [load("", {name: text}), load("", variables=variable)]
    assert [getattr(settings, name) for settings in sources] == [value] * 4


def test_p35_a_bad_value_names_its_key_and_the_choices():
    with pytest.raises(KodkodError, match=r"line 2: model\.cache_mode: 'Q5'.*FP16, Q8, Q6, Q4"):
        load("model:\n  cache_mode: Q5\n")
    with pytest.raises(KodkodError, match=r"--kernels: 'fast'.*auto, tuned, portable, reference"):
        load("", {"kernels": "fast"})
    with pytest.raises(KodkodError, match=r"TABBY_NETWORK_PORT: '70000'.*65535"):
        load("", variables={"TABBY_NETWORK_PORT": "70000"})


def test_p33_a_key_that_lost_its_indentation_still_applies(caplog):
    assert load("model:\nmodel_name: mine\nport: 5012\n") == Settings(model_name="mine", port=5012)
    assert "line 3: port is used, but belongs indented under 'network:'" in caplog.text


def test_each_other_key_gets_one_warning(caplog):
    content = "prot: 1\nmodel:\n  max_seq_lem: 5\n  vision: true\ndraft_model:\n  draft_cache_mode: Q4\n"
    assert load(content, variables={"TABBY_NETWORK_PROT": "1", "PATH": "/"}) == Settings()
    assert caplog.messages == [
        "config.yml, line 1: prot has no effect in kodkod. Did you mean 'port', indented under 'network:'?",
        "config.yml, line 3: model.max_seq_lem has no effect in kodkod. "
        "Did you mean 'max_seq_len', indented under 'model:'?",
        "config.yml, line 4: model.vision has no effect in kodkod.",
        "config.yml, line 6: draft_model.draft_cache_mode has no effect in kodkod.",
        "TABBY_NETWORK_PROT has no effect in kodkod. Did you mean TABBY_NETWORK_PORT?",
    ]


@pytest.mark.parametrize(
    ("name", "revision", "expected"),
    [
        ("llama", None, Path("models/llama")),
        ("./llama", None, Path("llama")),
        ("models/llama/", None, Path("models/llama")),
        ("org/name", None, Repository("org/name")),
        ("org/name", "6_5", Repository("org/name", "6_5")),
        ("org/name@4.0bpw", None, Repository("org/name", "4.0bpw")),
        ("https://huggingface.co/org/name/tree/4.0bpw", None, Repository("org/name", "4.0bpw")),
    ],
)
def test_what_a_model_name_refers_to(name, revision, expected):
    Path("models/llama").mkdir(parents=True)
    Path("llama").mkdir()
    assert locate(name, revision, Path("models")) == expected


@pytest.mark.parametrize("name", ["lama", "models/lama"])
def test_a_misspelt_folder_is_not_taken_for_a_repository(name):
    Path("models/llama").mkdir(parents=True)
    with pytest.raises(KodkodError, match=r"not found.*Did you mean 'llama'"):
        locate(name, None, Path("models"))
