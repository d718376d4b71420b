"""YAML nodes as plain data."""

import json

import pytest
import yaml

from kodkod.errors import KodkodError
from kodkod.settings import yamlfile


def plain(text):
    return yamlfile.plain(yamlfile.compose(text, "a.yml"))


def test_json_keeps_its_meaning():
    text = json.dumps({"stop": ["\n", " a ", "", "true", "7"], "n": [0, -1, 1e-7, 0.5, None, True], "x": {"1": {}}})
    assert json.dumps(plain(text)) == text


def test_only_the_types_of_json_are_guessed():
    data = plain("{1: no, b: 6_5, c: 2024-01-01, d: FALSE, e: None, f: none, g: .inf, h: 1e999}")
    assert list(data.values()) == ["no", "6_5", "2024-01-01", False, None, "none", ".inf", "1e999"] and "1" in data


def test_aliases_and_merges_follow_pyyaml():
    text = "a: &a {x: 1, y: 1}\nb: &b {<<: *a, y: 2, z: 2}\nc: {<<: [*b, {z: 3, w: 3}], x: 4}\nd: *b"
    assert plain(text) == yaml.safe_load(text)


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "too large"),
        ("&a [*a]", "too deep"),
        ("[" * 600, "too deeply"),
        ("a: !!python/object/apply:os.mkdir [marker]", "tags are not read"),
    ],
    ids=["bomb", "cycle", "depth", "tag"],
)
def test_p44_hostile_files_are_refused(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KodkodError, match=rf"a\.yml.*{message}"):
        plain(text)
    assert not list(tmp_path.iterdir())
