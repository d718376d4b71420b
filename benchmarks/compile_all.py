"""Compiles every kernel for every supported card, and checks what only a compiler can show.

python -m benchmarks.compile_all [--every-variant | --experts] [CAPABILITY ...]

Without --every-variant, each kernel is compiled once; with it, for each width, rate, codebook and cache mode.
--experts compiles only the experts' kernels, for each format and size of block, at the usual rates.
"""

import argparse
import itertools
import sys
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.ahead_of_time import SHARED_BYTES, Compiled, Launch, distinct, recording, target_of
from benchmarks.expert_kernels import MODELS, record_steps
from benchmarks.kernel_costs import candidate_launches, pinning
from benchmarks.latent_kernels import latent_variants
from benchmarks.qwen4_kernels import qwen4_variants
from benchmarks.sampler_costs import sampling_launches
from benchmarks.tracing import pretending
from kodkod.kernels.checks.dense import row_counts, synthetic_step
from kodkod.kernels.checks.experts import CLAMPED, RELU2, SWIGLU, sigmoid_routing, unquantized
from kodkod.kernels.checks.random_weights import LayerWeights, MakeMatrix, RandomBlock, blocks, in_turn, mixed, trellis
from kodkod.kernels.checks.recurrent import RandomLayer, state_step
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.portable import visitors
from kodkod.kernels.gpu.portable.table_rows import read_rows
from kodkod.kernels.gpu.portable.viterbi import TritonSearch
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.ops.attention import AttentionSpec
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.blocks.schemes import SCHEMES, integers
from kodkod.kernels.ops.expert_costs import variant_rows
from kodkod.kernels.ops.experts import Routing
from kodkod.kernels.ops.projection import Identity, Ready
from kodkod.kernels.ops.recording.dry_run import dry_run
from kodkod.kernels.ops.recurrent import RecurrentShape
from kodkod.kernels.ops.tuning import Tuning
from kodkod.kernels.ops.weights import MULTIPLIERS
from kodkod.kernels.viterbi import step_bits
from kodkod.quantize.exl3.trellis import RATES

_CPU = torch.device("cpu")
_EXL2, _EXL3 = mixed((4, 1, 32)), partial(trellis, "mul1", 4)
_GPTQ = mixed((4, 1, 128), zero_offset=1)
_SCHEMES = [*SCHEMES.values(), *(integers(bits, 128, zeros=z) for bits in (2, 3, 4, 5, 6, 8) for z in (False, True))]
_ALL_ROWS = row_counts(Tuning().direct_rows)


def _spec(heads: int = 32, kv_heads: int = 8, dim: int = 128, key_bits: int = 4, value_bits: int = 4) -> AttentionSpec:
    return AttentionSpec(heads, kv_heads, dim, dim**-0.5, None, key_bits, value_bits, 64)


def _run_layer(backend: Backend, make: MakeMatrix, spec: AttentionSpec, counts: tuple[int, ...], hidden: int) -> None:
    layer = RandomBlock(LayerWeights.random(make, spec, hidden, 1024, normed=spec.head_dim != 128), backend, 3, _CPU)
    for rows in counts:
        layer(torch.zeros(rows, hidden), synthetic_step(rows, int(rows == max(_ALL_ROWS)), 64, _CPU))[1].values()


def _run_swiglu(backend: Backend, make: MakeMatrix) -> None:
    """The product whose fused epilogue takes the most registers."""
    gate_up, down = backend.projection([make(1024, 1024)] * 2), backend.projection([make(1024, 1024)])
    for rows in _ALL_ROWS:
        backend.swiglu(gate_up.start(torch.zeros(rows, 1024).half()), down)


def _run_attention(backend: Backend, spec: AttentionSpec) -> None:
    layer = RandomBlock(LayerWeights.random(_EXL3, spec, 128, 128, normed=spec.head_dim != 128), backend, 3, _CPU)
    for rows, prefilled in ((1, 0), (max(_ALL_ROWS), 1)):
        qkv = Ready(tuple(torch.zeros(rows, width).half() for width in layer.qkv.widths))
        backend.attend(layer.cache, qkv, synthetic_step(rows, prefilled, 64, _CPU), Identity())


def _run_recurrence(backend: Backend) -> None:
    """Small heads compile fastest. The recurrence's own tests compile real sizes."""
    for mamba in (False, True):
        layer, x = (
            RandomLayer(backend, _EXL3, RecurrentShape(1, 2, 16, 16, 4, mamba=mamba), 128, _CPU),
            torch.zeros(3, 128).half(),
        )
        recurrence = backend.recurrence(layer.weights, 1)
        recurrence.between(layer.ends.entry.start(x), state_step([(0, 1)], [(0, 0, 2)], x), Identity())


