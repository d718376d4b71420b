"""What a peer sends is data, and is checked."""

import json
import pickle
import socket

import pytest

from kodkod.engine.parallel import messages, network
from kodkod.engine.parallel.channel import Silence, read_message
from kodkod.errors import KodkodError
from kodkod.protocol.types import CacheMode, Pools


def received(data, patience=5.0):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data)
        return read_message(ours, lambda: patience)


def framed(text):
    return messages.HEADER.pack(len(text), 0) + text


@pytest.mark.parametrize(
    "message",
    [
        messages.Step(2, ((17, 300), (1, 9)), 4, False, bytes(range(8))),
        messages.Assign((1 / 3, 2 / 3), 100, 128, CacheMode(4, 16), 2048, 32, (), Pools(64, 8, 0), (1.0, 2.5, 1.0)),
        messages.Prepare(4, 64, None),
        messages.Vote("n\u00e9e \ud800"),
        messages.RankBeat(),
    ],
)
def test_a_message_arrives_as_it_was_sent(message):
    assert received(messages.encode(message)) == message


def test_the_greeting_keeps_its_form():
    assert received(b'\x1f\0\0\0\0\0\0\0["Hello", {"version": "0.1.0"}]') == messages.Hello("0.1.0")


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


@pytest.mark.parametrize(
    "data",
    [
        framed(pickle.dumps(Trap())),
        framed(pickle.dumps(messages.RankBeat())),
        b"GET / HTTP/1.1\r\n\r\n",
        framed(b"[" * 50_000),
        *(
            framed(json.dumps(value).encode())
            for value in (
                7,
                ["Hello"],
                ["Hello", []],
                ["HEADER", {}],
                ["Vote", {}],
                ["Vote", {"objection": 1}],
                ["Prepare", {"batch_slots": True, "chunk_size": 1, "graphs": None}],
                ["Adapt", {"folders": "a", "scalings": [], "digests": []}],
                ["Adapt", {"folders": [], "scalings": [float("nan")], "digests": []}],
                ["Adapt", {"folders": [], "scalings": [10**400], "digests": []}],
            )
        ),
    ],
    ids=lambda data: data[8:40],
)
def test_anything_else_is_refused(data):
    with pytest.raises(ValueError):
        received(data)


def test_half_a_message_is_silence():
    with pytest.raises(Silence):
        received(messages.encode(messages.RankBeat())[:-1], patience=0.1)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("127.0.0.1", "with a port"),
        (":1", "with a port"),
        ("127.0.0.1:0", "with a port"),
        ("0.0.0.0:1", "no one network"),
    ],
)
def test_bad_addresses(address, message):
    with pytest.raises(KodkodError, match=message):
        network.resolve(address)


def test_a_port_in_use():
    with network.listen("127.0.0.1", 0) as taken, pytest.raises(KodkodError, match="Choose another port"):
        network.listen(*taken.getsockname())
