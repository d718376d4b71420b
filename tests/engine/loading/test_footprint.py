"""The memory that the planner counts, against the tensors that a loaded model really holds."""

import contextlib
import gc
import weakref
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.core import Engine
from kodkod.engine.devices.placement import Context
from kodkod.engine.layers.interface import CachePlan, LoadTarget
from kodkod.engine.layers.rotary import RotaryTables
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.engine.loading.loader import load_base
from kodkod.engine.planning.planner import Device, Planner
from kodkod.engine.synthetic.checkpoint import synthetic_checkpoint
from kodkod.engine.synthetic.tokenizer import synthetic_tokenizer
from kodkod.kernels.checks.random_weights import mixed, trellis
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.weights import moved
from kodkod.models.registry import read_architecture
from kodkod.protocol.types import CacheMode, Finished, LoadOptions, Pools, Request, Sampling
from kodkod.system.units import GB
from kodkod.text.tokenizer import Tokenizer
from tests.cases import crossed, slow_but
from tests.engine.parallel.models import BUILDERS, build
from tests.engine.parallel.threads import CONTEXT, Ranks
from tests.engine.scripted import run
from tests.kernels.device import unlaunched
from tests.vectors import VECTORS

MODES = [CacheMode.parse(mode) for mode in ("FP16", "Q8", "Q6", "Q4", "5,3")]
EVERY_SAMPLER = Sampling(0.8, 0, 0.9, 0.05, 1.1, 0.1, 0.1, typical=0.9, xtc_probability=0.5, dry_multiplier=1.0, seed=1)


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


CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def triton_backends_only_allocate(request):
    with contextlib.nullcontext() if {"reference", "auto"} & set(map(str, _values(request))) else only_allocating():
        yield


@contextlib.contextmanager
def only_allocating():
    """Launches are dropped, since a list of them would keep all their tensors alive."""
    with unlaunched(), mock.patch("triton.runtime.jit.JITFunction.run", lambda *_, **__: None):
        yield


def _values(request):
    return request.node.callspec.params.values() if hasattr(request.node, "callspec") else ()


def options_for(folder, backend_name, **settings):
    sizes = {"max_seq_len": 512, "cache_size": 2048, "chunk_size": 256, "max_batch_size": 8}
    return LoadOptions(folder, devices=("cpu",), kernels=backend_name, **sizes | settings)


def planned(base):
    planner = Planner(Checkpoint(base.options.folder), base.options, [base.spans[0].device])
    return planner.place(base.context).usages[0]


@pytest.mark.parametrize(
    ("format", "backend_name", "mode"), crossed(BUILDERS, ["reference", "tuned", "portable"], MODES, rounds=3), ids=str
)
def test_planned_memory_is_what_an_engine_holds(tmp_path, format, backend_name, mode):
    folder = build(tmp_path, format, "qwen3", num_hidden_layers=1, tie_word_embeddings=format in ("plain", "gptq"))
    base = load_base(Checkpoint(folder), options_for(folder, backend_name, cache_mode=mode))
    engine = Engine(base.model, Tokenizer(folder), base.options, graphs=False)
    assert held_bytes(engine) == pytest.approx(planned(base).held, rel=0.03)


@pytest.mark.parametrize("format", slow_but(BUILDERS, "plain", "exl2"))
def test_planned_memory_is_what_the_cpu_kernels_hold(tmp_path, format):
    test_planned_memory_is_what_an_engine_holds(tmp_path, format, "auto", CacheMode(4, 4))


@pytest.mark.parametrize(
    ("format", "backend_name", "split"), crossed(BUILDERS, ["tuned", "reference"], [(1, 4, 2), (1, 1)]), ids=str
)
def test_each_rank_holds_what_is_planned_for_it_which_is_its_share(tmp_path, format, backend_name, split):
    sizes = {"hidden_size": 448, "intermediate_size": 1792, "num_attention_heads": 7, "num_key_value_heads": 7}
    folder = build(tmp_path, format, **sizes, head_dim=128, vocab_size=1792, num_hidden_layers=2)
    options = options_for(folder, backend_name, cache_mode=CacheMode(4, 4), tensor_parallel=True)
    ranks = Ranks(folder, split, options.devices[0], kernels=backend_name, cache_mode=options.cache_mode)
    costs = ranks.bases[0].spans[0].kernels.costs
    placement = Planner(Checkpoint(folder), options, [Device("", GB, costs, size) for size in split]).place(CONTEXT)
    held = [held_bytes(model.segments) for model in ranks.models]
    rotary = 128 * (128 + 68 * (backend_name == "tuned")) * 4
    assert held == pytest.approx([used.weights + used.cache + rotary for used in placement.usages], rel=0.03)
    assert [size / sum(held) for size in held] == pytest.approx([size / sum(split) for size in split], abs=0.02)


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made under it hold at one time."""

    def __init__(self):
        super().__init__()
        self.bytes = self._now = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and not x.is_mkldnn}
        for x in tree_leaves(result):
            if torch.is_tensor(x) and not x.is_mkldnn and id(storage := x.untyped_storage()) not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes):
        self._now += nbytes
        self.bytes = max(self.bytes, self._now)


def heavy_traffic(engine, seed, length=500, requests=9):
    """A full batch with every sampler, the longest prompt, and a prompt that is scored."""
    prompts = [tuple((seed + 7 * key + at) % 384 for at in range(length if key < 2 else 5)) for key in range(requests)]
    first, second, *rest = [Request(key, prompt, 3, EVERY_SAMPLER, logprobs=5) for key, prompt in enumerate(prompts)]
    replies = run(engine, first, *rest, replace(second, score_prompt=True))
    assert all(isinstance(reply.end, Finished) for reply in replies)


def test_the_cpu_kernels_and_their_replays_stay_within_the_plan(tmp_path):
    folder = build(tmp_path, "exl2")
    base = load_base(Checkpoint(folder), options_for(folder, "auto", cache_mode=CacheMode(4, 4)))
    with Peak() as peak:
        heavy_traffic(Engine(base.model, Tokenizer(folder), base.options, graphs=False), 0)
    assert planned(base).scratch / 4 < peak.bytes <= planned(base).scratch
    engine = Engine(base.model, Tokenizer(folder), base.options)
    run(engine, *(Request(key, (5, key), 2 + key) for key in range(8)))  # steps of every size
    assert 0 < sum(map(len, engine._runner._cpu_graphs[0]._recording._blocks)) <= planned(base).graphs


@pytest.mark.parametrize("mode", [CacheMode(), CacheMode(4, 4)], ids=str)
def test_requests_stay_within_the_scratch_and_nothing_grows(tmp_path, mode):
    folder = build(tmp_path, "exl2", num_hidden_layers=1)
    base = load_base(Checkpoint(folder), options_for(folder, "reference", cache_mode=mode))
    engine = Engine(base.model, Tokenizer(folder), base.options)
    at_load = held_bytes(engine)
    with Peak() as peak:
        heavy_traffic(engine, 0)
    after_first = held_bytes(engine)
    for seed in (1, 2, 3):
        heavy_traffic(engine, seed)
    assert held_bytes(engine) == after_first == pytest.approx(at_load, rel=0.001)
    assert planned(base).scratch / 3 < peak.bytes <= planned(base).scratch


class Idle(Peak):
    """Leaves out the library's products, which allocate nothing and would take minutes."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return (
            kwargs["out"]
            if func.overloadpacket is torch.ops.aten.mm and kwargs
            else super().__torch_dispatch__(func, types, args, kwargs)
        )


