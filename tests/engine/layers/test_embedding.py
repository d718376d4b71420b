"""On a GPU, the embedding table stays in system memory unless the head is the same tensor."""

import logging

import pytest
import torch
from safetensors.torch import load_file

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.core import Engine
from kodkod.engine.devices.placement import Context
from kodkod.engine.loading.loader import load_base
from kodkod.engine.planning.planner import Planner
from kodkod.kernels.offload.table import PageableTable, PinnedTable, host_table, piece_rows
from kodkod.kernels.ops.recording.capture import CudaRecorder
from kodkod.protocol.types import Adapter, LoadOptions, Request
from kodkod.system.units import MB
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.draft.mtp import test_placements
from tests.engine.draft.mtp.test_placements import folder as with_head  # noqa: F401
from tests.engine.forward import greedy, load
from tests.engine.lora.adapters import random_adapter
from tests.engine.scripted import GREEDY, run
from tests.kernels.device import DEVICE, WIDE, marked

NAME = "model.embed_tokens.weight"
SMALL = {"max_seq_len": 64, "chunk_size": 16, "max_batch_size": 1}


def on_card(ids, device=DEVICE):
    return torch.tensor(ids, dtype=torch.int32, device=device)


@pytest.fixture
def no_pinning(monkeypatch):
    """The driver refuses to pin any table, but still pins a step's small buffers."""
    empty = torch.empty

    def refusing(*size, **options):
        if options.get("pin_memory") and options.get("dtype") == torch.float16:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*size, **options)

    monkeypatch.setattr(torch, "empty", refusing)


@pytest.mark.parametrize(("rows", "width"), [(248320, 5120), (128256, 4096), (262208, 5376), (151936, 2560), (1, 8)])
def test_rounding_to_powers_of_two_wastes_little(rows, width):
    sizes = piece_rows(rows, 2 * width)
    pinned = sum(1 << (2 * width * size - 1).bit_length() for size in sizes)
    assert sum(sizes) == rows and len(sizes) <= 4 and min(sizes) > 0
    assert pinned <= (1 + 1 / 16) * 2 * width * rows  # the last piece is at most an eighth, and over half full


@pytest.mark.gpu(cards="3090,3090")
@pytest.mark.parametrize("kind", [PinnedTable, PageableTable])
def test_a_graph_on_any_card_reads_the_rows_that_only_the_card_knows(kind):
    rows = torch.randn(61, 1040).bfloat16()
    table = kind(rows)
    assert len(table.pieces) == (4 if kind is PinnedTable else 1)
    for device in map(torch.device, ("cuda:0", "cuda:1")):
        ids, out = on_card([0] * 62, device)[1:], torch.empty(61, 1040, dtype=torch.float16, device=device)
        replay = CudaRecorder(device).capture(lambda ids=ids, out=out: out.copy_(table(ids)))
        ids.copy_(order := torch.randperm(61))
        replay()
        assert torch.equal(out.cpu(), rows[order].half())


@pytest.mark.gpu
def test_a_card_that_misreads_pinned_memory_is_not_trusted(monkeypatch, caplog):
    monkeypatch.setattr("kodkod.kernels.gpu.portable.table_rows.read_rows", lambda out, *_: out.zero_())
    assert isinstance(host_table(torch.randn(9, 16), DEVICE, on_triton=True), PageableTable)
    assert "cannot be read from pinned memory" in caplog.text


@pytest.mark.gpu(cards="3090,3090")
@pytest.mark.parametrize(
    ("tied", "cards", "on_host"), [(False, 1, True), (True, 1, False), (True, 2, True)], ids=["own", "tied", "split"]
)
def test_the_cards_hold_what_the_plan_says(tmp_path, tied, cards, on_host):
    folder = tiny.dense(tmp_path, vocab_size=32768, tie_word_embeddings=tied)  # a table of 4 MB
    devices = tuple(f"cuda:{index}" for index in range(cards))
    options, before = LoadOptions(folder, devices=devices, kernels="reference", **SMALL), _allocated(devices)
    base = load_base(Checkpoint(folder), options)
    planner = Planner(Checkpoint(folder), options, [span.device for span in base.spans])
    usages = planner.place(Context(64, 64)).usages
    assert _allocated(devices) - before == pytest.approx(4 * MB, rel=0.1)
    assert sum(used.weights for used in usages) == pytest.approx(4 * MB, rel=0.1)
    assert sum(used.host for used in usages) == 4 * MB * on_host
    assert ("the embedding in system memory" in base.model.info.summary) == on_host
    stored = load_file(folder / "model.safetensors")[NAME]
    assert torch.equal(base.model.segments[0].embedding(on_card([32767, 5])).cpu(), stored[[32767, 5]].half().float())


def _allocated(devices):
    return sum(map(torch.cuda.memory_allocated, devices))


@pytest.mark.gpu
def test_an_adapters_own_table_is_blended_with_the_hosts(tmp_path):
    folder, saved = tiny.dense(tmp_path / "model"), torch.randn(tiny.VOCAB_SIZE, 64)
    lora = random_adapter(tmp_path / "lora", folder, tensors={NAME: saved}, modules_to_save=["embed_tokens"])
    model = load(folder, devices=("cuda:0",), adapters=(Adapter(lora, 0.25),), **SMALL)
    expected = 0.75 * load_file(folder / "model.safetensors")[NAME] + 0.25 * saved
    found = model.segments[0].embedding(on_card(range(tiny.VOCAB_SIZE))).cpu()
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)


@marked(WIDE)
@pytest.mark.parametrize("pinned", [True, False])
def test_overlapped_graphs_give_the_same_tokens_with_and_without_pinning(tmp_path, request, caplog, pinned):
    folder, prompt = tiny.exl2(tmp_path), (5, 99, 200, 17)
    expected, margin = greedy(load(folder), prompt, 4)
    assert margin > 0.05
    if not pinned:
        request.getfixturevalue("no_pinning")
    base = load_base(Checkpoint(folder), LoadOptions(folder, devices=("cuda:0",), **SMALL))
    assert isinstance(base.model.segments[0].embedding.table, PinnedTable if pinned else PageableTable)
    engine = Engine(base.ready(), Tokenizer(folder), base.options)
    [reply] = run(engine, Request(0, prompt, 4, GREEDY, ignore_eos=True))
    assert list(reply.tokens) == expected
    warnings = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert len(warnings) == (not pinned) and all("pinned memory: CUDA error" in each for each in warnings)


@pytest.mark.slow
@pytest.mark.gpu
def test_an_mtp_head_and_graphs_for_prompts_work_without_pinning(with_head, monkeypatch, no_pinning, caplog):  # noqa: F811
    test_placements.test_with_prompts_in_graphs_and_pages_from_the_second_tier(with_head, monkeypatch)
    assert "cannot be read from pinned memory" in caplog.text and "could not be captured" not in caplog.text
