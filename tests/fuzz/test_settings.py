"""Any file, variable or flag gives settings or a refusal that says where; the sources agree; the strongest wins."""

import json
import logging
import os
from pathlib import Path

import pytest

from kodkod.errors import KodkodError
from kodkod.settings import yamlfile
from kodkod.settings.flags import NAMES, attach_values
from kodkod.settings.load import load_settings
from kodkod.settings.per_model import settings_for
from kodkod.settings.schema import KEYS, Settings, flag_for
from tests.fuzz.trials import DEEP, ODD, counts, run, spliced

TEXTS = ["0", "1", "-1", "7", "4096", "0.5", "1e3", "1e999", "1_0", "9" * 5000, "٣", "²", "true", "Off", "auto", "none"]
TEXTS += [
    "Q4",
    "8,4",
    "Q²",
    "8,²",
    "[1, 2]",
    "a b",
    "a:2",
    "cuda:0",
    "cuda:٣",
    "ngram",
    "json",
    "debug",
    "reference",
    "always",
]
TEXTS += [
    "http://a.test:80",
    "a.test:1",
    "~",
    "~nobody-at-all/x",
    "{a: 1}",
    "[{name: a}]",
    "{",
    "é🦊",
    "../x",
    "a" * 300,
]
YAML = [
    *"\n\t:-#&*!|>'\"[]{},?%\\\0\x85",
    "\n  ",
    ": ",
    "&a ",
    "*a",
    "<<: ",
    "---\n",
    "!!binary ",
    "!x ",
    "!!map ",
    "!!null ",
]
YAML += [
    '"\\UFFFFFFFF"',
    '"\\U00110000"',
    '"\\ud800"',
    '"\\0"',
    "%YAML 1." + "9" * 5000 + "\n",
    "[" * 40,
    "!%ff ",
    *TEXTS,
]


@pytest.fixture(autouse=True)
def no_warnings(caplog):
    caplog.set_level(logging.ERROR)


def variable(name):
    return f"TABBY_{KEYS[name].section}_{name}".upper()


def as_yaml(texts):
    return "".join(f"{KEYS[name].section}:\n  {name}: '{text}'\n" for name, text in texts.items())


def check_usable(settings):
    """Every text must be fit for a reply, and every path for the system."""
    for value in vars(settings).values():
        json.dumps(value, ensure_ascii=False, default=os.fspath if isinstance(value, Path) else str).encode()
        if isinstance(value, Path):
            assert "\0" not in str(value)
    settings.load_options(Path("model"))


@counts(200, 2000)
def test_any_file(count):
    def trial(chance):
        lines = [(name, chance.choice(YAML)) for name in chance.sample(list(KEYS), 2)]
        text = "".join(f"{KEYS[name].section}:\n  {name}: {text}\n" for name, text in lines[: chance.randrange(3)])
        text += "model: &a\n  template_vars_force: {a: [1, b]}\nlora:\n  loras:\n  - name: a\n    scaling: 1\n"
        text = spliced(chance, text, YAML) if chance.random() < 0.9 else text
        data = text.encode(chance.choice(["utf-8"] * 5 + ["utf-16", "utf-16-be"]))
        Path("config.yml").write_bytes(spliced(chance, data, [b"\xff", b"\0"]) if chance.random() < 0.1 else data)
        check_usable(load_settings({}, {}))
        return "read"

    outcomes = run(trial, count, ["config.yml"])
    assert outcomes["read"] > count / 20 < outcomes["refused"]


@counts(300, 3000)
def test_any_variable_flag_or_load_request(count):
    def trial(chance):
        name, text = chance.choice(list(KEYS)), spliced(chance, chance.choice(TEXTS), YAML)
        text = chance.choice([text, chance.choice(TEXTS), chance.choice(YAML)]).replace(
            "\0", ""
        )  # which no system passes on
        attach_values([chance.choice(list(NAMES)), text, chance.choice(TEXTS)])
        if (kind := chance.random()) < 0.3:
            settings = load_settings({name: text}, {})
        elif kind < 0.6:
            settings = load_settings({}, {chance.choice([variable(name), spliced(chance, variable(name))]): text})
        else:
            value = chance.choice([text, chance.choice([odd for odd in ODD if odd not in (DEEP, "\ud800")])])
            settings = settings_for(Settings(), Path("model"), {name: value}, configured=False)
        check_usable(settings)
        return "read"

    outcomes = run(trial, count, ["TABBY_", *KEYS, *map(flag_for, KEYS), "draft model"])
    assert outcomes["read"] > count / 10 < outcomes["refused"]


def read_alone(name, flags=None, variables=None, file=None):
    try:
        return getattr(load_settings(flags or {}, variables or {}, file), name)
    except KodkodError:
        return KodkodError


@counts(150, 2000)
def test_the_three_sources_agree(count):
    def trial(chance):
        name, text = chance.choice(list(KEYS)), chance.choice(TEXTS)
        (file := Path("other.yml")).write_text(as_yaml({name: text}), encoding="utf-8")
        flag = read_alone(name, flags={name: text})
        assert read_alone(name, variables={variable(name): text}) == flag
        assert read_alone(name, file=file) == flag
        return flag is KodkodError

    outcomes = run(trial, count)
    assert outcomes[True] > count / 10 < outcomes[False]


@counts(30, 300)
def test_the_strongest_source_of_each_key_wins(count):
    valid = {name: [text for text in TEXTS if text != "none" and key.accepts(text)] for name, key in KEYS.items()}
    names = [name for name in KEYS if valid[name] and name != "revision" and KEYS[name].shape != "adapters"]

    def trial(chance):
        keys = chance.sample(names, 6)
        sources = [{name: chance.choice(valid[name]) for name in chance.sample(keys, 3)} for _ in range(4)]
        default, variables, named, flags = sources
        Path("config.yml").write_text(as_yaml(default), encoding="utf-8")
        (file := Path("other.yml")).write_text(as_yaml(named), encoding="utf-8")
        settings = load_settings(flags, {variable(name): text for name, text in variables.items()}, file)
        strongest = default | variables | named | flags
        assert settings == Settings(**{name: KEYS[name].parse(text) for name, text in strongest.items()})

    run(trial, count)


@pytest.mark.parametrize("text", ['a: "\\UFFFFFFFF"', 'a: "\\U00110000"', 'a: ["\\ud800"]', '"\\ud800": 1'])
def test_an_escape_that_is_no_character_is_refused(text):
    with pytest.raises(KodkodError, match=r"a\.yml, line 1"):
        yamlfile.plain(yamlfile.compose(text, "a.yml"))


def test_json_may_escape_a_character_as_two_halves():
    assert yamlfile.plain(yamlfile.compose(json.dumps({"🦊": "🦊"}), "a.yml")) == {"🦊": "🦊"}
