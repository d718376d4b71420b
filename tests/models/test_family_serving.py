"""Each newer family against transformers, through the whole engine and on every backend."""

import random
from functools import partial

import pytest
import torch

from kodkod.engine.core import Engine
from kodkod.engine.devices.placement import Context
from kodkod.engine.loading.loader import load_model
from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.protocol.types import CacheMode, LoadOptions, Request
from kodkod.text.tokenizer import Tokenizer
from tests import families, tiny
from tests.cases import slow_but
from tests.engine.forward import load, logits
from tests.engine.parallel.threads import Ranks
from tests.engine.scripted import GREEDY, run
from tests.families import WINDOW
from tests.kernels.device import DEVICE, WIDE, marked, slow_if_virtual

TOKENS = random.Random(0).choices(range(3, tiny.VOCAB_SIZE), k=600)
TOLERANCE = 0.02  # the cache rounds keys and values to FP16; logits have a spread of 3
FP16_TOLERANCE = 0.08  # with FP16 activations too


def each(*quick):
    """Every family. Only the `quick` ones are not slow."""
    return slow_but(families.FAMILIES, *quick)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    made = {}

    def get(name, format="plain"):
        """The folder, and the one that transformers can load."""
        if (name, format) not in made:
            folder = tmp_path_factory.mktemp("model")
            if format == "plain":
                made[name, format] = families.build(folder, name), folder
            else:
                made[name, format] = families.quantized(folder, name, format), folder / "twin"
        return made[name, format]

    return get