@pytest.mark.slow
@pytest.mark.parametrize("format", ["exl2", "exl3"])
def test_the_fused_path_stays_within_its_plan_at_an_8b_models_shapes(format, record_property):
    """Every allocation is the real one, from loading to sampling, but no kernel is run."""
    checkpoint = synthetic_checkpoint("llama-3.1-8b", format, 4.0, layers=2)
    options = LoadOptions(checkpoint.folder, 4096, 8192, CacheMode(4, 4), devices=("cpu",), kernels="tuned")
    with Idle() as peak:
        base = load_base(checkpoint, options)
        engine = Engine(base.model, synthetic_tokenizer(checkpoint), options)
        heavy_traffic(engine, 0, length=4090, requests=33)
    used = Planner(checkpoint, options, [Device("cuda:0", GB, Costs())]).place(base.context).usages[0]
    table = 2 * checkpoint.config["vocab_size"] * checkpoint.config["hidden_size"]  # a card's plan leaves it out
    held, scratch = held_bytes(engine) - table, peak.bytes - table - used.held
    record_property("bytes", (held, used.held, scratch, used.scratch))
    assert held == pytest.approx(used.held, rel=0.01)
    assert used.scratch / 2 < scratch <= used.scratch


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [mixed((6, 0.1, 32), (3, 1, 32)), mixed((4, 1, 32), zero_offset=1), partial(trellis, "mul1", 4)]
)
def test_a_streamed_product_stays_within_the_room_that_the_gpu_keeps(make, record_property):
    """At the shapes of an 8B model's gate and up. The packed copy is added, as a CPU makes none."""
    matrix, cpu = make(4096, 14336), torch.device("cpu")
    projection = Kernels(cpu, "auto", helper=Kernels(CPU, "tuned")).projection([matrix, matrix])
    x = torch.zeros(2048, 4096)
    with Idle() as peak:
        projection.start(x)
    checkpoint = synthetic_checkpoint("llama-3.1-8b", "exl3", 4.0, layers=1)
    room = StoredModel(checkpoint, read_architecture(checkpoint.config, "")).streaming_scratch(Costs(), len(x))
    record_property("bytes", (peak.bytes + held_bytes(matrix), room))
    assert room / 2 < peak.bytes + held_bytes(matrix) <= room


@pytest.mark.parametrize("backend_name", ["tuned", "portable"])
@pytest.mark.parametrize("converter", ["exl2", "exl3"])
def test_packed_weights_take_what_their_files_do(converter, backend_name):
    folder = VECTORS / converter / "tiny-llama"
    checkpoint = Checkpoint(folder)
    stored = StoredModel(checkpoint, read_architecture(checkpoint.config, "tiny"))
    no_cache = CachePlan(CacheMode(), Context(0, -64), Pools(), RotaryTables(0, CPU, 0))
    segment = stored.load(range(stored.parts), LoadTarget(Kernels(CPU, backend_name), no_cache), lambda: None)
    files = sum(checkpoint.info(name).nbytes for name in checkpoint if name.startswith(("model.", "lm_head.")))
    assert held_bytes(segment) == pytest.approx(files, rel=0.03)


@pytest.mark.parametrize("make", [mixed((8, 0.05, 32), (5, 0.3, 32), (4, 1, 128)), mixed((4, 1, 128), zero_offset=1)])
def test_sections_are_not_padded_to_whole_trips(make):
    weights = moved(make(1056, 512), CPU)
    held = held_bytes(Kernels(CPU, "tuned").projection([weights]))
    assert held == pytest.approx(held_bytes(weights), rel=0.01)
