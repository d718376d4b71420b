import gc
from dataclasses import replace

import pytest
import torch

from kodkod.engine.batch import StepShape
from kodkod.engine.core import Engine
from kodkod.engine.loading.loader import load_model
from kodkod.engine.runner.graphs import CaptureError, CpuRecorder, CudaRecorder, recorder_for
from kodkod.engine.runner.inputs import InputLayout
from kodkod.engine.runner.runner import Runner
from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import CacheMode, LoadOptions, Request
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.scripted import GREEDY, run

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


class Watched:
    """A segment that counts its calls and lets `fault` tamper with its batch."""

    on_cpu_backend, mtp, reads_tokens = False, None, False

    def __init__(self, segment, fault=lambda batch: batch, capturable=True):
        self.device, self.capturable, self.calls = segment.device, capturable and segment.capturable, 0
        self._segment, self._fault = segment, fault

    def __call__(self, hidden, batch):
        self.calls += 1
        return self._segment(hidden, self._fault(batch))


def decode_logits(model, graphs):
    """The logits of three sequences that end at different times and cross a page boundary."""
    scheduler, steps = Scheduler(8, 256, 4), []
    for key, length in enumerate([3, 60, 20]):
        scheduler.add(Sequence(Request(key, tuple(range(length)), 4 + 2 * key), 512))
    with torch.inference_mode():
        runner = Runner(model, 4, 256, graphs)
        while (plan := scheduler.plan()).spans:
            steps.append(runner.forward(plan).cpu().clone())
            for span in plan.spans:
                sequence = scheduler.owner(span)
                sequence.tokens.append(span.end)
                if len(sequence.tokens) == sequence.limit:
                    scheduler.remove(sequence)
    return torch.cat(steps)


def load(tmp_path, build=tiny.dense, family="llama", devices=("cpu",), **options):
    kernels = "reference" if devices == ("cpu",) else "auto"  # the CPU's own kernels are not captured at load
    return load_model(LoadOptions(build(tmp_path, family), devices=devices, kernels=kernels, **options))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=[pytest.mark.gpu, pytest.mark.wide])])
@pytest.mark.parametrize(
    ("build", "family", "cache_mode"),
    [(tiny.dense, "qwen3", "FP16"), (tiny.exl2, "llama", "Q4"), (tiny.exl3, "qwen2", "8,6")],
)
def test_replay_equals_eager(tmp_path, device, build, family, cache_mode, caplog):
    model = load(tmp_path, build, family, (device,), cache_mode=CacheMode.parse(cache_mode))
    assert model.segments[0].capturable
    replayed = decode_logits(model, graphs=True)
    assert "could not be captured" not in caplog.text
    torch.testing.assert_close(replayed, decode_logits(model, graphs=False), atol=0.02, rtol=0)


@pytest.mark.parametrize("capturable", [(True, True), (True, False), (False, True)])
def test_decode_steps_run_no_python_of_a_captured_segment(tmp_path, capturable):
    options = LoadOptions(tiny.dense(tmp_path), devices=("cpu", "cpu"), max_batch_size=4, kernels="reference")
    model, tokenizer = load_model(options), Tokenizer(tmp_path)
    requests = [Request(key, (5, 6, key), 6, GREEDY) for key in range(3)]
    expected = [reply.tokens for reply in run(Engine(model, tokenizer, options), *requests)]
    segments = [Watched(segment, capturable=flag) for segment, flag in zip(model.segments, capturable, strict=True)]
    engine = Engine(replace(model, segments=segments), tokenizer, options, graphs=True)
    for segment in segments:
        segment.calls = 0
    assert [reply.tokens for reply in run(engine, *requests)] == expected
    assert [segment.calls for segment in segments] == [1 if flag else 6 for flag in capturable]


def test_a_value_baked_in_at_capture_shows_as_a_difference(tmp_path):
    def bake(batch):
        return replace(batch, tokens=torch.tensor(batch.tokens.tolist(), dtype=torch.int32))

    model = load(tmp_path)
    model = replace(model, segments=[Watched(model.segments[0], bake)])
    assert (decode_logits(model, graphs=True) - decode_logits(model, graphs=False)).abs().max() > 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_failed_capture_falls_back_with_a_warning(tmp_path, device, caplog):
    model = load(tmp_path, devices=(device,))
    faulty = replace(model, segments=[Watched(model.segments[0], lambda batch: (batch.tokens[0].item(), batch)[1])])
    torch.testing.assert_close(decode_logits(faulty, graphs=True), decode_logits(model, False), atol=0.02, rtol=0)
    assert "could not be captured" in caplog.text
    assert torch.rand(1, device=device) < 1  # a broken capture can leave the generator unusable


