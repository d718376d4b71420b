"""Rank 0: it gathers the other ranks, plans for all of them, and then has them repeat its steps."""

import contextlib
import itertools
import logging
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.batch import StepShape
from kodkod.engine.devices.budgets import device_names
from kodkod.engine.devices.oom import ADVICE, is_out_of_memory
from kodkod.engine.loading.loader import Fit, LoadedModel, as_planned, load_base, self_check_rows
from kodkod.engine.parallel import messages, network
from kodkod.engine.parallel.collectives import UNCONNECTED, ProcessGroup, backend_for, open_store
from kodkod.engine.parallel.fingerprint import adapter_digest, model_fingerprint
from kodkod.engine.parallel.launch import RankConfig
from kodkod.engine.parallel.rank import Rank, device_of, share_cores
from kodkod.engine.parallel.supervisor import RankSupervisor
from kodkod.engine.planning.advice import settled_fit
from kodkod.engine.planning.offload import find_ram
from kodkod.engine.planning.planner import Device, Planner, demand_of
from kodkod.engine.schedule.host_pages import PageCopy
from kodkod.engine.sharding.ranks import RankGroup
from kodkod.errors import KodkodError, OutOfMemory
from kodkod.kernels.ops.costs import Costs
from kodkod.protocol.types import Adapter, LoadOptions, ModelInfo
from kodkod.system.progress import Progress

logger = logging.getLogger(__name__)


def load_any(
    checkpoint: Checkpoint,
    options: LoadOptions,
    progress: Progress | None = None,
    on_start: Callable[[RankGroup], None] | None = None,
    on_failure: Callable[[KodkodError], None] | None = None,
    fit: Fit = settled_fit,
) -> LoadedModel:
    """Like `load_base`, and with other ranks if the options ask for them. Close `model.rank_group` to end those.

    `on_start` is given the rank group before it has a process. `on_failure` is called from any thread if that fails.
    """
    check_remote(options)
    if options.tensor_parallel and len(device_names(options)) + options.tensor_parallel_remote_ranks == 1:
        logger.warning("tensor_parallel has no effect, since there is only one device.")
        options = replace(options, tensor_parallel=False)
    if not options.tensor_parallel:
        return load_base(checkpoint, options, progress, fit=fit)
    leader = Leader(options, on_failure)
    if on_start is not None:
        on_start(leader)
    with leader.in_step():
        return leader.load(checkpoint, progress, fit)


def check_remote(options: LoadOptions) -> None:
    remote, address = options.tensor_parallel_remote_ranks, options.tensor_parallel_address
    if remote and not (options.tensor_parallel and address):
        raise KodkodError(
            f"tensor_parallel_remote_ranks is {remote}, which needs tensor_parallel: true, and this machine's address "
            "under tensor_parallel_address, such as 192.168.1.10:29500."
        )
    if address and not remote and options.tensor_parallel:
        logger.warning("tensor_parallel_address has no effect, since tensor_parallel_remote_ranks is 0.")


