"""The header reader, against the gguf package's, and on files that are damaged in each way."""

import struct

import gguf
import numpy as np
import pytest

from kodkod.checkpoint.folder import check_folder
from kodkod.checkpoint.gguf.header import Texts, parse_header
from kodkod.checkpoint.gguf.opening import read_header
from kodkod.errors import KodkodError
from tests.gguf_files.editing import rewrite
from tests.gguf_files.samples import check, unpacked


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def tensor(name=b"t", shape=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def file(keys=(), tensors=(), counts=None, version=3):
    start = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
    return b"".join([start, *keys, *tensors]).ljust(1024, b"\0")


def test_it_reads_what_the_gguf_package_reads(tmp_path):
    path = unpacked("qwen3.5-moe", tmp_path)
    ours, theirs = read_header(path), gguf.GGUFReader(path)
    expected = {name: field.contents() for name, field in theirs.fields.items() if not name.startswith("GGUF.")}
    assert ours.values.keys() == expected.keys()
    for name, value in ours.values.items():
        value = value.decoded() if isinstance(value, Texts) else np.asarray(value).tolist()
        assert value == (pytest.approx(expected[name]) if isinstance(value, float) else expected[name])
    assert [(x.name, x.type.name, x.shape[::-1], x.offset, x.nbytes) for x in ours.tensors.values()] == [
        (x.name, x.tensor_type.name, tuple(x.shape), x.data_offset, x.n_bytes) for x in theirs.tensors
    ]


REFUSED = {
    "empty": (b"", "is cut short"),
    "cut in the header": (file([key(b"a", 8, text(b"x" * 100))])[:90], "90 bytes end inside the header"),
    "cut in a tensor": (file([], [tensor(shape=(32, 8))]), "places tensors up to byte 1,120"),
    "a web page": (b"<!DOCTYPE html>", "is not a GGUF file"),
    "an LFS pointer": (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    "GGML": (b"tjgg" + bytes(99), "the format before GGUF"),
    "version 1": (file(version=1), "GGUF version 1"),
    "big-endian": (file(version=3 << 24), "big-endian"),
    "many tensors": (file(counts=(2**60, 0)), "claims 1,152,921,504,606,846,976 tensors"),
    "many keys": (file(counts=(0, 2**40)), "claims 1,099,511,627,776 keys"),
    "more keys than bytes": (file(counts=(0, 5000)), "cut short"),
    "a long name": (file([struct.pack("<Q", 2**50)]), "bytes for the name of a key"),
    "a long text": (file([key(b"a", 8, struct.pack("<Q", 2**40))]), "bytes in 'a'"),
    "many texts": (file([key(b"a", 9, struct.pack("<IQ", 8, 2**32))]), "texts in 'a'"),
    "a long text in a list": (file([key(b"a", 9, struct.pack("<IQQ", 8, 2, 2**63))]), "claims to run to byte"),
    "many numbers": (file([key(b"a", 9, struct.pack("<IQ", 4, 2**62))]), "numbers in 'a'"),
    "nested lists": (file([key(b"a", 9, struct.pack("<IQ", 9, 1))]), "list of the unknown type 9"),
    "an unknown value": (file([key(b"a", 13, b"")]), "'a' has the unknown type 13"),
    "a key twice": (file([key(b"a", 0, b"1")] * 2), "the key 'a' twice"),
    "a tensor twice": (file([], [tensor(), tensor(offset=128)]), "the tensor 't' twice"),
    "overlap": (file([], [tensor(), tensor(b"u", offset=96)]), "'t' and 'u' overlap"),
    "unaligned": (file([], [tensor(offset=4)]), "multiple of 32"),
    "no alignment": (file([key(b"general.alignment", 4, bytes(4))]), "general.alignment is 0"),
    "five axes": (file([], [tensor(shape=(1,) * 5)]), "claims 5 axes"),
    "a huge tensor": (file([], [tensor(shape=(2**63,) * 4)]), "cut short or damaged"),
    "half a block": (file([], [tensor(shape=(128,), kind=12)]), "not whole blocks of Q4_K"),
    "ternary": (file([], [tensor(shape=(256,), kind=34)]), "'t' in .* has the type TQ1_0"),
    "one bit": (file([], [tensor(shape=(128,), kind=41)]), "has the type Q1_0"),
    "FP8": (file([], [tensor(kind=43)]), "has the type F8_E4M3"),
    "a fork's type": (file([], [tensor(kind=139)]), "has the type number 139"),
    "no keys": (file(), "a part of a model|general.architecture"),
    "a vision tower": (file([key(b"general.architecture", 8, text(b"clip"))]), "is a vision tower"),
    "an adapter": (file([key(b"general.type", 8, text(b"adapter"))]), "is a LoRA adapter"),
    "another family": (file([key(b"general.architecture", 8, text(b"llama4"))]), "'llama4'.*by name: llama"),
}


@pytest.mark.parametrize(("data", "message"), REFUSED.values(), ids=REFUSED)
def test_a_bad_file_is_refused_by_name(tmp_path, data, message):
    (path := tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(KodkodError, match=message) as refusal:
        check_folder(path)
    assert str(path) in str(refusal.value)


def test_little_more_than_the_header_is_read(tmp_path):
    data, asked = file([key(b"a", 9, struct.pack("<IQ", 8, 30_000) + text(b"token") * 30_000)]), []

    def read(offset, count):
        asked.append((offset, count))
        return data[offset : offset + count].ljust(count, b"\0")

    assert parse_header(tmp_path, 10**11, read).values["a"].decoded() == ["token"] * 30_000
    assert len(asked) <= 4 and sum(count for _, count in asked) < 2 * len(data)


@pytest.fixture
def parts(tmp_path):
    rewrite(unpacked("qwen3", tmp_path), tmp_path / "split" / "m.gguf", split_max_tensors=10, small_first_shard=True)
    return sorted((tmp_path / "split").iterdir())


def test_split_files_load_by_any_part_or_their_folder(parts):
    assert parts[-1].name == "m-00004-of-00004.gguf"
    for path in (parts[0], parts[2], parts[0].parent):
        check("qwen3", path)


def test_a_missing_renamed_or_foreign_part_is_named(parts, tmp_path):
    alone = parts[1].rename(tmp_path / "alone.gguf")
    with pytest.raises(KodkodError, match=r"lacks the part m-00002-of-00004\.gguf"):
        check_folder(parts[0].parent)
    with pytest.raises(KodkodError, match=r"alone\.gguf is part 2 of 4"):
        check_folder(alone)
    rewrite(unpacked("llama", tmp_path), tmp_path / "m.gguf", split_max_tensors=8, small_first_shard=True)
    (tmp_path / parts[1].name).rename(parts[1])
    with pytest.raises(KodkodError, match=r"may be of different uploads|as an earlier part does"):
        check_folder(parts[0])
