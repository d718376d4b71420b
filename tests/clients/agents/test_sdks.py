"""The official SDKs and openai-agents each finish a real loop of tool calls against quantized Granite."""

import json
from pathlib import Path

import pytest

from tests.clients.agents.isolation import in_namespace, install_sdks, run_client
from tests.granite import granite  # noqa: F401
from tests.server.running import serving

pytestmark = pytest.mark.slow

LOOPS = ("chat", "responses", "anthropic", "ollama", "agents")


def run_loops(folder, python, model):
    """Each loop's report, or else how it failed."""
    reports, script = {}, Path(__file__).with_name("sdk_loops.py")
    with serving(model, "--max-seq-len", 2048) as server:
        for name in LOOPS:
            try:
                reports[name] = json.loads(
                    run_client([python, "-I", script, name, server.url, server.key], folder / name, {})
                )
            except AssertionError as error:
                reports[name] = {"failure": str(error)}
        assert "Traceback" not in server.output(), server.output()
    return reports


@pytest.fixture(scope="module")
def reports(tmp_path_factory, granite):  # noqa: F811
    return in_namespace(run_loops, tmp_path_factory.mktemp("sdks"), install_sdks(), granite)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_calls_the_tool_and_answers_with_its_result(reports, name):
    report = reports[name]
    print(report)
    assert report.get("cities") == ["Paris"] * 2, report.get("failure")
    assert all("23" in answer for answer in report["answers"])
