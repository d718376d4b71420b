"""Steps with prompts in graphs: what they are given, which steps they take, and that they reply as eager steps do."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.batch import StepShape
from kodkod.engine.core import Engine
from kodkod.engine.loading.loader import LoadedModel, load_base, load_model
from kodkod.engine.process.adapter_swap import AdapterSwapper
from kodkod.engine.runner.inputs import InputLayout
from kodkod.engine.runner.prefill_buckets import PrefillBucket, prefill_buckets, shape_for
from kodkod.engine.runner.prefill_contest import PREFILL_GRAPHS, PrefillContest
from kodkod.engine.runner.runner import Runner
from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.engine.schedule.sequence import Sequence
from kodkod.kernels.checks.comparison import Disagreement
from kodkod.kernels.choice.chooser import PIN_VARIABLE, Chooser
from kodkod.kernels.choice.contest import Effort
from kodkod.kernels.choice.contests import Contests
from kodkod.kernels.ops.attention import Prefill
from kodkod.protocol.types import Adapter, CacheMode, Drafting, LoadOptions, ModelInfo, Pools, Request
from kodkod.text.tokenizer import Tokenizer
from tests import families, tiny
from tests.engine.lora.adapters import random_adapter
from tests.engine.parallel.test_ranks import loaded
from tests.engine.scripted import GREEDY, Reply, drain, run
from tests.kernels.device import SLOW_IF_VIRTUAL, VIRTUAL, WIDE, marked

INFO = ModelInfo(100_000, 200_000, 384, "")
TEXT = random.Random(0).choices(range(3, tiny.VOCAB_SIZE), k=400)
WINDOWED = {"max_seq_len": 1024, "cache_size": 2048, "chunk_size": 256}  # so large that windows have their own pages
TWO_CARDS = [pytest.mark.gpu(cards="3090,3090"), pytest.mark.wide]


def test_a_padded_step_names_only_its_own_pages_and_states():
    pools = Pools(states=8)
    scheduler, layout = Scheduler(8, 64, 6, pools=pools), InputLayout(6, 64, 512, pools)
    scheduler.add(first := Sequence(Request(0, (9, 8)), 512))
    scheduler.settle(*scheduler.plan().spans)
    first.tokens.append(7)
    scheduler.add(Sequence(Request(1, (6, 5, 4)), 512))
    scheduler.add(Sequence(Request(2, (3, 2)), 512))
    plan, shape = scheduler.plan(), StepShape.bounded(2, 3, 9)
    buffer, staged = torch.full((layout.size,), 77, dtype=torch.int32), layout.stage(plan, shape, pinned=False)
    buffer[layout.carried : layout.carried + len(staged)] = staged
    batch = layout.batch(buffer, shape)
    step = batch.paged
    assert batch.tokens.tolist() == [7, 0, 6, 5, 4, 3, 2, 0, 0]
    assert step.positions.tolist() == [2, 0, 0, 1, 2, 0, 1, 0, 0]
    assert step.slots.tolist() == [66, 0, 128, 129, 130, 192, 193, 0, 0]
    assert (step.decodes, step.prefills, step.bounds.tolist()) == (2, (), [2, 5, 7, 7])
    assert (step.lengths.tolist(), step.tables[:, 0].tolist()) == ([3, 1, 3, 2, 1], [1, 0, 2, 3, 0])
    assert batch.logit_rows.tolist() == [0, 4, 6, 0, 0]
    decode, *prompts = (span.states for span in plan.spans)
    assert list(zip(*(each.tolist() for each in step.states), strict=True)) == [decode, (0, 0), *prompts, (0, 0)]


@pytest.mark.parametrize(
    ("decodes", "counts", "logit_rows", "rows"),
    [
        (0, [2], 1, 16),
        (0, [16], 0, 16),
        (0, [9, 8], 2, 32),
        (0, [64] * 4, 4, 256),
        (0, [257], 1, None),
        (0, [2] * 5, 4, None),
        (0, [9], 9, None),
        (1, [2], 2, 64),
        (8, [56], 9, 64),
        (1, [57], 2, 128),
        (9, [2], 10, None),
        (1, [249], 2, None),
    ],
)
def test_a_step_takes_the_smallest_bucket_that_holds_it(decodes, counts, logit_rows, rows):
    step = StepShape(decodes, tuple(Prefill(count, 999) for count in counts), logit_rows, short=True)
    shape = shape_for(step, prefill_buckets(INFO, 16, 2048))
    assert (shape and (shape.tokens, shape.short)) == (rows and (rows, True))


@pytest.mark.parametrize(("batch_slots", "chunk_size"), [(1, 16), (2, 64), (5, 100), (8, 256), (64, 2048)])
def test_every_bucket_fits_the_inputs_and_the_logits_of_decodes(batch_slots, chunk_size):
    layout = InputLayout(batch_slots, chunk_size, INFO.max_seq_len, Pools(64, 9, 4))
    for bucket in prefill_buckets(INFO, batch_slots, chunk_size):
        assert layout._fields_of(bucket.shape)[-1].stop <= layout.size and bucket.shape.logit_rows <= batch_slots


@pytest.mark.parametrize(
    ("least_tokens", "most_context", "limits"),
    [(0, 10**6, (65, 100_000)), (70, 10**6, (96, 100_000)), (0, 20_000, (65, 16384)), (90, 9000, (96, 2048))],
)
def test_a_bucket_is_narrowed_to_the_steps_that_it_wins(least_tokens, most_context, limits, monkeypatch):
    def wins(self, bucket, graph, count, length):
        return count >= least_tokens and length <= most_context

    monkeypatch.setattr(PrefillContest, "_wins", wins)
    contest = PrefillContest(type("Segment", (), {"blocks": [None]}), INFO, None)
    bucket = contest.narrowed(PrefillBucket(StepShape.bounded(0, 4, 128), 65, INFO.max_seq_len))
    assert (bucket.fewest, bucket.longest) == limits
    steps = (limits, (limits[0] - 1, limits[1]), (limits[0], limits[1] + 1))
    assert [bucket.takes(StepShape(0, (Prefill(*step),), 1)) for step in steps] == [True, False, False]
    assert contest.narrowed(PrefillBucket(StepShape.bounded(0, 4, 32), 17, 99)) is None or not least_tokens


def request(key, prompt, tokens):
    """Its token is forced, so two engines read the same text. Its logprobs are the model's own."""
    return Request(key, tuple(prompt), tokens, replace(GREEDY, allowed_tokens=(50 + key,)), logprobs=0)


