"""Codex CLI, opencode and Claude Code through calls, results and a second question, against a model that recites.

Its template is Qwen3.5's, which thinks, writes calls as XML and refuses a later system turn.
"""

import json
import re
from itertools import pairwise

import pytest

from tests.chat.chatting import public_template
from tests.clients.agents.isolation import in_namespace, install_agent, run_client
from tests.server.embedded import embedded
from tests.server.reciting import Reciter, base_vocabulary  # isort: split

from kodkod.chat.tools.formats.qwen3_coder import QWEN3_CODER
from kodkod.server.http.keys import KeyFile

pytestmark = pytest.mark.slow

CONTEXT = 2**17  # the tiny vocabulary takes three times the tokens of a real one
KEY = "the-api-key"
QUESTIONS = ("What number is in note.txt?", "Say it again.")
THOUGHT = "I should look at the file."
PATCH = "*** Begin Patch\n*** Add File: new.txt\n+patched\n*** End Patch\n"
CODEX_CONFIG = """\
model = "{model}"
model_provider = "local"
model_context_window = {context}
check_for_update_on_startup = false
sandbox_mode = "workspace-write"
[analytics]
enabled = false
[feedback]
enabled = false
[model_providers.local]
name = "local"
base_url = "{url}/v1"
env_key = "LOCAL_KEY"
wire_api = "responses"
"""


def codex(folder, url, model):
    (folder / "home/.codex").mkdir(parents=True)
    (folder / "home/.codex/config.toml").write_text(CODEX_CONFIG.format(model=model, context=CONTEXT, url=url))
    other = ("apply_patch", {"input": PATCH}) if model == "gpt-5.5" else ("goals__get_goal", {})
    start = ["exec", "--skip-git-repo-check"]
    return [other, ("exec_command", {"cmd": "cat note.txt"})], [start, [*start, "resume", "--last"]], {"LOCAL_KEY": KEY}


def opencode(folder, url, provider):
    model = {"limit": {"context": CONTEXT, "output": 4096}}
    local = {"npm": f"@ai-sdk/{provider}", "options": {"baseURL": f"{url}/v1", "apiKey": KEY}, "models": {"m": model}}
    config = {"model": "local/m", "autoupdate": False, "share": "disabled", "enabled_providers": ["local"]}
    off = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "CLAUDE_CODE", "SHARE")
    variables = {f"OPENCODE_DISABLE_{name}": "1" for name in off} | {"npm_config_offline": "true"}
    variables["OPENCODE_CONFIG_CONTENT"] = json.dumps(config | {"provider": {"local": local}})
    return [("read", {"filePath": str(folder / "project/note.txt")})], [["run"], ["run", "-c"]], variables


def claude_code(folder, url, model):
    off = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING")
    variables = dict.fromkeys((*off, "DISABLE_AUTOUPDATER"), "1") | {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "ANTHROPIC_MODEL": model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_MAX_RETRIES": "2",
    }
    search = ("ToolSearch", {"query": "select:CronDelete", "max_results": 1})
    return [search, ("Read", {"file_path": str(folder / "project/note.txt")})], [["-p"], ["-c", "-p"]], variables


SET_UPS = {"codex": codex, "opencode": opencode, "claude-code": claude_code}


def converse(folder, agent, binary, variant):
    """What the agent printed for each question, and the prompts that it made the model read."""
    (folder / "api_tokens.yml").write_text(f"api_key: {KEY}\nadmin_key: the-admin-key\n")
    (folder / "project").mkdir()
    (folder / "project/note.txt").write_text("The number is 7319.\n")

    def answer(prompt):
        if "<tools>" not in prompt:
            return "</think>\n\nA title"
        if (done := prompt.count("</tool_response>")) < len(calls):
            return f"{THOUGHT}\n</think>\n\n{QWEN3_CODER.write(*calls[done])}"
        found = re.search(r"The number is (\d+)", prompt)
        return f"Done.\n</think>\n\n{'Again' if QUESTIONS[1] in prompt else 'Found'} {found and found[1]}."

    with embedded(KeyFile(folder / "api_tokens.yml")) as server:
        calls, commands, variables = SET_UPS[agent](folder, server.url, variant)
        reciter = Reciter(server, base_vocabulary(folder), CONTEXT)
        reciter.load(public_template("qwen3_5_think"), answer)
        asked = zip(commands, QUESTIONS, strict=True)
        printed = [run_client([binary, *command, question], folder, variables) for command, question in asked]
    prompts = [(reciter.tokenizer.decode(each.prompt), each) for each in reciter.requests]
    turns = [
        {"text": text, "tokens": len(request.prompt), "cached": reciter.cached[request.id]}
        for text, request in prompts
        if "<tools>" in text
    ]
    return {"printed": printed, "turns": turns, "calls": len(calls)}


@pytest.mark.parametrize(
    ("agent", "variant"),
    [
        ("codex", "local-model"),
        ("codex", "gpt-5.5"),  # a name that it knows, so it offers its custom tool
        ("opencode", "openai-compatible"),
        ("opencode", "anthropic"),
        ("opencode", "openai"),
        ("claude-code", "local-model"),
    ],
)
def test_an_agent_finishes_a_loop_whose_prompt_stays_cached(tmp_path, agent, variant):
    result = in_namespace(converse, tmp_path, agent, install_agent(agent), variant)
    turns, calls = result["turns"], result["calls"]
    assert "Found 7319." in result["printed"][0] and "Again 7319." in result["printed"][1]
    assert len(turns) == calls + 2 and turns[calls]["text"].count(THOUGHT) == calls
    shares = [later["cached"] / earlier["tokens"] for earlier, later in pairwise(turns)]
    print(f"{turns[0]['tokens']} tokens at first. Of each earlier prompt, cached: {shares}")
    assert min(shares) >= 0.95
    first_result = turns[calls]["text"].partition("<tool_response>")[2].partition("</tool_response>")[0]
    if variant == "gpt-5.5":
        assert (tmp_path / "project/new.txt").read_text() == "patched\n"
    elif agent == "codex":
        assert '"goal"' in first_result
    elif agent == "claude-code":
        assert '"name": "CronDelete"' in first_result
