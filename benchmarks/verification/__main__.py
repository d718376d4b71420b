import argparse
import json
from functools import partial

import torch

from benchmarks import verification
from benchmarks.verification.steps import DRAFTED, Subject
from kodkod.commands.bench.device import device_clock, repeated_seconds
from kodkod.engine.runner.runner import Runner


@torch.inference_mode()
def step_seconds(subject: Subject, device: str, *, quick: bool) -> tuple[float, float]:
    """Of a plain step and of one with a draft, from their inputs to their logits. Four layers far exceed any L2."""
    model = subject.load(device, "auto", num_hidden_layers=4)
    runner, clock = Runner(model, 1 + DRAFTED, 64, None), device_clock([torch.device(device)])
    plain, drafted = (
        repeated_seconds(partial(runner.forward, subject.step(model, count)), clock, quick=quick)
        for count in (0, DRAFTED)
    )
    return plain, drafted


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.verification", description=verification.__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run a tiny model once, on any device")
    rehearse, device = parser.parse_args().rehearse, "cuda:0" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not rehearse:
        parser.error("there is no CUDA card to time. Try --rehearse, or python -m benchmarks.kernel_costs")
    subject = Subject("tiny", 128) if rehearse else Subject()
    plain, drafted = step_seconds(subject, device, quick=rehearse)
    report = {"drafted": DRAFTED, "plain_seconds": plain, "verify_seconds": drafted, "ratio": drafted / plain}
    print(json.dumps(vars(subject) | report, indent=2))


if __name__ == "__main__":
    main()
