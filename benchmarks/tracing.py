"""Runs the real engine as it would on a card, and notes its launches instead of making them."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.ahead_of_time import recording
from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.core import Engine
from kodkod.engine.layers.head import Head
from kodkod.engine.loading.loader import load_checkpoint
from kodkod.engine.synthetic.tokenizer import synthetic_tokenizer
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.protocol.types import CacheMode, LoadOptions, Request, Sampling

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty"}


@contextlib.contextmanager
def pretending(target: Target) -> Iterator[None]:
    """The CPU passes for this card. As no kernel will run, weights are not repacked, a prefill's tiles are not
    multiplied, keys are not fitted, attention's candidates are not compared and every logit is zero."""
    head, without_products = Head.__call__, SimpleNamespace(**vars(torch) | {"mm": lambda *_, out: out})

    with (
        mock.patch("kodkod.kernels.dispatch.triton_obstacle", return_value=None),
        mock.patch("kodkod.kernels.gpu.runtime.launch.Target.of", return_value=target),
        mock.patch("kodkod.kernels.gpu.tuned.trellis._repack", lambda *_: 0),  # a Mock would keep the weights
        mock.patch("kodkod.kernels.choice.trials._require_close", lambda *_: None),
        mock.patch("kodkod.kernels.gpu.linear.torch", without_products),
        mock.patch("kodkod.engine.loading.loader.LoadedModel.calibrate_cache"),
        mock.patch.object(Head, "__call__", lambda *arguments: head(*arguments).zero_()),
    ):
        yield


class TorchLaunches(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # as in `graphs.Tape`

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.count += not func.is_view and func.overloadpacket.__name__ not in _ALLOCATIONS
        return func(*args, **(kwargs or {}))


def launches_per_layer(checkpoint: Checkpoint, target: Target, sequences: int = 1) -> int:
    """What a model's last layer adds to a decode step: Triton's launches, and torch's operations that are neither
    views nor allocations."""
    options = LoadOptions(
        checkpoint.folder, 64, 64 * 2 * sequences, CacheMode(4, 4), 64, sequences, ("cpu",), kernels="tuned"
    )
    counts = []
    with pretending(target), recording() as launches:
        model = load_checkpoint(checkpoint, options, tuning=target.tuning)
        (segment,) = model.segments
        for blocks in (segment.blocks, segment.blocks[:-1]):
            cut = dataclasses.replace(model, segments=(dataclasses.replace(segment, blocks=blocks),))
            engine = Engine(cut, synthetic_tokenizer(checkpoint), options)
            for number in range(sequences):
                engine.submit(Request(number, (1,), 8, Sampling(temperature=0)))
            for _ in range(3):
                launches.clear()
                with TorchLaunches() as others:
                    engine.step()
            assert engine.stats().running == sequences
            counts.append(len(launches) + others.count)
    return counts[0] - counts[1]
