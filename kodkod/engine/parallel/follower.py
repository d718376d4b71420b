"""What a rank after the first does: it loads its shard, and then repeats whatever rank 0 does."""

import gc
import math
import struct
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar, cast

import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.batch import StepShape
from kodkod.engine.devices.budgets import device_names, spare_bytes
from kodkod.engine.devices.oom import ADVICE, is_out_of_memory
from kodkod.engine.loading.loader import LoadedModel
from kodkod.engine.parallel import messages
from kodkod.engine.parallel.channel import Channel
from kodkod.engine.parallel.collectives import ProcessGroup, reach_store
from kodkod.engine.parallel.fingerprint import adapter_digest, model_fingerprint
from kodkod.engine.parallel.launch import RankConfig
from kodkod.engine.parallel.rank import Rank, share_cores
from kodkod.engine.runner.runner import Runner
from kodkod.engine.schedule.host_pages import PageCopy
from kodkod.engine.sharding.ranks import RankGroup
from kodkod.engine.tier.store import PageStore
from kodkod.errors import KodkodError, OutOfMemory
from kodkod.kernels.ops.attention import Prefill
from kodkod.protocol.limits import LOADING_PATIENCE
from kodkod.protocol.types import Adapter, KernelChoice
from kodkod.system.ram import available_ram

_Order = TypeVar("_Order")


def _next(channel: Channel, kind: type[_Order]) -> _Order:
    if not isinstance(message := channel.receive(), kind):
        raise KodkodError(f"Rank 0 sent {type(message).__name__} where {kind.__name__} was due.")
    return message


class _Voter(RankGroup):
    shared = True

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def vote(self, objection: str | None) -> str | None:
        self._channel.send(messages.Vote(objection))
        return _next(self._channel, messages.Vote).objection


def follow(config: RankConfig, channel: Channel) -> NoReturn:
    names = device_names(config.options)
    try:
        _Follower(_load(config, channel, names), config).serve(channel)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise OutOfMemory(f"{names[config.index]} ran out of memory. {ADVICE}") from error
        raise


def _load(config: RankConfig, channel: Channel, names: list[str]) -> LoadedModel:
    checkpoint, name = Checkpoint(Path(config.folder)), names[config.index]
    channel.send(messages.Present(name, model_fingerprint(checkpoint) if config.remote else ""))
    invite = _next(channel, messages.Invite)
    # On rank 0's machine, whoever started rank 0 ends this process too.
    channel.patience = max(LOADING_PATIENCE, invite.timeout) if config.remote else math.inf
    share_cores(len(names))
    store = reach_store(config.leader, invite.store_port, invite.size)
    group = ProcessGroup(invite.backend, invite.rank, invite.size, torch.device(name))
    group.connect(store, config.host)
    options = replace(config.options, kernels=cast(KernelChoice, invite.kernels), int8_prefill=invite.int8_prefill)
    own = Rank(options, config.index, group)
    channel.send(own.offer)
    loaded = own.load(checkpoint, invite.rank, _next(channel, messages.Assign), _Voter(channel), None)
    channel.send(messages.Loaded(own.kernels.describe()))
    if config.remote:
        channel.patience = 2 * invite.timeout  # the server is the first to notice that rank 0 has stalled
        print(f"kodkod: {name} is rank {invite.rank} of {invite.size}, and has loaded its share.", file=sys.stderr)
    return loaded


class _Follower:
    def __init__(self, loaded: LoadedModel, config: RankConfig) -> None:
        self._loaded, self._config = loaded, config
        self._model = loaded.model
        self._runner: Runner | None = None
        self._store: PageStore | None = None
        self._pinned = loaded.spans[0].kernels.device.type == "cuda"

    def serve(self, channel: Channel) -> NoReturn:
        while True:
            match channel.receive():
                case messages.Step() as step:
                    self._step(step)
                case messages.Prepare(batch_slots, chunk_size, graphs):
                    self._drop_runner()
                    torch.cuda.empty_cache()
                    with torch.inference_mode():
                        spare = partial(spare_bytes, self._loaded.options)
                        self._runner = Runner(self._model, batch_slots, chunk_size, graphs, spare)
                    gc.collect()
                    gc.freeze()  # a full collection in a step would hold up every rank
                case messages.Rehearse() if self._runner is not None:
                    with torch.inference_mode():
                        self._runner.rehearse()
                case messages.OpenTier():
                    self._store = PageStore(self._model)
                    channel.send(messages.TierOffer(tuple(self._store.sizes), available_ram()))
                case messages.Transfer(awaited, inputs) if self._store is not None:
                    self._store.start([PageCopy(*each) for each in struct.iter_unpack("4q", inputs)], awaited)
                case messages.Measure():
                    channel.send(messages.Spare(*self._loaded.spare_bytes()))
                case messages.AllocateCache() as sizes:
                    self._allocate(sizes)
                case messages.Adapt() as order:
                    self._adapt(order)
                case other:
                    raise KodkodError(f"Rank 0 sent {type(other).__name__} between steps.")

    @torch.inference_mode()
    def _step(self, step: messages.Step) -> None:
        assert self._runner is not None
        staged = torch.empty(len(step.inputs) // 4, dtype=torch.int32, pin_memory=self._pinned)
        staged.numpy().data.cast("B")[:] = step.inputs
        prefills = tuple(Prefill(prefill[0], prefill[1], prefill[2:]) for prefill in step.prefills)
        shape = StepShape(step.decodes, prefills, step.logit_rows, step.short, step.prompts, step.prompt_rows)
        self._runner.run(shape, step.replayed, staged)

    def _allocate(self, sizes: messages.AllocateCache) -> None:
        self._drop_runner()
        self._model = self._loaded.model  # any adapters were those of the engine that was measured
        info = replace(self._model.info, max_seq_len=sizes.max_seq_len, cache_size=sizes.cache_size, pools=sizes.pools)
        self._loaded = self._loaded.allocated(info)
        self._model = self._loaded.model

    def _adapt(self, order: messages.Adapt) -> None:
        try:
            adapters = list(map(self._adapter, order.folders, order.scalings, order.digests))
        except KodkodError as error:
            self._model.rank_group.vote(str(error))
            return
        try:
            self._model = self._loaded.adapted(adapters)
        except Exception:  # it has voted, so rank 0 knows, and the previous adapters stay
            return
        self._drop_runner()
        self._loaded.warm_up(self._model)

    def _adapter(self, folder: str, scaling: float, digest: str) -> Adapter:
        if self._config.lora_dir is None:
            return Adapter(Path(folder), scaling)
        copy = Path(self._config.lora_dir) / Path(folder).name
        if copy.name == ".." or not digest or adapter_digest(copy) != digest:
            raise KodkodError(f"{copy} is not a copy of the server's adapter. Copy it there, or give --lora-dir.")
        return Adapter(copy, scaling)

    def _drop_runner(self) -> None:
        if self._store is not None:
            self._store.close()
            self._store = None
        if self._runner is not None:
            self._runner.synchronize()
            self._runner = None
        gc.unfreeze()
        gc.collect()
