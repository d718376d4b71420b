"""The arithmetic that divides heads, features and groups."""

import itertools
import random

import pytest
import torch

from kodkod.engine.formats.groups import deal_rows
from kodkod.engine.sharding.shards import Shard, Sharder
from kodkod.errors import KodkodError


def sharder(*split):
    return Sharder(Shard(0, tuple(size / sum(split) for size in split)))


def sizes(runs):
    return [len(run) for run in runs]


def test_every_division_is_whole_and_suits_the_attention_kernels():
    rng = random.Random(0)
    for _ in range(300):
        kv_heads, group, dim = rng.choice([1, 2, 3, 4, 8]), rng.choice([1, 2, 3, 7]), rng.choice([32, 64, 96, 128])
        dividing = sharder(*(rng.choice([1, 1, 2, 5, 40]) for _ in range(rng.randint(1, min(kv_heads * group, 8)))))
        for _ in range(4):
            heads = dividing.heads(kv_heads * group, kv_heads, dim, rng.choice([1, 128]))
            assert list(itertools.chain(*heads)) == list(range(kv_heads * group)) and all(heads)
            for run in heads:
                assert run.start // group == (run.stop - 1) // group or run.start % group == run.stop % group == 0
            runs = dividing.features("MLP", 32 * 19, rng.choice([1, 128]), 32)
            assert list(itertools.chain(*runs)) == list(range(32 * 19)) and all(runs)
            assert all(run.start % 32 == 0 for run in runs)


@pytest.mark.parametrize("split", [(1, 1), (1, 1, 1), (24, 12), (24, 16, 10), (24, 24, 12, 12)])
def test_remainders_even_out_over_the_layers_of_a_70b_model(split):
    dividing = sharder(*split)
    layers = [(dividing.heads(64, 8, 128, 128), dividing.features("MLP", 28672, 128)) for _ in range(80)]
    for rank, size in enumerate(split):
        assert sum(len(heads[rank]) for heads, _ in layers) == pytest.approx(80 * 64 * size / sum(split), abs=8)
        assert all(abs(len(inner[rank]) - 28672 * size / sum(split)) <= 128 for _, inner in layers)
    assert all(run.start % 128 == 0 for _, inner in layers for run in inner)


def test_narrow_exl3_heads_travel_in_pairs():
    assert sizes(sharder(5, 3).heads(32, 8, 64)) == [20, 12]
    assert sizes(sharder(5, 3).heads(32, 8, 64, 128)) in ([24, 8], [16, 16])


def test_kv_heads_are_repeated_where_they_are_too_few():
    assert sizes(sharder(1, 1, 1, 1).heads(16, 2, 128)) == [4, 4, 4, 4]
    assert sizes(sharder(2, 1, 1).heads(16, 2, 128)) == [8, 4, 4]
    assert sizes(sharder(3, 1).heads(8, 1, 128)) == [6, 2]


def test_too_many_ranks_are_refused():
    with pytest.raises(KodkodError, match=r"between 3 devices, since it has only 2 attention heads.*tensor_parallel"):
        sharder(1, 1, 1).heads(2, 1, 64)
    with pytest.raises(KodkodError, match="its MLP has only 64 features"):
        sharder(1, 1, 1).features("MLP", 64, least=32)


@pytest.mark.parametrize("counts", [(7168, 7168), (4864, 4736, 4736), (10752, 3584)])
def test_each_rank_is_dealt_whole_groups_and_its_share_of_the_bits(counts):
    groups = [(8, 32)] * 23 + [(4, 128)] * 12 + [(3, 128)] * 94 + [(3, 32)]  # a real down_proj's mix
    widths, rows = zip(*groups, strict=True)
    group_of = torch.arange(len(groups)).repeat_interleave(torch.tensor(rows))
    dealt = [deal_rows(widths, rows, counts, rank) for rank in range(len(counts))]
    assert torch.equal(torch.cat(dealt).sort().values, torch.arange(14336))
    assert sum(len(group_of[own].unique()) for own in dealt) == len(groups)
    bits = torch.tensor(widths, dtype=torch.float32)[group_of]
    for own, count in zip(dealt, counts, strict=True):
        assert len(own) == count and float(bits[own].mean()) == pytest.approx(float(bits.mean()), rel=0.03)
