"""The memory that placement counts, against the tensors that a loaded model really holds."""

import gc

import pytest
import torch

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.models.families import read_architecture
from kodkod.engine.models.stored import StoredModel
from kodkod.engine.placement import Context, Host, usage
from kodkod.engine.types import CacheMode
from kodkod.kernels.paged import Rotary
from kodkod.kernels.synthetic import mixed, moved
from kodkod.kernels.tiers import Kernels
from tests import tiny
from tests.engine.forward import load
from tests.kernels.device import DEVICE
from tests.vectors import VECTORS


def held_bytes(root):
    """Of every tensor that `root` reaches through containers and instances."""
    storages, seen, pending = {}, set(), [root]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type | type(gc) | type(held_bytes)):
            continue
        seen.add(id(item))
        if not isinstance(item, torch.Tensor):
            pending += gc.get_referents(item)
        elif item.is_mkldnn:
            storages[id(item)] = item.numel() * item.element_size()
        else:
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
    return sum(storages.values())


@pytest.mark.parametrize("mode", [CacheMode(), CacheMode(8, 4)], ids=str)
@pytest.mark.parametrize("build", [tiny.dense, tiny.exl2, tiny.exl3])
def test_planned_memory_is_what_is_held(tmp_path, build, mode):
    checkpoint = Checkpoint(build(tmp_path, "qwen3", head_dim=64))
    stored = StoredModel(checkpoint, read_architecture(checkpoint.config, "tiny"), mode)
    parts = stored.footprints(Kernels(torch.device("cpu"), "reference"), rows=1, sequences=1)
    planned = usage(Host("cpu", 0, parts, 0), range(len(parts)), Context(max_seq_len=128, cache_size=1024))
    rotary = 2 * 128 * 32 * 4
    model = load(tmp_path, max_seq_len=128, cache_size=1024, cache_mode=mode)
    assert held_bytes(model) == pytest.approx(planned.weights + planned.cache + rotary, rel=0.01)


@pytest.mark.parametrize("tier", ["tuned", "portable"])
@pytest.mark.parametrize("converter", ["exl2", "exl3"])
def test_packed_weights_take_what_their_files_do(converter, tier):
    folder = VECTORS / converter / "tiny-llama"
    checkpoint = Checkpoint(folder)
    stored = StoredModel(checkpoint, read_architecture(checkpoint.config, "tiny"), CacheMode())
    nothing = torch.zeros(0, device=DEVICE)
    segment = stored.load(range(stored.parts), Kernels(DEVICE, tier), 0, Rotary(nothing, nothing), lambda: None)
    files = sum(checkpoint.info(name).nbytes for name in checkpoint if name.startswith(("model.", "lm_head.")))
    assert held_bytes(segment) == pytest.approx(files, rel=0.03)


@pytest.mark.parametrize("make", [mixed((8, 0.05, 32), (5, 0.3, 32), (4, 1, 128)), mixed((4, 1, 128), zero_offset=1)])
def test_sections_are_not_padded_to_whole_trips(make):
    weights = moved(make(1056, 512), DEVICE)
    held = held_bytes(Kernels(DEVICE, "tuned").projection([weights]))
    assert held == pytest.approx(held_bytes(weights), rel=0.01)
