"""Real ranks on torch.distributed, with rank 0 in the test's own process."""

import contextlib
import json
import os
import signal
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import kodkod
from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.core import Engine
from kodkod.engine.layers.model import Segment
from kodkod.engine.loading.loader import load_model
from kodkod.engine.parallel import follower, messages
from kodkod.engine.parallel.channel import Channel
from kodkod.engine.parallel.collectives import ProcessGroup, backend_for, open_store
from kodkod.engine.parallel.launch import RankConfig
from kodkod.engine.parallel.leader import load_any
from kodkod.engine.process.adapter_swap import AdapterSwapper
from kodkod.engine.runner.graphs import recorder_for
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.protocol.types import Adapter, LoadOptions, Request, Sampling
from kodkod.text.tokenizer import Tokenizer
from tests.engine.lora.adapters import random_adapter
from tests.engine.parallel.models import BUILDERS, EXL2, EXL3, ROUNDING, SPLITS, build
from tests.engine.scripted import GREEDY, run
from tests.kernels.device import VIRTUAL

EXPECTED = json.loads((EXL2 / "expected.json").read_text())
slow = pytest.mark.slow


def options_for(folder, split=(1,), device="cpu", **settings):
    sizes = {"max_seq_len": 256, "cache_size": 1024, "chunk_size": 48, "max_batch_size": 4}
    placing = {"devices": (device,) * len(split), "gpu_split": split, "tensor_parallel": len(split) > 1}
    exact = {"kernels": "reference"} if device == "cpu" else {}  # other shares would round other runs of inputs
    return LoadOptions(folder, **sizes | placing | exact | settings)


@contextlib.contextmanager
def loaded(options):
    base = load_any(Checkpoint(options.folder), options)
    try:
        yield base
    finally:
        base.model.rank_group.close()


def children():
    """The ranks that this process has started and not reaped."""
    psutil = pytest.importorskip("psutil")
    return [
        child
        for child in psutil.Process().children()
        if child.status() == "zombie" or "rank_main" in str(child.cmdline())
    ]


def busy_batch(engine):
    """Prompts in several chunks beside decodes, a shared prefix, seeded sampling and a scored prompt."""
    long, warm = tuple(range(30, 130)), Sampling(temperature=0.8, seed=1)
    replies = run(
        engine,
        Request(0, (5, 300, 7), 12, GREEDY, ignore_eos=True, logprobs=0),
        Request(1, long, 6, warm, ignore_eos=True, logprobs=0),
        Request(2, (*long, 9), 6, GREEDY, ignore_eos=True, logprobs=0),
        Request(3, long[:20], 2, GREEDY, ignore_eos=True, logprobs=0, score_prompt=True),
    )
    entries = [entry for reply in replies for entry in (*(reply.scored or ()), *reply.logprobs)]
    assert len(entries) == 12 + 6 + 6 + 19 + 2
    return [entry.token for entry in entries], [entry.logprob for entry in entries]


def alone(options):
    single = replace(options, devices=("cpu",), gpu_split=(), tensor_parallel=False, kernels="reference")
    return busy_batch(Engine(load_model(single), Tokenizer(options.folder), single))


def assert_same(got, expected, tolerance=ROUNDING):
    assert got[0] == expected[0] and got[1] == pytest.approx(expected[1], abs=tolerance)


def test_three_uneven_ranks_from_load_to_close(tmp_path, monkeypatch, caplog):
    """One scenario, since each rank costs an import of torch."""
    psutil = pytest.importorskip("psutil")
    options, tokenizer = options_for(EXL2, (1, 4, 2)), Tokenizer(EXL2)
    adapters = (Adapter(random_adapter(tmp_path, EXL2), 0.3),)
    plain, adapted = alone(options), alone(replace(options, adapters=adapters))
    before = {link.laddr for link in psutil.Process().net_connections()}
    with loaded(options) as base:
        assert "tensor parallel: 14% of 2 layers on cpu" in base.model.info.summary
        links = [link for process in (psutil.Process(), *children()) for link in process.net_connections()]
        assert {link.laddr.ip for link in links if link.status == "LISTEN" and link.laddr not in before} == {
            "127.0.0.1"
        }

        children()[0].terminate()  # as systemd does, while the server is to go on draining
        live = AdapterSwapper(base, tokenizer)
        (reply,) = run(live.engine, Request(9, tuple(EXPECTED["prompt_ids"]), 16, GREEDY, ignore_eos=True))
        assert reply.tokens == EXPECTED["greedy_ids"]
        assert live.set_adapters(adapters).refusal is None
        assert "does not exist" in live.set_adapters((Adapter(tmp_path / "missing"),)).refusal
        assert_same(busy_batch(live.engine), adapted)
        assert live.set_adapters(()).refusal is None

        # In a replay no Python of the model runs, so the collectives are the graph's, and the tokens that were
        # sampled reach the other ranks through them.
        engine, eager, call = Engine(base.model, tokenizer, options, graphs=True, overlap=True), [], Segment.__call__
        monkeypatch.setattr(Segment, "__call__", lambda *given: eager.append(given[2].paged.prefills) or call(*given))
        assert_same(busy_batch(engine), plain)
        assert eager and all(eager) and not caplog.records
    assert not children() and not torch.distributed.is_initialized()


