"""Fitted keys in every backend, against plain attention in float64."""

import dataclasses

import pytest
import torch

from kodkod.engine.loading.key_calibration import calibrate_layer, query_squares, score_error
from kodkod.kernels.checks import dense
from kodkod.kernels.ops.attention import FEW_TERMS, Prefill, Rotary, paged_step
from tests.kernels.device import DEVICE, WIDE, marked, target
from tests.kernels.test_attention import BACKENDS, TUNING, OneSplit, backend, spec_of, textbook
from tests.vectors import relative_error

SPEC = dataclasses.replace(spec_of(head_dim=64, window=34, bits=(4, 16)), key_bias=True)
PAIRS = {"few": [0, 1, 15, 16, 30, 31], "all": list(range(32))}
TOKENS, FAR = 38, 100_000
MAGNITUDE = 1.1  # of the tables, as under YaRN


def biased(pairs, seed, tokens=TOKENS):
    """Keys with a bias of about 40 in these rotary pairs, and none at the first token, as at a real model's."""
    generator = torch.Generator().manual_seed(0)
    bias = torch.zeros(1, 2, 32)
    bias[..., pairs] = 40 * torch.randn(1, 2, len(pairs), generator=generator)
    q, k, v = (torch.randn(tokens, heads, 64, generator=generator.manual_seed(seed + heads)) for heads in (2, 1, 3))
    k[1:] += bias.flatten(1)
    return (q / 4).half(), k.half(), v[:, :1].half()


def fit_for(pairs, spec=SPEC):
    q, k, _ = biased(pairs, 100, 320)
    return calibrate_layer(spec, k.float(), query_squares(spec, q.float()))


def angles_to(end):
    return torch.outer(torch.arange(end).double(), 1e6 ** (-torch.arange(32).double() / 32))


def turned(x, angles):
    pairs = torch.complex(x[..., :32].double(), x[..., 32:].double()) * (MAGNITUDE * torch.exp(1j * angles))[:, None]
    return torch.cat([pairs.real, pairs.imag], -1)


def errors(backend_name, inputs, start, fit):
    """Of a prefill and of a decode, for tokens from position `start`. Past 0, only full windows count."""
    angles = angles_to(start + TOKENS)
    rotary = Rotary(*((MAGNITUDE * x).float().to(DEVICE) for x in (angles.cos(), angles.sin())))
    cache = backend(backend_name, dataclasses.replace(target(TUNING), multiprocessors=1)).attention(
        SPEC, 3, rotary, None
    )
    cache.calibration = cache.calibration if fit is None else fit.to(DEVICE)
    table = torch.tensor([[0] * (start // 32) + [2, 1]], dtype=torch.int32, device=DEVICE)
    got = []
    for rows, decodes in ((slice(0, TOKENS - 1), 0), (slice(TOKENS - 1, TOKENS), 1)):
        step = paged_step((Prefill(rows.stop - rows.start, start + rows.stop),), decodes, table, 32)
        got.append(cache(*(x[rows].flatten(1).to(DEVICE) for x in inputs), step))
    q, k, v = inputs
    expected, first = textbook(SPEC, turned(q, angles[start:]), turned(k, angles[start:]), v), 33 * bool(start)
    return relative_error(got[0][first:], expected[first:-1]), relative_error(got[1], expected[-1:])


@pytest.mark.parametrize("start", [pytest.param(0, marks=pytest.mark.slow), FAR])
@pytest.mark.parametrize("pairs", PAIRS)
@pytest.mark.parametrize("backend_name", BACKENDS)
@marked(WIDE)
def test_huge_biases_cost_fitted_keys_nothing_at_any_position(backend_name, pairs, start):
    inputs = biased(PAIRS[pairs], 0)
    assert max(errors(backend_name, inputs, start, fit_for(PAIRS[pairs]))) < 0.05  # rounding moves a score by 0.03
    assert errors("reference", inputs, start, None)[0] > 0.15


@pytest.mark.parametrize("backend_name", BACKENDS)
@marked(WIDE)
def test_the_first_token_gets_its_own_centre_back(backend_name):
    spec = dataclasses.replace(SPEC, window=None)
    q, k, v = biased([31], 0, 3)
    q[:, 1] = -q[:, 0]  # so that one head prefers the first token, and the other avoids it
    angles = angles_to(32)
    rotary = Rotary(*((MAGNITUDE * x).float().to(DEVICE) for x in (angles.cos(), angles.sin())))
    cache = backend(backend_name).attention(spec, 1, rotary, None)
    cache.calibration, table = fit_for([31]).to(DEVICE), torch.zeros(1, 1, dtype=torch.int32, device=DEVICE)
    steps = [paged_step((span,), decodes, table, 32) for span, decodes in ((Prefill(2, 2), 0), (Prefill(1, 3), 1))]
    got = [cache(*(x[step.positions.cpu()].flatten(1).to(DEVICE) for x in (q, k, v)), step) for step in steps]
    assert relative_error(torch.cat(got), textbook(spec, turned(q, angles[:3]), turned(k, angles[:3]), v)) < 0.03


def test_every_pair_gets_a_term_only_where_a_few_would_not_do():
    assert sorted(fit_for(PAIRS["few"]).key_mean[0, :32].abs().topk(6).indices.tolist()) == PAIRS["few"]
    assert fit_for(PAIRS["few"]).terms.shape[1] == FEW_TERMS < 32 < fit_for(PAIRS["all"]).terms.shape[1]
    unbiased = dataclasses.replace(SPEC, key_bias=False)  # whose kernels are tried with few terms alone
    assert fit_for(PAIRS["all"], unbiased).terms.shape[1] == FEW_TERMS


@pytest.mark.parametrize("value", [0.0, 6e4, torch.inf, torch.nan])
def test_any_sample_gives_a_usable_fit(value):
    q, k, _ = (x.float() for x in biased([3], 0))
    q[..., :40], k[..., 20:] = value, value
    fit = calibrate_layer(SPEC, k, query_squares(SPEC, q))
    assert all(x.isfinite().all() for x in fit) and 1 / 16 <= fit.scale.min() <= fit.scale.max() <= 16


def test_the_predicted_error_is_that_of_plain_rounding():
    q, k, _ = (x.float() for x in biased([], 0, 320))
    top = k.view(-1, 32).abs().amax(1, keepdim=True)  # normal values are as normal after a rotation
    rounded = (((k.view(-1, 32) / top * 8).floor().clamp(max=7) + 0.5) / 8 * top).view_as(k)
    measured = float((torch.einsum("qhd,kd->hqk", q, (rounded - k)[:, 0]) * SPEC.scale).std())
    assert score_error(SPEC, fit_for([]), q, k) == pytest.approx(measured, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(("backend_name", "capability"), [("tuned", 75), ("tuned", 86), ("portable", 86)])
@pytest.mark.parametrize(("head_dim", "bits"), [(8, (4, 4)), (80, (3, 5)), (128, (4, 4)), (256, (8, 4))])
@marked(WIDE)
def test_both_sizes_of_fit_pass_the_check_at_load(backend_name, capability, head_dim, bits):
    spec = dataclasses.replace(spec_of(4, 2, head_dim, bits=bits, page_size=64), key_bias=True)
    dense.check_attention(backend(backend_name, OneSplit(capability, 1)), spec, True, DEVICE)
