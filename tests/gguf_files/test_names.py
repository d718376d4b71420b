"""Naming a GGUF model: by file, folder or bitrate, on this machine, under model_dir and on a small hub."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

import kodkod
from kodkod.checkpoint.gguf.files import first_file, gguf_files
from kodkod.checkpoint.gguf.names import choose, models_among
from kodkod.checkpoint.reader import Checkpoint
from kodkod.commands.plan.source import open_source
from kodkod.errors import KodkodError
from kodkod.hub.cache import fetch_model
from kodkod.hub.download import Download, download
from kodkod.hub.locate import locate
from kodkod.hub.repository import Repository, parse_repository
from kodkod.quantize.source import SourceModel
from kodkod.server.hosting.catalog import model_names
from tests.gguf_files.editing import rewrite
from tests.gguf_files.samples import check, unpacked
from tests.hub.fake_hub import REPO, hub_with, point_client_at

LISTING = [
    *("M-7B-Q4_K_M.gguf", "M-7B-Q4_K_S.gguf", "M-7B-UD-Q4_K_XL.gguf", "M-7B-IQ4_XS.gguf", "M-7B-Q2_K.gguf"),
    *("M-7B-Q2_K_L.gguf", "BF16/M-7B-BF16-00001-of-00002.gguf", "BF16/M-7B-BF16-00002-of-00002.gguf", "M-7B.f16.gguf"),
    *("mmproj-F16.gguf", "M-7B.mmproj-Q8_0.gguf", "mtp-M-7B-Q8_0.gguf", "imatrix_unsloth.gguf", "._M-7B-Q4_K_M.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [("", 0), ("q4_k_s", 1), ("Q4_K_XL", 2), ("UD-Q4_K_XL", 2), ("Q2_K", 4), ("bf16", 6), ("F16", 8), (LISTING[3], 3)],
)
def test_a_tag_chooses_one_model(tag, chosen):
    assert choose("a/b", models_among(LISTING), tag) == LISTING[chosen]


@pytest.mark.parametrize(
    "other",
    [
        *("MTP/M-7B-Q4_K_M-MTP.gguf", "dflash-M-7B-Q4_K_M.gguf", "eagle3-M-7B-F16.gguf", "dspark-M-7B-Q8_0.gguf"),
        *("LiLiCorr/lilicorr-M-7B-NVFP4.gguf", "M-7B-BF16-imatrix.gguf", "M-7B-Q4_K_M-00001-of-00002.gguf"),
    ],
)
def test_drafters_and_second_copies_do_not_cloud_the_choice(other):
    assert models_among([*LISTING, other]) == models_among(LISTING)


def test_a_tag_may_be_any_end_of_a_name():
    models = ["M-7B.i1-IQ4_XS.gguf", "M-7B.i1-Q4_K_M.gguf"]
    assert [choose("a/b", models, tag) for tag in ("i1-IQ4_XS", "Q4_K_M", "")] == [models[0], models[1], models[1]]
    with pytest.raises(KodkodError, match="has no GGUF 'K_M'"):
        choose("a/b", models, "K_M")


def test_parts_may_lie_in_a_folder_of_their_own_name(tmp_path):
    files = ["m-Q8_0/m-Q8_0-00001-of-00002.gguf", "m-Q8_0/m-Q8_0-00002-of-00002.gguf", "mtp-m-Q4_0.gguf"]
    (tmp_path / "m-Q8_0").mkdir()
    for file in (*files, "m-Q4_K_M.gguf"):
        (tmp_path / file).touch()
    *parts, mtp = (tmp_path / file for file in files)
    assert gguf_files(locate(f"{tmp_path}:Q8_0")) == gguf_files(parts[1]) == (parts, mtp)


def test_a_piece_of_a_file_says_how_to_join_it(tmp_path):
    (piece := tmp_path / "m.Q8_0.gguf.part1of2").write_bytes(unpacked("llama", tmp_path).read_bytes()[:30_000])
    with pytest.raises(KodkodError, match=r"cat m\.Q8_0\.gguf\.part\* > m\.Q8_0\.gguf$"):
        Checkpoint(piece)


def test_a_local_plan_refuses_a_tokenizer_that_a_load_would(tmp_path):
    odd = rewrite(unpacked("llama", tmp_path), tmp_path / "odd.gguf", {"tokenizer.ggml.pre": "viking"})
    with pytest.raises(KodkodError, match="pattern 'viking'"):
        open_source(odd, None)


def test_a_model_may_have_imatrix_in_its_name():
    assert models_among(["m.imatrix.gguf", "m-IQ4_XS-imatrix.gguf"]) == ["m-IQ4_XS-imatrix.gguf"]


def test_a_tag_that_is_absent_or_unclear_lists_the_choices():
    with pytest.raises(KodkodError, match=r"a/b has no GGUF 'Q8_0'.*a/b:BF16.*IQ4_XS, Q2_K, Q2_K_L"):
        choose("a/b", models_among(LISTING), "Q8_0")
    with pytest.raises(KodkodError, match=r"holds 2 GGUF models.*x-Q4_K_M.gguf, y-Q8_0.gguf"):
        choose("a/b", ["x-Q4_K_M.gguf", "y-Q8_0.gguf"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a/b:Q4_K_M", Repository("a/b", tag="Q4_K_M")),
        ("hf.co/a/b:UD-Q4_K_XL", Repository("a/b", tag="UD-Q4_K_XL")),
        ("hf.co/a/b:latest", Repository("a/b")),
        ("a/b:Q8_0@v2", Repository("a/b", "v2", tag="Q8_0")),
        ("a/b@v2:Q8_0", Repository("a/b", "v2", tag="Q8_0")),
        ("https://huggingface.co/a/b/blob/main/x/m.gguf", Repository("a/b", "main", "x/m.gguf")),
        ("https://huggingface.co/a/b/resolve/main/m.gguf?download=true", Repository("a/b", "main", "m.gguf")),
    ],
)
def test_ids_are_read_as_users_write_them(name, expected):
    assert locate(name) == expected == parse_repository(expected.full_name)


def test_a_file_that_is_missing_is_not_taken_for_an_id(tmp_path):
    unpacked("llama", tmp_path)
    with pytest.raises(KodkodError, match=r"there is no file .*Did you mean 'llama\.gguf'"):
        locate("lama.gguf", model_dir=tmp_path)
    with pytest.raises(KodkodError, match="there is no file"):
        locate("downloads/llama.gguf")


def test_every_model_under_model_dir_has_a_name_that_finds_it(tmp_path):
    files = {
        "flat.gguf": "flat.gguf",
        "many:Q4_K_M": "many/m-Q4_K_M.gguf",
        "many:Q8_0": "many/Q8_0/m-Q8_0-00001-of-00002.gguf",
        "mixed/a-Q4_0.gguf": "mixed/a-Q4_0.gguf",
        "mixed/b-Q8_0.gguf": "mixed/b-Q8_0.gguf",
        "org/one": "org/one/m.gguf",
    }
    for file in (*files.values(), "mmproj-F16.gguf", "org/one/mmproj-m.gguf", "many/Q8_0/m-Q8_0-00002-of-00002.gguf"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    assert model_names(tmp_path) == list(files) and not model_names(tmp_path, embedding=True)
    for name, file in (files | {"many": files["many:Q4_K_M"]}).items():
        assert first_file(locate(name, model_dir=tmp_path)) == tmp_path / file


@pytest.mark.wide
def test_the_library_takes_a_gguf_as_model_and_as_draft_and_the_converter_does_not(tmp_path):
    path, texts = unpacked("qwen3", tmp_path), []
    for draft in (None, str(unpacked("llama", tmp_path))):
        with kodkod.load(path, devices=["cpu"], kernels="reference", max_seq_len=256, draft_model=draft) as model:
            texts.append(model.generate("Hello", max_tokens=6, temperature=0))
    assert texts[0] == texts[1] != ""
    with pytest.raises(KodkodError, match="is a GGUF, which runs as it is"):
        SourceModel(path)


@pytest.fixture(scope="module")
def uploads(tmp_path_factory):
    """A repository's files. A tensor that no layer reads gives each bitrate its size."""
    folder = tmp_path_factory.mktemp("uploads")
    source = unpacked("qwen3.5", tmp_path_factory.mktemp("source"))
    for name, rows in {"m-IQ1_S": 1, "m-Q2_K": 200, "m-Q3_K_M": 400, "m-Q4_K_M": 600, "Q8_0/m-Q8_0": 800}.items():
        filler = {"v.filler": np.zeros((rows, 1000), np.float32)}
        rewrite(source, folder / f"{name}.gguf", tensors=filler, split_max_tensors=15 * ("/" in name))
    unpacked("mtp-qwen3.5", folder).rename(folder / "mtp-m-F16.gguf")
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.gguf")}
    return files | {"mmproj-F16.gguf": b"tower", "README.md": b"", "config.json": json.dumps({}).encode()}


