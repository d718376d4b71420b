"""api_tokens.yml: what counts as a key, who may open the file, and where the keys are shown."""

import os
import re
import subprocess
import sys

import pytest

from tests.server.running import environment  # isort: split

from kodkod.errors import KodkodError
from kodkod.server.http.keys import KeyFile, Keys
from kodkod.server.services import Services
from kodkod.server.welcome import welcome
from kodkod.settings.schema import Settings

KEYS = "api_key: first\nadmin_key: boss\n"
PLACEHOLDERS = (
    "false|False|'false'|true|none|NONE|no|off|0|nil|disabled|${ADMIN_KEY}|'${KEY:-x}'|sk-${ID}|$ADMIN_KEY|'%KEY%'"
    "|$(cat k)|'{{ key }}'|<your key>|YOUR_ADMIN_KEY|your-key-here|changeme|ADMIN_KEY|xxxx|...|!env SOME_NAME"
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "api_tokens.yml"


def mode(path):
    return path.stat().st_mode & 0o777


def test_a_new_file_is_private_and_is_kept(path):
    keys = KeyFile(path).keys()
    assert mode(path) == 0o600 and os.listdir(path.parent) == [path.name]
    assert len(set(re.findall(r"_key: '([0-9a-f]{32})'", path.read_text()))) == 2
    assert KeyFile(path).keys() == keys


def test_a_disk_that_takes_only_part_of_a_new_file_is_left_without_one(path):
    source = (
        "import resource as r; from kodkod.server.http.keys import KEY_FILE, KeyFile\n"
        "r.setrlimit(r.RLIMIT_FSIZE, (20, 20)); KeyFile(KEY_FILE)"
    )
    ended = subprocess.run([sys.executable, "-c", source], cwd=path.parent, env=environment(), capture_output=True)
    assert b"cannot be created" in ended.stderr and not os.listdir(path.parent)


@pytest.mark.parametrize(("before", "after"), [(0o640, 0o640), (0o644, 0o640), (0o666, 0o660), (0o604, 0o600)])
def test_only_others_lose_their_access_at_start_and_after_an_edit(path, before, after):
    path.write_text(KEYS)
    path.chmod(before)
    file = KeyFile(path)
    assert mode(path) == after and path.read_text() == KEYS
    path.write_text("api_key: newer\n")
    path.chmod(before)
    assert file.keys().api == ("newer",) and mode(path) == after


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_nothing_is_changed_through_a_link(path, caplog, link):
    (shared := path.with_name("shared.yml")).write_text(KEYS)
    shared.chmod(0o644)
    link(shared, path)
    assert KeyFile(path).keys().admin == ("boss",) and mode(shared) == 0o644 and "chmod o=" in caplog.text


@pytest.mark.parametrize(("given", "warned"), [(0o440, False), (0o444, True)])
def test_anothers_file_is_left_alone(path, monkeypatch, caplog, given, warned):
    path.write_text(KEYS)
    path.chmod(given)
    monkeypatch.setattr("os.geteuid", lambda: path.stat().st_uid + 1)
    assert KeyFile(path).keys().admin == ("boss",) and mode(path) == given
    assert ("chmod o=" in caplog.text) == warned


@pytest.mark.parametrize("placeholder", PLACEHOLDERS.split("|"))
def test_a_placeholder_is_never_a_key(path, caplog, placeholder):
    path.write_text(f"api_key:\n- first\n- {placeholder}\nadmin_key: {placeholder}\n")
    assert KeyFile(path).keys() == Keys(("first",), ()) and "line 4: this is a placeholder" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "api_key: a\napi_key: b\n",
        "API_KEY: a\napi-key: b\n",
        "api_keys: [a, b]\n",
        "apiKey: [a, b, a]\nnote: for the lab\n",
        "\ufeffapi_key: a\r\nApi Key: b\r\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_every_key_counts(path, content, encoding):
    path.write_text(content.removeprefix("\ufeff") if encoding == "utf-16" else content, encoding=encoding)
    assert KeyFile(path).keys() == Keys(("a", "b"), ())


@pytest.mark.parametrize("key", ["'a,b'", "'a pass phrase'", "$2b$10$abc", "sk-0aF9", "0012", "1e5", "my-key", "pw;1"])
def test_an_odd_key_is_kept_as_it_is_written(path, key):
    path.write_text(f"admin_key: {key}\n")
    assert KeyFile(path).keys() == Keys((), (key.strip("'"),))


@pytest.mark.parametrize(
    "content",
    [
        "api_key: hush, b",
        "api_key: hush,b",
        "api_key: 'hush, b'",
        "api_key: hush b",
        "api_key:\n  -hush\n  -b",
        "api_key: |\n  hush\n  b",
        "api_key: \u201chush\u201d",
        "api_key: hush'",
        "api_key: hush\u200b",
        "api_key: *hush",
        "api_key: {alice: hush}",
        "admin_kye: hush",
        "api_key_2: hush",
    ],
)
def test_what_might_drop_a_key_is_refused_by_its_line_and_is_not_quoted(path, content):
    path.write_text(f"admin_key: boss\n{content}\n", encoding="utf-8")
    with pytest.raises(KodkodError, match=r"api_tokens\.yml, line [23]") as refusal:
        KeyFile(path)
    assert "hush" not in str(refusal.value).rpartition("api_tokens.yml")[2]


@pytest.mark.parametrize("content", ["", "api_key:\nadmin_key: ''\n", "api_key: ['', ~]", "just text", "api_key: no"])
def test_a_file_without_keys_is_refused(path, content):
    path.write_text(content)
    with pytest.raises(KodkodError, match=r"api_tokens\.yml"):
        KeyFile(path)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("gone")])
def test_what_only_stands_in_for_the_file_is_refused(path, make):
    make(path)
    with pytest.raises(KodkodError, match=r"not an ordinary file|a link to a file that does not exist"):
        KeyFile(path)


def test_keys_go_to_a_terminal_and_a_log_gets_the_name_of_their_file(path, monkeypatch, capsys):
    file, services = KeyFile(path), Services(Settings())
    welcome(services, "http://here", file)
    logged = capsys.readouterr().out
    assert str(path) in logged and not any(key in logged for key in file.secrets)

    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as screen, open(terminal, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", terminal)
        welcome(services, "http://here", file)
        shown = ""
        while "curl" not in shown:
            shown += screen.read(4096).decode()
    assert f"API key:    {file.keys().api[0]}" in shown and f"Admin key:  {file.keys().admin[0]}" in shown
