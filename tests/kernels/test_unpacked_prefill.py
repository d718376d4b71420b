"""The standard prefill copies a long context to FP16 a few KV heads at a time."""

from dataclasses import replace

import pytest

from kodkod.engine.devices.placement import Unpacked
from kodkod.kernels.gpu import attention
from tests.kernels.device import WIDE
from tests.kernels.gpu.test_attention_ways import SPEC, STANDARD, Pair

pytestmark = WIDE
HEAD = 2 * 64 * 2  # bytes for a position


@pytest.mark.parametrize(("limit", "groups"), [(1, [1, 1, 1]), (2 * 128 * HEAD, [2, 1]), (2**20, [3])])
def test_any_grouping_of_heads_gives_the_references_result_in_the_planned_memory(monkeypatch, limit, groups):
    copies, attend = [], attention.attend_span

    def watched(spec, queries, keys, *others):
        copies.append((keys.shape[1], keys.untyped_storage().nbytes()))
        return attend(spec, queries, keys, *others)

    monkeypatch.setattr(attention, "UNPACKED_BYTES", limit)
    monkeypatch.setattr(attention, "attend_span", watched)
    Pair(replace(SPEC, heads=6, kv_heads=3), STANDARD).check([(0, 70, 70)])  # with room for 128 positions
    assert copies == [(count, Unpacked(HEAD, 3, limit).nbytes(128)) for count in groups]