@pytest.fixture
def hub(tmp_path, monkeypatch, uploads):
    with hub_with(tmp_path) as server:
        server.branches = {"main": dict(uploads)}
        server.commit, server.history["c" * 40] = lambda branch: "c" * 40, ("main", server.branches["main"])
        point_client_at(server, tmp_path / "cache", monkeypatch)
        yield server


SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
NAMES = {"": ["m-Q4_K_M.gguf"], ":q8_0": SPLIT, "/Q8_0": SPLIT, "/m-Q2_K.gguf": ["m-Q2_K.gguf"]}


@pytest.mark.wide
@pytest.mark.parametrize(("suffix", "parts"), NAMES.items())
def test_only_the_chosen_bitrate_is_fetched_and_it_works_offline(hub, monkeypatch, suffix, parts):
    path = fetch_model(source := locate(REPO + suffix))
    assert {name for _, name in hub.fetched} == {*parts, "mtp-m-F16.gguf"}
    assert "mtp.fc.weight" in Checkpoint(path)
    check("qwen3.5", path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_model(source) == path
    with pytest.raises(KodkodError, match="not fully downloaded"):
        fetch_model(locate(f"{REPO}:IQ1_S"))


@pytest.mark.wide
def test_a_download_takes_only_the_chosen_bitrate(hub, tmp_path):
    folder = download(Download(f"{REPO}:Q8_0"), tmp_path / "models", None, threading.Event())
    assert {name for _, name in hub.fetched} == {*SPLIT, "mtp-m-F16.gguf"}
    assert "mtp.fc.weight" in Checkpoint(folder)
    download(Download(REPO), tmp_path / "models", None, threading.Event())
    towers = download(Download(REPO, None, "towers", include=("mmproj*",)), tmp_path, None, threading.Event())
    assert model_names(tmp_path / "models") == ["model", "model-Q8_0"]
    assert [path.name for path in (*(tmp_path / "models/model").glob("m-*"), *towers.iterdir())] == [
        "m-Q4_K_M.gguf",
        "mmproj-F16.gguf",
    ]


@pytest.mark.wide
@pytest.mark.parametrize("suffix", ["", ":Q4_K_M"])
def test_a_bitrate_that_does_not_fit_is_refused_with_the_smaller_ones(hub, suffix):
    """Free memory does not choose, or a plan and a download would mean another model than a load."""

    def admit(weight_bytes):
        if weight_bytes > 1_500_000:
            raise KodkodError("Too large.")

    with pytest.raises(KodkodError, match=rf"Too large\..* {REPO}:Q3_K_M: Q3_K_M \(1.8 MB\), Q2_K .*, IQ1_S"):
        fetch_model(locate(REPO + suffix), admit)
    assert not list(Path(constants.HF_HUB_CACHE).rglob("*.gguf"))
    assert fetch_model(locate(f"{REPO}:Q2_K"), admit).name == "m-Q2_K.gguf"


@pytest.mark.wide
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5-moe"], ids=["of another family", "beside its own"])
def test_a_head_that_would_not_be_used_is_not_fetched(hub, tmp_path, name):
    hub.branches["main"]["m-Q4_K_M.gguf"] = unpacked(name, tmp_path).read_bytes()
    folders = fetch_model(locate(REPO)).parent, download(Download(REPO), tmp_path / "models", None, threading.Event())
    assert [path.name for folder in folders for path in folder.iterdir()] == ["m-Q4_K_M.gguf"] * 2


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_plan_reads_only_the_headers(hub, monkeypatch, honours_ranges):
    monkeypatch.setattr("kodkod.checkpoint.gguf.header._FIRST_READ", 4096)
    hub.honours_ranges = honours_ranges
    outline = open_source(source := locate(f"{REPO}:Q8_0"), None)
    assert max(int(span.rpartition("-")[2]) for spans in hub.ranges.values() for span in spans) < 20_000
    assert len(hub.ranges[SPLIT[0]]) > 1 and not Path(constants.HF_HUB_CACHE).exists()
    whole = Checkpoint(fetch_model(source))
    assert outline.config == whole.config and not outline.readable
    assert {name: outline.info(name) for name in outline} == {name: whole.info(name) for name in whole}


@pytest.mark.wide
def test_what_cannot_run_is_refused_before_its_weights_come(hub, tmp_path):
    odd = rewrite(unpacked("llama", tmp_path), tmp_path / "odd.gguf", {"tokenizer.ggml.pre": "viking"})
    hub.branches["main"]["m-Q6_K.gguf"] = odd.read_bytes()
    del hub.branches["main"][SPLIT[1]]
    refusals = {":Q6_K": "pattern 'viking'", ":Q8_0": f"lacks the part {SPLIT[1]}", ":Q5_0": "It has: IQ1_S, Q2_K"}
    for suffix, message in (refusals | {"/x.gguf": "has no file 'x.gguf'"}).items():
        with pytest.raises(KodkodError, match=message):
            fetch_model(locate(REPO + suffix))
    assert not Path(constants.HF_HUB_CACHE).exists()
