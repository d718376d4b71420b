"""Calibrates a quantized KV cache for its model, by reading a fixed text as the model loads.

The text goes through one block at a time, with plain attention in place of the cache, which is never written.

The rotation spreads a key's rounding error evenly over its dimensions, in proportion to the key's size. With K and Q
the mean squares of a rotary pair in centred keys and in queries, and s its scale, a score's error therefore has the
variance sum(K / s^2) * sum(Q * s^2). That is least at s = (K / Q)^(1/4), where the error is sum(sqrt(K * Q)).

The mean is taken in each head's 7 pairs that gain most, or in all if key biases would leave 1.5 times the error. The
first token has its own mean. Gemma 2's capped scores allow none.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kodkod.engine.batch import Batch
from kodkod.engine.devices.copies import moved
from kodkod.engine.layers.attention import Attention
from kodkod.engine.layers.block import Block
from kodkod.engine.layers.model import Segment
from kodkod.engine.layers.rotary import RotaryTables
from kodkod.kernels.ops.attention import FEW_TERMS, AttentionSpec, Cache, KeyCalibration, PagedStep, Prefill, Rotary
from kodkod.kernels.reference.attention import key_and_value_heads, query_heads, turn, turn_queries
from kodkod.kernels.reference.linear import saturate
from kodkod.kernels.reference.sdpa import attend_span, first_visible

logger = logging.getLogger(__name__)

_STEP = 64  # tokens. Fixed, so that no setting changes the result, and small, so that any plan has room for it
_USUAL_ERROR, _HARMFUL_ERROR = 0.25, 0.5  # in an attention score. The worst layer of SmolLM2 has 0.22 with 4-bit keys
_SCALE_RANGE = 16.0  # either way, so that scaled queries and keys stay well inside FP16
_FLOOR = 0.01  # of a head's median mean square: a pair that the sample leaves idle may wake up on other text
_ROUNDING = 1.4  # the error of b-bit codes for 32 normal values, in 2^-b of their deviation
_WORTH_ALL_TERMS = 1.5  # how many times larger a head's error must be without them


class _RecordingCache(Cache):
    """Unquantized attention for one sequence, which keeps the queries and keys that `cache` would be given."""

    def __init__(self, cache: Cache, rotary: Rotary) -> None:
        super().__init__(cache.spec, rotary, cache.norms)
        self._rotary, self.sinks = rotary, cache.sinks
        self.queries: list[Tensor] = []
        self.keys: list[Tensor] = []
        self._values: list[Tensor] = []

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, step: PagedStep) -> Tensor:
        k, v = key_and_value_heads(k, v, self.spec, self.norms)
        self.keys.append(k)
        self._values.append(v)
        return self.read(q, step)

    def read(self, q: Tensor, step: PagedStep) -> Tensor:
        self.queries.append(heads := query_heads(q, self.spec, self.norms))
        keys, values = (torch.cat(each[: len(self.queries)]) for each in (self.owner.keys, self.owner._values))
        positions = torch.arange(len(keys), device=q.device)
        heads, keys = turn_queries(heads, self._rotary, positions[-len(q) :]), turn(keys, self._rotary, positions)
        start = first_visible(self.spec, len(q), len(keys))
        return saturate(attend_span(self.spec, heads, keys[start:], values[start:], self.sinks).flatten(1), q.dtype)


@torch.inference_mode()
def calibrate_keys(segments: Sequence[Segment], sample: Sequence[int]) -> list[KeyCalibration]:
    """Each attention layer's calibration, on the CPU. All ranks call this, and rank 0's `sample` counts."""
    if not any(isinstance(block.attention, Attention) for segment in segments for block in segment.blocks):
        return []  # latent attention keeps its rotary keys in FP16
    tokens = torch.split(torch.tensor(sample, dtype=torch.int32, device=segments[0].device), _STEP)
    first = replace(segments[0], stem=segments[0].stem and segments[0].stem.unfused())
    lenders: dict[Cache, _RecordingCache] = {}
    hidden = [first.embed(part) for part in tokens]
    calibrations, errors = [], []
    for segment in segments:
        hidden = [moved(part, segment.device) for part in hidden]
        tables = RotaryTables(len(sample), segment.device, len(sample))
        for block in segment.blocks:
            if not isinstance(attention := block.attention, Attention):
                hidden = _run_block(segment, block, hidden, tokens)
                errors.append(0.0)
                continue
            rotary = tables.of(attention.rope)
            recorder, shard = _RecordingCache(attention.attender, rotary), attention.head_shard
            if attention.reader is not None:
                recorder.read_from(lenders[attention.reader.owner])
            elif recorder.spec.lends:
                lenders[attention.attender] = recorder
            hidden = _run_block(segment, replace(block, attention=replace(attention, cache=recorder)), hidden, tokens)
            if attention.reader is not None:
                errors.append(0.0)
                continue
            spec, q, k = recorder.spec, torch.cat(recorder.queries), torch.cat(recorder.keys)
            squares = query_squares(spec, q)
            calibration = calibrate_layer(spec, k, squares if shard is None else shard.add_up(squares))
            alike = (rotary.cos[0] == rotary.cos[0, 0]).repeat(2).cpu()
            calibrations.append(calibration._replace(first=torch.where(alike, calibration.first, calibration.key_mean)))
            errors.append(score_error(spec, calibrations[-1], q, k))
    _warn_if_coarse(spec, errors)
    return calibrations


def _warn_if_coarse(spec: AttentionSpec, errors: list[float]) -> None:
    worst = max((error for error in errors if math.isfinite(error)), default=0.0)
    if worst > _HARMFUL_ERROR:
        bits = spec.key_bits + math.ceil(math.log2(worst / _USUAL_ERROR))
        logger.warning(
            f"{spec.key_bits}-bit keys are coarse for this model: they move the attention scores of layer "
            f"{errors.index(worst)} by about {worst:.1f}. If replies suffer, set cache_mode to "
            f"{f'{bits},{spec.value_bits}' if bits <= 8 else 'FP16'}."
        )


def _run_block(segment: Segment, block: Block, parts: Sequence[Tensor], tokens: Sequence[Tensor]) -> list[Tensor]:
    """Runs a block on a sequence's pieces. Fused operations use the reference, as they are not yet self-checked."""
    plain, unused = segment.only(block.with_kernels(block.attention.kernels.unfused())), torch.empty(0)
    results, length = [], 0
    for hidden, own in zip(parts, tokens, strict=True):
        source, target = (hidden.new_full((1,), slot, dtype=torch.int32) for slot in (min(length, 1), 1))
        length += len(hidden)
        step = PagedStep(unused, unused, unused, unused, 0, (Prefill(len(hidden), length),), (source, target))
        results.append(plain(hidden, Batch(moved(own, segment.device), step, unused)))
    return results


