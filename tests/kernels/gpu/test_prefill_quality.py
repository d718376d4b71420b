"""What FP16 sums and int8 add to a real model's KL divergence.

Every matrix of the layers goes through the compiled kernels that scale or round its inputs and multiply its tile. The
rest of the model is transformers', in float32. The baseline has the same FP16 operands and results, with float32 sums.

A trellis search would take hours, so for EXL3 the converter's rotated weights are rounded to the codebook's nearest
values, and their int8 tile is made here. `test_int8_tiles_are_the_nearest_steps` holds the kernel to that rounding.
"""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from kodkod.engine.loading.calibration_text import sample_tokens
from kodkod.hub.cache import fetch_model
from kodkod.hub.repository import Repository
from kodkod.kernels.gpu.prefill.rows import largest_weight, rounded_rows, scaled_rows
from kodkod.kernels.gpu.prefill.tiles import multiply_tile
from kodkod.kernels.gpu.tuned.candidates import int8_steps
from kodkod.kernels.reference.dequantize import codebook_values
from kodkod.kernels.reference.hadamard import hadamard
from kodkod.quantize.exl3.trellis import RATES, _find_scales
from tests.kernels.device import DEVICE

pytestmark = [pytest.mark.slow, pytest.mark.gpu]


def product(way, x, tile):
    """float16 [rows, depth] and [columns, depth], on the CPU."""
    if way == "standard":
        return (x.float() @ tile.float().T).half()
    out, x = torch.empty(len(x), len(tile), dtype=torch.float16, device=DEVICE), x.to(DEVICE)
    if way == "int8":
        steps = int8_steps("mul1")
        multiply_tile(rounded_rows(x, 1 / steps), (tile.float() * steps).round().to(DEVICE, torch.int8), out)
    else:
        multiply_tile(scaled_rows(x, float(largest_weight(tile)), in_place=False), tile.to(DEVICE), out)
    return out.cpu()


def plain(weight):
    """As the tiles of EXL2, GPTQ and unquantized matrices are."""
    tile = weight.half()
    return lambda way, x: product(way, x.half(), tile).float()


def rotated(weight):
    scales, gain = _find_scales(weight, torch.ones(len(weight))), RATES[4.0][0]
    values = codebook_values("mul1", torch.device("cpu")).float().unique()
    inner = scales.divide(weight, 0).T.contiguous() * gain
    tile = values[torch.bucketize(inner, (values[1:] + values[:-1]) / 2)].half()

    def linear(way, x):
        inputs = hadamard(F.pad(x, (0, tile.shape[1] - x.shape[1])) * scales.inputs / gain, 128).half()
        return (hadamard(product(way, inputs, tile).float(), 128) * scales.outputs)[:, : len(weight)]

    return linear


@torch.no_grad()
def divergences(folder, tokens, form, *ways):
    """The mean KL divergence of each way from the baseline, and that of the baseline from the float32 model."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    linears = {each: form(each.weight) for each in model.model.layers.modules() if isinstance(each, torch.nn.Linear)}

    def logprobs(way=None):
        for module, linear in linears.items() if way else ():
            module.forward = lambda x, linear=linear: linear(way, x.flatten(0, 1)).unflatten(0, x.shape[:2])
        return model(tokens).logits.log_softmax(-1)

    def divergence(expected, got):
        return float((expected.exp() * (expected - got)).sum(-1).mean())

    exact, baseline = logprobs(), logprobs("standard")
    return *(divergence(baseline, logprobs(way)) for way in ways), divergence(exact, baseline)


@pytest.mark.parametrize(("way", "form", "limit"), [("fp16-sums", plain, 1e-4), ("int8", rotated, 3e-3)])
def test_the_divergence_that_a_product_adds(way, form, limit):
    folder = fetch_model(Repository("HuggingFaceTB/SmolLM2-135M-Instruct"))
    added, baseline = divergences(folder, torch.tensor([sample_tokens(folder, 49152)[:256]]), form, way)
    print(f"{way} adds {added:.7f} to a baseline of {baseline:.7f}")
    assert 0 < added <= limit
    assert baseline < 0.01  # the model is still itself
