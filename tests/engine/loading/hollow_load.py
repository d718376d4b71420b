"""Loads a published model's shapes in EXL3 on hollow cards, serves a few requests, and prints the memory as JSON.

python -m tests.virtual_gpu --hollow --cards CARDS -- python -m tests.engine.loading.hollow_load NAME BITS [FLAG ...]

The flags are those of `kodkod plan`. No kernel is compiled, since torch allocates all that a kernel uses.
"""

import json
import logging
import sys
from dataclasses import replace
from unittest import mock

import torch

from kodkod import cli
from kodkod.engine.parallel.leader import load_any
from kodkod.engine.process.adapter_swap import AdapterSwapper
from kodkod.engine.synthetic.checkpoint import outline_at
from kodkod.engine.synthetic.tokenizer import synthetic_tokenizer
from kodkod.protocol.types import Finished, Request
from kodkod.settings import flags
from tests.engine.loading.test_footprint import EVERY_SAMPLER
from tests.engine.scripted import run
from tests.models.published import PUBLISHED


def outline(name, bits):
    """The model's headers, with a table of zeros, which takes no time to make."""
    checkpoint = outline_at(name, PUBLISHED[name], bits)
    checkpoint.config = checkpoint.config.get("text_config", {}) | checkpoint.config  # where the tokenizer looks
    read = checkpoint.read

    def reading(tensor, device="cpu"):
        info = checkpoint.info(tensor)
        return (
            torch.zeros((), dtype=info.dtype).expand(info.shape) if "embed_tokens" in tensor else read(tensor, device)
        )

    checkpoint.read = reading
    return checkpoint


def main(name, bits, *given):
    checkpoint = outline(name, float(bits))
    options = flags.settings_of(cli.parse_arguments(["plan", name, *given])).load_options(checkpoint.folder)
    base = load_any(checkpoint, replace(options, sysmem_kv_cache=0))
    (planned,) = base.planned.placement.usages
    live = AdapterSwapper(base, synthetic_tokenizer(checkpoint))
    info = live.info
    scored = Request(0, (5,) * (info.chunk_size + 1), 1, score_prompt=True, logprobs=1)
    others = [Request(n, (n, 6, 7) * 3, 3, EVERY_SAMPLER, ignore_eos=True) for n in range(1, info.max_batch_size)]
    assert all(isinstance(reply.end, Finished) for reply in run(live.engine, scored, *others))
    found = {
        "planned_context": base.context.max_seq_len,
        "context": info.max_seq_len,
        "max_batch_size": info.max_batch_size,
        "mtp": info.mtp,
        "planned_bytes": planned.total,
        "peak_bytes": torch.cuda.max_memory_allocated(),
        "reserved_bytes": torch.cuda.memory_reserved(),
        "free_bytes": torch.cuda.mem_get_info()[0],
    }
    print(json.dumps(found))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    with (
        mock.patch("triton.runtime.jit.JITFunction.run", lambda *_, **__: None),
        mock.patch("kodkod.engine.loading.loader.precompiling", lambda *_: mock.MagicMock()),
    ):
        main(*sys.argv[1:])
