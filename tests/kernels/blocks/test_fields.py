"""Packing, cutting and decoding block-quantized matrices. The formats' tests hold the decoder to their oracles."""

from dataclasses import replace

import pytest
import torch

from kodkod.kernels.checks.random_weights import block_fields
from kodkod.kernels.ops.bits import pack, pack_bytes, unpack_bytes
from kodkod.kernels.ops.blocks.schemes import SCHEMES, integers
from kodkod.kernels.ops.blocks.weights import BlockFields, side_by_side
from kodkod.kernels.reference.blocks import decode_fields
from kodkod.kernels.reference.dequantize import dequantize
from tests.kernels.blocks.schemes import EVERY_SCHEME


@pytest.mark.parametrize("bits", range(1, 9))
def test_bytes_pack_as_words_do(bits: int) -> None:
    fields = torch.randint(1 << bits, (3, 64), dtype=torch.uint8)
    string = pack_bytes(fields, bits)
    assert torch.equal(string.view(torch.int32), pack(fields, bits))
    assert torch.equal(unpack_bytes(string, bits), fields)
    assert torch.equal(unpack_bytes(pack_bytes(fields[:, :5], bits), bits)[:, :5], fields[:, :5])


@pytest.mark.parametrize("name", EVERY_SCHEME)
def test_packing_joining_and_cutting_keep_the_weights(name: str) -> None:
    for depth, outputs in (32, 1), (608, 5):
        fields = block_fields(EVERY_SCHEME[name], depth, outputs).pack().fields()
        plain, packed = decode_fields(fields), fields.pack()
        assert torch.equal(dequantize(side_by_side([packed, packed])), torch.cat([plain, plain]))
        sizes = [tensor.nbytes for key, tensor in packed.by_column.items() if key != "factors"]
        assert sum(sizes) == outputs * packed.scheme.column_bytes(depth)
    for runs in torch.arange(3, 19), torch.tensor([12, 13, 14, 15, 0, 1, 2, 3, 8, 9]):
        cut = dequantize(fields.take_inputs(runs).pack())
        assert torch.equal(cut, plain.view(outputs, -1, 32)[:, runs].flatten(1))
    assert fields.take_inputs(torch.arange(8, 19)).scheme == fields.scheme


def test_fp8_codes_are_torchs() -> None:
    codes = torch.arange(256, dtype=torch.uint8)[None]
    expected = codes.view(torch.float8_e4m3fn).float()
    plain = decode_fields(BlockFields(SCHEMES["FP8"], codes, scales=torch.ones(1, 2)))
    assert torch.equal(plain[expected.isfinite()], expected[expected.isfinite()])


def test_scales_outside_the_range_of_fp16_stay_exact() -> None:
    fields = block_fields(integers(4, 32, zeros=True), 128, 3)
    scales = ((0.5 + torch.rand(3, 4)) * torch.tensor([[1e-12], [1e8], [0]])).bfloat16()
    fields = replace(fields, scales=scales)
    assert torch.equal(dequantize(fields.pack()), decode_fields(fields))
