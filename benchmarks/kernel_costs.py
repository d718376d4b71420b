"""What the tuned kernels cost at Llama-3.1-8B's shapes, found without a GPU.

Each case runs a layer on the tuned backend, and compiles the launch that it makes for gate and up, or for attention.
The figure is the machine instructions of the main loop, for each weight or cached value that a thread takes in it. For
a mix of widths, each width's loop counts by its share of the rows.

The prefill and batch cases pin a candidate, which Turing lacks. A weight there meets 128 rows or 32, and the spills are
those of all the product's launches.

The case `verify` is the bytes that a step with 7 drafted tokens moves, over a plain step's: see
`benchmarks.verification.traffic`. It runs on the virtual GPU, which needs gcc.

A layer's launches are counted by tracing a step with and without the last layer.
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import torch

from benchmarks.ahead_of_time import TARGETS, Launch, distinct, recording, target_of
from benchmarks.sampler_costs import sampling_launches
from benchmarks.tracing import launches_per_layer, pretending
from benchmarks.verification.traffic import step_bytes
from kodkod.engine.synthetic.checkpoint import synthetic_checkpoint
from kodkod.kernels.checks.dense import synthetic_step
from kodkod.kernels.checks.random_weights import LayerWeights, MakeMatrix, RandomBlock, blocks, mixed, trellis
from kodkod.kernels.choice.chooser import PIN_VARIABLE, Chooser
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.ops.attention import AttentionSpec, KeyCalibration
from kodkod.kernels.ops.blocks.schemes import SCHEMES, integers
from kodkod.kernels.ops.recording.dry_run import dry_run
from kodkod.kernels.ops.weights import GroupedWeights

_HIDDEN, _INNER = 4096, 14336
_VERIFY = "verify"


@dataclass(frozen=True)
class Case:
    make: MakeMatrix
    rows: int = 1
    cache_bits: int | None = None  # if given, the case is attention
    key_bias: bool = False  # and so large that every rotary pair needs a centre
    candidate: str | None = None
    small: bool = False  # a smaller layer, which is quicker to make. Sizes are arguments, so its kernel is the same

    @property
    def sizes(self) -> tuple[int, int]:
        return (256, 256) if self.small else (_HIDDEN, _INNER)

    def layer(self) -> LayerWeights:
        bits = self.cache_bits or 4
        spec = AttentionSpec(32, 8, 128, 128**-0.5, None, bits, bits, 64, self.key_bias)
        return LayerWeights.random(self.make, spec, *self.sizes)


CASES = {
    "exl2-4bit-rows1": Case(mixed((4, 1, 32))),
    "exl2-3bit-rows1": Case(mixed((3, 1, 32))),
    "exl2-4bit-rows16": Case(mixed((4, 1, 32)), 16),
    "exl2-mixed-8-4-3-rows1": Case(mixed((8, 0.05, 32), (4, 0.1, 128), (3, 1, 128))),
    "exl2-mixed-6-3-2-rows1": Case(mixed((6, 0.05, 32), (3, 0.2, 64), (2, 1, 64))),
    "exl2-mixed-6-5-rows1": Case(mixed((6, 0.25, 128), (5, 1, 128))),
    "exl2-mixed-8-5-4-rows16": Case(mixed((8, 0.05, 32), (5, 0.1, 32), (4, 1, 32)), 16),
    "gptq-rows1": Case(mixed((4, 1, 128), zero_offset=1)),
    "awq-rows1": Case(blocks(integers(4, 128, zeros=True)), small=True),
    **{f"{name.lower()}-rows1": Case(blocks(scheme), small=True) for name, scheme in SCHEMES.items()},
    "q4_k-rows16": Case(blocks(SCHEMES["Q4_K"]), 16, small=True),
    "q6_k-rows16": Case(blocks(SCHEMES["Q6_K"]), 16, small=True),
    "exl3-mul1-k4-rows1": Case(partial(trellis, "mul1", 4)),
    "exl3-mul1-k3-rows1": Case(partial(trellis, "mul1", 3)),
    "exl3-mul1-k4-rows8": Case(partial(trellis, "mul1", 4), 8),
    "exl3-mul1-k4-rows16": Case(partial(trellis, "mul1", 4), 16),
    "exl3-mul1-k3.5-rows1": Case(partial(trellis, "mul1", 3.5)),
    "exl3-mul1-k2.5-rows1": Case(partial(trellis, "mul1", 2.5)),
    "exl3-mcg-k4-rows1": Case(partial(trellis, "mcg", 4)),
    "attention-q4": Case(partial(trellis, "mul1", 4), cache_bits=4),
    "attention-q4-rows8": Case(partial(trellis, "mul1", 4), 8, cache_bits=4),
    "attention-q4-key-bias": Case(partial(trellis, "mul1", 4), cache_bits=4, key_bias=True),
    "attention-q8": Case(partial(trellis, "mul1", 4), cache_bits=8),
    "attention-fp16": Case(partial(trellis, "mul1", 4), cache_bits=16),
    "prefill-exl2": Case(mixed((4, 1, 32)), 2048, candidate="fp16-sums"),
    "prefill-exl3": Case(partial(trellis, "mul1", 4), 2048, candidate="int8"),
    "batch-exl2": Case(mixed((4, 1, 32)), 64, candidate="fp16-sums"),
    "batch-exl3": Case(partial(trellis, "mul1", 4), 64, candidate="fp16-sums"),
}


@dataclass(frozen=True)
class Cost:
    instructions_per_weight: float
    registers: int
    spill_bytes: int
    late_loads: int  # loads of weights that a loop issues only after its first matrix instruction
    matrix_instruction: str


def pinning(target: Target, candidate: str) -> Target:
    return replace(target, chooser=Chooser(torch.device("cpu"), [candidate]))


def candidate_launches(
    target: Target, candidate: str, make: MakeMatrix, sizes: tuple[int, int], rows: int
) -> list[Launch]:
    """Of a product by one matrix of these inputs and outputs."""
    with pretending(target), recording() as launches, dry_run():
        projection = triton_backend("tuned", pinning(target, candidate)).projection([make(*sizes)])
        launches.clear()
        projection.multiply(projection.pending(rows))
    return launches


def _record(case: Case, target: Target) -> tuple[Launch, dict[int, float]]:
    """The case's launch; and for a kernel with a loop for each width, each width's share of the rows."""
    weights, cpu = case.layer(), torch.device("cpu")
    with pretending(target), recording() as launches:
        layer = RandomBlock(weights, triton_backend("tuned", target), 2, cpu)
        if case.key_bias:
            layer.cache.calibration = KeyCalibration.neutral(weights.spec, cpu, max(weights.spec.term_counts))
        layer(torch.zeros(case.rows, case.sizes[0]), synthetic_step(case.rows, 0, 64, cpu))
    if case.cache_bits:
        return next(launch for launch in launches if launch.name == "tuned_decode"), {}
    gate, gate_up = weights.projections[2][0], [launch for launch in launches if launch.name.endswith("_matmul")][2]
    return gate_up, {s.bits: s.rows / gate.depth for s in gate.sections} if isinstance(gate, GroupedWeights) else {}


def _is_wide_load(opcode: str) -> bool:
    return opcode.startswith("LDG") and ".128" in opcode


def _is_matrix(opcode: str) -> bool:
    return opcode.startswith(("HMMA", "IMMA", "HGMMA", "IGMMA"))


def _weights(loop: list[str], launch: Launch) -> float:
    """What a thread takes in one pass, from the size of the A operands. A loop that the assembler unrolled counts
    right, and one without tensor cores counts nothing."""
    entries = {"HMMA.16816": 8, "HMMA.1688": 4, "IMMA.16832": 16, "IMMA.8816": 4}
    total: float = sum(entries[".".join(opcode.split(".")[:2])] for opcode in loop if _is_matrix(opcode))
    if launch.name == "tuned_decode" and (layout := launch.args[-3]).bits[0] < 16:
        total *= layout.head_dim / (layout.head_dim + layout.terms)  # the waves are operands, but not cached values
    entries_per_weight = (1, 2, 4)[launch.options.get("FORM", 0)]
    return total / entries_per_weight / launch.options.get("TILES", 1)


def late_loads(loop: list[str]) -> int:
    """Weights come through `ptx.load4_early`, which compiles to a STRONG load."""
    loads = [index for index, opcode in enumerate(loop) if _is_wide_load(opcode) and ".STRONG" in opcode]
    if not loads:
        raise SystemExit("A main loop has no 128-bit load of weights.")
    first_product = min(index for index, opcode in enumerate(loop) if _is_matrix(opcode))
    return sum(index > first_product for index in loads)


def _matrix_instruction(loops: Sequence[list[str]]) -> str:
    return " and ".join(sorted({opcode for loop in loops for opcode in loop if _is_matrix(opcode)}))


def _multiplications(opcode: str) -> float:
    """A thread's share. Hopper's instructions take four warps, and spell out their shapes."""
    shape = opcode.split(".")[1]
    if "x" in shape:
        return math.prod(map(int, shape.split("x"))) / 128
    return math.prod(map(int, re.findall(r"(16)(8)(\d+)", shape)[0])) / 32


def _candidate_cost(case: Case, candidate: str, target: Target) -> Cost:
    launches = distinct(
        candidate_launches(target, candidate, case.make, (_HIDDEN, _INNER), case.rows), target.capability
    )
    compiled = {launch.name: launch.compile(target.capability) for launch in launches}
    tiled = "tile_matmul" in compiled
    product = compiled["tile_matmul" if tiled else "batch_matmul"]
    loops = [loop for loop in product.loops() if any(map(_is_matrix, loop))]
    # Of EXL2's loops, that of 4 bits has a wide load for each bit, and two for each 8 rows.
    (loop,) = loops if len(loops) == 1 else (loop for loop in loops if sum(map(_is_wide_load, loop)) == 12)
    weights = sum(_multiplications(opcode) for opcode in loop if _is_matrix(opcode)) / (128 if tiled else 32)
    # Tiles should arrive ahead, by asynchronous copies.
    late = sum(_is_wide_load(op) and not op.startswith("LDGSTS") for op in loop) if tiled else late_loads(loop)
    spills = sum(each.spill_bytes for each in compiled.values())
    return Cost(round(len(loop) / weights, 3), product.registers, spills, late, _matrix_instruction([loop]))


def _cost(name: str, target: Target) -> Cost:
    case = CASES[name]
    if case.candidate:
        return _candidate_cost(case, case.candidate, target)
    return cost_of(name, *_record(case, target), target)


def cost_of(name: str, launch: Launch, shares: dict[int, float], target: Target) -> Cost:
    compiled = launch.compile(target.capability)
    loops = [loop for loop in compiled.loops() if _weights(loop, launch)]
    if not loops:
        raise SystemExit(f"{name} uses no tensor cores on sm_{target.capability}.")
    if shares:
        # A loop is known by its 128-bit loads: one for each bit of its width, two for each tile, and GPTQ's scales.
        others = 2 * launch.options["TILES"] + (launch.options["LOOPS"][0][0] == "gptq")
        by_width = {sum(map(_is_wide_load, loop)) * 128 / _weights(loop, launch) - others: loop for loop in loops}
        weighted = [(by_width[bits], share) for bits, share in shares.items()]
    else:
        (loop,) = loops
        weighted = [(loop, 1.0)]
    instructions = sum(share * len(loop) / _weights(loop, launch) for loop, share in weighted)
    late = max(late_loads(loop) for loop, _ in weighted)
    return Cost(round(instructions, 3), compiled.registers, compiled.spill_bytes, late, _matrix_instruction(loops))


def measure(names: Sequence[str], target: Target) -> dict[str, Cost]:
    return {name: _cost(name, target) for name in names if not (CASES[name].candidate and target.turing)}


def count_launches(target: Target) -> dict[str, int]:
    """With `fused-attention` pinned. The standard way takes two more."""
    formats = ("exl2", "exl3")
    models = {name: synthetic_checkpoint("llama-3.1-8b", name, 4.0, layers=2, vocab_size=512) for name in formats}
    with mock.patch.dict(os.environ, {PIN_VARIABLE: "fused-attention"}):
        return {name: launches_per_layer(checkpoint, target) for name, checkpoint in models.items()}


def verify_bytes() -> dict[str, object]:
    """On an RTX 3090."""
    plain, drafted = step_bytes(target_of(86))
    ratio = round(drafted.total() / plain.total(), 3)
    return {"verify_bytes_ratio": ratio, "step_bytes": {"plain": plain, "verify": drafted}}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.kernel_costs", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    known = [target.capability for target in TARGETS]
    parser.add_argument("--sm", type=int, action="append", choices=known, help="only this target; may be repeated")
    parser.add_argument(
        "--case", action="append", choices=[*CASES, _VERIFY], metavar="NAME", help="only this case; likewise"
    )
    arguments = parser.parse_args()
    targets = [target for target in TARGETS if target.capability in (arguments.sm or known)]
    names = arguments.case or [*CASES, _VERIFY]
    print("Compiling, which takes minutes unless Triton has the kernels in its cache.", file=sys.stderr)
    # Triton's front end is not safe in threads on Python 3.11.
    with ProcessPoolExecutor(min(len(targets), os.cpu_count() or 1), multiprocessing.get_context("spawn")) as pool:
        results = (pool.map if len(targets) > 1 else map)(partial(measure, [n for n in names if n in CASES]), targets)
        costs = {f"sm_{target.capability}": cases for target, cases in zip(targets, results, strict=True)}
    launches, sampling = count_launches(targets[0]), sampling_launches()[1]
    verifying = verify_bytes() if _VERIFY in names else {}
    if arguments.json:
        plain = {target: {name: vars(cost) for name, cost in cases.items()} for target, cases in costs.items()}
        print(json.dumps(plain | {"launches_per_layer": launches, "sampling_launches": sampling} | verifying, indent=2))
        return
    heads = f"{'Instructions/weight':>20}{'Registers':>11}{'Spilled':>9}{'Late loads':>12}  Matrix instruction"
    print(f"{'Target':8}{'Case':26}{heads}")
    for target, cases in costs.items():
        for name, cost in cases.items():
            counts = f"{cost.registers:11}{cost.spill_bytes:9}{cost.late_loads:12}  {cost.matrix_instruction}"
            print(f"{target:8}{name:26}{cost.instructions_per_weight:20.2f}{counts}")
    print("Launches for each layer:", ", ".join(f"{count} in {name.upper()}" for name, count in launches.items()))
    print("Launches for sampling:", sampling)
    if verifying:
        print(f"Bytes of a step with 7 drafted tokens, over a plain one's: {verifying['verify_bytes_ratio']}")


if __name__ == "__main__":
    main()
