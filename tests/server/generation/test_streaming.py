"""Streams from the real engine, on a model whose weights make it recite fixed texts."""

import json
import logging
import socket
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import pytest
import torch
from tokenizers import Tokenizer

from tests import tiny
from tests.server.embedded import embedded
from tests.server.running import wait_for  # isort: split

from kodkod.server.hosting.served import ModelToLoad
from kodkod.settings.schema import Settings

TOKENIZER = Tokenizer.from_file(str(tiny.TOKENIZER / "tokenizer.json"))
RECITALS = {"1": "🦊 日語", "2": "a red fox won"}  # by prompt; each ends with the end token
ENDLESS = "9"
CONTEXT = 100_000


def reciting_model(folder):
    """One-hot embeddings, a layer that adds nothing, and a head that maps each token to its successor."""
    size = tiny.VOCAB_SIZE
    chains = [[*TOKENIZER.encode(prompt + text).ids, tiny.EOS] for prompt, text in RECITALS.items()]
    chains.append([tiny.EOS, *TOKENIZER.encode(ENDLESS).ids * 2])
    head = torch.zeros(size, size)
    for chain in chains:
        for token, successor in pairwise(chain):
            assert not head[:, token].any(), "a token can have only one successor"
            head[successor, token] = 2
    tiny.dense(folder, hidden_size=size, num_hidden_layers=1, head_dim=32, max_position_embeddings=CONTEXT)
    changes = {
        "model.embed_tokens.weight": torch.eye(size),
        "model.layers.0.self_attn.o_proj.weight": torch.zeros(size, 128),
        "model.layers.0.mlp.down_proj.weight": torch.zeros(size, 96),
        "model.norm.weight": torch.ones(size),
        "lm_head.weight": head,
    }
    tiny.edit_tensors(folder, changes)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = reciting_model(tmp_path_factory.mktemp("reciting"))
    with embedded() as server:
        target = ModelToLoad("reciting", folder, Settings(chunk_size=8, max_batch_size=1, devices=("cpu",)))
        server.call(server.host.load(lambda _: target))
        yield server


def pieces(server, **body):
    """The streamed pieces and the finish reason, which must agree with the whole reply."""
    choices = [chunk["choices"][0] for chunk in server.stream(**body)]
    texts, reason = [choice["text"] for choice in choices if choice["text"]], choices[-1]["finish_reason"]
    (whole,) = server.complete(**body)["choices"]
    assert (whole["text"], whole["finish_reason"]) == ("".join(texts), reason)
    return texts, reason


@pytest.mark.parametrize("logprobs", [None, 1])
def test_p1_characters_are_sent_whole(server, logprobs):
    assert pieces(server, prompt="1", logprobs=logprobs) == (["🦊", " ", "日", "語"], "stop")
    assert pieces(server, prompt="1", logprobs=logprobs, max_tokens=2) == (["\ufffd"], "length")


def test_offsets_count_utf16_units_and_partial_characters_are_spelt_as_bytes(server):
    logprobs = server.complete(prompt="1🦊", echo=True, logprobs=0)["choices"][0]["logprobs"]
    assert logprobs["tokens"][:6] == ["1", r"bytes:\xf0", r"bytes:\x9f", r"bytes:\xa6", r"bytes:\x8a", " "]
    assert logprobs["text_offset"] == [0, 1, 1, 1, 1, 3, 4, 4, 4, 5, 5, 5]


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": ["red fox"]}, "a ", "stop"),
        ({"stop": ["red fox"], "max_tokens": len(TOKENIZER.encode("a red").ids)}, "a red", "length"),
        ({"stop": ["won ton"]}, "a red fox won", "stop"),
    ],
)
def test_p3_a_stop_string_is_held_back_and_a_false_start_is_sent(server, options, text, reason):
    texts, finish = pieces(server, prompt="2", **options)
    assert ("".join(texts), finish) == (text, reason)


@pytest.mark.parametrize("name", ["ban_eos_token", "ignore_eos"])
def test_banning_the_end_token_makes_the_model_choose_another(server, name):
    texts, reason = pieces(server, prompt="2a red fox won", **{name: True}, temperature=0, max_tokens=1)
    assert reason == "length" and texts != ["<|im_end|>"]


def test_p21_scoring_has_a_last_entry_even_if_it_is_the_end_token(server):
    prompt = TOKENIZER.encode("2a red fox won").ids
    reply = server.complete(prompt=prompt, echo=True, logprobs=1, max_tokens=1)
    assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) == len(prompt) + 1


@contextmanager
def connection(server, **body):
    data = json.dumps(body | {"loop_detect_window": 0}).encode()  # or an endless reply would end by itself
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as link:
        link.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data))
        yield


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefill", "output"])
def test_p27_a_disconnect_cancels(server, caplog, stage, stream):
    def load():
        stats = server.call(server.host.model.engine.stats())
        return stats.running, stats.waiting, stats.total_pages - stats.free_pages

    caplog.set_level(logging.INFO, "kodkod")
    prompt = TOKENIZER.encode(ENDLESS).ids * (CONTEXT // 2 if stage == "prefill" else 1)
    for _ in range(4):
        with ExitStack() as others:
            if queued := stage == "queued":
                others.enter_context(connection(server, prompt=ENDLESS))
                wait_for(lambda: load()[0] == 1)
            with connection(server, prompt=prompt, stream=stream):
                wait_for(lambda: load()[:2] == (1, queued))
            wait_for(lambda: load()[:2] == (queued, 0), patience=60)
        wait_for(lambda: load() == (0, 0, 0), patience=60)
    wait_for(lambda: caplog.text.count("cancelled") >= 4, patience=60)
    assert server.complete(prompt="2")["choices"][0]["text"] == RECITALS["2"]
