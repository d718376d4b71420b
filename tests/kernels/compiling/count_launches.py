"""Prints the launches for each layer of a decode step, for models and settings that the benchmark leaves out."""

import dataclasses

from benchmarks.ahead_of_time import TARGETS
from benchmarks.tracing import launches_per_layer
from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.synthetic.checkpoint import synthetic_checkpoint
from kodkod.kernels.ops.tuning import Tuning
from tests.vectors import VECTORS

TARGET = TARGETS[2]
EXL2, EXL3 = (Checkpoint(VECTORS / converter / "tiny-llama") for converter in ("exl2", "exl3"))

print(*(launches_per_layer(model, TARGET, sequences) for model in (EXL2, EXL3) for sequences in (1, 32)))
print(launches_per_layer(EXL3, dataclasses.replace(TARGET, tuning=Tuning(fuse_tails=False))))
print(launches_per_layer(synthetic_checkpoint("tiny", "fp16", 16), TARGET))  # four of them are torch's
