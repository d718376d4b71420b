"""Compiles latent attention at the published models' sizes, and prints what each kernel takes.

python -m benchmarks.latent_kernels [CAPABILITY ...]
"""

import itertools
import sys
from dataclasses import replace

import torch

from benchmarks.ahead_of_time import SHARED_BYTES, Launch, distinct, recording, target_of
from benchmarks.tracing import pretending
from kodkod.kernels.checks.latent import RandomLatent
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.ops.attention import Prefill, paged_step
from kodkod.kernels.ops.latent import ABSORBED_ROWS, LatentSpec
from kodkod.kernels.ops.projection import Identity, Ready

MODELS = {
    "GLM-4.7-Flash": LatentSpec(20, 512, 768, 192, 64, 256, 256**-0.5, True, 16, 64),
    "Mistral Small 4": LatentSpec(32, 256, 1024, 64, 64, 128, 128**-0.5, True, 16, 64),
}


def latent_launches(target: Target, spec: LatentSpec) -> list[Launch]:
    """Those of a step with a decode and a long prefill."""
    rows, tables = ABSORBED_ROWS + 1, torch.ones(2, 5, dtype=torch.int32)
    with pretending(target), recording() as launches:
        layer = RandomLatent.of(triton_backend("tuned", target), spec, 5, torch.device("cpu"), gains=True)
        entry = Ready(tuple(torch.zeros(1 + rows, n).half() for n in (spec.query_rank, spec.rank + spec.rotary_dim)))
        step = paged_step((Prefill(1, 1), Prefill(rows, rows)), 1, tables, spec.page_size)
        layer.cache.between(entry, layer.query_up, step, Identity())
    return launches


def latent_variants(target: Target, every_variant: bool) -> list[Launch]:
    """Those of a small layer, or of the published ones in each usual cache mode."""
    specs = [LatentSpec(3, 128, 96, 24, 16, 32, 0.15, True, 4, 64)]
    if every_variant:
        specs = [replace(spec, bits=bits) for spec in MODELS.values() for bits in (16, 8, 6, 4)]
    return [launch for spec in specs for launch in latent_launches(target, spec)]


def main() -> None:
    for capability, name in itertools.product(map(int, sys.argv[1:] or SHARED_BYTES), MODELS):
        for bits in (16, 8, 4):
            for launch in distinct(
                latent_launches(target_of(capability), replace(MODELS[name], bits=bits)), capability
            ):
                used = launch.compile(capability)
                usage = f"{used.registers:4} registers {used.spill_bytes:5} spilled {used.shared_bytes:6} shared"
                print(f"sm_{capability:<4}{name:16}{bits:3} bits  {launch.name:15}{usage}", flush=True)


if __name__ == "__main__":
    main()
