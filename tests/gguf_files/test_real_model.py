"""A real Q4_K_M from llama.cpp's quantizer, which is in the `peer` extra, as a new user runs it.

It is the 135M model: at this bitrate the 360M one declines the question, in llama.cpp too. At its width of 576, the
file mixes Q5_0 and Q8_0 with Q4_K and Q6_K.
"""

import ctypes
import json
import subprocess

import pytest

from kodkod.checkpoint.reader import Checkpoint
from kodkod.hub.cache import fetch_model
from kodkod.hub.repository import Repository
from tests.server.running import KODKOD, ROOT, environment, serving
from tests.server.test_kernels import SMALL, assert_on_the_fast_path

pytestmark = pytest.mark.slow
SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def write_f16(source, target):
    """SmolLM2 as llama.cpp's converter writes it. Its wheel has the quantizer, but not the converter."""
    import gguf

    checkpoint, writer = Checkpoint(source), gguf.GGUFWriter(target, "llama")
    config, tokens = checkpoint.config, json.loads((source / "tokenizer.json").read_text())
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary, added = tokens["model"]["vocab"], {token["id"] for token in tokens["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([3 if index in added else 1 for index in range(len(vocabulary))])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name in checkpoint:
        tensor = checkpoint.read(name)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)
        tensor = tensor.half() if tensor.dim() == 2 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def q4_k_m(tmp_path_factory):
    llama_cpp, folder = pytest.importorskip("llama_cpp"), tmp_path_factory.mktemp("smollm2")
    plain, path = folder / "plain.gguf", folder / "smollm2-Q4_K_M.gguf"
    write_f16(fetch_model(Repository(SOURCE)), plain)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    assert llama_cpp.llama_model_quantize(bytes(plain), bytes(path), ctypes.byref(settings)) == 0
    plain.unlink()
    return path


def test_it_is_served_with_one_command_and_answers_paris(q4_k_m):
    with serving(q4_k_m) as server:
        (choice,) = server.complete(messages=QUESTION, temperature=0, max_tokens=60)["choices"]
    assert choice["message"]["content"].startswith("The capital of France is Paris.")
    assert choice["finish_reason"] == "stop"


@pytest.mark.gpu
def test_it_streams_paris_on_a_gpu(q4_k_m, tmp_path):
    env = {"VIRTUAL_GPU_REPORT": str(report := tmp_path / "report"), "KODKOD_CANDIDATES": "standard"}
    with serving(q4_k_m, "--cache-mode", "Q4", *SMALL, "--chunk-size", 64, env=env) as server:
        chunks = server.stream(messages=QUESTION, max_tokens=12, temperature=0)
        output = server.output()
    assert "Paris" in "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    assert_on_the_fast_path(output, "tuned", report)


def test_eval_compares_it_with_its_source(q4_k_m):
    flags = "--reference", SOURCE, "--text", ROOT / "README.md", "--rows", "1", "--length", "256", "--json"
    done = subprocess.run([*KODKOD, "eval", q4_k_m, *flags], env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert "Q4_K" in report["formats"] and report["file_bytes"] == q4_k_m.stat().st_size
    assert 0.01 < report["kl"] < 0.15 and report["top1_agreement"] > 0.7
