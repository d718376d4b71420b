"""As `late_compiles`, with steps of up to 256 rows, and with each product's winner drawn by lot. As after an earlier
load, only the winner is prepared.

python -m tests.kernels.compiling.late_products FOLDER SEED
"""

import random
import sys
from unittest import mock

from kodkod.kernels.choice.chooser import STANDARD, Chooser
from kodkod.protocol.types import LoadOptions
from tests.kernels.compiling import late_compiles


def main(folder, seed):
    winners, lots = {}, random.Random(int(seed))

    def choose(self, operation, shape, candidates, **_):
        if operation.startswith("product of") and (operation, shape) not in winners:
            winners[operation, shape] = name = lots.choice(list(candidates))
            if name != STANDARD:
                candidates[name]()()
        return winners.get((operation, shape), STANDARD)

    with (
        mock.patch.object(Chooser, "choose", choose),
        mock.patch("kodkod.kernels.gpu.linear.check_candidate"),
        mock.patch.object(late_compiles, "LoadOptions", lambda *a, **k: LoadOptions(*a, **k | {"chunk_size": 256})),
        mock.patch.object(late_compiles, "PROMPT_LENGTHS", (1, 2, 9, 16, 17, 33, 64, 65, 129, 300)),
    ):
        late_compiles.main(folder, "tuned", "FP16")
    assert set(winners.values()) > {STANDARD}


if __name__ == "__main__":
    main(*sys.argv[1:])
