"""Compiles each PTX probe for the cards named, and prints those that hold their instruction, a thread an element."""

import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.ahead_of_time import recording
from kodkod.kernels.checks.ptx import PROBES, run_probe

for capability in map(int, sys.argv[1:]):
    for name, probe in PROBES.items():
        if probe.capability > capability:
            continue
        with recording() as launches:
            run_probe(name, probe.operands(np.random.default_rng(0)), torch.device("cpu"))
        (launch,) = launches
        compiled = launch.compile(capability)
        assert compiled.lanes_kept, name
        source, options = launch.source(capability)
        assert probe.opcode in triton.compile(source, GPUTarget("cuda", capability, 32), options).asm["ptx"], name
        print(name)
