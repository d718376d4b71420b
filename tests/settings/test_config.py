"""Settings from files, variables and flags."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from kodkod.errors import KodkodError
from kodkod.hub.locate import locate
from kodkod.hub.repository import Repository
from kodkod.protocol.types import Adapter, CacheMode, Drafting, LoadOptions
from kodkod.settings.ignored import IGNORED
from kodkod.settings.load import load_settings
from kodkod.settings.schema import KEYS, Settings
from kodkod.system.files import inside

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
    manual = (ROOT / "docs/reference/configuration.md").read_text()
    assert [name for name in KEYS if f"| `{name}` |" not in manual] == []
    assert [name for name, key in IGNORED.items() if key.section and f"`{name}`" not in manual] == []


def test_stronger_sources_win():
    Path("extra.yml").write_text("model:\n  chunk_size: 3\n  cache_size: 3\n")
    settings = load(
        "model:\n  max_seq_len: 1\n  max_batch_size: 1\n  chunk_size: 1\n  cache_size: 1\n",
        {"cache_size": "4"},
        {f"TABBY_MODEL_{name}": "2" for name in ("MAX_BATCH_SIZE", "CHUNK_SIZE", "CACHE_SIZE")},
        Path("extra.yml"),
    )
    options = LoadOptions(Path("m"), 1, 4, chunk_size=3, max_batch_size=2, draft=Drafting(head="auto"))
    assert settings.load_options(Path("m")) == replace(options, sysmem_kv_cache=None, unset={"cache_mode"})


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
        ("network:\n  port: {a: 1}\n", "line 2: network.port: expected a plain value"),
        ("- model\n", "line 1: expected lines"),
    ],
)
def test_p33_broken_yaml_names_the_line_and_a_fix(content, message):
    with pytest.raises(KodkodError, match=rf"config\.yml, {message}"):
        load(content)


def test_unreadable_files():
    with pytest.raises(KodkodError, match="not UTF-8"):
        load(b"\x89PNG\x01\x02")
    with pytest.raises(KodkodError, match=r"absent\.yml cannot be read"):
        load("", file=Path("absent.yml"))


@pytest.mark.parametrize(
    "content",
    [
        "",
        "---\n",
        "model:\n  model_name:\n  chunk_size: ''\n",
        "draft_model:\n  # a\n",
        "model:\n  model_name: None\n  cache_size: none\n  prompt_template: 'NULL'\nlora: None\nmemory: {}\n",
        "lora:\n  loras:\n  - name:\n    scaling: 1.0\n",
    ],
)
def test_p34_blank_means_default(content, caplog):
    assert load(content, {"port": ""}, {"TABBY_NETWORK_HOST": ""}) == Settings() and not caplog.messages


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_p34_files_from_windows_and_web_pages(encoding):
    content = "network:\r\n\xa0 port:\xa05001\r\n# it\u2019s\u2026\r\nmodel:\r\n  model_name: modèle\r\n".encode(
        encoding
    )
    assert load(content) == Settings(port=5001, model_name="modèle")
    assert Path("config.yml").read_bytes() == content and os.listdir() == ["config.yml"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# été\n".encode("cp1252"), "not UTF-8 text: byte 2 is invalid. Save it again"),
        ("model:\n".encode("utf-16-le"), "not UTF-8 text: .*UTF-16 without a byte order mark.* Save it again"),
        ("model:\n".encode("utf-16-be"), "not UTF-8 text: .*UTF-16 without a byte order mark.* Save it again"),
        (b"model:\n  model_name: \x1b[1ma\n", r"control character U\+001B.* Remove it"),
    ],
)
def test_a_file_that_is_not_text_names_the_cause_and_the_fix(content, message):
    with pytest.raises(KodkodError, match=rf"config\.yml .*{message}"):
        load(content)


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
        ("cache_mode", "[8, 4]", CacheMode(8, 4)),
        ("cache_mode", "FP8", CacheMode(8, 8)),
        ("gpu_split", "auto", ()),
        ("max_seq_len", "8192.0", 8192),
        ("cache_size", "-1", None),
        ("cache_size", "16_384", 16384),
        ("port", "5001.0", 5001),
        ("reasoning", "FALSE", False),
        ("reasoning", "auto", None),
        ("reasoning_budget_tokens", "0", 0),
        ("reasoning_budget_tokens", "-5", None),
        ("start_in_reasoning", "Always", "always"),
        ("tool_format", "Qwen3_Coder", "qwen3_coder"),
        ("embeddings_device", "CUDA", "cuda"),
        ("log_level", "trace", "DEBUG"),
        ("dummy_model_names", '["GPT 4", o1]', ("GPT 4", "o1")),
        ("use_as_default", "[Max_Seq_Len , cache-mode]", ("max_seq_len", "cache_mode")),
        ("allowed_origins", "HTTP://Localhost:8000/, https://a.test:443", ("http://localhost:8000", "https://a.test")),
        ("loras", "[{name: 1.50, scaling: 0.5}, {name: my lora}]", (("1.50", 0.5), ("my lora", 1.0))),
        ("loras", "one, two:0.25", (("one", 1.0), ("two", 0.25))),
        ("template_vars_force", '{"a": false, b: none, c: [1, 0.5]}', {"a": False, "b": "none", "c": [1, 0.5]}),
    ],
)
def test_p35_loose_types_from_every_source(name, text, value):
    variable = {f"TABBY_{KEYS[name].section}_{name}".upper(): text}
    sources = [load(f"{KEYS[name].section}:\n  {name}: {written}") for written in (text, f"'{text}'")]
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


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_seq_len: 8192.5", "whole number"),
        ("chunk_size: 1e400", "whole number"),
        ("rope_scale: 0", "above 0"),
        ("rope_alpha: much", "above 0"),
        ("rope_yarn: 0.5", "1 or more"),
        ("cpu_moe_offload_layers: all", "whole number"),
        ("start_in_reasoning: yes", "auto, always, never"),
        ("template_vars_force: true", "names with values"),
        ("allowed_origins: localhost", "not a web origin"),
        ("loras: [{name: a, scale: 2}]", "no 'scale'"),
        ("loras: [{name: a, scaling: much}]", "not a number"),
    ],
)
def test_other_bad_values(line, message):
    with pytest.raises(KodkodError, match=f"line 2: model.{line.split(':')[0]}: .*{message}"):
        load(f"model:\n  {line}")


def test_text_for_the_model_keeps_its_whitespace():
    content = 'model:\n  reasoning_budget_message: "\\n\\nEnough. "\n  reasoning_end_token: "[/THINK]\\n"'
    assert load(content) == Settings(reasoning_budget_message="\n\nEnough. ", reasoning_end_token="[/THINK]\n")


def test_keys_that_have_moved_apply_quietly(caplog):
    content = """
        logging: {prompt: true, generation_params: true}
        embeddings: {embeddings_model_name: small}
        model:
          draft: {draft_model_dir: models}
          lora:
            lora_dir: mine
            loras:
            - name: one
              scaling: 0.9
    """
    settings = load(content, variables={"TABBY_LOGGING_REQUESTS": "1", "TABBY_LOG_LEVEL": "warning"})
    assert settings.log_prompt and settings.log_generation_params and settings.log_requests
    assert (settings.embedding_model_name, settings.log_level, caplog.messages) == ("small", "WARNING", [])
    assert settings.load_options(Path("m")).adapters == (Adapter(Path("mine/one"), 0.9),)


def test_a_section_may_use_aliases_even_of_itself():
    assert load("model: &all\n  model: *all\n  <<: {chunk_size: 5}") == Settings(chunk_size=5)


def test_a_key_in_the_wrong_section_applies_unless_the_right_one_has_it(caplog):
    stray, proper = "developer:\n  cache_mode: Q4\n", "model:\n  cache_mode: Q8\n"
    assert str(load(stray).cache_mode) == "Q4"
    assert str(load("", variables={"TABBY_DEVELOPER_CACHE_MODE": "Q4"}).cache_mode) == "Q4"
    assert str(load(stray + proper).cache_mode) == str(load(proper + stray).cache_mode) == "Q8"
    assert caplog.messages[:3] == [
        "config.yml, line 2: developer.cache_mode is used, but belongs indented under 'model:'.",
        "TABBY_DEVELOPER_CACHE_MODE is used, but should be named TABBY_MODEL_CACHE_MODE.",
        "config.yml, line 2: developer.cache_mode is ignored in favour of config.yml, line 4: model.cache_mode.",
    ]


@pytest.mark.parametrize(
    ("content", "suggestion"),
    [
        ("prot: 1", "'port', indented under 'network:'"),
        ("model:\n  max_seq_lem: 5", "'max_seq_len'"),
        ("model:\n  vison: true", "'vision'"),
        ("netwrok:\n  port: 1\n  disable_auth: true", "the section 'network:'"),
        ("embeddings:\n  model_name: small", "'embedding_model_name'"),
        ("draft_model:\n  cache_mode: Q4", "'draft_cache_mode'"),
    ],
)
def test_a_slip_gets_one_suggestion_and_changes_nothing(content, suggestion, caplog):
    assert load(content) == Settings()
    assert len(caplog.messages) == 1 and caplog.messages[0].endswith(f"in kodkod. Did you mean {suggestion}?")


@pytest.mark.parametrize(
    ("content", "variables", "meant"),
    [
        ("model:\n  prompt_templte: chatml", {}, "prompt_template"),
        ("model:\n  rope_scaling: 2", {}, "rope_scale"),
        ("model:\n  lora: mine", {}, "loras"),
        ("model:\n  draft_model: small", {}, "draft_model_name"),
        ("lora:\n  name: mine", {}, "loras"),
        ("sampling:\n  temperature: 0.5", {}, "override_preset"),
        ("samplng:\n  override_preset: hot", {}, "sampling:"),
        ("model:\n  use_as_default: [prompt_templat]", {}, "prompt_template"),
        ("", {"TABBY_MODEL_NAME": "mine"}, "TABBY_MODEL_MODEL_NAME"),
        ("", {"TABBY_LORA": "mine"}, "TABBY_LORA_LORAS"),
    ],
)
def test_a_slip_that_would_change_replies_is_refused(content, variables, meant):
    with pytest.raises(KodkodError, match=f"Did you mean .*{meant}"):
        load(content, variables=variables)
    assert load("model:\n  prompt_templte:\n  lora: false\n  rope_scaling: None\n  draft_model: []") == Settings()


def test_slips_in_variables_and_in_use_as_default(caplog):
    load("model:\n  use_as_default: [cache_mod, vision]", variables={"TABBY_NETWORK_PROT": "1", "TABBY_X": "secret"})
    assert caplog.messages == [
        "TABBY_NETWORK_PROT has no effect in kodkod. Did you mean TABBY_NETWORK_PORT?",
        "TABBY_X has no effect in kodkod.",
        "use_as_default names 'cache_mod', which is not a key that models can inherit. Did you mean 'cache_mode'?",
    ]


# Each key with no effect: a value that asks for nothing, and one that asks for something.
NO_EFFECT = {
    "network": "api_servers=[OAI,Kobold]/[oai,other] reasoning_parser=false/true",
    "model": "backend=/exllamav2 vision=False/true tensor_parallel_backend=Native/mpi "
    "output_chunking=true/false low_mem=no/yes no_flash_attention=false/true fasttensors=false/true "
    "disable_output_chunking=false/true",
    "memory": "cuda_malloc_async=false/True",
    "developer": "unsafe_launch=false/true realtime_process_priority=false/true seqlog=false/true "
    "seqlog_server_url=/elsewhere seqlog_api_key=/secret uvloop=false/true cuda_malloc_backend=false/true",
}
ROWS = [(section, *re.split("[=/]", row)) for section, rows in NO_EFFECT.items() for row in rows.split()]


def file_of(column):
    return "".join(f"{row[0]}:\n  {row[1]}: {row[column]}\n" for row in ROWS)


def test_keys_with_no_effect_are_quiet_when_they_ask_for_nothing(caplog):
    assert load(file_of(2) + "network:\n  disable_fetch_requests: true") == Settings() and not caplog.messages
    load("model:\n  vision: true", {"vision": "false"})
    assert not caplog.messages


@pytest.mark.parametrize("name", ["harmony", "muse_glimmer"])
def test_a_key_for_a_format_that_is_detected_does_not_stop_the_load(name, caplog):
    assert load(f"model:\n  {name}: false") == Settings() and not caplog.messages
    assert load(f"model:\n  {name}: true") == Settings() and f"tool_format: {name}" in caplog.text


@pytest.mark.parametrize(
    ("name", "neutral", "value"),
    [("reasoning_suppress_header", "", "x"),
     ("override_base_seq_len", "", "4096"), ("num_experts_per_token", "None", "4")],
)  # fmt: skip
def test_a_key_that_would_change_replies_and_cannot_apply_is_refused(name, neutral, value, caplog):
    assert load(f"model:\n  {name}: {neutral}") == Settings() and not caplog.messages
    for sources in ((f"model:\n  {name}: {value}",), ("", {name: value}), ("", {}, {f"TABBY_MODEL_{name}": value})):
        with pytest.raises(KodkodError, match=r"would change replies.*Remove it"):
            load(*sources)


def test_rope_scaling_reaches_the_engine():
    content = "model: {rope_scale: 2, rope_alpha: Auto}\ndraft_model: {draft_model_name: d, draft_rope_scale: 3}"
    settings = load(content, {"rope_yarn": "4", "draft_rope_yarn": "5"}, {"TABBY_DRAFT_MODEL_DRAFT_ROPE_ALPHA": "2.5"})
    options = settings.load_options(Path("m"))
    factors = [(each.rope_scale, each.rope_alpha, each.rope_yarn) for each in (options, options.draft)]
    assert factors == [(2, "auto", 4), (3, 2.5, 5)]


@pytest.mark.parametrize("sources", ["file", "variables", "flags", "file variables flags"])
def test_each_key_with_no_effect_gets_one_warning_with_a_reason(sources, caplog):
    variables = {f"TABBY_{section}_{name}".upper(): value for section, name, _, value in ROWS}
    flags = {name: value for _, name, _, value in ROWS}
    content = file_of(3) if "file" in sources else ""
    assert load(content, "flags" in sources and flags, "variables" in sources and variables) == Settings()
    assert len(caplog.messages) == len(ROWS) and "secret" not in caplog.text
    for (_, name, *_), message in zip(ROWS, caplog.messages, strict=True):
        assert re.search(rf"{name} has no effect in kodkod: \w", message.lower().replace("-", "_"))


@pytest.mark.parametrize(
    "name",
    [
        "..",
        "../x",
        "a/../../x",
        "..\\x",
        "a/.. /x",
        "/x",
        "\\x",
        "C:\\x",
        "c:x",
        "a\0b",
        "\ud800",
        "",
        " ",
        "./",
        "é" * 128,
    ],
    ids=ascii,
)
def test_p43_a_clients_name_cannot_leave_its_folder(name):
    with pytest.raises(KodkodError, match=r"The preset name .* within the folder 'presets'"):
        inside(Path("presets"), name, "preset")


def test_p39_a_clients_name_may_have_folders_and_follow_the_owners_links(tmp_path):
    Path("models").mkdir()
    Path("models/link").symlink_to(tmp_path)
    for name in ("link/v1..2", "link\\v1..2", "./link//v1..2/"):
        assert inside(Path("models"), name, "model") == Path("models/link/v1..2")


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
        ("org/name/6.0bpw/", None, Repository("org/name", None, "6.0bpw")),
        ("org/name/exl3/6.0bpw@refs/pr/1", None, Repository("org/name", "refs/pr/1", "exl3/6.0bpw")),
        ("https://huggingface.co/org/name/tree/main/6.0bpw", None, Repository("org/name", "main", "6.0bpw")),
        ("https://huggingface.co/org/name/tree/exl2%2F6.0", None, Repository("org/name", "exl2/6.0")),
        ("https://huggingface.co/org/name/tree/refs/pr/1", None, Repository("org/name", "refs/pr/1")),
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


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("org/name", "6.0bpw", "cannot apply.*ORG/NAME@6.0bpw"),
        ("models/org/typo/6.0bpw", None, "not found"),
        ("org/name/a%2F..%2F..", None, "leads out"),
    ],
)
def test_a_name_that_would_give_another_model_is_refused(name, revision, message):
    Path("models/org/name").mkdir(parents=True)
    with pytest.raises(KodkodError, match=message):
        locate(name, revision, Path("models"))
