"""Prefill attention straight from the KV tiles, with a running softmax.

A program takes a block of *queries* of one KV head: a prompt's tokens in order, and each token's heads side by side. It
unpacks each KV tile once for all of them, a thread to each 32-bit word of a plane, while the next tile is on its way.

A short prompt on a long context has too few blocks to fill a card, so the context is split too. Each split stores its
result, and the last to arrive adds them up in order.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.primitives import hadamard, is_last, log2, to_half
from kodkod.kernels.gpu.portable.decode import capped, sink_score
from kodkod.kernels.gpu.portable.key_calibration import KeyMeans
from kodkod.kernels.gpu.portable.kv_cache import KEY, VALUE, CacheLayout, Sinks, tile_index
from kodkod.kernels.gpu.portable.spans import find_span, spans_of
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.ops.attention import FEW_TERMS, KV_TILE, AttentionSpec, PagedStep
from kodkod.kernels.reference.sdpa import first_visible

_WARP_QUERIES = 16
_MAX_SPLITS = 16
_SPLIT_TILES = 8  # at least
_FEW, _LEAST_SHARE = tl.constexpr(FEW_TERMS), tl.constexpr(_SPLIT_TILES)


class PackedPrefill:
    """One layer's launches of `attend_pages`."""

    def __init__(self, spec: AttentionSpec, target: Target, device: torch.device) -> None:
        self._spec, self._warps = spec, 4 if spec.stored_dim <= 128 else 8  # a thread for each word
        self._programs = 8 // self._warps * target.multiprocessors  # that fill the card
        self._hopper = target.capability // 10 == 9
        self._tickets = torch.zeros(self._programs, dtype=torch.int32, device=device)

    @staticmethod
    def serves(spec: AttentionSpec, target: Target) -> bool:
        """On Turing, `tl.dot` does without the tensor cores. Wider heads would not fit the shared memory."""
        return not target.turing and spec.stored_dim <= (128 if len(spec.term_counts) > 1 else 256)

    def __call__(
        self,
        cache: Tensor,
        layout: CacheLayout,
        queries: Tensor,
        key_means: tuple[KeyMeans, ...],
        sinks: tuple[Sinks, ...],
        step: PagedStep,
        out: Tensor,
    ) -> None:
        """Fills the prefills' rows of out, float16 [T, heads, head_dim], from what `append_tokens` has stored."""
        spec, block = self._spec, self._warps * _WARP_QUERIES
        pages = step.tables, step.lengths, step.tables.stride(0)
        for index, spans in enumerate(spans_of(step, len(queries), step.lengths)):
            blocks = spans.blocks(layout.queries, block)
            splits = min(self._programs // (blocks * spec.kv_heads), _MAX_SPLITS)
            if step.prefills:  # so that the splits' results take no more memory than the unpacked context would
                length = step.prefills[index].length
                visible = length - first_visible(spec, spans.rows, length)
                splits = min(splits, visible // max(_SPLIT_TILES * KV_TILE, blocks * block))
            entries = spec.kv_heads * blocks * splits * block if splits > 1 else 1
            partial = queries.new_empty(entries, spec.stored_dim)
            merging = partial, partial.new_empty(entries, dtype=torch.float32), self._tickets
            scoring = spec.reach, spec.scale * math.log2(math.e), key_means, sinks
            arguments = queries, out, *pages, *scoring, *merging, *spans, layout, block, self._hopper
            grid = spec.kv_heads, blocks, max(splits, 1)
            launch(attend_pages, grid, cache, *arguments, num_warps=self._warps, num_stages=1, maxnreg=255)


@triton.jit
def side_by_side(values):
    """Takes N tensors [W], and returns [W, N]. Each row stays in its thread's registers."""
    COUNT: tl.constexpr = len(values)
    for _ in tl.static_range(log2(COUNT)):
        joined = ()
        for index in tl.static_range(len(values) // 2):
            joined += (tl.join(values[index], values[index + len(values) // 2]),)
        values = joined
    return tl.reshape(values[0], (values[0].numel // COUNT, COUNT))


@triton.jit
def _fetch(kv_tile, PART: tl.constexpr, L: tl.constexpr):
    """The planes as 32-bit words [dim_block], and the scales of each word. Spare groups repeat the last one."""
    word, GROUPS = tl.arange(0, L.dim_block), L.dim_block // 32
    if PART == KEY:
        token, group = word // GROUPS, tl.minimum(word % GROUPS, L.groups - 1)
        cell = (token // 4 * L.groups + group) * 4 + token % 4
    else:
        cell = tl.minimum(word // 32, L.groups - 1) * 32 + word % 32
    words, planes, scales = kv_tile.to(tl.pointer_type(tl.int32)), (), ()
    BITS: tl.constexpr = L.bits[PART]
    for plane in tl.static_range(BITS):
        planes += (tl.load(words + L.planes[PART] // 2 + plane * 32 * L.groups + cell),)
    if BITS < 16:
        if PART == KEY:
            scales = (tl.load(kv_tile + L.scales[KEY] + cell),)
        else:
            scales = (tl.load(words + L.scales[VALUE] // 2 + cell // 32 * 16 + cell % 16),)
    return planes, scales


@triton.jit
def _half(word, HALF: tl.constexpr):
    """The low or high 16 bits."""
    return (word >> 16 * HALF).to(tl.int16)


@triton.jit
def _narrow(x, NOW: tl.constexpr):
    """float16, from float32 or from its bits. An operand is narrowed before it is put together, or its wider form would
    pass through shared memory. For Hopper it is narrowed after, or Triton 3.9 would fail to reshape it there."""
    if NOW:
        x = x.to(tl.float16, bitcast=x.dtype == tl.int16)
    return x


@triton.jit
def _moved(word, FROM: tl.constexpr, COUNT: tl.constexpr, TO: tl.constexpr):
    """COUNT bits of a word, in another place."""
    shifted = word >> FROM - TO if FROM >= TO else word << TO - FROM
    return shifted & ((1 << COUNT) - 1 << TO)


@triton.jit
def _level(planes, HALF: tl.constexpr, FIELD: tl.constexpr):
    """3 plus a code's value at a scale of 1. The code is the top of this float32's mantissa, so nothing converts."""
    BITS: tl.constexpr = len(planes)
    PLANE: tl.constexpr = FIELD * BITS // 16
    OFFSET: tl.constexpr = FIELD * BITS % 16
    LOW: tl.constexpr = BITS if OFFSET + BITS <= 16 else 16 - OFFSET
    level = _moved(planes[PLANE], 16 * HALF + OFFSET, LOW, 23 - BITS) | (0x40000000 + (1 << 22 - BITS))
    if LOW < BITS:
        level |= _moved(planes[PLANE + 1], 16 * HALF, BITS - LOW, 23 - BITS + LOW)
    return level.to(tl.float32, bitcast=True)


@triton.jit
def _unpack(fetched, PART: tl.constexpr, L: tl.constexpr, HOPPER: tl.constexpr):
    """The values of `read_kv_tile`. A word's halves are two chunks of a key, or one chunk of two tokens' values."""
    planes, scales = fetched
    values = ()
    for half in tl.static_range(2):
        if len(planes) == 16:
            for field in tl.static_range(16):
                values += (_narrow(_half(planes[field], half), not HOPPER),)
        else:
            scale = _narrow(_half(scales[0], 0 if PART == KEY else half), True).to(tl.float32)
            for field in tl.static_range(16):
                values += (_narrow(tl.fma(_level(planes, half, field), scale, -3.0 * scale), not HOPPER),)
    if PART == KEY:
        tile = side_by_side(values)
    else:
        tile = tl.permute(tl.reshape(side_by_side(values), (L.dim_block // 16, 4, 4, 2, 16)), (1, 3, 2, 0, 4))
    return _narrow(tl.reshape(tile, (32, L.dim_block)), HOPPER)


@triton.constexpr_function
def _later_terms(terms):
    return max(FEW_TERMS, 1 << (terms - FEW_TERMS - 1).bit_length())


@triton.jit
def _load_terms(key_means, entry, kv_head, FIRST: tl.constexpr, COUNT: tl.constexpr, L: tl.constexpr):
    """Some terms' coefficients [queries, 2 * COUNT], and their waves in the first KV tile, as words [32, COUNT]."""
    index, term = 2 * FIRST + tl.arange(0, 2 * COUNT)[None, :], FIRST + tl.arange(0, COUNT)[None, :]
    coefficients = tl.load(key_means.coefficients + entry * (2 * L.terms) + index, index < 2 * L.terms, other=0.0)
    row = tl.load(key_means.terms + kv_head * L.terms + term, term < L.terms, other=0)
    return coefficients, key_means.waves.to(tl.pointer_type(tl.int32)) + 32 * row + tl.arange(0, 32)[:, None]


@triton.jit
def _attend_tiles(
    pages, queries, terms, position, window, scale, start, first, end, L: tl.constexpr, HOPPER: tl.constexpr
):
    """Continues a softmax from its largest score and total weight. Returns its result, and its denominator's log."""
    largest, total = start
    cache, table, kv_head = pages
    sums, totals = tl.zeros(queries.shape, tl.float32), total + tl.zeros((1, 1 if HOPPER else 8), tl.float32)
    kv_tile = cache + tile_index(tl.load(table + first // L.page_tiles), first, kv_head, L) * L.size
    keys = _fetch(kv_tile, KEY, L)
    for index in tl.range(first, end, disable_licm=True):
        following = tl.minimum(index + 1, end - 1)
        page, values = tl.load(table + following // L.page_tiles), _fetch(kv_tile, VALUE, L)
        waves = ()
        for part in tl.static_range(len(terms)):
            waves += (tl.load(terms[part][1] + index * (32 * L.wave_rows)),)
        scores = tl.dot(queries, tl.trans(_unpack(keys, KEY, L, HOPPER)))
        kv_tile = cache + tile_index(page, following, kv_head, L) * L.size
        keys = _fetch(kv_tile, KEY, L)
        for part in tl.static_range(len(terms)):
            cos, sin = _narrow(_half(waves[part], 0), not HOPPER), _narrow(_half(waves[part], 1), not HOPPER)
            turns = _narrow(tl.interleave(cos, sin), HOPPER)
            scores = tl.dot(terms[part][0], tl.trans(turns), scores)
        age = position - 32 * index - tl.arange(0, 32)[None, :]
        scores = tl.where(age.to(tl.uint32) < window.to(tl.uint32), capped(scores * scale, L), -1e30)
        top = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
        decay, weights = tl.exp2(largest - top), tl.exp2(scores - top).to(tl.float16)
        sums, largest = tl.dot(weights, _unpack(values, VALUE, L, HOPPER), sums * decay), top
        if HOPPER:
            totals = totals * decay + tl.sum(weights.to(tl.float32), 1, keep_dims=True)
        else:  # Triton shares out all the products as it does the last, and a tall one gives each warp whole rows
            totals = tl.dot(weights, tl.full((32, 8), 1.0, tl.float16), totals * decay)
    total = tl.max(totals, 1, keep_dims=True)
    return sums * (1.0 / total), largest + tl.log2(total)


@triton.jit
def _merge(partial, logs, first, used, L: tl.constexpr, BLOCK: tl.constexpr):
    """The result of `used` splits, whose entries begin at `first`."""
    dim = tl.arange(0, L.dim_block)[None, :]
    sums = tl.zeros((BLOCK, dim.shape[1]), tl.float32)
    largest, total = tl.full((BLOCK, 1), -1e30, tl.float32), tl.zeros((BLOCK, 1), tl.float32)
    for split in range(used):
        entry = first + split * BLOCK + tl.arange(0, BLOCK)[:, None]
        log = tl.load(logs + entry, cache_modifier=".cg")
        result = tl.load(partial + entry * (32 * L.groups) + dim, dim < 32 * L.groups, other=0.0, cache_modifier=".cg")
        top = tl.maximum(largest, log)
        decay, weight = tl.exp2(largest - top), tl.exp2(log - top)
        sums, total, largest = sums * decay + result * weight, total * decay + weight, top
    return sums * (1.0 / total)


@triton.jit
def _store(out, result, entry, real, L: tl.constexpr):
    if L.bits[VALUE] < 16:
        result = hadamard(result, 32)
    dim = tl.arange(0, L.dim_block)[None, :]
    tl.store(out + entry * L.head_dim + dim, to_half(result), real & (dim < L.head_dim))


@triton.jit(do_not_specialize=["tables", "lengths", "stride", "window", "bounds", "prompts", "sequence", "row", "rows"])
def attend_pages(
    cache,
    q,
    out,
    tables,
    lengths,
    stride,
    window,
    scale,
    key_means,
    sinks,
    partial,
    logs,
    tickets,
    bounds,
    prompts,
    sequence,
    row,
    rows,
    L: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
):
    """Spare queries of a block repeat the last one. Grid: KV heads; blocks, the longest first; splits."""
    kv_head, block, split = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1), tl.program_id(2)
    prompt, row, rows, first_block = find_span(bounds, prompts, row, rows, block, L.queries, BLOCK)
    start, last = (block - first_block) * BLOCK, rows * L.queries - 1
    if start > last:
        return
    before = tl.load(lengths + sequence + prompt) - rows
    first = tl.maximum(before + start // L.queries + 1 - window, 0) // 32
    end = (before + tl.minimum(start + BLOCK - 1, last) // L.queries) // 32 + 1
    share = tl.maximum(tl.cdiv(end - first, tl.num_programs(2)), _LEAST_SHARE)
    used, first = tl.cdiv(end - first, share), first + split * share
    if split >= used:
        return

    own, dim = tl.arange(0, BLOCK)[:, None], tl.arange(0, L.dim_block)[None, :]
    query = tl.minimum(start + own, last)
    entry = ((row + query // L.queries).to(tl.int64) * L.kv_heads + kv_head) * L.queries + query % L.queries
    queries = tl.load(q + entry * (32 * L.groups) + dim, dim < 32 * L.groups, other=0.0)
    terms = ()
    if L.bits[KEY] < 16:
        terms += (_load_terms(key_means[0], entry, kv_head, 0, _FEW, L),)
        if L.terms > _FEW:  # in two products, as all the terms are a few more than a power of two
            terms += (_load_terms(key_means[0], entry, kv_head, _FEW, _later_terms(L.terms), L),)
    largest, total = tl.full((BLOCK, 1), -1e30, tl.float32), tl.zeros((BLOCK, 1), tl.float32)
    if len(sinks) > 0:
        largest, total = tl.where(split == 0, sink_score(sinks[0], entry), largest), total + (split == 0).to(tl.float32)
    pages, position = (cache, tables + (sequence + prompt) * stride, kv_head), before + query // L.queries
    end = tl.minimum(first + share, end)
    result, log = _attend_tiles(pages, queries, terms, position, window, scale, (largest, total), first, end, L, HOPPER)

    if used == 1:
        _store(out, result, entry, start + own <= last, L)
    else:
        counter = block * L.kv_heads + kv_head
        entries = counter * tl.num_programs(2) * BLOCK
        tl.store(logs + entries + split * BLOCK + own, log)
        cells = partial + (entries + split * BLOCK + own) * (32 * L.groups) + dim
        tl.store(cells, to_half(result), dim < 32 * L.groups)
        if is_last(tickets + counter, used):
            tl.store(tickets + counter, 0)
            _store(out, _merge(partial, logs, entries, used, L, BLOCK), entry, start + own <= last, L)