def chat(engine):
    """A lone prompt, two together, one beside a reply, and a next turn. Returns the replies, and their logprobs."""
    replies = run(engine, request(0, TEXT[:75], 2))
    replies += run(engine, request(1, TEXT[100:105], 2), request(2, TEXT[110:119], 2))
    engine.submit(request(3, [53] * 5, 7))
    for _ in range(2):
        early = engine.step()
    engine.submit(request(4, TEXT[200:220], 2))
    both = {3: Reply(), 4: Reply()}
    for event in early:
        both[3].add(event)
    replies += drain(engine, both).values()
    replies += run(engine, request(5, TEXT[:90], 2))
    return replies, torch.tensor([entry.logprob for reply in replies for entry in reply.logprobs])


@pytest.fixture
def steps(monkeypatch):
    """The shapes of the steps with prompts."""
    shapes, original = [], Runner.run

    def watched(self, shape, replayed, staged):
        shapes.extend([shape] * bool(shape.prefills or shape.prompts))
        return original(self, shape, replayed, staged)

    monkeypatch.setattr(Runner, "run", watched)
    monkeypatch.setenv(PIN_VARIABLE, PREFILL_GRAPHS)
    return shapes


def options_for(folder, **settings):
    sizes = {"max_seq_len": 192, "cache_size": 1024, "chunk_size": 64, "max_batch_size": 4, "devices": ("cuda:0",)}
    return LoadOptions(folder, **sizes | settings)


def assert_replies_alike(engine, expected, steps):
    steps.clear()
    replies, logprobs = chat(engine)
    assert all(shape.prompts for shape in steps) and {bool(shape.decodes) for shape in steps} == {False, True}
    assert replies[-1].end.cached_tokens == 64
    torch.testing.assert_close(logprobs, expected, atol=0.08, rtol=0)


def family(name):
    return partial(families.build, name=name)


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        pytest.param(tiny.dense, {"draft": Drafting(tokens=2, dynamic=False)}, marks=WIDE, id="drafts"),
        pytest.param(tiny.dense, {"devices": ("cuda:0", "cuda:1")}, marks=TWO_CARDS, id="split"),
        pytest.param(family("qwen3.5-moe"), {}, marks=SLOW_IF_VIRTUAL, id="delta-nets and experts"),
        pytest.param(family("gemma2"), WINDOWED, marks=SLOW_IF_VIRTUAL, id="windows"),
        pytest.param(tiny.exl2, {"cache_mode": CacheMode(8, 8), "chunk_size": 128}, marks=SLOW_IF_VIRTUAL, id="exl2"),
    ],
)
def test_replayed_prompts_give_the_eager_replies(tmp_path, build, settings, steps, caplog):
    options = options_for(build(tmp_path / "model"), **settings)
    if build is tiny.dense:
        options = replace(options, adapters=(Adapter(random_adapter(tmp_path / "lora", options.folder)),))
    model, tokenizer = load_model(options), Tokenizer(options.folder)
    expected = chat(Engine(model, tokenizer, options, graphs=False))[1]
    assert not any(shape.prompts for shape in steps)
    assert_replies_alike(Engine(model, tokenizer, options), expected, steps)
    assert bool(model.info.pools.window) == (settings is WINDOWED)
    assert len(model.segments) == len(options.devices) and "could not be captured" not in caplog.text


