"""llama.cpp, as the peer of `benchmarks.cpu_speed`. It needs the `peer` extra."""

import ctypes
import time
from collections.abc import Sequence
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.errors import KodkodError


def write_q4_0(source: Path, target: Path) -> None:
    """From an unquantized Llama, by llama.cpp's own quantizer. It is given token ids, so it needs no vocabulary."""
    checkpoint, plain = Checkpoint(source), target.with_suffix(".f16")
    config, writer = checkpoint.config, gguf.GGUFWriter(plain, "llama")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name in checkpoint:
        tensor = checkpoint.read(name)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = _paired(tensor, config["hidden_size"] // heads)
        tensor = tensor.half() if tensor.dim() == 2 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama_cpp.llama_model_quantize(bytes(plain), bytes(target), ctypes.byref(settings)):
        raise KodkodError(f"llama.cpp could not quantize {source}.")
    plain.unlink()


def _paired(weight: Tensor, head_dim: int) -> Tensor:
    """llama.cpp turns neighbouring dimensions together, and not a head's two halves."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def describe() -> str:
    features = llama_cpp.llama_print_system_info().decode().replace(" = 1", "").replace(" |", "").partition(":")[2]
    return f"llama-cpp-python {llama_cpp.__version__}: {features.strip()}"


class Peer:
    """Called in this process, so it pays for no server, tokenizer or sampler beyond an argmax."""

    def __init__(self, path: Path, context: int, threads: int, *, flash: bool) -> None:
        self._model = llama_cpp.Llama(
            str(path), n_ctx=context, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False
        )

    def next_token(self, tokens: Sequence[int], *, fresh: bool = False) -> int:
        if fresh:
            self._model.reset()
        self._model.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(self._model.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (self._model.n_vocab(),)).argmax())

    def prefill_rate(self, length: int) -> float:
        started = time.perf_counter()
        self.next_token(range(1000, 1000 + length), fresh=True)
        return length / (time.perf_counter() - started)

    def decode_rate(self, context: int, count: int) -> float:
        token = self.next_token(range(1000, 1000 + context), fresh=True)
        started = time.perf_counter()
        for _ in range(count - 1):
            token = self.next_token([token])
        return (count - 1) / (time.perf_counter() - started)
