"""A load on a GPU runs its largest step, and a context that was left open follows what is then free."""

import pytest
import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices import budgets
from kodkod.engine.devices.placement import Context
from kodkod.engine.layers.head import Head
from kodkod.engine.parallel.leader import load_any
from kodkod.engine.planning.choice import choose
from kodkod.engine.planning.planner import Device, desktop_margin
from kodkod.engine.process.adapter_swap import AdapterSwapper
from kodkod.engine.runner.rehearsal import largest_step
from kodkod.errors import OutOfMemory
from kodkod.kernels.ops.costs import Costs
from kodkod.protocol.types import MAX_SCORED_ROWS, LoadOptions, ModelInfo, Pools, Request
from kodkod.system.units import GB, MB
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.commands.plan.test_planner import planner
from tests.engine.scripted import GREEDY, run

SMALL_CARD = pytest.mark.gpu(cards="3090:1536", virtual=True)
HEAVY = 500 * MB


@pytest.fixture
def folder(tmp_path):
    """Its own context takes 4 GB of cache."""
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128, "num_hidden_layers": 16}
    return tiny.dense(tmp_path, **sizes, max_position_embeddings=32768)


@pytest.fixture
def unplanned(monkeypatch):
    """A prefill takes memory that the plan knows nothing of."""
    head = Head.__call__

    def heavy(self, total, *others):
        if len(total) > 8:
            torch.empty(HEAVY, dtype=torch.uint8, device=total.device)
        return head(self, total, *others)

    monkeypatch.setattr(Head, "__call__", heavy)


def start(folder, **settings):
    options = LoadOptions(folder, chunk_size=16, max_batch_size=1, kernels="reference", **settings)
    base = load_any(Checkpoint(folder), options)
    return base.context, AdapterSwapper(base, Tokenizer(folder))


@SMALL_CARD
def test_an_open_context_makes_way_for_what_the_largest_step_takes(folder, unplanned, caplog):
    planned, live = start(folder)
    assert 256 < live.info.max_seq_len < planned.max_seq_len
    assert f"cuts the context from {planned.max_seq_len} to {live.info.max_seq_len} tokens" in caplog.text
    assert f"context {live.info.max_seq_len}," in live.info.summary
    [reply] = run(live.engine, Request(0, (5,) * 40, 2, GREEDY, ignore_eos=True))
    assert len(reply.tokens) == 2
    assert 96 * MB <= torch.cuda.mem_get_info()[0] < 256 * MB  # autosplit_reserve, and little more


@SMALL_CARD
def test_a_set_context_whose_largest_step_does_not_fit_fails_at_load(folder, unplanned):
    with pytest.raises(OutOfMemory, match="cuda:0 ran out of memory while the model was loading"):
        start(folder, max_seq_len=3840)


@SMALL_CARD
def test_wsl_keeps_a_gigabyte_free(monkeypatch, tmp_path):
    options = LoadOptions(tmp_path)
    plain = budgets.spare_bytes(options, "cuda:0")
    monkeypatch.setattr(budgets, "_WSL_DRIVER", tmp_path)
    assert budgets.spare_bytes(options, "cuda:0") == plain - GB and budgets.free_bytes("cuda:0") == 0


@pytest.mark.parametrize(
    ("max_seq_len", "spans"), [(32768, [(32768 - 2048, 32768)]), (500, [(0, 500)] * 4), (2048, [(0, 2048)])]
)
def test_the_largest_step_is_a_full_chunk_at_the_end_of_the_context(max_seq_len, spans):
    plan = largest_step(ModelInfo(max_seq_len, 65536, 100, "", Pools()), 8, 2048)
    assert [(span.start, span.end) for span in plan.spans] == spans
    assert sum(len(span.scored) for span in plan.spans) == MAX_SCORED_ROWS
    slots = [(span.pages[at // 64], at % 64) for span in plan.spans for at in range(span.start, span.end)]
    assert len(set(slots)) == len(slots) and {page for page, _ in slots} <= set(range(1, 33))


def found(*gigabytes, **settings):
    plain = planner(*gigabytes, **settings)
    return plain.varied(plain.options, [Device.found(d.name, d.budget, Costs(), 0) for d in plain.devices])


def test_an_open_context_leaves_a_margin_for_a_desktop_and_a_set_one_may_use_it():
    placement = choose(found(2.5)).placement
    margin, left = desktop_margin(int(2.5 * GB)), placement.loads[0].budget - placement.usages[0].total
    assert margin == 160 * MB <= left < margin + 4 * MB and desktop_margin(23 * GB) == 512 * MB
    longest = choose(planner(2.5)).placement.context.max_seq_len
    assert longest > placement.context.max_seq_len and choose(found(2.5, max_seq_len=longest)).placement.fits


def test_a_short_context_comes_before_the_margin():
    exact = planner(24).place(Context(2048, 2048)).usages[0].total
    assert choose(found(exact / GB)).placement.context == Context(2048, 2048)


def test_a_split_does_not_fill_the_first_card_while_the_second_has_room():
    placement = choose(found(1.5, 24, max_seq_len=32768)).placement
    assert placement.loads[0].budget - placement.usages[0].total >= desktop_margin(int(1.5 * GB))
