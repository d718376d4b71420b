"""A first load compiles its kernels in other processes."""

import logging

import triton

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.views import architecture_of
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.engine.loading.loader import load_model
from kodkod.protocol.types import LoadOptions
from tests import tiny
from tests.kernels.device import WIDE

pytestmark = WIDE


def test_children_compile_and_the_progress_counts_their_kernels(tmp_path, monkeypatch, caplog):
    """No other test has heads of this width, so this process has yet to load the model's kernels."""
    folder, steps, compiled_here = tiny.dense(tmp_path / "model", head_dim=24), [], []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("MAX_JOBS", "2")
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda *, src, cache_hit, **_: cache_hit or compiled_here.append(src.name)
    )
    with caplog.at_level(logging.INFO, "kodkod"):
        load_model(LoadOptions(folder, max_seq_len=128), lambda *step: steps.append(step))
    kernels = len(list((tmp_path / "cache").glob("*/*.cubin")))
    assert compiled_here == [] and kernels > 3 and caplog.text.count("on 2 cores") == 1
    assert steps[0] == (0, 4) and [step for step in steps if step[0] == step[1]] == [steps[-1]] == [(4 + kernels,) * 2]


def test_a_dry_run_holds_few_blocks_at_once_where_all_differ(tmp_path, monkeypatch):
    checkpoint = Checkpoint(tiny.dense(tmp_path, num_hidden_layers=11))
    stored = StoredModel(checkpoint, architecture_of(checkpoint))
    assert stored.samples(range(13)) == [[1, 2, 12]]
    monkeypatch.setattr(type(stored._blocks[0]), "kind", property(id))
    assert stored.samples(range(13)) == [[1, 2, 3, 4, 5], [5, 6, 7, 8, 9], [9, 10, 11, 12]]


def test_the_reference_says_nothing_of_compiling(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "kodkod"):
        model = load_model(LoadOptions(tiny.dense(tmp_path), max_seq_len=128, kernels="reference"))
    assert "cuda:0" in model.info.summary and "ompil" not in caplog.text