def query_squares(spec: AttentionSpec, q: Tensor) -> Tensor:
    """The squares of q [T, heads, head_dim], summed over tokens and each KV head's queries: [kv_heads, head_dim]."""
    return torch.unflatten(q[1:], 1, (spec.kv_heads, -1)).square().sum((0, 2))


def calibrate_layer(spec: AttentionSpec, k: Tensor, squares: Tensor) -> KeyCalibration:
    """One layer's calibration, on the CPU, from a sequence's first keys k [T, kv_heads, head_dim] before RoPE and its
    `query_squares`. A head's key means and scales depend on no other head."""
    k, squares, cpu = k.cpu().double(), squares.cpu().double(), torch.device("cpu")
    if not (k.isfinite().all() and squares.isfinite().all()):  # its requests will say that the model is damaged
        return KeyCalibration.neutral(spec, cpu)
    mean = k[1:].mean(0)
    queries, centred = _floored(_by_pair(squares)), _floored(_by_pair((k[1:] - mean).square().mean(0)))
    whole = centred + _by_pair(mean.square())

    uncentred, least = (whole * queries).sqrt(), (centred * queries).sqrt()
    pairs = (least - uncentred).argsort(dim=1, stable=True)[:, : FEW_TERMS - 1]
    chosen = torch.zeros_like(least, dtype=torch.bool).scatter_(1, pairs, True)
    needs_all = (torch.where(chosen, least, uncentred).sum(1) > _WORTH_ALL_TERMS * least.sum(1)) & spec.key_bias
    chosen[needs_all] = True
    first = k[0].float()
    if spec.softcap is not None:  # key means come back less a constant, which a softmax ignores but a cap does not
        chosen, first = torch.zeros_like(chosen), torch.zeros_like(first)
    terms = KeyCalibration.neutral(spec, cpu, spec.term_counts[-1] if needs_all.any() else FEW_TERMS).terms
    if terms.shape[1] <= spec.head_dim // 2:
        terms[:, 1:] = 1 + pairs

    scale = (torch.where(chosen, centred, whole) / queries) ** 0.25
    scale = (scale / scale.median(1, keepdim=True).values).clamp(1 / _SCALE_RANGE, _SCALE_RANGE)
    return KeyCalibration((mean * chosen.repeat(1, 2)).float(), first, scale.float(), terms)


def score_error(spec: AttentionSpec, calibration: KeyCalibration, q: Tensor, k: Tensor) -> float:
    """The deviation in nats that rounding the keys still gives this sample's scores, as a mean over the heads."""
    q, k, scale = q[1:].cpu().float(), k[1:].cpu().float(), calibration.scale.repeat(1, 2)
    keys = ((k - calibration.key_mean) / scale).square().sum(2).mean(0) / spec.stored_dim
    queries = (torch.unflatten(q, 1, (spec.kv_heads, -1)) * scale[:, None]).square().sum(3).mean(0)
    return float((keys[:, None] * queries).sqrt().mean()) * spec.scale * _ROUNDING / (1 << spec.key_bits)


def _by_pair(squares: Tensor) -> Tensor:
    return torch.unflatten(squares, 1, (2, -1)).sum(1)


def _floored(squares: Tensor) -> Tensor:
    return squares + _FLOOR * squares.median(1, keepdim=True).values + 1e-12
