"""Ranks as threads of the test, which spares each an import of torch. Only the transport is a stand-in."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Context
from kodkod.engine.formats.views import architecture_of
from kodkod.engine.layers.model import Transformer
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.engine.loading.loader import LoadedModel, sample_for
from kodkod.engine.loading.spans import DeviceSpan, load_segments
from kodkod.engine.planning.planner import Device, demand_of
from kodkod.engine.sharding.shards import Shard
from kodkod.kernels.dispatch import Kernels
from kodkod.protocol.types import LoadOptions, ModelInfo
from kodkod.system.progress import no_progress
from kodkod.system.units import GB

CONTEXT = Context(128, 128)


class ThreadCollectives:
    def __init__(self, rank, table, barrier, turn):
        self.rank, self.table, self.barrier, self.turn = rank, table, barrier, turn
        self.calls = Counter()

    def add_up(self, x):
        x.copy_(self._exchange("add_up", x).float().sum(0))

    def gather(self, x):
        return self._exchange("gather", x)

    def broadcast(self, x):
        x.copy_(self._exchange("broadcast", x)[0])

    def _exchange(self, kind, x):
        assert x.is_contiguous()
        self.calls[kind] += 1
        self.table[self.rank] = kind, x.clone()
        self.turn.release()
        try:
            self.barrier.wait()
            kinds, tensors = zip(*self.table, strict=True)
            self.barrier.wait()
        finally:
            self.turn.acquire()
        assert set(kinds) == {kind}
        return torch.stack(tensors)


class Ranks:
    def __init__(self, source, split, device="cpu", context=CONTEXT, **settings):
        """`source` is a folder, or a function that opens a checkpoint for each rank."""
        # Only one runs at a time, since a virtual card serves one thread at once.
        self._barrier, self._turn, table = threading.Barrier(len(split)), threading.Lock(), [None] * len(split)
        self.collectives = [ThreadCollectives(rank, table, self._barrier, self._turn) for rank in range(len(split))]
        self.bases = []
        for rank, collectives in enumerate(self.collectives):
            checkpoint = source() if callable(source) else Checkpoint(source)
            options = LoadOptions(checkpoint.folder, **{"kernels": "reference"} | settings)
            share = Shard(rank, tuple(size / sum(split) for size in split))
            stored = StoredModel(checkpoint, architecture_of(checkpoint), share)
            kernels = Kernels(torch.device(device), options.kernels)
            site = DeviceSpan(Device(str(device), 8 * GB, kernels.costs), range(stored.parts), kernels)
            pools = demand_of(stored.architecture, options).pools(context)
            segments = load_segments(
                stored, [site], options.cache_mode, context, pools, context.pages, no_progress, collectives
            )
            info = ModelInfo(context.max_seq_len, context.cache_size, stored.architecture.vocab_size, "", pools)
            self.bases.append(LoadedModel(Transformer(info, segments), stored, options, (site,), context, ()))
        sample = sample_for(stored, checkpoint, options.cache_mode)
        self._each(lambda rank: self.bases[rank].calibrate_cache(sample))
        table[:] = [None] * len(split)  # or its tensors would count as held by the ranks
        self.models = [base.ready() for base in self.bases]

    def run(self, work):
        """Rank 0's result of `work(model)`."""
        return self._each(lambda rank: work(self.models[rank]))

    def _each(self, work):
        def in_turn(rank):
            with self._turn, torch.inference_mode():
                try:
                    return work(rank)
                except BaseException:
                    self._barrier.abort()
                    raise

        with ThreadPoolExecutor(len(self.collectives)) as pool:
            futures = [pool.submit(in_turn, rank) for rank in range(len(self.collectives))]
        for future in sorted(futures, key=lambda f: isinstance(f.exception(), threading.BrokenBarrierError)):
            future.result()
        return futures[0].result()
