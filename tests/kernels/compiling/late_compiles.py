"""Lists the kernel variants that requests need and the self-checks at load did not compile. Nothing is launched.

python -m tests.kernels.compiling.late_compiles FOLDER BACKEND CACHE_MODE
"""

import sys
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.ahead_of_time import TARGETS, distinct, recording
from benchmarks.tracing import pretending
from kodkod.engine.core import Engine
from kodkod.engine.loading.loader import load_model
from kodkod.kernels.dispatch import Kernels
from kodkod.protocol.types import CacheMode, Finished, LoadOptions, Request, Sampling
from kodkod.text.tokenizer import Tokenizer

TARGET = TARGETS[2]
PROMPT_LENGTHS = (1, 2, 5, 16, 17, 33, 64, 65, 100, 300)


def serve(engine):
    """Prompts of many lengths, alone and then all at once, so that the batch passes through every size."""
    requests = [
        Request(number, (3 + number,) * length, 2 + number, Sampling(), ignore_eos=True)
        for number, length in enumerate(PROMPT_LENGTHS * 3)
    ]
    events = []
    for wave in [*([request] for request in requests[:10]), requests[10:]]:
        for request in wave:
            engine.submit(request)
        while engine.busy:
            events += engine.step()
    assert sum(isinstance(event, Finished) for event in events) == len(requests), events


def main(folder, backend_name, cache_mode):
    options = LoadOptions(
        Path(folder),
        max_seq_len=512,
        cache_size=4096,
        chunk_size=128,
        cache_mode=CacheMode.parse(cache_mode),
        devices=("cpu",),
        kernels=backend_name,
    )
    with (
        pretending(TARGET),
        mock.patch("kodkod.engine.loading.loader.Kernels", partial(Kernels, self_check=True)),
        mock.patch("kodkod.kernels.checks.comparison.compare"),
    ):
        with recording() as loading:
            engine = Engine(load_model(options), Tokenizer(options.folder), options)
        with recording() as serving:
            serve(engine)
    assert serving
    early = distinct(loading, TARGET.capability)
    late = distinct(early + serving, TARGET.capability)[len(early) :]
    print(" ".join(launch.name for launch in late))


if __name__ == "__main__":
    main(*sys.argv[1:])
