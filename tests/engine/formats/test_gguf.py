"""GGUF's block types, against the gguf package on blocks from llama.cpp's quantizer."""

import pytest
import torch

from kodkod.engine.formats import blocks
from kodkod.engine.formats.cut import Cut, Scattered
from kodkod.engine.formats.embedding import find_embedding
from kodkod.engine.formats.gguf import matrices
from kodkod.engine.formats.gguf.blocks import TYPES, decode, repack
from kodkod.engine.formats.registry import find_linear
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.costs import Costs, unpacking_bytes
from kodkod.kernels.ops.recording.capture import CudaRecorder
from kodkod.kernels.ops.weights import column_blocks
from kodkod.kernels.reference.dequantize import dequantize
from tests.engine.formats.packed import BLOCKS, CPU, gguf_decoded, gguf_rows, gguf_sizes, gguf_stored
from tests.engine.loading.test_footprint import Peak
from tests.kernels.blocks.memory import held
from tests.kernels.device import DEVICE, wide
from tests.vectors import as_checkpoint, relative_error


@pytest.mark.parametrize("kind", TYPES)
def test_a_type_decodes_as_the_gguf_package_does(kind):
    assert (TYPES[kind].weights, TYPES[kind].nbytes) == gguf_sizes(kind)
    noise = torch.randint(256, BLOCKS[kind].shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    if kind == "MXFP4":
        noise[:, ::17].clamp_(max=254)  # the last exponent is refused
    for rows in (BLOCKS[kind], BLOCKS[kind][:1, : TYPES[kind].nbytes], noise):  # noise has codes that are never chosen
        with pytest.importorskip("numpy").errstate(all="ignore"):
            expected = gguf_decoded(kind, rows.contiguous())
        sane = expected.abs() < 1e30
        assert sane.float().mean() > 0.8
        torch.testing.assert_close(decode(kind, rows)[sane], expected[sane], rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("kind", TYPES)
def test_a_matrix_takes_about_as_much_as_its_file(kind, tmp_path):
    stored = gguf_stored(tmp_path, kind, rows := gguf_rows(kind, 1024, 256))
    factors = 4 * 1024 * kind.endswith("FP4")  # which a GPU adds
    assert held(stored.read(CPU)) == stored.nbytes(Costs())
    limit = 1.15 if kind[:3] in ("IQ1", "IQ2", "IQ3") else 1.06
    assert (stored.nbytes(Costs()) - factors - 4 * 256) / rows.nbytes <= limit


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "IQ2_XXS"])
def test_reading_needs_a_few_blocks_of_scratch(kind, tmp_path):
    stored = gguf_stored(tmp_path, kind, gguf_rows(kind, 8192, 4096))
    with Peak() as peak:
        stored.read(CPU)
    assert 0 < peak.bytes - stored.nbytes(Costs()) < unpacking_bytes(8192 * 4096) / 4


@pytest.mark.parametrize("kind", ["Q4_K", "Q2_K", "Q6_K", "Q5_1", "IQ2_XS", "IQ1_M", "NVFP4"])
def test_a_shard_may_start_and_end_inside_a_block(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "column_blocks", lambda depth, columns: column_blocks(depth, columns, 1))
    stored, picked = gguf_stored(tmp_path, kind, rows := gguf_rows(kind, 320, 768)), torch.randperm(320)[:192]
    expected = gguf_decoded(kind, rows)[picked]
    for inputs in (range(768), range(256, 768), range(384), range(384, 768), range(80, 400), range(288, 320)):
        part = stored.cut(Cut(inputs, Scattered(192, lambda: picked)))
        weights = part.read(CPU)
        assert relative_error(dequantize(weights), expected[:, inputs.start : inputs.stop]) < 1e-6
        assert held(weights) == part.nbytes(Costs())


