"""Compiles what the newer families add to the dense kernels, for the capability in its argument."""

import sys
from dataclasses import replace

import torch

from benchmarks.ahead_of_time import distinct, recording, target_of
from benchmarks.compile_all import faults_of
from benchmarks.tracing import pretending
from kodkod.kernels.checks.dense import synthetic_step
from kodkod.kernels.checks.random_weights import mixed, trellis
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.ops.attention import AttentionSpec, HeadNorms, Rotary
from kodkod.kernels.ops.projection import Identity, MeanResponse, Normed, Ready, Residual, RmsNorm

GEMMA2 = AttentionSpec(16, 8, 256, 1 / 16, 4096, 4, 4, 64, softcap=50.0)
GEMMA4 = AttentionSpec(32, 4, 512, 1.0, None, 4, 4, 64, projected=2, value_eps=1e-6)
SPECS = [
    GEMMA2,
    replace(GEMMA2, heads=32, kv_heads=16, head_dim=128, key_bits=16, value_bits=16),
    AttentionSpec(32, 2, 128, 0.1, None, 4, 4, 64, key_bias=True, halved=0),
    AttentionSpec(16, 4, 256, 1 / 16, None, 4, 4, 64, halved=32),
    AttentionSpec(96, 8, 128, 0.1, None, 4, 4, 64, halved=0, centred=True),
    GEMMA4,
    replace(GEMMA4, key_bits=8, value_bits=8),
    replace(GEMMA4, key_bits=16, value_bits=16),
]


def attend(backend, spec):
    tables = torch.zeros(64, spec.head_dim // 2)
    norms = HeadNorms(torch.ones(spec.heads, spec.head_dim), torch.ones(spec.kv_heads, spec.head_dim), 1e-6)
    cache = backend.attention(spec, 3, Rotary(tables, tables, torch.ones(64)), norms)
    for rows, prefilled in ((1, 0), (70, 1)):
        qkv = tuple(torch.zeros(rows, width).half() for width in spec.widths)
        backend.attend(cache, Ready(qkv), synthetic_step(rows, prefilled, 64, torch.device("cpu")), Identity())


def gated_mlp(backend, make):
    gate_up, down = backend.projection([make(1024, 1024)] * 2), backend.projection([make(1024, 1024)])
    norm = RmsNorm.of(torch.ones(1024), 1e-6)
    for rows in (1, 19):
        result = backend.swiglu(gate_up.start(torch.zeros(rows, 1024).half()), down, "gelu_tanh")
        backend.add_norm(Residual(torch.zeros(rows, 1024)), Normed(result, norm), norm, gate_up)


def parallel_layer_norms(backend, make, hidden=12288):
    entry, output = backend.projection([make(hidden, 128)] * 3), backend.projection([make(1024, hidden)])
    norm = replace(RmsNorm.of(torch.ones(hidden), 1e-5), centred=True)
    first = replace(norm, response=MeanResponse(entry, (torch.zeros(128),) * 3))
    for rows in (1, 19):
        residual, _ = backend.add_norm(Residual(torch.zeros(rows, hidden)), None, first, entry)
        for each in (replace(norm, lags=True), first):
            residual, _ = backend.add_norm(residual, output.start(torch.zeros(rows, 1024).half()), each, entry)


def main():
    target = target_of(int(sys.argv[1]))
    with pretending(target), recording() as launches:
        tuned = triton_backend("tuned", target)
        for spec in (GEMMA2, GEMMA4):
            attend(triton_backend("portable", target), spec)
        for spec in SPECS:
            attend(tuned, spec)
        for make in (mixed((4, 1, 32)), lambda *shape: trellis("mul1", 4, *shape)):
            gated_mlp(tuned, make)
            parallel_layer_norms(tuned, make)
    for launch in distinct(launches, target.capability):
        print(
            launch.name, *faults_of(launch, launch.compile(target.capability), target.capability), sep=": ", flush=True
        )


if __name__ == "__main__":
    main()