def assert_close(got, expected, name, tolerance=TOLERANCE):
    """Where a router's scores all but tie, rounding may choose another expert, which changes that token altogether."""
    errors = (got.cpu() - expected).abs().reshape(len(got), -1).amax(1).sort().values
    assert errors[-1 - (len(errors) // 25 if families.has_experts(name) else 0)] < tolerance


def assert_near(got, expected, name):
    """Under 8-bit activations or an 8-bit cache, where a Llama of this size is off by 1%. Many routers then tie."""
    errors = (got.cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert (errors.median() if families.has_experts(name) else errors.mean()) < 0.02


def assert_replies_match(requests, replies, twin, name, tolerance=TOLERANCE):
    got, expected = [], []
    for request, reply in zip(requests, replies, strict=True):
        assert len(reply.tokens) == request.max_tokens
        rows = families.expected_logits(twin, [*request.prompt, *reply.tokens])[len(request.prompt) - 1 : -1]
        expected += rows.log_softmax(-1)[range(len(rows)), reply.tokens].tolist()
        got += [entry.logprob for entry in reply.logprobs]
    assert_close(torch.tensor(got), torch.tensor(expected), name, tolerance)


def stepped_down(caplog):
    """transformers warns of slower kernels too."""
    return any("slower" in each.message for each in caplog.records if each.name.startswith("kodkod"))


def start(folder, graphs=None, overlap=None, **options):
    options = LoadOptions(folder, **{"devices": ("cpu",), "max_seq_len": 768, "chunk_size": 100} | options)
    return Engine(load_model(options), Tokenizer(folder), options, graphs=graphs, overlap=overlap)


def request(key, prompt, count, **settings):
    return Request(key, tuple(prompt), count, GREEDY, ignore_eos=True, logprobs=0, **settings)


@pytest.mark.parametrize("kernels", ["auto", pytest.param("reference", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", each(*families.FAMILIES.keys() - families.VARIANTS))
def test_logits_match_transformers(model, name, kernels):
    folder, twin = model(name)
    got = logits(load(folder, max_seq_len=192, kernels=kernels), TOKENS[:150])
    assert_close(got, families.expected_logits(twin, TOKENS[:150]), name)


@pytest.mark.parametrize("format", ["exl2", "exl3"])
@pytest.mark.parametrize("name", each("gemma3-vision", "glm4", "mixtral"))
def test_checkpoints_load_under_the_converters_names(model, name, format):
    folder, twin = model(name, format)
    got = logits(load(folder, max_seq_len=192), TOKENS[:100])
    assert_close(got, families.expected_logits(twin, TOKENS[:100]), name)


@pytest.mark.parametrize("format", ["exl2", "exl3"])
@pytest.mark.parametrize("name", each())
def test_packed_weights_run_on_the_cpu_kernels(model, name, format):
    folder, twin = model(name, format)
    got = logits(load(folder, max_seq_len=192, kernels="auto"), TOKENS[:100])
    assert_near(got, families.expected_logits(twin, TOKENS[:100]), name)


@pytest.mark.parametrize("name", each("gemma2", "qwen3.5-moe"))
def test_chunks_prefix_reuse_preemption_and_rewinds_change_nothing(model, name, monkeypatch):
    folder, twin = model(name)
    engine, preempted, vacate = start(folder, overlap=True, max_batch_size=2, max_seq_len=1024), [], Scheduler._vacate
    assert bool(engine.info.pools.window) == families.has_window(name)
    monkeypatch.setattr(Scheduler, "_vacate", lambda self, each: (preempted.append(each), vacate(self, each)))
    requests = [request(0, TOKENS[:500], 90), request(1, TOKENS[150:590], 90)]
    replies = run(engine, *requests)
    assert len(preempted) > len(requests)
    requests.append(request(2, [*requests[1].prompt, *replies[1].tokens, 5], 10))
    replies += run(engine, requests[-1])
    assert replies[-1].end.cached_tokens == 512

    requests.append(request(3, TOKENS[:500], 90))
    engine.submit(requests[-1])
    scheduler, rewinds = engine._scheduler, [3, 70, 400]
    while rewinds:
        engine.step()
        if scheduler.running and scheduler.running[0].generated > 80 - 20 * len(rewinds):
            scheduler.rewind(scheduler.running[0], scheduler.running[0].computed - rewinds.pop())
    tokens = scheduler.running[0].tokens
    run(engine)
    assert tokens[500:] == replies[0].tokens
    assert_replies_match(requests[:3], replies, twin, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", families.FAMILIES)
@marked(WIDE)
def test_chunks_prefix_reuse_and_a_rewind_change_nothing_on_a_gpu(model, name, caplog):
    folder, twin = model(name)
    settings = {"max_seq_len": 1024, "chunk_size": 64, "max_batch_size": 1}
    engine = start(folder, devices=(str(DEVICE),), kernels="tuned", **settings)
    assert bool(engine.info.pools.window) == families.has_window(name)
    requests = [request(0, TOKENS[:127], 3)]
    replies = run(engine, *requests)
    requests.append(request(1, [*TOKENS[:127], *replies[0].tokens, 5], 4))
    scheduler, step, rewinds = engine._scheduler, engine.step, [WINDOW + 10]

    def rewinding_step():
        events = step()
        if rewinds and scheduler.running and scheduler.running[0].generated:
            scheduler.rewind(scheduler.running[0], scheduler.running[0].computed - rewinds.pop())
        return events

    engine.step = rewinding_step
    replies += run(engine, requests[1])
    assert not rewinds and replies[1].end.cached_tokens == 128
    assert_replies_match(requests, replies, twin, name, FP16_TOLERANCE)
    assert engine._runner._graphs and not stepped_down(caplog)


@pytest.mark.parametrize("name", each("qwen3.5-moe"))
def test_decoding_can_be_captured(model, name, caplog):
    folder, twin = model(name)
    engine = start(folder, graphs=True, kernels="reference", max_batch_size=2, max_seq_len=1024)
    requests = [request(0, TOKENS[:120], 14), request(1, TOKENS[:40], 6)]
    assert_replies_match(requests, run(engine, *requests), twin, name)
    assert engine._runner._graphs and "could not be captured" not in caplog.text


@pytest.mark.parametrize("kernels", ["auto", pytest.param("reference", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", each("phi4-mini"))
def test_an_eight_bit_cache_stays_close(model, name, kernels):
    folder, twin = model(name)
    got = logits(load(folder, max_seq_len=192, kernels=kernels, cache_mode=CacheMode(8, 8)), TOKENS[:100])
    assert_near(got, families.expected_logits(twin, TOKENS[:100]), name)


@pytest.mark.slow
@pytest.mark.parametrize(("backend_name", "format", "bits"), [("tuned", "exl2", 8), ("portable", "exl3", 16)])
@pytest.mark.parametrize(
    "name",
    [
        "cohere",
        "gemma2",
        "gemma4-e",
        "muse-glimmer",
        "phi4-mini",
        "glm4",
        "ministral3",
        "mixtral",
        "qwen3.5-moe",
        "qwen4-exp",
    ],
)
@marked(WIDE)
def test_the_triton_backends_match_transformers(model, name, backend_name, format, bits):
    folder, twin = model(name, format)
    loaded = load(
        folder, devices=(str(DEVICE),), max_seq_len=128, kernels=backend_name, cache_mode=CacheMode(bits, bits)
    )
    got = logits(loaded, TOKENS[:70], chunk=68, decodes=2)
    check = assert_near if bits < 16 else partial(assert_close, tolerance=FP16_TOLERANCE)
    check(got, families.expected_logits(twin, TOKENS[:70]), name)


@pytest.mark.parametrize("format", ["exl2", *(pytest.param(f, marks=pytest.mark.slow) for f in ("plain", "exl3"))])
@pytest.mark.parametrize("name", each("phi3", "qwen3.5-moe"))
def test_two_ranks_match_transformers(model, name, format):
    folder, twin = model(name, format)
    got = Ranks(folder, (2, 1), context=Context(128, 128)).run(lambda share: logits(share, TOKENS[:80]))
    assert_close(got, families.expected_logits(twin, TOKENS[:80]), name)


@pytest.mark.parametrize("kernels", ["reference", "auto", slow_if_virtual("tuned")])
def test_gemmas_residual_may_pass_the_range_of_fp16(tmp_path, kernels):
    folder = families.build(tmp_path, "gemma3")
    norms = [
        f"model.layers.{layer}.post_{half}_layernorm.weight"
        for layer in (0, 1)
        for half in ("attention", "feedforward")
    ]
    tiny.edit_tensors(folder, {name: torch.full((128,), 60000.0) for name in norms})
    device = "cpu" if kernels != "tuned" else str(DEVICE)
    got = logits(load(folder, devices=(device,), max_seq_len=64, kernels=kernels), TOKENS[:12], decodes=2)
    assert_close(got, families.expected_logits(folder, TOKENS[:12]), "gemma3", FP16_TOLERANCE)
