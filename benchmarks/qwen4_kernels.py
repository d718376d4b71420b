"""Compiles Qwen4's kernels at the published sizes, and prints what each takes.

python -m benchmarks.qwen4_kernels [CAPABILITY ...]
"""

import sys
from dataclasses import replace

import torch

from benchmarks.ahead_of_time import SHARED_BYTES, Launch, distinct, recording, target_of
from benchmarks.tracing import pretending
from kodkod.kernels.checks.streams import stream_results
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.ops.attention import AttentionSpec, Prefill, Rotary, paged_step
from kodkod.kernels.ops.sparse import IndexShape, IndexWeights

ATTENTION = AttentionSpec(24, 2, 256, 1 / 16, None, 16, 16, 64, halved=32, gated=True)
INDEXES = IndexShape(4, 128, 32, 4, 512), IndexShape(16, 256, 32, 4, 512)  # Qwen3.8-Flash-Next's, and Qwen4's

_SMALL = AttentionSpec(2, 1, 32, 0.2, None, 4, 4, 64, halved=4, gated=True), IndexShape(2, 16, 4, 4, 2)
_OWN = "_index", "_blocks", "_chosen", "_streams", "_normed", "_ngrams"


def _sparse_step(target: Target, spec: AttentionSpec, index: IndexShape) -> None:
    rotary, weights = (
        Rotary(*torch.ones(2, 64, spec.head_dim // 2)),
        IndexWeights(index, torch.ones(2, index.dim), 1e-6),
    )
    cache = triton_backend("tuned", target).sparse_attention(spec, 2, rotary, None, weights)
    step = paged_step((Prefill(1, 1), Prefill(2, 2)), 1, torch.ones(2, 1, dtype=torch.int32), spec.page_size)
    q, k, v, projected = (torch.zeros(3, n).half() for n in (spec.widths[0] // 2, *spec.widths[1:], index.width))
    cache(q, k, v, cache.choosing(projected, step))


def qwen4_variants(target: Target, every_variant: bool) -> list[Launch]:
    """Those of small layers, or of the published ones in three cache modes."""
    modes = [(replace(ATTENTION, key_bits=bits, value_bits=bits), INDEXES[bits == 4]) for bits in (16, 6, 4)]
    with pretending(target), recording() as launches:
        for spec, index in modes if every_variant else [_SMALL]:
            _sparse_step(target, spec, index)
        stream_results(triton_backend("tuned", target), 4, 2560 if every_variant else 128, 320, torch.device("cpu"))
    return [launch for launch in launches if launch.name.endswith(_OWN)]


def main() -> None:
    for capability in map(int, sys.argv[1:] or SHARED_BYTES):
        for launch in distinct(qwen4_variants(target_of(capability), True), capability):
            used = launch.compile(capability)
            usage = f"{used.registers:4} registers {used.spill_bytes:5} spilled {used.shared_bytes:6} shared"
            print(f"sm_{capability:<4}{launch.name:16}{usage}", flush=True)


if __name__ == "__main__":
    main()
