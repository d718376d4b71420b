"""Prints the launches for each layer of a decode step with no adapter, one and two, for EXL2 and then EXL3."""

import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks import tracing
from benchmarks.ahead_of_time import TARGETS
from kodkod.checkpoint.reader import Checkpoint
from kodkod.protocol.types import Adapter, LoadOptions
from tests.engine.lora.adapters import random_adapter
from tests.vectors import VECTORS

for model in (VECTORS / converter / "tiny-llama" for converter in ("exl2", "exl3")):
    with tempfile.TemporaryDirectory() as folder:
        adapter = Adapter(random_adapter(Path(folder), model))
        for count in range(3):
            with mock.patch.object(tracing, "LoadOptions", partial(LoadOptions, adapters=(adapter,) * count)):
                print(tracing.launches_per_layer(Checkpoint(model), TARGETS[2]))
