"""Takes fused layers, and then every other kernel, through Triton's own compiler and launcher, down to a stand-in for
the driver, and checks that each parameter arrives. The virtual GPU has its own launcher, and the kernels' arguments are
nested tuples. Prints Triton's version, and the kernel of each launch.

python -m tests.kernels.compiling.real_launches FOLDER, with FOLDER empty and in LD_LIBRARY_PATH
"""

import ctypes
import re
import struct
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.nvidia import driver
from triton.runtime.jit import JITFunction

from benchmarks.ahead_of_time import lanes_kept
from benchmarks.compile_all import kernel_launches
from kodkod.kernels.checks.dense import synthetic_step
from kodkod.kernels.checks.experts import random_experts
from kodkod.kernels.checks.random_weights import LayerWeights, RandomBlock, mixed, trellis
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.experts import triton_experts
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.ops.attention import AttentionSpec
from kodkod.kernels.ops.experts import Routing

CPU = torch.device("cpu")


def build_driver(folder):
    """Every other function that Triton names succeeds and does nothing."""
    source, home = Path(__file__).with_name("stand_in_driver.c").read_text(), Path(driver.__file__).parent
    named = set(re.findall(r"\b(cu[A-Z]\w+)\(", (home / "driver.c").read_text() + (home / "driver.py").read_text()))
    idle = [name + suffix for name in named if f"int {name}(" not in source for suffix in ("", "_v2", "_v3")]
    source += "".join(f"int {name}() {{ return 0; }}\n" for name in idle)
    library = folder / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    triton.knobs.nvidia.libcuda_path = str(folder)
    card = driver.CudaDriver()
    card.get_current_device, card.get_current_stream = lambda: 0, lambda device: 0
    card.get_device_capability = lambda device: (8, 6)
    triton.runtime.driver.set_active(card)
    return ctypes.CDLL(str(library))


def bits(value):
    if isinstance(value, float):
        return struct.unpack("I", struct.pack("f", value))[0]
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


def checking(library, run, launched):
    def checked(kernel, *args, grid, warmup, **options):
        binary = run(kernel, *args, grid=grid, warmup=True, **options)
        sizes = [int(width) // 8 for width in re.findall(r"^\s*\.param \.[a-z](\d+)", binary.asm["ptx"], re.MULTILINE)]
        (ctypes.c_int * 256).in_dll(library, "parameter_sizes")[: len(sizes)] = sizes
        ctypes.c_int.in_dll(library, "parameter_count").value = len(sizes)
        run(kernel, *args, grid=grid, warmup=False, **options)
        pairs = zip(args, binary.src.signature.values(), strict=False)
        flat = [pair for a, t in pairs if t != "constexpr" for pair in zip(tree_leaves(a), tree_leaves(t), strict=True)]
        expected = [bits(value) for value, kind in flat if kind != "constexpr"]
        assert len(sizes) == len(expected) + 2  # Triton adds two pointers to scratch memory
        assert (ctypes.c_uint64 * 256).in_dll(library, "parameters")[: len(expected)] == expected, kernel
        assert lanes_kept(binary.asm["ttgir"]), kernel
        launched.append(kernel.fn.__name__)

    return checked


def main(folder):
    spec, every, launched = AttentionSpec(2, 1, 128, 0.1, None, 4, 4, 64), kernel_launches(Target(86, 82)), []
    with mock.patch.object(JITFunction, "run", checking(build_driver(Path(folder)), JITFunction.run, launched)):
        for make in (mixed((4, 1, 128), zero_offset=1), partial(trellis, "mul1", 4)):
            weights = LayerWeights.random(make, spec, 1024, 1024)
            layer = RandomBlock(weights, triton_backend("tuned", Target(86, 82)), 3, CPU)
            for rows, prefilled in ((1, 0), (65, 1)):
                layer(torch.zeros(rows, 1024), synthetic_step(rows, prefilled, 64, CPU))[1].values()
        experts = random_experts(mixed((4, 1, 128), zero_offset=1), 4, 128, 128, CPU)
        layer = triton_experts(Routing(4, 2, True, range(4)), experts, Target(86, 82), tuned=True)
        layer(torch.zeros(2, 128).half(), torch.zeros(2, 4).half())
        for launch in every:
            if launch.name not in launched:
                launch.kernel[(1,)](*launch.args, **launch.options)
    print(triton.__version__, *launched)


if __name__ == "__main__":
    main(sys.argv[1])