@marked([*TWO_CARDS, *[pytest.mark.slow] * VIRTUAL])
@pytest.mark.parametrize("build", [tiny.dense, tiny.exl2])
def test_ranks_replay_prompts_together(tmp_path, build, steps):
    options = options_for(build(tmp_path))
    expected = chat(Engine(load_model(options), Tokenizer(tmp_path), options, graphs=False))[1]
    with loaded(replace(options, devices=("cuda:0", "cuda:1"), gpu_split=(1, 1), tensor_parallel=True)) as base:
        engine = AdapterSwapper(base, Tokenizer(tmp_path)).engine
        assert_replies_alike(engine, expected, steps)
        del engine  # NCCL does not end while a graph holds a collective


@marked(WIDE)
@pytest.mark.parametrize(("room", "warned"), [(0, False), (1, True)])
def test_prompts_run_eagerly_without_room_for_graphs(tmp_path, steps, room, warned, monkeypatch, caplog):
    monkeypatch.setattr(Runner, "_rooms", lambda self: dict.fromkeys(self._inputs.buffers, room))
    options = options_for(tiny.dense(tmp_path), chunk_size=16)
    (reply,) = run(Engine(load_model(options), Tokenizer(tmp_path), options), request(0, TEXT[:9], 2))
    assert len(reply.tokens) == 2 and [shape.prompts for shape in steps] == [0]
    assert ("cuda:0 has no room" in caplog.text) == warned


@marked(WIDE)
def test_the_context_is_measured_without_the_graphs_for_prompts(tmp_path, steps, monkeypatch):
    options, order = options_for(tiny.dense(tmp_path), chunk_size=16), []
    capture, measure = Runner._capture_prefills, LoadedModel.spare_bytes
    monkeypatch.setattr("kodkod.engine.loading.loader.worth_measuring", lambda *_: True)
    monkeypatch.setattr(Runner, "_capture_prefills", lambda *given: order.append("captured") or capture(*given))
    monkeypatch.setattr(LoadedModel, "spare_bytes", lambda self: order.append("measured") or measure(self))
    AdapterSwapper(load_base(Checkpoint(tmp_path), options), Tokenizer(tmp_path))
    assert order == ["measured", "captured"]


@marked(SLOW_IF_VIRTUAL)
def test_prompts_run_eagerly_with_offloaded_experts(tmp_path, steps):
    options = options_for(families.build(tmp_path, "qwen3-moe"), chunk_size=16, cpu_moe_offload_layers=1)
    engine = Engine(load_model(options), Tokenizer(tmp_path), options)
    assert run(engine, request(0, TEXT[:9], 2))[0].tokens and [shape.prompts for shape in steps] == [0]
    assert engine._runner._graphs


@marked(WIDE)
def test_the_check_at_load_finds_a_prompt_that_is_cut_short(tmp_path, steps, monkeypatch):
    monkeypatch.setattr("kodkod.engine.runner.inputs._bounds", lambda plan, shape: [0] + [5] * shape.prompts)
    options = options_for(tiny.dense(tmp_path), chunk_size=16)
    model = load_model(options)
    with pytest.raises(Disagreement):
        Engine(model, Tokenizer(tmp_path), options)


@marked(WIDE)
def test_the_check_at_load_finds_attention_that_forgets_the_context(tmp_path, steps, monkeypatch):
    from kodkod.kernels.gpu.attention import PackedPrefill

    attend = PackedPrefill.__call__

    def forgetful(self, cache, *arguments):
        *_, step, out = arguments
        attend(self, cache, *arguments)
        out *= step.lengths.max() < 64

    monkeypatch.setattr(PackedPrefill, "__call__", forgetful)
    options = options_for(tiny.dense(tmp_path), chunk_size=16)
    model = load_model(options)
    with pytest.raises(ArithmeticError, match="is off by"):
        Engine(model, Tokenizer(tmp_path), options)


@marked(SLOW_IF_VIRTUAL)
def test_the_card_times_both_ways_of_short_prompts_and_of_sampling(tmp_path, monkeypatch, caplog):
    options = options_for(tiny.dense(tmp_path / "model"), chunk_size=16)
    model, contests = load_model(options), Contests(mode="retime")
    monkeypatch.setattr("kodkod.kernels.choice.contests.THOROUGH", Effort(3, 0.0))
    model.segments[0].head.norm.kernels.chooser = Chooser(model.segments[0].device, None, contests)
    (reply,) = run(Engine(model, Tokenizer(options.folder), options), request(0, TEXT[:9], 2))
    assert {entry.operation for entry in contests.decided} == {"sampling", "short prefill"}
    assert all(trial.seconds for choice in contests.decided.values() for trial in choice.trials)
    assert len(reply.tokens) == 2 and not [each for each in caplog.records if each.levelname == "WARNING"]
