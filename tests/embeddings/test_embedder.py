"""The embedder, with real worker processes."""

import asyncio
import importlib.metadata
import json
import os
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from kodkod.embeddings import worker
from kodkod.embeddings.client import Embedder
from kodkod.embeddings.folder import check_embedding_folder
from kodkod.embeddings.messages import LoadEmbedder
from kodkod.errors import KodkodError
from tests import tiny
from tests.embeddings.tiny import DIMENSIONS, LIMIT, embedding_model
from tests.engine.process.workers import PATIENCE

pytestmark = pytest.mark.skipif(
    not any(importlib.metadata.distributions(name="sentence-transformers")), reason="needs the embeddings extra"
)


@pytest.fixture
def folder(tmp_path):
    return embedding_model(tmp_path / "model")


def mean_pooled(folder, texts, normalize=True):
    """For texts that fit."""
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = [tokenizer(text, return_tensors="pt") for text in texts]
    assert all(each.input_ids.numel() <= LIMIT for each in inputs)
    with torch.no_grad():
        means = torch.cat([model(**each).last_hidden_state.mean(1) for each in inputs])
    return (torch.nn.functional.normalize(means) if normalize else means).numpy()


def unit(vector):
    return vector / np.linalg.norm(vector)


def encoded(folder, texts):
    from kodkod.embeddings.encoder import Encoder

    *_, result = Encoder(folder, "cpu").embed(texts)
    return result


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def test_an_embedder_from_start_to_close(wait, processes, folder):
    """One scenario, since each worker costs an import of the library."""
    texts = ["cat", "a long sentence", "", "x" * (LIMIT - 2), "dog \ud83d"]
    long, many = ["ab " * 100, "ab " * 100 + "cd"], [text for _ in range(50) for text in texts[:3]]
    expected = mean_pooled(folder, [*texts[:-1], "dog \ufffd", "ab " * 15, "ab " * 10, "ab " * 10 + "cd"])
    embedder = wait(Embedder.start(folder, "Auto"))

    result = wait(embedder.embed(texts))
    assert result.vectors.dtype == np.float32 and result.tokens == 5 + 15 + 2 + LIMIT + 5
    np.testing.assert_allclose(result.vectors, expected[:5], atol=1e-4)
    assert np.abs(expected[0] - expected[1]).max() > 0.05
    assert wait(embedder.embed([])).vectors.shape == (0, DIMENSIONS)

    result, (full, rest, other) = wait(embedder.embed(long)), expected[5:]  # six full windows, and what is left
    np.testing.assert_allclose(result.vectors, [unit(180 * full + 20 * rest), unit(180 * full + 22 * other)], atol=1e-5)
    assert np.abs(np.diff(result.vectors, axis=0)).max() > 1e-3 and result.tokens == 200 + 202 + 14 * 2

    async def expert_load():
        big, dropped, small = (asyncio.create_task(embedder.embed(part)) for part in (many, long, texts[1:2]))
        await asyncio.sleep(0)
        dropped.cancel()
        first = await small
        assert not big.done()
        return first, await big

    small, big = wait(expert_load())
    np.testing.assert_allclose(small.vectors, expected[1:2], atol=1e-4)
    np.testing.assert_allclose(big.vectors, np.tile(expected[:3], (50, 1)), atol=1e-4)
    assert (small.tokens, big.tokens) == (15, 50 * 22)

    async def closing():
        task = asyncio.create_task(embedder.embed(many))
        await asyncio.sleep(0)
        assert embedder.alive
        await embedder.close()
        return await asyncio.gather(task, embedder.embed(["a"]), return_exceptions=True)

    assert [str(error) for error in wait(closing())] == ["The embedding model was unloaded."] * 2
    assert not embedder.alive and processes[0].returncode == 0