@pytest.mark.parametrize("inputs", [range(768), range(384, 768)])
def test_reordered_inputs_and_a_scale_for_the_whole(inputs, tmp_path):
    features = torch.arange(768).view(2, 3, 128).transpose(0, 1).flatten()
    rows, expected = gguf_rows("Q5_K", 64, 768), torch.empty(64, 768)
    expected[:, features] = 0.3 * gguf_decoded("Q5_K", rows)
    stored = gguf_stored(tmp_path, "Q5_K", rows, gguf_inputs=features, gguf_scale=torch.tensor([0.3]))
    part = stored.cut(Cut(inputs, range(64)))
    assert relative_error(dequantize(weights := part.read(CPU)), expected[:, inputs.start :]) < 1e-6
    assert held(weights) == part.nbytes(Costs())


@pytest.mark.parametrize(("kind", "place"), [("Q4_K", 3), ("Q8_0", 1), ("MXFP4", 0)])
def test_a_scale_that_is_not_finite_is_refused(kind, place, tmp_path):
    rows = BLOCKS[kind].clone()
    rows[7, place] = 0xFF
    with pytest.raises(KodkodError, match="scales are not finite"):
        gguf_stored(tmp_path, kind, rows).read(CPU)


@pytest.mark.parametrize(("inputs", "message"), [(512, r"\[20, 432\] where \[20, 288\]"), (800, "not whole Q4_K")])
def test_rows_of_another_width_are_refused(inputs, message, tmp_path):
    with pytest.raises(KodkodError, match=message):
        find_linear(as_checkpoint(tmp_path, {"a.gguf_q4_k": BLOCKS["Q4_K"]}), "a", inputs, 20)


def table_of(folder, kind):
    return find_embedding(as_checkpoint(folder, {f"a.gguf_{kind.lower()}": BLOCKS[kind]}), "a", 20, 768)


@pytest.mark.parametrize("kind", TYPES)
def test_an_embedding_stays_packed(kind, tmp_path):
    stored, kernels = table_of(tmp_path, kind), Kernels(CPU, "reference")
    table = stored.load_for_lookup(kernels)
    for ids in ([19], [0, 7, 7, 3]):
        got = table(torch.tensor(ids, dtype=torch.int32))
        assert relative_error(got, gguf_decoded(kind, BLOCKS[kind])[ids]) < 1e-6
    assert table.pieces[0].nbytes <= min(stored.nbytes(kernels.costs), 1.3 * BLOCKS[kind].nbytes)


@pytest.mark.parametrize("kind", [wide("Q6_K")])
def test_a_gpu_repacks_its_matrices_and_its_table_itself(kind, tmp_path, monkeypatch):
    """A core of the host takes 3 to 8 ns a weight, which is minutes for a large model."""
    devices = []
    monkeypatch.setattr(matrices, "repack", lambda name, rows: devices.append(rows.device.type) or repack(name, rows))
    stored = table_of(tmp_path, kind)
    stored.packed.read(DEVICE)
    stored.load_for_lookup(Kernels(DEVICE, "reference"))
    assert devices == ["cuda", "cuda"]


@pytest.mark.parametrize(("kind", "backend"), [wide("Q6_K", "auto"), wide("IQ3_S", "auto"), wide("Q4_K", "reference")])
def test_a_graph_looks_packed_rows_up(kind, backend, tmp_path, caplog):
    table, expected = (
        table_of(tmp_path, kind).load_for_lookup(Kernels(DEVICE, backend)),
        gguf_decoded(kind, BLOCKS[kind]),
    )
    assert not caplog.text and all(piece.device == CPU for piece in table.pieces)
    for wanted in ([19], [5, 0, 18]):
        ids = torch.zeros(len(wanted), dtype=torch.int32, device=DEVICE)
        out = torch.zeros(len(wanted), 768, dtype=torch.float16, device=DEVICE)
        replay = CudaRecorder(DEVICE).capture(lambda ids=ids, out=out: out.copy_(table(ids)))
        ids.copy_(torch.tensor(wanted))
        replay()
        assert relative_error(out.cpu(), expected[wanted]) < 1e-3