@slow
@pytest.mark.parametrize("split", SPLITS, ids=str)
@pytest.mark.parametrize("model", ["converted exl2", "converted exl3", *BUILDERS])
def test_the_tokens_of_a_single_device(tmp_path, model, split):
    folder = build(tmp_path, model) if model in BUILDERS else {"converted exl2": EXL2, "converted exl3": EXL3}[model]
    options = options_for(folder, split)
    with loaded(options) as base:
        assert_same(busy_batch(Engine(base.model, Tokenizer(folder), options)), alone(options))


@slow
def test_kernel_self_checks_and_adapters_at_load_keep_the_ranks_in_step(tmp_path, monkeypatch):
    """Only rank 0 tries its kernels, as if the others' had been checked already."""
    monkeypatch.setattr("kodkod.engine.parallel.rank.Kernels", partial(Kernels, self_check=True))
    options = options_for(EXL2, (1, 1), adapters=(Adapter(random_adapter(tmp_path, EXL2), 0.3),), kernels="reference")
    with loaded(options) as base:
        assert base.self_check_rows
        assert_same(busy_batch(AdapterSwapper(base, Tokenizer(EXL2)).engine), alone(options))


@slow
def test_ranks_whose_cards_choose_differently_stay_in_step(monkeypatch):
    """Only rank 0 changes how its products overlap."""
    monkeypatch.setattr("kodkod.engine.parallel.rank.Kernels", partial(Kernels, self_check=True))
    monkeypatch.setattr(Segment, "choose_overlap", lambda self: True)
    options = options_for(EXL2, (1, 1), tensor_parallel_timeout=10)
    with loaded(options) as base:
        assert_same(busy_batch(Engine(base.model, Tokenizer(EXL2), options)), alone(options))


@slow
def test_every_rank_obeys_int8_prefill(monkeypatch):
    """The invitation that a real rank got is given again to one in this process."""
    sent, send, options = [], Channel.send, options_for(EXL2, (1, 1), int8_prefill=False)
    monkeypatch.setattr(Channel, "send", lambda self, message: sent.append(message) or send(self, message))
    with loaded(options) as base:
        choosers = [base.spans[0].kernels.chooser]
    orders = [each for each in sent if isinstance(each, messages.Invite | messages.Assign)]
    for name in ("reach_store", "ProcessGroup", "share_cores"):
        monkeypatch.setattr(follower, name, mock.Mock())
    monkeypatch.setattr(follower.Rank, "load", lambda self, *_: choosers.append(self.kernels.chooser))
    follower._load(RankConfig.of(options, 1, "", ""), mock.Mock(receive=iter(orders).__next__), ["cpu", "cpu"])
    assert [chooser.allows("int8") for chooser in choosers] == [False, False]


@slow
@pytest.mark.parametrize("fault", ["uncapturable", "wrong replay"])
def test_one_rank_without_graphs_takes_them_from_all(monkeypatch, caplog, fault):
    options = options_for(EXL3, (1, 1))
    with loaded(options) as base:
        model = base.model
        if fault == "uncapturable":
            model = replace(model, segments=(replace(model.segments[0], capturable=False),))
        else:
            monkeypatch.setattr(torch.Tensor, "norm", lambda self: torch.tensor(float("nan")))
        assert_same(busy_batch(Engine(model, Tokenizer(EXL3), options, graphs=True)), alone(options))
    assert ("could not be captured" in caplog.text) == (fault == "wrong replay")


@slow
@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "was killed"), (signal.SIGUSR1, "ended with signal 10")]
)
def test_the_python_api_reports_a_lost_rank_and_can_load_again(number, cause):
    settings = {"devices": "cpu,cpu", "tensor_parallel": True, "max_seq_len": 256}
    threads, variables = torch.get_num_threads(), dict(os.environ)
    model = kodkod.load(EXL2, **settings)
    with pytest.raises(KodkodError, match=r"already uses torch\.distributed"):
        kodkod.load(EXL2, **settings)
    stream = model.stream("Hello", temperature=0)
    next(stream)
    children()[0].send_signal(number)
    for attempt in (lambda: list(stream), lambda: model.generate("Hello")):
        with pytest.raises(KodkodError, match=rf"Rank 1 \(cpu\) {cause}"):
            attempt()
    with kodkod.load(EXL2, **settings) as again:
        model.close()
        assert again.generate("Hello", max_tokens=2, temperature=0)
    assert not children() and (torch.get_num_threads(), dict(os.environ)) == (threads, variables)


