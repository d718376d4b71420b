"""As `late_compiles`, with the winners of attention's contests drawn by lot. No candidate is prepared, so the load's
self-checks alone must compile what serving needs.

python -m tests.kernels.compiling.late_attention FOLDER SEED
"""

import random
import sys
from unittest import mock

from kodkod.kernels.choice.chooser import STANDARD, Chooser
from tests.kernels.compiling import late_compiles


def main(folder, seed):
    winners, lots = {}, random.Random(int(seed))

    def choose(self, operation, shape, candidates, **_):
        if operation.endswith("attention") and (operation, shape) not in winners:
            winners[operation, shape] = lots.choice(list(candidates))
        return winners.get((operation, shape), STANDARD)

    with mock.patch.object(Chooser, "choose", choose):
        late_compiles.main(folder, "tuned", "Q4")
    assert set(winners.values()) > {STANDARD}


if __name__ == "__main__":
    main(*sys.argv[1:])
