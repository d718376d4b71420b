"""Refusing adapters, counting their memory, and replacing them on a loaded model."""

import asyncio
import weakref
from dataclasses import replace

import pytest
import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.layers.lora import LowRank
from kodkod.engine.loading import loader
from kodkod.engine.lora.stack import AdapterStack
from kodkod.engine.planning.planner import Planner
from kodkod.engine.process import adapter_swap
from kodkod.engine.process.client import EngineClient
from kodkod.engine.process.messages import Adapted
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.protocol.types import Adapter, Failed, Finished, LoadOptions, Output, Request
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.forward import greedy, load
from tests.engine.loading.test_footprint import held_bytes
from tests.engine.lora.adapters import random_adapter
from tests.engine.scripted import GREEDY, run

QUERY = "model.layers.0.self_attn.q_proj"
PROMPT = tuple(range(40, 110))  # over a page, which the prefix index keeps


@pytest.fixture
def model(tmp_path):
    return tiny.dense(tmp_path / "model")


@pytest.fixture
def refusal(model, monkeypatch):
    """The message for an adapter, which must come before any tensor is read."""

    def refuse(folder, scaling=1.0):
        monkeypatch.setattr(Checkpoint, "read", lambda *arguments: pytest.fail("a tensor was read"))
        with pytest.raises(KodkodError) as error:
            load(model, adapters=(Adapter(folder, scaling),))
        return str(error.value)

    return refuse


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "of the type IA3"),
        ({"use_dora": True}, "uses DoRA (use_dora)"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "replicated layers"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights: pissa_niter_4"),
        ({"r": 8}, "gives it rank 8"),
        ({"lora_alpha": "big"}, "must be a number"),
        ({"alpha_pattern": {"(": 1}}, "bad pattern"),
        ({"rank_pattern": ["q_proj"]}, "a number for each module"),
        ({"tensors": {f"{QUERY}.lora_B.weight": tiny.ABSENT}}, "half of a pair"),
        ({"tensors": {f"{QUERY}.lora_A.weight": torch.ones(4, 64, dtype=torch.int8)}}, "is I8"),
        ({"tensors": {f"{QUERY}.base_layer.bias": torch.ones(64)}}, f"'{QUERY}.base_layer.bias', which kodkod cannot"),
        ({"tensors": {"lm_head.weight": torch.ones(386, 64)}}, "for another model: its 'lm_head.weight' has shape"),
        ({"tensors": {"score.weight": torch.ones(2, 64)}}, "for another model: this model has no place for its 'score"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, model, refusal, changes, words):
    assert words in refusal(random_adapter(tmp_path / "lora", model, **changes))


@pytest.mark.parametrize("sizes", [{"num_hidden_layers": 3}, {"hidden_size": 32}, {"num_key_value_heads": 4}], ids=str)
def test_an_adapter_for_another_model(tmp_path, refusal, sizes):
    other = tiny.dense(tmp_path / "other", **sizes)
    message = refusal(random_adapter(tmp_path / "lora", other, base_model_name_or_path="org/other"))
    assert "is for another model" in message and "(org/other)" in message


def test_missing_and_pickled_files_and_senseless_scalings(tmp_path, model, refusal):
    folder = random_adapter(tmp_path / "lora", model)
    assert "must be from -100 to 100" in refusal(folder, float("nan"))
    assert "does not exist" in refusal(tmp_path / "nowhere")
    assert "has no adapter_config.json" in refusal(model)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    assert "only pickled weights" in refusal(folder)
    (folder / "adapter_model.bin").unlink()
    assert "has no adapter_model.safetensors" in refusal(folder)


@pytest.mark.parametrize(("value", "words"), [(float("nan"), "is not finite"), (3e4, "overflows FP16")])
def test_values_that_do_not_fit(tmp_path, model, value, words):
    folder = random_adapter(tmp_path / "lora", model, tensors={f"{QUERY}.lora_B.weight": torch.full((64, 4), value)})
    with pytest.raises(KodkodError, match=words):
        load(model, adapters=(Adapter(folder),))


def base_of(model, **options):
    return loader.load_base(Checkpoint(model), LoadOptions(model, devices=("cpu",), max_batch_size=2, **options))


def test_planned_memory_is_what_is_held(tmp_path, model):
    extras = {"lm_head.weight": torch.ones(384, 64), "model.embed_tokens.weight": torch.ones(384, 64)}
    extras |= {"model.norm.weight": torch.ones(64), f"{QUERY}.lora_B.bias": torch.ones(64)}
    extras |= {"model.embed_tokens.lora_embedding_A": torch.ones(4, 384)}
    extras |= {"model.embed_tokens.lora_embedding_B": torch.ones(64, 4)}
    first, second = random_adapter(tmp_path / "a", model, tensors=extras), random_adapter(tmp_path / "b", model, rank=9)
    adapters, base = (Adapter(first), Adapter(second)), base_of(model)
    parts = AdapterStack(adapters, base.stored).added_to([Footprint(0)] * 4, base.spans[0].kernels.costs, 1, 1)
    held = held_bytes((base.model, base.adapted(adapters))) - held_bytes(base.model)
    assert held == sum(part.weights for part in parts)


def test_room_is_kept_at_load_and_checked_later(tmp_path, monkeypatch):
    model = tiny.dense(tmp_path / "model", max_position_embeddings=4096)
    adapters, roomy = (Adapter(random_adapter(tmp_path / "lora", model, rank=64)),), base_of(model)
    planner = Planner(Checkpoint(model), roomy.options, [roomy.spans[0].device])
    exact = planner.place(roomy.context).usages[0].total
    monkeypatch.setattr(loader, "find_budgets", lambda options: [("cpu", exact)])
    with pytest.raises(KodkodError, match=r"Not enough memory for lora: it takes .* leaves 0\.0 MB"):
        base_of(model).adapted(adapters)
    assert base_of(model, adapters=adapters).ready().info.max_seq_len < base_of(model).model.info.max_seq_len == 4096


def scored(engine):
    (reply,) = run(engine, Request(0, PROMPT, 4, GREEDY, ignore_eos=True, logprobs=2))
    return reply


def test_replacing_reads_no_weight_and_forgets_the_cached_prefixes(tmp_path, model):
    first, second = ((Adapter(random_adapter(tmp_path / str(seed), model, seed=seed)),) for seed in (1, 2))
    fresh = [
        scored(adapter_swap.AdapterSwapper(base_of(model, adapters=a), Tokenizer(model)).engine)
        for a in (first, second, ())
    ]
    assert len({tuple(reply.tokens) for reply in fresh}) == 3
    running = adapter_swap.AdapterSwapper(base_of(model, adapters=second), Tokenizer(model))
    scored(running.engine)
    (model / "model.safetensors").unlink()
    for adapters, expected in zip((first, second, ()), fresh, strict=True):
        assert running.set_adapters(adapters) == Adapted(None, restarted=True)
        assert scored(running.engine) == expected
    assert running.set_adapters((replace(first[0], scaling=0.0),)).refusal is None
    assert scored(running.engine) == fresh[-1]


def test_replaced_adapters_are_freed_though_their_kernels_were_tried(tmp_path, model, monkeypatch):
    def trying(*arguments, **options):
        return Kernels(*arguments, **options | {"self_check": True})

    monkeypatch.setattr(loader, "Kernels", trying)
    base = base_of(model, kernels="reference", adapters=(Adapter(random_adapter(tmp_path / "lora", model)),))
    running = adapter_swap.AdapterSwapper(base, Tokenizer(model))
    projection = weakref.ref(running._model.segments[0].blocks[0].mlp.output)
    assert isinstance(projection(), LowRank)
    running.set_adapters(())
    assert projection() is None


def test_running_out_of_memory_brings_back_the_previous_set(tmp_path, model, monkeypatch):
    first, second = ((Adapter(random_adapter(tmp_path / str(seed), model, seed=seed)),) for seed in (1, 2))
    running = adapter_swap.AdapterSwapper(base_of(model, adapters=first), Tokenizer(model))
    expected, build, faults = scored(running.engine), adapter_swap.Engine, [torch.OutOfMemoryError()]

    def failing_once(*arguments, **options):
        if faults:
            raise faults.pop()
        return build(*arguments, **options)

    monkeypatch.setattr(adapter_swap, "Engine", failing_once)
    outcome = running.set_adapters(second)
    assert outcome.restarted and "ran out of memory while the adapters were loading" in outcome.refusal
    assert scored(running.engine) == expected


def test_a_worker_changes_adapters(wait, tmp_path, model):
    first, second = ((Adapter(random_adapter(tmp_path / str(seed), model, seed=seed)),) for seed in (1, 2))
    expected = {adapters: greedy(load(model, adapters=adapters), PROMPT, 4)[0] for adapters in (first, second, ())}
    options = LoadOptions(model, 50_000, devices=("cpu",), max_batch_size=2, adapters=first)
    client = wait(EngineClient.start(options))

    def ask(max_tokens):
        return client.generate([Request(client.next_id(), PROMPT, max_tokens, GREEDY, ignore_eos=True)])

    async def tokens():
        events = [event async for event in ask(4)]
        assert isinstance(events[-1], Finished)
        return [token for event in events if isinstance(event, Output) for token in event.tokens]

    async def scenario():
        assert await tokens() == expected[first]
        endless = ask(None)
        await anext(endless)
        with pytest.raises(KodkodError, match="does not exist"):
            await client.set_adapters((*second, Adapter(tmp_path / "nowhere")))
        assert client.adapters == first and (await client.stats()).running == 1
        assert await tokens() == expected[first]

        _, behind = await asyncio.gather(client.set_adapters(second), tokens())
        assert behind == expected[second] and client.adapters == second
        last = [event async for event in endless][-1]
        assert isinstance(last, Failed) and "adapters were being changed" in last.message

        abandoned = asyncio.create_task(client.set_adapters(()))
        await asyncio.sleep(0)
        abandoned.cancel()
        assert await tokens() == expected[()] and client.adapters == ()

        await client.close("Another model is being loaded.")
        assert [event.message async for event in ask(4)] == ["Another model is being loaded."]
        with pytest.raises(KodkodError, match="Another model"):
            await client.set_adapters(first)

    try:
        wait(scenario())
    finally:
        wait(client.close())
