"""A plan, in the form that `--json` prints. Programs rely on these names: add fields, and change none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from kodkod.checkpoint.folder import check_draft
from kodkod.checkpoint.reader import Checkpoint
from kodkod.commands.plan.machine import find_devices, planned_free
from kodkod.engine.devices.placement import Placement, Usage
from kodkod.engine.draft.planning import plan_draft
from kodkod.engine.planning.advice import CACHE_MODES, Change, advise, advise_longer, experts_note, remarks, visits_note
from kodkod.engine.planning.choice import choose
from kodkod.engine.planning.defaults import longest_allowed, settle
from kodkod.engine.planning.offload import find_ram
from kodkod.engine.planning.planner import Device, Planner
from kodkod.engine.tier.sizes import tier_sizes
from kodkod.protocol.types import LoadOptions
from kodkod.system.ram import available_ram


@dataclass(frozen=True)
class DeviceReport:
    name: str
    layers: int
    share: float  # of each of those layers
    weight_bytes: int
    cache_bytes: int
    scratch_bytes: int
    graph_bytes: int
    reserve_bytes: int  # of its size, what the model may not use
    size_bytes: int
    free_bytes: int  # negative if it does not fit


@dataclass(frozen=True)
class PlanReport:
    model: str
    family: str
    formats: list[str]
    bpw: float
    fits: bool
    tensor_parallel: bool
    max_seq_len: int
    cache_size: int
    cache_mode: str
    weight_bytes: int
    cache_bytes: int
    devices: list[DeviceReport]
    model_seq_len: int
    largest_context: dict[str, int]  # by cache mode; 0 if none fits
    changes: list[Change]  # that would make it fit or, if it does, give it a useful context
    notes: list[str]
    max_batch_size: int
    chunk_size: int
    host_bytes: int  # of the embedding table, if the GPUs leave it in system memory
    tier_bytes: int  # the most that the cache's second tier would take of this machine's system memory
    drafts: list[str]  # their sources, of: model, mtp and ngram


def make_report(checkpoint: Checkpoint, options: LoadOptions, gpus: Sequence[float]) -> PlanReport:
    found = find_devices(options, gpus)
    devices = [device for device, _ in found]
    planner = Planner(checkpoint, options, devices, find_ram(options, devices))
    placed, draft = list(planner.devices), None
    if options.draft and options.draft.folder:
        if checkpoint.readable:
            check_draft(options)
        free = partial(planned_free, options, gpus)
        draft = plan_draft(planner, lambda own: [device for device, _ in find_devices(own, gpus)], free)
        left = {id(before): after for before, after in zip(planner.devices, draft.rest.devices, strict=True)}
        found = [(left.get(id(device), device), size) for device, size in found]
        planner, placed, given_up = draft.rest, list(draft.rest.devices), draft.given_up
    else:
        settled = settle(planner)
        planner, given_up = settled.planner, settled.notes
    if planner.ram is not None and planner.offloads:
        found.insert(0, (planner.ram, planner.ram.budget))
        placed.append(planner.ram)
    choice = choose(planner)
    placement, last = choice.placement, planner.whole.parts - 1
    used = iter(zip(placement.usages, placement.spans, placement.fractions or [1.0] * len(found), strict=False))
    rows = []
    for device, size in found:
        usage, span, share = next(used) if any(device is other for other in placed) else (Usage(), (), 1.0)
        rows.append(_row(device, size, usage, sum(0 < part < last for part in span), share))
    largest = {
        str(mode): longest_allowed(planner, replace(options, cache_mode=mode, draft=planner.options.draft))
        for mode in dict.fromkeys((*CACHE_MODES, options.cache_mode))
    }
    notes = [*given_up, *choice.warnings, *_notes(planner, gpus), *([] if draft is None else [draft.note])]
    if not placement.fits:
        notes += [*remarks(planner), *([] if draft is None else [draft.advice])]
    elif planner.offloaded_moe_layers:
        notes.append(experts_note(planner, placement.context))
    if visits := visits_note(placement):
        notes.append(visits)
    return PlanReport(
        model=str(checkpoint.folder),
        family=planner.architecture.family,
        formats=planner.whole.formats,
        bpw=round(planner.whole.bits_per_weight, 2),
        fits=placement.fits,
        tensor_parallel=planner.sharded,
        max_seq_len=placement.context.max_seq_len,
        cache_size=placement.context.cache_size,
        cache_mode=str(planner.options.cache_mode),
        weight_bytes=sum(row.weight_bytes for row in rows),
        cache_bytes=sum(row.cache_bytes for row in rows),
        devices=rows,
        model_seq_len=planner.architecture.positions,
        largest_context=largest,
        changes=(advise_longer if placement.fits else advise)(planner, placement.context),
        notes=notes,
        max_batch_size=planner.options.batch_size,
        chunk_size=planner.options.chunk_size,
        host_bytes=sum(usage.host for usage in placement.usages),
        tier_bytes=_tier_bytes(planner, [placement, *([] if draft is None else [draft.placement])]),
        drafts=_draft_sources(planner),
    )


def _row(device: Device, size: int, usage: Usage, layers: int, share: float) -> DeviceReport:
    sizes = usage.weights, usage.cache, usage.buffers + usage.scratch, usage.graphs, size - device.budget
    return DeviceReport(device.name, layers, round(share, 4), *sizes, size, device.budget - usage.total)


def _tier_bytes(planner: Planner, placements: list[Placement]) -> int:
    """`placements` are the model's, and then any draft model's."""
    own, *others = placements
    taken = sum(u.total for p in placements for load, u in zip(p.loads, p.usages, strict=True) if load.name == "cpu")
    taken += sum(used.host for placement in others for used in placement.usages)
    taken += planner.beside_cards(own.context) if planner.ram else sum(used.host for used in own.usages)
    return tier_sizes(planner.options, available_ram() - taken, planner.architecture.recurrent).total


def _draft_sources(planner: Planner) -> list[str]:
    if (draft := planner.options.draft) is None:
        return []
    if draft.folder is not None:
        return ["model"]
    return ["ngram"] if planner.whole.mtp is None else ["mtp", "ngram"]


def _notes(planner: Planner, gpus: Sequence[float]) -> list[str]:
    options, notes = planner.options, []
    if not (gpus or options.devices or planner.devices[0].costs.on_gpu):
        notes.append("No GPU can be used here, so this is for the CPU. Describe your cards with --gpus 24,24.")
    if options.tensor_parallel_remote_ranks and not gpus:
        notes.append("The ranks on other machines are not counted. Describe all the cards with --gpus.")
    elif options.tensor_parallel and not planner.sharded:
        notes.append("tensor_parallel has no effect, since there is only one device.")
    return notes