@slow
def test_a_model_that_does_not_fit_is_refused_before_any_rank_reads(monkeypatch):
    monkeypatch.setattr("kodkod.engine.parallel.rank.load_segments", lambda *_: pytest.fail("weights were read"))
    refusal = r"Not enough memory.* on cpu, .* on cpu.*Lower cache_size to"
    with pytest.raises(KodkodError, match=refusal), loaded(options_for(EXL2, (0.1, 0.1), cache_size=2**20)):
        pass
    assert not children()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": ("cpu",) * 5}, "between 5 devices, since it has only 4 attention heads"),
        ({"tensor_parallel_remote_ranks": 1}, "needs tensor_parallel: true, and this machine's address"),
        ({"chunk_size": 0}, "chunk_size is 0"),
    ],
)
def test_refusals_that_need_no_rank(monkeypatch, settings, message):
    monkeypatch.setattr("subprocess.Popen", lambda *_, **__: pytest.fail("a rank was started"))
    options = LoadOptions(EXL2, **{"devices": ("cpu", "cpu"), "tensor_parallel": True} | settings)
    with pytest.raises(KodkodError, match=message), loaded(options):
        pass


def test_one_device_loads_as_usual(caplog):
    with loaded(options_for(EXL2, tensor_parallel=True)) as base:
        assert not base.model.rank_group.shared and "only one device" in caplog.text


def test_the_backend_follows_the_devices(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_backend_available", lambda backend: True)
    assert backend_for([("a", "cuda:0"), ("a", "cuda:1")]) == backend_for([("a", "cuda:0"), ("b", "cuda:0")]) == "nccl"
    assert backend_for([("a", "cpu"), ("b", "cpu")]) == backend_for([("a", "cuda:0"), ("a", "cuda:0")]) == "gloo"
    with pytest.raises(KodkodError, match="cannot mix CPUs and GPUs"):
        backend_for([("a", "cuda:0"), ("a", "cpu")])


@pytest.mark.wide
@pytest.mark.parametrize(
    ("folder", "second"),
    [
        pytest.param(EXL2, "cuda:1", marks=pytest.mark.gpu(cards="3090,3090"), id="exl2-nccl"),
        pytest.param(EXL3, "cuda:1", marks=[pytest.mark.gpu(cards="3090,3090"), *[slow] * VIRTUAL], id="exl3-nccl"),
        pytest.param(EXL2, "cuda:0", marks=pytest.mark.gpu(real=True), id="exl2-gloo"),
        pytest.param(EXL3, "cuda:0", marks=pytest.mark.gpu(real=True), id="exl3-gloo"),
    ],
)
def test_two_ranks_on_gpus(folder, second, caplog):
    """Over NCCL and in graphs on two cards, and over gloo on one. An open context on 1 GB has each rank measure."""
    devices = "cuda:0", second
    options = options_for(folder, (1, 1), "cuda", devices=devices, max_seq_len=None, cache_size=None)
    expected = load_file(folder / "expected.safetensors")
    ids = expected["input_ids"][0].tolist()
    with loaded(options) as base:
        engine = AdapterSwapper(base, Tokenizer(folder)).engine
        captured = bool(engine._runner._graphs)
        (reply,) = run(engine, Request(0, tuple(ids[:-8]), 8, GREEDY))
        del engine  # NCCL does not end while a graph holds a collective
    assert reply.tokens == ids[-8:] and captured == (second == "cuda:1")
    assert base.model.info.summary.count(", tuned)") == 2 and not caplog.records


@pytest.mark.parametrize(("backend", "name"), [("gloo", "cpu"), pytest.param("nccl", "cuda:0", marks=pytest.mark.gpu)])
@torch.inference_mode()
def test_a_graph_holds_each_kind_of_collective(backend, name):
    device = torch.device(name)
    group = ProcessGroup(backend, 0, 1, device)
    group.connect(open_store("127.0.0.1", 1), "127.0.0.1")
    given, result = torch.zeros(2, 8, device=device), torch.zeros(1, 2, 8, device=device)

    def work():
        doubled = 2 * given
        group.broadcast(doubled)
        group.add_up(doubled)
        result.copy_(group.gather(doubled))

    try:
        replay, calls = recorder_for(device).capture(work), group.calls
        given.fill_(3)
        replay()
        del replay  # NCCL does not end while a graph holds a collective
        assert result.unique().tolist() == [6] and group.calls == calls
    finally:
        group.close()
