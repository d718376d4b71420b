"""Reading model folders, and what is said about bad ones."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from kodkod.checkpoint.folder import check_folder
from kodkod.checkpoint.reader import Checkpoint
from kodkod.errors import KodkodError
from tests import tiny

COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "packing_format": "auto_round:auto_gptq"}

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"


@pytest.fixture
def folder(tmp_path):
    return tiny.dense(tmp_path / "model")


def write_raw(path, header, data):
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)  # so that the data starts at an odd offset
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def refusal(path):
    with pytest.raises(KodkodError) as caught:
        check_folder(path)
    return str(caught.value)


def test_diagnosis_and_downloads_need_no_torch(folder):
    code = (
        "import sys, pathlib, kodkod.hub.cache, kodkod.checkpoint.folder as f;"
        "f.check_folder(pathlib.Path(sys.argv[1])); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, folder], check=True, cwd=tiny.VECTORS.parents[2])


def test_missing_and_empty_folders(tmp_path):
    assert "does not exist" in refusal(tmp_path / "nowhere")
    (tmp_path / ".gitattributes").touch()
    assert "is empty" in refusal(tmp_path)


def test_a_file_points_to_its_folder(folder):
    assert f"such as {folder}." in refusal(folder / "model.safetensors")


def test_a_folder_of_models_lists_them(folder):
    assert "folders in it: model." in refusal(folder.parent)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "awq", "bits": 8}, "8-bit AWQ"),
        ({"quant_method": "awq", "version": "GEMV"}, "'gemv'"),
        ({"quant_method": "awq", "format": "marlin"}, "'marlin'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "'llm-awq'"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype"),
        ({"group_size": 64, "bits": 4}, "MLX"),
        ({"quant_method": "gptq", "bits": 7}, "7-bit GPTQ"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "marlin"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "INT8_SQ"}}}, "INT8_SQ"),
        (COMPRESSED | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (COMPRESSED | {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
        (COMPRESSED | {"format": "marlin-24"}, "marlin-24"),
        (COMPRESSED | {"config_groups": {"a": {"format": "lut-b"}}}, "lut-b"),
        (COMPRESSED | {"config_groups": {"a": {"weights": {"num_bits": 6, "type": "float"}}}}, "6-bit"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 7}}}, "7-bit"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "auto_round:mlx"),
        (AUTO_ROUND | {"packing_format": None}, "no packing_format"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "not integers"),
        (AUTO_ROUND | {"act_bits": 8}, "quantized activations"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotated activations"),
    ],
)
def test_foreign_quantization_says_what_to_download(folder, settings, cause):
    tiny.edit_config(folder, quantization_config=settings)
    assert cause in refusal(folder) and "Download an EXL3" in refusal(folder)


def test_gptq_settings_in_their_own_file(folder):
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 128}')
    check_folder(folder)
    (folder / "quantize_config.json").write_text('{"bits": 7, "group_size": 128}')
    assert "7-bit GPTQ" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "runs", "does_not", "cause"),
    [
        ("quant_config.json", {"w_bit": 4, "version": "GEMM"}, {"w_bit": 4, "version": "GEMV"}, "'gemv'"),
        (
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}},
            {"quantization": {"quant_algo": "W4A8_AWQ"}},
            "W4A8_AWQ",
        ),
    ],
)
def test_other_settings_in_their_own_file(folder, name, runs, does_not, cause):
    (folder / name).write_text(json.dumps(runs))
    check_folder(folder)
    (folder / name).write_text(json.dumps(does_not))
    assert cause in refusal(folder)


def test_settings_that_change_nothing_are_accepted(folder):
    empty = {"transform_config": {}, "sparsity_config": {"format": "dense"}, "kv_cache_scheme": {"num_bits": 8}}
    for settings in (COMPRESSED | empty, AUTO_ROUND | {"extra_config": {"a": {"bits": 16, "data_type": "float"}}}):
        tiny.edit_config(folder, quantization_config=settings)
        check_folder(folder)


def test_pickled_weights_are_not_loaded(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickled" in refusal(folder)


def test_empty_main_branch(tmp_path):
    (tmp_path / "README.md").touch()
    (tmp_path / "measurement.json").write_text("{}")
    assert "no weights" in refusal(tmp_path) and "each bitrate on a branch" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_lfs_pointer(folder, name):
    (folder / name).write_text(LFS_POINTER)
    assert f"{name} is a Git LFS pointer" in refusal(folder)


@pytest.mark.parametrize("kept", [0, 5, 100, 200_000, -1])
def test_cut_shard(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    assert "model.safetensors is cut short" in refusal(folder)


def test_web_page_in_place_of_a_shard(folder):
    (folder / "model.safetensors").write_text("<!DOCTYPE html><html>Access denied</html>")
    assert "not a safetensors file" in refusal(folder)


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [2], "data_offsets": [1000, 1008]},
        {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [2], "data_offsets": [-4, 4]},
        {"dtype": "F32", "shape": ["2"], "data_offsets": [0, 8]},
        {"dtype": "F32", "shape": [2]},
        7,
    ],
)
def test_bad_header_entry(folder, entry):
    write_raw(folder / "model.safetensors", {"x": entry}, bytes(8))
    assert "model.safetensors" in refusal(folder) and "damaged" in refusal(folder)


def test_missing_shard(folder):
    (folder / "model.safetensors").rename(folder / "output-00002-of-00002.safetensors")
    assert "lacks the shard output-00001-of-00002.safetensors" in refusal(folder)


def test_dangling_link(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to("../blobs/abc")
    assert "link to ../blobs/abc" in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_missing_or_broken_json(folder, name):
    (folder / name).write_text('{"a": 1,\n')
    assert f"{name} is not valid JSON" in refusal(folder) and "line 2" in refusal(folder)
    (folder / name).write_text("[]")
    assert f"{name} should hold a JSON object" in refusal(folder)
    (folder / name).unlink()
    assert f"has no {name}" in refusal(folder)


def test_tensors_match_the_safetensors_library():
    folder = tiny.VECTORS / "exl3" / "tiny-llama"
    checkpoint = Checkpoint(folder)
    for name, expected in load_file(folder / "model.safetensors").items():
        info = checkpoint.info(name)
        assert (info.dtype, info.shape, info.nbytes) == (expected.dtype, expected.shape, expected.nbytes)
        assert torch.equal(checkpoint.read(name), expected)


def test_data_at_an_odd_offset_beside_an_unknown_dtype(folder):
    header = {
        "x": {"dtype": "I32", "shape": [2], "data_offsets": [0, 8]},
        "y": {"dtype": "F8_E5M2", "shape": [1], "data_offsets": [8, 9]},
    }
    write_raw(folder / "extra.safetensors", header, b"\x01\0\0\0\xfe\xff\xff\xff\0")
    checkpoint = Checkpoint(folder)
    assert checkpoint.read("x").tolist() == [1, -2]
    with pytest.raises(KodkodError, match="F8_E5M2"):
        checkpoint.info("y")


def test_a_name_in_two_files_is_refused_only_when_used(folder):
    save_file({"model.norm.weight": torch.ones(64)}, folder / "output.safetensors")
    (folder / "._model.safetensors").write_bytes(b"\0\5\26\7")
    checkpoint = Checkpoint(folder)
    assert checkpoint.info("lm_head.weight").shape == (384, 64)
    with pytest.raises(KodkodError, match="mixes two models"):
        checkpoint.read("model.norm.weight")


def test_a_file_cut_after_opening(folder):
    checkpoint = Checkpoint(folder)
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(KodkodError, match="changed while"):
        checkpoint.read("lm_head.weight")
