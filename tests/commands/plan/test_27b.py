"""Qwen3.5-27B in EXL3 with a Q4 cache on one card: what the plan promises, and that a load keeps the promise."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from kodkod.engine.planning.planner import desktop_margin
from kodkod.system.units import GB, MB
from tests.commands.plan.test_command import (
    plan,  # noqa: F401
    text,  # noqa: F401
)
from tests.models.published import PUBLISHED

NAME, WHOLE = "Qwen3.5-27B", 262144
ROOT = Path(__file__).parents[3]
PROMISES = [(4, 24, "ngram", WHOLE), (3, 16, "ngram", 120_000), (4, 24, "mtp", WHOLE), (3, 16, "mtp", 120_000)]


@pytest.fixture
def planned(plan, tmp_path):  # noqa: F811
    (config := tmp_path / "config.json").write_text(json.dumps(PUBLISHED[NAME]))
    return lambda bits, size, *flags: plan(config, "--bpw", bits, "--gpus", size, "--cache-mode", "Q4", *flags)


@pytest.mark.parametrize(("bits", "size", "drafts", "least"), PROMISES)
def test_the_context(planned, bits, size, drafts, least):
    found = planned(bits, size, "--draft-mode", drafts)
    assert found["fits"] and found["max_seq_len"] >= least and found["drafts"][0] == drafts
    assert found["host_bytes"] == 248320 * 5120 * 2


def test_it_serves_32_sequences_with_its_head_where_memory_allows(planned):
    found = planned(4, 24, "--max-seq-len", 32768)
    assert (found["max_batch_size"], found["drafts"], found["notes"]) == (32, ["mtp", "ngram"], [])


@pytest.mark.wide
def test_the_largest_context_can_be_set_even_where_steps_are_cramped(planned):
    found = planned(3, 11.8)
    largest = found["largest_context"]["Q4"]
    assert found["max_batch_size"] < 4 and largest >= found["max_seq_len"] > 256
    assert [planned(3, 11.8, "--max-seq-len", length)["fits"] for length in (largest, largest + 64)] == [True, False]


def test_a_head_that_nobody_asked_for_makes_way_for_the_context(planned):
    flags = 3, 16, "--max-seq-len", 155_000
    found = planned(*flags)
    assert found["fits"] and found["drafts"] == ["ngram"] and "Set draft_mode to mtp" in " ".join(found["notes"])
    assert not planned(*flags, "--draft-mode", "mtp")["fits"]


@pytest.mark.slow
@pytest.mark.gpu(virtual=True)
@pytest.mark.parametrize(("bits", "size", "drafts", "least"), PROMISES)
def test_a_hollow_card_holds_it_through_the_largest_step(planned, bits, size, drafts, least):
    card = f"3090:{size * 1024 - 128}"  # the plan allows 640 MB for the driver, and a virtual card takes 512
    load = "tests.engine.loading.hollow_load", NAME, str(bits), "--cache-mode", "Q4", "--draft-mode", drafts
    command = sys.executable, "-m", "tests.virtual_gpu", "--hollow", "--cards", card, "--", sys.executable, "-m", *load
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "could not be captured" not in done.stderr, done.stderr
    found = json.loads(done.stdout)
    promised = planned(bits, size, "--draft-mode", drafts)["max_seq_len"]
    print(found)
    assert found["planned_context"] == promised and found["context"] >= max(least, 0.98 * promised)
    assert found["peak_bytes"] <= found["planned_bytes"]
    assert found["free_bytes"] >= desktop_margin(size * GB) // 2 + 96 * MB  # and autosplit_reserve