def test_work_that_a_graph_misses_is_found_at_load(tmp_path, caplog):
    def through_numpy(batch):
        tokens = torch.zeros_like(batch.tokens)
        tokens.numpy()[:] = 9  # invisible to the recorder, as a launch on another stream is to CUDA
        return replace(batch, tokens=tokens)

    model = load(tmp_path)
    decode_logits(replace(model, segments=[Watched(model.segments[0], through_numpy)]), graphs=True)
    assert "does not give the eager result" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
@torch.inference_mode()
def test_replay_keeps_python_values_and_addresses(device):
    original, out = torch.ones(2, device=device), torch.zeros(1, 2, device=device)
    state = {"tensor": original, "factor": 2}

    def work():
        out.copy_((state["tensor"] * state["factor"]).unsqueeze_(0))

    replay = recorder_for(torch.device(device)).capture(work)
    original.fill_(5)
    state.update(tensor=torch.zeros(2, device=device), factor=3)
    replay()
    replay()
    assert out.tolist() == [[10, 10]]


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("read", [torch.Tensor.item, bool, torch.nonzero, lambda x: x[x > 0], lambda x: x.equal(x)])
def test_reading_a_tensor_during_capture_is_refused(read, inference):
    with torch.inference_mode(inference), pytest.raises(CaptureError):
        CpuRecorder().capture(lambda: read(torch.ones(1)))


@pytest.mark.gpu
def test_a_capture_has_no_collector():
    x, collecting = torch.ones(1, device="cuda:0"), []
    CudaRecorder(x.device).capture(lambda: collecting.append(gc.isenabled()) or x.add_(1))
    assert collecting == [True, False] and gc.isenabled()


@pytest.mark.gpu
@pytest.mark.parametrize("missing", [(), ("_cuda_clearCublasWorkspaces", "_cuda_endAllocateToPool")], ids=len)
def test_a_capture_works_after_a_broken_one_even_without_torchs_private_functions(monkeypatch, missing):
    for name in missing:
        monkeypatch.delattr(torch._C, name)
    x = torch.ones(1, device="cuda:0")
    with pytest.raises(CaptureError):
        CudaRecorder(x.device).capture(x.item)
    replay = CudaRecorder(x.device).capture(lambda: x.add_(1))
    replay()
    assert x.item() == 3 and gc.isenabled()


@pytest.mark.gpu
@torch.inference_mode()
def test_a_graph_outlives_those_that_had_its_stream_after_it():
    device = torch.device("cuda:0")
    x, out = torch.ones(8, 32768, dtype=torch.half, device=device), torch.zeros(8, 8, dtype=torch.half, device=device)
    reserved, first = [], recorder_for(device).capture(lambda: out.copy_(x @ x.T))
    for _ in range(40):  # torch has 32 streams
        recorder_for(device).capture(lambda: out.copy_(x @ x.T))
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved(device))
    out.zero_()
    first()
    assert out.unique().tolist() == [32768] and reserved[-1] == reserved[1]


def test_padding_rows_are_one_token_on_the_dummy_page():
    scheduler, layout, shape = Scheduler(8, 16, 4), InputLayout(4, 16, 512), StepShape.bucket(4)
    scheduler.add(Sequence(Request(0, (9,)), 512))
    buffer = torch.full((layout.size,), 77, dtype=torch.int32)
    staged = layout.stage(scheduler.plan(), shape, pinned=False)
    buffer[layout.carried : layout.carried + len(staged)] = staged
    batch = layout.batch(buffer, shape)
    assert batch.tokens.tolist() == [9, 0, 0, 0]
    assert batch.paged.lengths.tolist() == [1, 1, 1, 1]
    assert batch.paged.tables[:, 0].tolist() == [1, 0, 0, 0]
    assert batch.paged.slots.tolist() == [64, 0, 0, 0]


def test_a_prompt_can_be_scored_a_token_at_a_time_by_replay(tmp_path):
    options = LoadOptions(tiny.dense(tmp_path), devices=("cpu",), chunk_size=1)
    model, request = load_model(options), Request(0, (40, 41, 42, 43), 1, GREEDY, logprobs=0, score_prompt=True)
    eager, replayed = (run(Engine(model, Tokenizer(tmp_path), options, graphs=on), request)[0] for on in (False, True))
    assert len(replayed.scored) == 3 and replayed == eager
