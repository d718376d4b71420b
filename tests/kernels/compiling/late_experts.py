"""Lists the variants of the experts' kernels that some step needs and the self-check at load does not compile."""

from functools import partial

from benchmarks.ahead_of_time import TARGETS, distinct
from benchmarks.expert_kernels import record_steps
from kodkod.kernels.checks.experts import unquantized
from kodkod.kernels.checks.random_weights import mixed, trellis
from kodkod.kernels.ops.expert_costs import variant_rows
from kodkod.kernels.ops.experts import Routing

TARGET = TARGETS[2]
ROWS = (2, 4, 5, 8, 15, 16, 17, 32, 33, 64, 65, 100, 256, 257, 512, 513, 2048)

for routing in (Routing(8, 2, True, range(8)), Routing(256, 8, True, range(16, 18)), Routing(2, 1, False, range(1, 2))):
    for make, tuned in ((mixed((4, 1, 32)), True), (partial(trellis, "mul1", 4), True), (unquantized, False)):
        tried = variant_rows(routing)
        steps = list(record_steps(make, routing, 2048, 128, TARGET, *tried, *ROWS, tuned=tuned))
        early = distinct([launch for step in steps[: len(tried)] for launch in step], TARGET.capability)
        every = distinct([launch for step in steps for launch in step], TARGET.capability)
        print(*(launch.name for launch in every[len(early) :]))