class Leader(RankGroup):
    shared = True

    def __init__(self, options: LoadOptions, on_failure: Callable[[KodkodError], None] | None) -> None:
        self._options, self._on_failure = options, on_failure
        self._names = device_names(options)
        self._threads = torch.get_num_threads()
        self._group: ProcessGroup | None = None
        self._supervisor = RankSupervisor(options.tensor_parallel_timeout, self._failed)
        self._stall = (
            f"A step has stalled: the ranks made no progress for {options.tensor_parallel_timeout:g} s. "
            "If the devices are only slow, raise tensor_parallel_timeout. If GPUs do this again, set "
            "NCCL_P2P_DISABLE=1, or turn tensor_parallel off."
        )

    def load(self, checkpoint: Checkpoint, progress: Progress | None, fit: Fit) -> LoadedModel:
        options, supervisor = self._options, self._supervisor
        ranks = len(self._names) + options.tensor_parallel_remote_ranks
        # Whatever is wrong with the headers, or cannot be cut, is refused before a process starts.
        Planner(checkpoint, options, [Device("", 1, Costs())] * ranks).check_sharding()
        backend_for([("", name) for name in self._names])
        own = Rank(options, 0, self._connect(self._gather(checkpoint)))
        offers = [own.offer, *supervisor.hear(messages.RankBudget)]
        if len({offer.packed for offer in offers}) > 1:
            raise KodkodError("Only some of the ranks can run Triton's kernels. Set kernels to reference.")
        places = [self._names[0], *(member.place for member in supervisor.members)]
        devices = list(map(device_of, places, offers))
        planner = Planner(checkpoint, options, devices, find_ram(options, devices))
        options, placement = fit(planner)
        planner = planner.varied(options)
        context, demand = placement.context, demand_of(planner.architecture, options)
        task = messages.Assign(
            fractions=placement.fractions,
            max_seq_len=context.max_seq_len,
            cache_size=context.cache_size,
            cache_mode=options.cache_mode,
            chunk_size=options.chunk_size,
            max_batch_size=demand.batch_slots + demand.draft_rows,
            self_check_rows=self_check_rows(
                [offer.direct_rows for offer in offers if offer.self_check], options, context
            ),
            pools=demand.pools(context),
            rope=(options.rope_scale, planner.architecture.attentions[0].rope.alpha, options.rope_yarn),
        )
        supervisor.tell(task)
        loaded = own.load(checkpoint, 0, task, self, progress, mtp=planner.whole.mtp is not None)
        backends = [own.kernels.describe(), *(each.backends for each in supervisor.hear(messages.Loaded))]
        for member in supervisor.members:
            member.channel.patience = options.tensor_parallel_timeout
        return as_planned(loaded, planner, placement, backends)

    def adapt(self, adapters: Sequence[Adapter]) -> None:
        remote = any(member.machine for member in self._supervisor.members)
        folders = tuple(str(adapter.folder.absolute()) for adapter in adapters)
        digests = tuple(adapter_digest(adapter.folder) if remote else "" for adapter in adapters)
        self._supervisor.tell(messages.Adapt(folders, tuple(adapter.scaling for adapter in adapters), digests))

    def prepare(self, batch_slots: int, chunk_size: int, graphs: bool | None) -> None:
        self._supervisor.tell(messages.Prepare(batch_slots, chunk_size, graphs))

    def rehearse(self) -> None:
        self._supervisor.tell(messages.Rehearse())

    def spare_bytes(self) -> list[int | None]:
        self._supervisor.tell(messages.Measure())
        return [spare.size for spare in self._supervisor.hear(messages.Spare)]

    def allocate(self, info: ModelInfo) -> None:
        self._supervisor.tell(messages.AllocateCache(info.max_seq_len, info.cache_size, info.pools))

    def step(self, shape: StepShape, replayed: bool, staged: Tensor) -> None:
        prefills = tuple((prefill.count, prefill.length, *prefill.stops) for prefill in shape.prefills)
        inputs = staged.numpy().tobytes()
        rest = shape.short, shape.prompts, shape.prompt_rows
        self._supervisor.tell(messages.Step(shape.decodes, prefills, shape.logit_rows, replayed, inputs, *rest))

    def open_tier(self) -> list[tuple[Sequence[int], int]]:
        self._supervisor.tell(messages.OpenTier())
        return [(offer.sizes, offer.free) for offer in self._supervisor.hear(messages.TierOffer)]

    def transfer(self, copies: Sequence[PageCopy], awaited: int) -> None:
        self._supervisor.tell(messages.Transfer(awaited, array("q", itertools.chain(*copies)).tobytes()))

    def vote(self, objection: str | None) -> str | None:
        for member, vote in zip(self._supervisor.members, self._supervisor.hear(messages.Vote), strict=True):
            if objection is None and vote.objection is not None:
                objection = f"{member.name}: {vote.objection}"
        self._supervisor.tell(messages.Vote(objection))
        return objection

    @contextlib.contextmanager
    def in_step(self, *, timed: bool = False) -> Iterator[None]:
        supervisor, group, timeout = self._supervisor, self._group, self._options.tensor_parallel_timeout
        try:
            supervisor.check()
            with (
                supervisor.timing(lambda: group.calls, timeout, self._stall)
                if timed and group
                else contextlib.nullcontext()
            ):
                yield
            supervisor.check()  # collectives that were interrupted return, with anything
        except BaseException as error:
            if isinstance(error, RuntimeError) and not is_out_of_memory(error):
                supervisor.await_cause()
            supervisor.end(self._explain(error))
            self._release(graphs_freed=False)
            if isinstance(error, Exception):
                supervisor.check()
            raise

    def dismiss(self) -> None:
        self._supervisor.end(KodkodError("The model was unloaded."), failed=False)

    def close(self) -> None:
        self.dismiss()
        self._release(graphs_freed=True)

    def _release(self, *, graphs_freed: bool) -> None:
        if self._group is not None:
            self._group.close(graphs_freed=graphs_freed)
        torch.set_num_threads(self._threads)

    def _gather(self, checkpoint: Checkpoint) -> str:
        """Start or admit the other ranks, and return the address at which they reach this one."""
        options, supervisor = self._options, self._supervisor
        remote = options.tensor_parallel_remote_ranks
        host, port = network.resolve(options.tensor_parallel_address or "") if remote else (network.LOOPBACK, 0)
        with network.listen(host, port) if remote else contextlib.nullcontext() as listener:
            for index in range(1, len(self._names)):
                supervisor.start(RankConfig.of(options, index, host, host))
            if listener is not None:
                supervisor.admit(listener, remote, options.tensor_parallel_secret_file)
        for member, present in zip(supervisor.members, supervisor.hear(messages.Present), strict=True):
            member.device = present.device
            if member.machine and present.fingerprint != model_fingerprint(checkpoint):
                raise KodkodError(
                    f"{member.name} has another model than {options.folder.name}, or another revision or bitrate of "
                    "it. Copy the server's folder there, and give that to 'kodkod join'."
                )
        return host

    def _connect(self, host: str) -> ProcessGroup:
        options, supervisor, size = self._options, self._supervisor, len(self._supervisor.members) + 1
        places = [(member.machine or host, member.device) for member in supervisor.members]
        backend = backend_for([(host, self._names[0]), *places])
        store = open_store(host, size, {member.machine for member in supervisor.members if member.machine})
        for member in supervisor.members:
            terms = backend, store.port, options.kernels, options.tensor_parallel_timeout, options.int8_prefill
            member.channel.send(messages.Invite(member.rank, size, *terms))
        share_cores(len(self._names))
        # Kept before it connects, so that a first collective that hangs, as with broken P2P, can be interrupted.
        self._group = ProcessGroup(backend, 0, size, torch.device(self._names[0]))
        with supervisor.timing(int, supervisor.loading_patience, UNCONNECTED):
            self._group.connect(store, host)
        return self._group

    def _explain(self, error: BaseException) -> KodkodError:
        if isinstance(error, KodkodError):
            return error
        if is_out_of_memory(error):
            return OutOfMemory(f"{self._names[0]} ran out of memory. {ADVICE}")
        if isinstance(error, Exception) and not self._supervisor.ended:
            logger.error("Rank 0 failed", exc_info=error)
        return KodkodError(f"Rank 0 ({self._names[0]}) stopped: {type(error).__name__}: {error}".removesuffix(": "))

    def _failed(self, cause: KodkodError) -> None:
        if self._on_failure is not None:
            self._on_failure(cause)
        if self._group is not None:
            self._group.interrupt()
