"""The trellis search against ExLlamaV3's own encodings."""

import pytest
import torch
from safetensors.torch import load_file

from kodkod.kernels.cpu.viterbi import CpuSearch
from kodkod.kernels.gpu.portable import viterbi as portable
from kodkod.kernels.reference.dequantize import codebook_values, trellis_states
from kodkod.kernels.viterbi import disagreement, pack_states, step_bits, tile_search
from tests import tiny
from tests.kernels.device import DEVICE, VIRTUAL, WIDE, marked, slow_if_virtual

TILES = load_file(tiny.VECTORS / "exl3" / "viterbi_tiles.safetensors")
CASES = sorted(name.removesuffix(".input") for name in TILES if name.endswith(".input"))
CPU = torch.device("cpu")


def parse(case):
    codebook, rate = case.split("_k")
    return codebook, float(rate.replace("p", "."))


def error_ratio(case, states):
    """Of the packed ring's error to upstream's. A ring that does not close decodes to other states."""
    codebook, rate = parse(case)
    decoded = trellis_states(pack_states(states.cpu(), rate))
    assert torch.equal(decoded, states.cpu().long())
    tiles, upstream = (TILES[case + part][: len(states)].float() for part in (".input", ".expected_values"))
    return float((codebook_values(codebook, CPU)[decoded] - tiles).square().sum() / (upstream - tiles).square().sum())


@pytest.mark.parametrize("case", CASES)
def test_packing_gives_upstreams_words(case):
    words = TILES[case + ".trellis"].view(torch.int32)
    assert torch.equal(pack_states(trellis_states(words).int(), parse(case)[1]), words)


@pytest.mark.parametrize("case", CASES)
def test_the_cpu_matches_upstreams_error(case):
    states = tile_search(*parse(case), CPU)(TILES[case + ".input"].float())
    assert error_ratio(case, states) == pytest.approx(1, abs=0.01)


def test_threads_do_not_change_the_result(monkeypatch):
    tiles, results = torch.randn(7, 256, generator=torch.Generator().manual_seed(0)), []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(tile_search("mul1", 3.5, CPU)(tiles))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("case", "tiles"),
    [
        slow_if_virtual("mul1_k3p5", 1),
        *(pytest.param(case, 2 if VIRTUAL else None, marks=pytest.mark.slow) for case in CASES),
    ],
)
@marked(WIDE)
def test_triton_matches_upstreams_error(case, tiles):
    codebook, rate = parse(case)
    search = portable.TritonSearch(codebook_values(codebook, DEVICE), step_bits(rate))
    assert error_ratio(case, search(TILES[case + ".input"][:tiles].float().to(DEVICE))) == pytest.approx(1, abs=0.01)


@pytest.mark.gpu(real=True)
@pytest.mark.parametrize("rate", [1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8])
def test_a_gpu_takes_more_tiles_than_it_has_programs(rate):
    search, values = tile_search("mul1", rate, DEVICE), codebook_values("mul1", CPU)
    assert isinstance(search, portable.TritonSearch)
    tiles = torch.randn(1500, 256, generator=torch.Generator().manual_seed(0))
    found = search(tiles.to(DEVICE)).cpu(), tile_search("mul1", rate, CPU)(tiles)
    error, expected = ((values[trellis_states(pack_states(states, rate))] - tiles).square().sum() for states in found)
    assert float(error) == pytest.approx(float(expected), rel=0.002)


def test_a_wrong_or_failing_search_is_noticed():
    def failing(tiles):
        raise RuntimeError("no kernel image")

    values = codebook_values("mul1", CPU)
    right = CpuSearch(values, (4, 4))
    assert disagreement(right, right, values, 4) is None
    assert "has an error of" in disagreement(lambda tiles: right(tiles).roll(1, 0), right, values, 4)
    assert "no kernel image" in disagreement(failing, right, values, 4)
