"""What every rank does on its own device, rank 0 included."""

from dataclasses import replace

import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.budgets import device_names, own_budget
from kodkod.engine.devices.placement import Context
from kodkod.engine.formats.views import architecture_of
from kodkod.engine.layers.model import Transformer
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.engine.loading.calibration_text import SAMPLE_TOKENS
from kodkod.engine.loading.loader import LoadedModel, first_pages, sample_for
from kodkod.engine.loading.precompile import precompiling
from kodkod.engine.loading.spans import DeviceSpan, load_segments
from kodkod.engine.parallel.collectives import ProcessGroup
from kodkod.engine.parallel.messages import Assign, RankBudget
from kodkod.engine.planning.planner import Device
from kodkod.engine.sharding.ranks import RankGroup
from kodkod.engine.sharding.shards import Shard
from kodkod.kernels.choice.contests import Contests
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.costs import Costs
from kodkod.protocol.types import LoadOptions, ModelInfo, RopeScaling
from kodkod.system.progress import Progress


def device_of(name: str, offer: RankBudget) -> Device:
    costs = Costs(name.startswith("cuda"), offer.packed, offer.fused, offer.direct_rows, offer.on_cpu_backend)
    return Device.found(name, offer.budget, costs, offer.claim)


def share_cores(ranks: int) -> None:
    """Divide the threads between one machine's ranks. More than cores would spin while a rank waits for its turn."""
    torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))


class Rank:
    def __init__(self, options: LoadOptions, index: int, group: ProcessGroup) -> None:
        """`index` is this rank's place among the devices of its machine."""
        self._options, self._group = options, group
        self._name = device_names(options)[index]
        with Contests(int8=options.int8_prefill).held():
            self.kernels = kernels = Kernels(torch.device(self._name), options.kernels)
        costs, (budget, claim) = kernels.costs, own_budget(options, index)
        self.offer = RankBudget(
            budget=budget,
            claim=claim,
            packed=costs.packed,
            fused=costs.fused,
            direct_rows=costs.direct_rows,
            on_cpu_backend=costs.on_cpu_backend,
            self_check=kernels.self_check,
        )

    def load(
        self,
        checkpoint: Checkpoint,
        rank: int,
        task: Assign,
        rank_group: RankGroup,
        progress: Progress | None,
        *,
        mtp: bool = False,
    ) -> LoadedModel:
        """Read this rank's shard, wait for the others, and try the kernels together. With `mtp`, the model's MTP
        head comes too, whole."""
        mode, context = task.cache_mode, Context(task.max_seq_len, task.cache_size)
        options = replace(
            self._options, cache_mode=mode, chunk_size=task.chunk_size, max_batch_size=task.max_batch_size
        )
        scale, alpha, yarn = task.rope
        architecture = architecture_of(checkpoint, RopeScaling(scale=scale, alpha=alpha, yarn=yarn))
        stored = StoredModel(checkpoint, architecture, Shard(rank, task.fractions))
        if mtp and options.draft is not None:
            stored = stored.with_mtp(required=options.draft.head == "required")
        span = DeviceSpan(device_of(self._name, self.offer), range(stored.parts), self.kernels)
        sample = [0] * SAMPLE_TOKENS if rank else sample_for(stored, checkpoint, mode)  # rank 0 sends its own
        info = ModelInfo(context.max_seq_len, context.cache_size, architecture.vocab_size, "", task.pools)
        info = replace(info, short_length=architecture.short_length(context.max_seq_len))
        with precompiling(stored, [span], mode, task.self_check_rows, progress, len(task.fractions)) as counted:
            pages = first_pages(options, context)
            (segment,) = load_segments(stored, [span], mode, context, task.pools, pages, counted, self._group)
            segment = replace(segment, capturable=segment.capturable and self._group.capturable)
            loaded = LoadedModel(
                Transformer(info, (segment,), rank_group), stored, options, (span,), context, task.self_check_rows
            )
            rank_group.vote(None)
            loaded.calibrate_cache(sample)
            loaded.self_check(loaded.model)
            # Two numbers add up alike in either order. With more, NCCL's order depends on the size of the step.
            alike = len(task.fractions) <= 2 and self.kernels.alike_rows > 1
            rank_group.keeps_rows_alike = rank_group.vote(None if alike else "") is None
        return loaded
