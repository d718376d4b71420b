"""What the tuned products with experts cost, beside the dense kernel's, found without a GPU.

The figures are those of `benchmarks.kernel_costs`, for the launches of a real model's shapes at each size of block.
"""

import argparse
import json
from collections.abc import Iterator

import torch

from benchmarks import kernel_costs
from benchmarks.ahead_of_time import SHARED_BYTES, Launch, recording, target_of
from benchmarks.tracing import pretending
from kodkod.kernels.checks.experts import SWIGLU, ExpertDesign, MakeExpertMatrix, random_experts
from kodkod.kernels.gpu.experts import triton_experts
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.ops.experts import Routing

MODELS = {  # experts, those active, hidden, inner
    "qwen3-30b-a3b": (128, 8, 2048, 768),
    "qwen3.5-35b-a3b": (256, 8, 2048, 512),
    "mixtral-8x7b": (8, 2, 4096, 14336),
}
FORMATS = {  # each is a dense case without its rows; with its width, if the kernel has a loop for each
    "exl2-4bit": {4: 1.0},
    "exl2-3bit": {3: 1.0},
    "gptq": {4: 1.0},
    "q4_k": {},
    "mxfp4": {},
    "exl3-mul1-k4": {},
    "exl3-mul1-k3": {},
    "exl3-mcg-k4": {},
}


def record_steps(
    make: MakeExpertMatrix,
    routing: Routing,
    hidden: int,
    inner: int,
    target: Target,
    *counts: int,
    tuned: bool = True,
    design: ExpertDesign = SWIGLU,
) -> Iterator[list[Launch]]:
    """The launches of a step of each size."""
    with pretending(target), recording():
        experts = random_experts(make, len(routing.held), hidden, inner, torch.device("cpu"), design=design)
        layer = triton_experts(routing, experts, target, tuned=tuned)
    for rows in counts:
        x, scores = (torch.empty(rows, width, dtype=torch.float16) for width in (hidden, routing.total))
        with recording() as launches:
            layer(x, scores)
        yield launches


def measure(model: str, name: str, target: Target) -> dict[str, kernel_costs.Cost]:
    """For a lone row, a step that gives each expert 16 picks, and a prefill."""
    total, active, hidden, inner = MODELS[model]
    dense, counts = f"{name}-rows1", (1, 16 * total // active, 2048)
    costs = {"dense, 1 row": kernel_costs.measure([dense], target)[dense]}
    routing = Routing(total, active, True, range(2))  # the kernels do not depend on how many are held
    steps = record_steps(kernel_costs.CASES[dense].make, routing, hidden, inner, target, *counts)
    for rows, launches in zip(counts, steps, strict=True):
        products = [launch for launch in launches if launch.name == "tuned_experts"]
        for part, launch in zip(("gate and up", "down"), products, strict=True):
            costs[f"{part}, {rows} row{'s' * (rows > 1)}"] = kernel_costs.cost_of(name, launch, FORMATS[name], target)
    return costs


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.expert_kernels", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--sm", type=int, default=86, choices=SHARED_BYTES)
    parser.add_argument("--model", default=next(iter(MODELS)), choices=MODELS)
    parser.add_argument("--format", action="append", choices=FORMATS, help="only this format; may be repeated")
    arguments = parser.parse_args()
    target = target_of(arguments.sm)
    costs = {name: measure(arguments.model, name, target) for name in arguments.format or FORMATS}
    if arguments.json:
        print(json.dumps(costs, default=vars, indent=2))
        return
    print(f"{'Format':14}{'Product':24}{'Instructions/weight':>20}{'Registers':>11}{'Spilled':>9}{'Late loads':>12}")
    for name, products in costs.items():
        for product, cost in products.items():
            counts = f"{cost.registers:11}{cost.spill_bytes:9}{cost.late_loads:12}"
            print(f"{name:14}{product:24}{cost.instructions_per_weight:20.2f}{counts}")


if __name__ == "__main__":
    main()