def test_no_batch_is_larger_than_the_one_that_is_reserved_for(folder, monkeypatch, caplog):
    from kodkod.embeddings import encoder

    monkeypatch.setattr(encoder, "_BATCH_TOKENS", 4 * LIMIT)
    model, shapes = encoder.Encoder(folder, "cpu"), []
    model._model[0].register_forward_pre_hook(lambda _, given: shapes.append(tuple(given[0]["input_ids"].shape)))
    model.reserve()
    assert shapes == [(4, LIMIT)]
    texts = ["cat", "ab " * 15, "x y z" * 5] * 3
    np.testing.assert_allclose(next(model.embed(texts)).vectors, mean_pooled(folder, texts), atol=1e-4)
    assert [rows for rows, _ in shapes[1:]] == [4, 4, 1]

    def exhausted(*arguments):
        raise torch.OutOfMemoryError

    model._model[0].register_forward_pre_hook(exhausted)
    model.reserve()
    assert "too little memory for long texts" in caplog.text


def test_the_windows_of_a_model_that_does_not_normalise_give_their_plain_mean(folder):
    edit_json(folder / "modules.json", lambda modules: modules[:2])
    first, second = mean_pooled(folder, ["x" * 30, "x" * 10], normalize=False)
    result = encoded(folder, ["x" * 40, "x" * 10])
    np.testing.assert_allclose(result.vectors, [0.75 * first + 0.25 * second, second], atol=1e-5)


def test_each_window_gets_the_default_prompt_and_ends_between_words(folder):
    settings = {"prompts": {"query": "find "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    first, second = mean_pooled(folder, ["find " + "abcd " * 6, "find abcd xyz"])
    result = encoded(folder, ["abcd " * 7 + "xyz"])
    np.testing.assert_allclose(result.vectors[0], unit(24 * first + 7 * second), atol=1e-5)


def test_windows_join_to_their_text_and_each_fits(folder):
    from kodkod.embeddings.network import load_network
    from kodkod.embeddings.windows import Cutter

    model, rng = load_network(folder, "cpu"), random.Random(0)
    cutter, pieces = (
        Cutter(model),
        ["a", "word ", " " * 300, "\n", "x" * 70, "\u732b", "\U0001f408", "e\u0301", "[SEP]"],
    )
    for _ in range(40):
        text = "".join(rng.choices(pieces, k=rng.randrange(30)))
        windows = [window.text for window in cutter.windows(text)]
        whole, *lengths = map(len, model.tokenizer([text, *windows], truncation=False)["input_ids"])
        assert "".join(windows) == text and max(lengths) <= LIMIT and (len(windows) == 1) == (whole <= LIMIT)


def with_code(folder, **more):
    (folder / "mine.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    names = {"AutoConfig": "mine.Config", "AutoModel": "mine.Model"}
    edit_json(folder / "config.json", lambda config: config | {"auto_map": names} | more)


def test_a_model_that_brings_code_is_read_without_it(folder):
    expected = mean_pooled(folder, ["a cat"])
    with_code(folder)
    check_embedding_folder(folder)
    np.testing.assert_allclose(encoded(folder, ["a cat"]).vectors, expected, atol=1e-5)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (partial(with_code, model_type="mine"), "needs code of its own .*no model_type 'mine'"),
        (partial(with_code, num_hidden_layers=2), "needs code of its own .*it lacks encoder.layer.1"),
        (lambda folder: edit_json(folder / "config.json", lambda c: c | {"num_hidden_layers": 2}), "lacks weights"),
    ],
)
def test_no_weight_is_made_up_and_no_code_is_run(folder, spoil, words):
    spoil(folder)
    with pytest.raises(KodkodError, match=words):
        encoded(folder, ["a cat"])
    assert not (folder / "ran").exists()


def pickled(folder):
    (folder / "model.safetensors").unlink()
    torch.save({}, folder / "pytorch_model.bin")


def own_module(folder):
    edit_json(folder / "modules.json", lambda modules: [*modules, {"path": "", "type": "mine.Model"}])


def sparse(folder):
    (folder / "config_sentence_transformers.json").write_text('{"model_type": "SparseEncoder"}')


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (pickled, "only pickled weights"),
        (lambda folder: torch.save({}, folder / "1_Pooling/pytorch_model.bin"), "only pickled weights"),
        (own_module, r"needs code of its own \(mine.Model\)"),
        (sparse, "holds a SparseEncoder"),
        (lambda folder: (folder / "model.safetensors").unlink(), "holds no weights"),
        (lambda folder: os.truncate(folder / "model.safetensors", 5000), "cut short"),
        (lambda folder: (folder / "modules.json").write_text("[1]"), "not a list of modules"),
        (lambda folder: folder.rename(folder.with_name("moved")), "does not exist"),
    ],
)
def test_a_bad_folder_is_refused_before_any_process_starts(wait, processes, folder, spoil, words):
    spoil(folder)
    with pytest.raises(KodkodError, match=words):
        wait(Embedder.start(folder, "cpu"))
    assert not processes


