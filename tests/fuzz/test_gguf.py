"""Damaged GGUF files must work, or be refused by name, in bounded time and memory."""

import resource
import struct
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import psutil
import pytest

from kodkod.checkpoint.gguf.header import Texts, parse_header
from kodkod.checkpoint.gguf.model import assemble
from kodkod.checkpoint.gguf.opening import read_header
from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.views import architecture_of
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.text.gguf.backend import read_tokenizer
from kodkod.text.gguf.opening import chat_templates
from tests.fuzz.trials import NUMBERS, counts, run
from tests.gguf_files.samples import unpacked
from tests.gguf_files.test_families import MODELS

WHOLE = [number % 2**64 for number in NUMBERS if isinstance(number, int)]
VALUES = [*WHOLE, -1, 0.0, -1.0, 0.5, 1e30, float("nan"), True, False, "", "yarn", Texts(0, b"")]
VALUES += [np.array(each) for each in ([], [0], [1, 2], [0.5, 0.5], [True] * 9, [-1] * 384, [float("nan")] * 384)]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return [unpacked(name, tmp_path_factory.mktemp("gguf")) for name in MODELS]


@contextmanager
def room_for(nbytes):
    """Makes any allocation fail that would take more memory than this, even if it were never touched."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@counts(60, 6000)
def test_damaged_bytes(paths, count):
    files = [(path.read_bytes(), min(x.offset for x in read_header(path).tensors.values())) for path in paths]

    def trial(chance):
        whole, end = chance.choice(files)
        data = bytearray(whole)
        for _ in range(chance.randint(1, 3)):
            place = chance.choice([chance.randrange(32), chance.randrange(1200), end - chance.randrange(1500)])
            damage = struct.pack("<Q", chance.choice(WHOLE))[: chance.choice([1, 4, 8])]
            data[place : place + len(damage)] = damage
        if chance.random() < 0.1:
            del data[chance.randrange(2 * end) :]
        size = chance.choice([len(data), 2**40])  # a server may claim any size

        def read(offset, length):
            return bytes(data[offset : offset + length])

        assemble([parse_header(paths[0], size, read)], readable=False)

    with room_for(2**28):
        outcomes = run(trial, count, naming=[".gguf"])
    assert outcomes["refused"] > count / 2


@counts(20, 3000)
def test_odd_keys_and_shapes(paths, count):
    headers = list(map(read_header, paths))
    known = sorted({key.partition(".")[2] for each in headers for key in each.values if ".ggml." not in key})

    def trial(chance):
        header = chance.choice(headers)
        values, tensors = dict(header.values), dict(header.tensors)
        key = chance.choice([chance.choice(list(values)), f"{values['general.architecture']}.{chance.choice(known)}"])
        tensor = tensors[chance.choice(list(tensors))]
        match chance.randrange(8):
            case 0:
                values.pop(key, None)
            case 1:
                del tensors[tensor.name]
            case 2:
                shapes = [tensor.shape[::-1], (1, *tensor.shape), (tensor.rows * tensor.shape[-1],), tensor.shape[-1:]]
                tensors[tensor.name] = replace(tensor, shape=chance.choice(shapes))
            case _:
                values[key] = chance.choice(VALUES)
        model = assemble([replace(header, values=values, tensors=tensors)])
        checkpoint = Checkpoint.of_headers(header.path, model.config, [model.entries])
        StoredModel(checkpoint, architecture_of(checkpoint))
        for name in checkpoint:
            assert checkpoint.read(name).shape == checkpoint.info(name).shape
        read_tokenizer(model.keys).backend.encode("Hello")
        assert isinstance(chat_templates(model) | model.samplers, dict)
        return "worked"

    outcomes = run(trial, count, naming=[".gguf"])
    assert outcomes["refused"] and outcomes["worked"]