def _run_visitors() -> None:
    """The kernels for offloaded weights, whose tables only a real launch would read."""
    out, parcel, table = torch.zeros(1, 128, 128).half(), torch.zeros(16, dtype=torch.uint8), torch.zeros(1, 16).int()
    for other in (False, True):
        visitors.decode_sections(out, parcel, table, 4, 128, 16, affine=other)
        visitors.rotate(out, out, parcel, table, inputs=other)
    for codebook in MULTIPLIERS:
        visitors.decode_arcs(out, parcel, table, codebook)


def _mixer_candidates(target: Target, every_variant: bool) -> list[Launch]:
    specs = [_spec(24, 4, 256), _spec(key_bits=16, value_bits=16), _spec(9, 3, 64, 5, 3)] if every_variant else []
    with pretending(target), recording() as launches, dry_run():
        for candidate, spec in itertools.product(("packed-prefill", "fused-attention"), (_spec(), *specs)):
            _run_layer(triton_backend("tuned", pinning(target, candidate)), _EXL3, spec, (1,), 1024)
        _run_recurrence(triton_backend("tuned", pinning(target, "split-state")))
    return [
        each for each in launches if each.name in ("attend_pages", "fused_decode", "prepare_rows", "advance_columns")
    ]


def _first_experts(target: Target) -> list[Launch]:
    """A lone row, in the formats that compile fastest."""
    routing = Routing(4, 2, True, range(4))
    return [
        launch for make in (_GPTQ, unquantized) for launch in next(record_steps(make, routing, 128, 128, target, 1))
    ]


_VARIED_EXPERTS = [
    (Routing(32, 4, True, range(2)), 2880, 2880, CLAMPED),  # gpt-oss-20b
    (sigmoid_routing(256, 8, range(2), (8, 4)), 4096, 1408, SWIGLU),  # GLM-4.5-Air's widths, routed by groups
    (sigmoid_routing(512, 22, range(2)), 1024, 2688, RELU2),  # Nemotron 3 Super
]


def _all_experts(target: Target) -> list[Launch]:
    total, active, hidden, inner = MODELS["qwen3-30b-a3b"]
    routing, rates = Routing(total, active, True, range(2)), itertools.cycle([4, 3, 3, 3])
    several_rates = lambda depth, width: trellis("mul1", next(rates), depth, width)  # noqa: E731
    common = [_EXL2, _GPTQ, _EXL3, partial(trellis, "mcg", 4), several_rates]
    common += [blocks(SCHEMES[name]) for name in ("Q4_K", "Q6_K", "IQ3_S", "MXFP4")]
    others = [unquantized, *(partial(trellis, "mul1", rate) for rate in (2, 3, 5, 6))]
    launches = [
        launch
        for tuned, makes in ((True, common + others), (False, common))
        for make in makes
        for step in record_steps(make, routing, hidden, inner, target, *variant_rows(routing), tuned=tuned)
        for launch in step
    ]
    for own, outer, width, design in _VARIED_EXPERTS:
        for make in (_GPTQ, _EXL3):
            steps = record_steps(make, own, outer, width, target, *variant_rows(own), design=design)
            launches += itertools.chain.from_iterable(steps)
    with dry_run():  # the contest, as the layer is built, has nothing to compare
        for make in (*common, unquantized):
            launches += next(record_steps(make, routing, hidden, inner, pinning(target, "fp16-sums"), 2048))
    return distinct(launches, target.capability)


def _prefill_products(target: Target, every_variant: bool) -> list[Launch]:
    steps = [("fp16-sums", _GPTQ, 65), ("int8", _EXL3, 129)]
    if every_variant:
        rates = [(book, rate) for book in ("mul1", "mcg") for rate in range(1, 9)]
        rates += [("3inst", 4), *(("mul1", rate) for rate in (1.5, 2.5, 3.5))]
        makes = [_EXL2, _GPTQ, mixed((4, 1, 128), zero_offset=0), *(partial(trellis, *each) for each in rates)]
        steps += [("fp16-sums", make, 17) for make in (*makes, *map(blocks, _SCHEMES))]
        steps += [("fp16-sums", make, rows) for make in (_EXL2, _EXL3) for rows in (65, 129)]
        steps += [("int8", partial(trellis, book, rate), 129) for book, rate in rates if rate <= 4]
    return [
        launch
        for candidate, make, rows in steps
        for launch in candidate_launches(target, candidate, make, (128, 128), rows)
    ]