def test_a_chat_model_and_an_unknown_device_are_refused(wait, folder):
    with pytest.raises(KodkodError, match="not a sentence-transformers model"):
        wait(Embedder.start(tiny.TOKENIZER, "cpu"))
    with pytest.raises(KodkodError, match="one of: cpu, cuda, auto"):
        wait(Embedder.start(folder, "tpu"))


@pytest.mark.parametrize("installed", [None, "5.1.0"])
def test_a_missing_library_is_refused_with_the_command(wait, processes, folder, monkeypatch, installed):
    def version(name):
        if installed is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return installed

    monkeypatch.setattr(importlib.metadata, "version", version)
    with pytest.raises(KodkodError) as refusal:
        wait(Embedder.start(folder, "cpu"))
    assert str(refusal.value).endswith(f"{sys.executable} -m pip install 'sentence-transformers>=6'") and not processes


def test_the_worker_ends_with_its_parent_which_never_imports_torch(folder):
    program = f"""
import asyncio, os, pathlib, sys
from kodkod.embeddings import worker
from kodkod.embeddings.client import Embedder

async def main():
    asyncio.create_task(Embedder.start(pathlib.Path({str(folder)!r}), "cpu"))
    await asyncio.sleep(0.5)
    os._exit(7 if "torch" in sys.modules else 0)

asyncio.run(main())
"""
    # The worker inherits stderr, so this returns only once the worker is gone too.
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=PATIENCE, env=environment)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.slow
def test_the_worker_itself_loads_no_pickle(wait, folder):
    """A stray safetensors file gets this module past the check of the folder."""
    (dense := folder / "3_Dense").mkdir()
    (dense / "config.json").write_text(json.dumps({"in_features": DIMENSIONS, "out_features": 4, "bias": False}))
    torch.save({"linear.weight": torch.ones(4, DIMENSIONS)}, dense / "pytorch_model.bin")
    (dense / "stray.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    module = {"idx": 3, "name": "3", "path": dense.name, "type": "sentence_transformers.models.Dense"}
    edit_json(folder / "modules.json", lambda modules: [*modules, module])
    with pytest.raises(KodkodError, match="only pickled weights"):
        wait(Embedder.start(folder, "cpu"))


def test_a_full_card_is_refused_with_the_fix(tmp_path, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("kodkod.embeddings.encoder.Encoder", full)
    monkeypatch.setattr(torch, "load", torch.load)  # which the worker replaces, as it does the environment
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with pytest.raises(KodkodError, match=r"no room for .* name it under embedding_model_name"):
        worker._load(LoadEmbedder(tmp_path, "cuda", False))


@pytest.mark.slow
def test_cuda_without_a_gpu_is_refused(wait, folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(KodkodError, match="set embeddings_device to cpu"):
        wait(Embedder.start(folder, "cuda"))


@pytest.mark.slow
def test_a_real_model_gives_what_the_library_does(wait):
    from huggingface_hub import snapshot_download
    from sentence_transformers import SentenceTransformer

    wanted = ["*.json", "vocab.txt", "model.safetensors"]
    folder = Path(snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=wanted))
    texts = ["A cat sat on the mat.", "A kitten lies on the rug.", "Interest rates rose.", "word " * 254, "photo.png"]
    library = SentenceTransformer(str(folder), device="cpu")
    embedder = wait(Embedder.start(folder, "cpu"))
    result = wait(embedder.embed(texts))
    longer = wait(embedder.embed([texts[3] + texts[2]]))
    wait(embedder.close())
    full, end = library.encode(texts[3:1:-1])
    np.testing.assert_allclose(longer.vectors[0], unit(254 * full + 4 * end), atol=1e-5)
    np.testing.assert_allclose(result.vectors, library.encode(texts), atol=1e-5)
    assert result.tokens == sum(map(len, library.tokenizer(texts)["input_ids"]))
    assert result.vectors[0] @ result.vectors[1] > result.vectors[0] @ result.vectors[2] + 0.3
