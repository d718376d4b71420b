"""llama.cpp, as the peer of `benchmarks.cpu_speed`. It needs the `peer` extra."""

import time
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np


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
