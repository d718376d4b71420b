"""Holds the operations on several streams to the reference. A model's own are checked on their first inputs."""

from functools import partial

import torch
from torch import Tensor

from kodkod.kernels.checks.comparison import Tolerance, check_results
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.projection import Identity, Ready, RmsNorm
from kodkod.kernels.ops.streams import Injected, NgramWeights, StreamMixer
from kodkod.kernels.reference.backend import reference_backend

_ROWS, _EARLIER, _TAPS = 3, 5, 4


def check_streams(backend: Backend, streams: int, hidden: int, rank: int, device: torch.device) -> None:
    expected = stream_results(reference_backend(backend.dtype), streams, hidden, rank, torch.device("cpu"))
    check_results(partial(stream_results, backend, streams, hidden, rank, device), expected, Tolerance(), repeats=1)


def stream_results(backend: Backend, streams: int, hidden: int, rank: int, device: torch.device) -> list[Tensor]:
    """Those of a mixer and of n-grams, on random inputs that are the same in every call."""
    generator, width = torch.Generator().manual_seed(0), streams * hidden

    def random(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator).to(device)

    def activations(rows: int, columns: int) -> Tensor:
        return random(rows, columns).to(backend.dtype)

    down, up = (
        backend.dense([(random(*each) / each[1] ** 0.5).half()], [None]) for each in ((rank, width), (width, rank))
    )
    mixer, total = StreamMixer(streams, down, up, random(streams, width) / width**0.5), random(_ROWS, width)
    delta, norm = (
        Injected(Ready((activations(_ROWS, hidden),)), random(_ROWS, streams)),
        RmsNorm(random(width), 1e-6, 1.0),
    )
    mixed, product = backend.mix_streams(total, delta, norm, mixer, Identity())
    assert mixed.gains is not None
    projected, inputs = (
        Ready((activations(_ROWS, width), activations(_ROWS, hidden))),
        activations(_ROWS + _EARLIER, width),
    )
    taps = torch.randint(len(inputs), (_ROWS, _TAPS), generator=generator).to(device)
    added = backend.add_ngrams(
        total, projected, NgramWeights(streams, random(3, width), random(_TAPS, width), 1e-6), inputs, taps
    )
    return [mixed.total, mixed.gains, *product.values(), added, inputs]
