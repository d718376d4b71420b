"""Each kind of check fails when what it checks is spoiled."""

import dataclasses
import re

import pytest
import torch

from kodkod.commands.doctor import cases, checks, reference, replay
from kodkod.engine.runner import graphs
from kodkod.engine.runner.runner import Runner
from kodkod.kernels.checks.comparison import Disagreement
from kodkod.kernels.checks.ptx import PROBES
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.gpu import backend
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.runtime import launch
from kodkod.kernels.ops.projection import Identity, OnlyMatrix, Separate
from kodkod.kernels.reference import sdpa
from tests.kernels.device import DEVICE, VIRTUAL, WIDE, marked, slow_if_virtual, wide

GRAPHS = "cpu", False, "graphs", "EXL3, FP16 cache"


def five_percent_off(build):
    """Spoils what a maker of products or of attention makes."""

    def spoiled(*arguments):
        sound = build(*arguments)
        return lambda *inputs: sound(*inputs) * 1.05

    return spoiled


def spoiled_backend(*arguments):
    sound = triton_backend(*arguments)

    def projection(weights):
        return Separate([five_percent_off(OnlyMatrix)(sound.projection([matrix])) for matrix in weights])

    def attention(*arguments):
        cache = sound.attention(*arguments)
        between = cache.between
        cache.between = lambda qkv, step, then: then.start(between(qkv, step, Identity()).values()[0] * 1.05)
        return cache

    return dataclasses.replace(sound, projection=projection, attention=attention)


@pytest.mark.parametrize(
    "name",
    [
        wide("EXL2 3/2-bit, 160x96"),
        slow_if_virtual("attention Q6, 2/1 heads of 32"),
        slow_if_virtual("EXL2 layer, 160 wide, heads of 80"),
    ],
)
def test_a_spoiled_kernel(name, monkeypatch):
    check = str(DEVICE), True, "tuned", name
    assert checks.run_check(*check).status == "ok"
    monkeypatch.setattr(backend, "triton_backend", spoiled_backend)
    with pytest.raises(Disagreement, match="off by"):
        checks.run_check(*check)


@pytest.mark.parametrize(
    ("device", "group"), [("cpu", "reference"), wide(str(DEVICE), "reference"), ("cpu", "kernels")]
)
@pytest.mark.parametrize("name", reference.CHECKS)
def test_a_spoiled_reference_or_cpu_kernel(name, device, group, monkeypatch):
    assert checks.run_check(device, False, group, name).status == "ok"
    for maker in ("linear", "attention"):
        monkeypatch.setattr(Kernels, maker, five_percent_off(getattr(Kernels, maker)))
    with pytest.raises(Disagreement, match="off by"):
        checks.run_check(device, False, group, name)


@pytest.mark.slow
@pytest.mark.gpu(virtual=True)
def test_torchs_wrong_mask_under_a_window(monkeypatch):
    attend = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(sdpa, "_attend_visible", lambda *tensors: attend(*tensors[:4], scale=tensors[4]))
    with pytest.raises(Disagreement, match="off by"):
        checks.run_check(str(DEVICE), True, "tuned", "attention 5,3, 9/3 heads of 80, window")


def test_a_capture_that_falls_back_to_eager_steps(monkeypatch):
    def refuse(self, work):
        raise graphs.CaptureError("not permitted")

    monkeypatch.setattr(graphs.CpuRecorder, "capture", refuse)
    with pytest.raises(Disagreement, match=r"fell back to eager.*not permitted"):
        checks.run_check(*GRAPHS)


def test_a_model_that_is_never_captured_and_warns_of_nothing(monkeypatch):
    monkeypatch.setattr(replay._Counted, "capturable", False, raising=False)
    with pytest.raises(Disagreement, match="fell back to eager"):
        checks.run_check(*GRAPHS)


def test_a_replay_that_goes_stale_after_the_check_at_load(monkeypatch):
    capture = graphs.CpuRecorder.capture

    def once(self, work):
        replays = [capture(self, work)]
        return lambda: replays.pop()() if replays else None

    monkeypatch.setattr(graphs.CpuRecorder, "capture", once)
    with pytest.raises(Disagreement, match="a replayed row of logits is off"):
        checks.run_check(*GRAPHS)


def test_tokens_that_are_lost_between_overlapped_steps(monkeypatch):
    monkeypatch.setattr(Runner, "carry", lambda self, tokens: None)
    with pytest.raises(Disagreement, match="overlapping"):
        checks.run_check(*GRAPHS)


def test_a_full_card_is_not_a_failure(monkeypatch):
    def full(device):
        raise torch.OutOfMemoryError

    monkeypatch.setitem(reference.CHECKS, "EXL2", full)
    assert checks.run_check("cpu", False, "reference", "EXL2").status == "warn"


def test_a_gpu_gets_every_probe_and_every_case_in_both_backends():
    listed = set(checks.list_checks("cuda:0", True))
    assert {("PTX", name) for name in PROBES} < listed
    assert {(backend_name, name) for backend_name in ("tuned", "portable") for name in cases.CASES} < listed
    assert {group for group, _ in checks.list_checks("cuda:0", False)} == {"reference"}


@marked(WIDE)
def test_turing_is_not_asked_for_instructions_that_it_lacks(monkeypatch):
    monkeypatch.setattr(launch.Target, "of", lambda device: launch.Target(75, 68))
    checks._check_primitive("mma_f16, Turing", DEVICE)
    with pytest.raises(checks._NotApplicable, match="sm_80"):
        checks._check_primitive("mma_f16", DEVICE)


@pytest.mark.slow
@pytest.mark.parametrize("backend_name", ["tuned", "portable"])
@pytest.mark.parametrize("name", cases.CASES)
@marked(WIDE)
def test_sound_kernels_pass_every_case_that_a_gpu_gets(name, backend_name):
    if VIRTUAL and re.search(r"4096|2048|delta-net|Mamba", name):
        pytest.skip("takes minutes on the virtual GPU")
    torch.manual_seed(0)
    checks._check_case(backend_name, name, DEVICE)