def _every_variant(backend: Backend) -> None:
    rates = iter([4, 3, 5] * 3)
    several_rates = lambda depth, width: trellis("mul1", next(rates), depth, width)  # noqa: E731
    for make in (_EXL2, _GPTQ, _EXL3, partial(trellis, "mcg", 4), several_rates):
        _run_layer(backend, make, _spec(), _ALL_ROWS, 8192)
    _run_swiglu(backend, mixed((4, 1, 128), zero_offset=0))
    _run_layer(backend, in_turn(*(SCHEMES[f"Q{bits}_K"] for bits in "4464446")), _spec(), _ALL_ROWS, 2048)
    for scheme in _SCHEMES:
        _run_swiglu(backend, blocks(scheme))
    for codebook in MULTIPLIERS:
        for rate in (*range(1, 9), *((1.5, 2.5, 3.5) if codebook == "mul1" else ())):
            _run_swiglu(backend, partial(trellis, codebook, rate))
    for spec in (_spec(9, 3, 64, 5, 3), _spec(32, 32, 96, 7, 2), _spec(32, 2, 80, 16, 16), _spec(16, 8, 256)):
        _run_layer(backend, _EXL3, spec, (1, max(_ALL_ROWS)), 8192)
    others = [*(_spec(key_bits=bits, value_bits=bits) for bits in (6, 8, 16)), _spec(24, 4, 256, 8, 8)]
    for spec in (*others, _spec(28, 4, 128, 2, 7), _spec(6, 2, 32, 3, 5), _spec(16, 8, 256, 16, 16)):
        _run_attention(backend, spec)


def kernel_launches(target: Target, every_variant: bool = False) -> list[Launch]:
    """One launch of each kernel, or of each of its variants."""
    with pretending(target), recording() as launches:
        for backend in (triton_backend(backend_name, target) for backend_name in ("tuned", "portable")):
            if every_variant:
                _every_variant(backend)
            else:
                for make in (_GPTQ, _EXL3):
                    _run_layer(backend, make, _spec(), (max(_ALL_ROWS), 1), 1024)
        _run_recurrence(backend)
        _run_visitors()
        read_rows(torch.zeros(1, 128).half(), torch.zeros(1).int(), [torch.zeros(2, 128).half()])
        for rate in RATES if every_variant else [2.5]:
            TritonSearch(torch.zeros(1 << 16).half(), step_bits(rate))(torch.zeros(2, 256))
    launches += sampling_launches(4096)[0]
    launches += _first_experts(target) + _prefill_products(target, every_variant)
    launches += _mixer_candidates(target, every_variant) + latent_variants(target, every_variant)
    launches += qwen4_variants(target, every_variant)
    if every_variant:
        return distinct(launches, target.capability)
    return list({launch.name: launch for launch in sorted(launches, key=_arguments)}.values())


def _arguments(launch: Launch) -> int:
    """Of a kernel's variants, the one with the most runs the most of its code."""
    return len(tree_leaves(launch.args))


def faults_of(launch: Launch, compiled: Compiled, capability: int) -> list[str]:
    faults = []
    if compiled.shared_bytes > SHARED_BYTES[capability]:
        faults.append("too much shared memory")
    if launch.kernel.fn.__module__.startswith("kodkod.kernels.gpu.tuned"):
        # Another layout would move values between lanes.
        if not compiled.lanes_kept:
            faults.append("not one element a thread")
        if compiled.spill_bytes:
            faults.append("spills")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--every-variant", action="store_true")
    choice.add_argument("--experts", action="store_true")
    parser.add_argument("capabilities", nargs="*", type=int, default=list(SHARED_BYTES))
    arguments = parser.parse_args()
    if unknown := set(arguments.capabilities) - set(SHARED_BYTES):
        parser.error(f"there is no target {min(unknown)}: choose among {', '.join(map(str, SHARED_BYTES))}")
    failed = False
    for target in map(target_of, arguments.capabilities):
        for launch in _all_experts(target) if arguments.experts else kernel_launches(target, arguments.every_variant):
            compiled = launch.compile(target.capability)
            faults = faults_of(launch, compiled, target.capability)
            failed |= bool(faults)
            usage = (
                f"{compiled.registers:4} registers {compiled.spill_bytes:5} spilled {compiled.shared_bytes:6} shared"
            )
            print(f"sm_{target.capability:<4}{launch.name:17}{usage}", *(f"FAULT: {f}" for f in faults), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
