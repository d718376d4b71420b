"""The smallest changes that make a model fit. Each is found by planning with it, so each works alone."""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from kodkod.engine.devices.placement import Context, Placement
from kodkod.engine.planning.choice import SHORTEST_USEFUL, USEFUL_CONTEXT, choose, is_asked, wanted_context
from kodkod.engine.planning.defaults import settle
from kodkod.engine.planning.planner import Device, Planner
from kodkod.engine.synthetic.checkpoint import outline_at
from kodkod.errors import KodkodError
from kodkod.kernels.offload.slots import STAGING_BYTES
from kodkod.protocol.types import CacheMode, LoadOptions
from kodkod.system.units import GB, size_text

logger = logging.getLogger(__name__)

CACHE_MODES = tuple(CacheMode(bits, bits) for bits in (16, 8, 6, 4))
_BITRATES = (8.0, 6.5, 6.0, 5.5, 5.0, 4.5, 4.25, 4.0, 3.75, 3.5, 3.25, 3.0, 2.75, 2.5, 2.25, 2.0)
_CHUNKS = (1024, 512, 256, 128)
_BATCHES = (16, 8, 4, 2, 1)

ChangedSettings = dict[str, int | float | str]
_Candidate = TypeVar("_Candidate")


@dataclass(frozen=True)
class Change:
    text: str
    settings: ChangedSettings  # by their keys; `bpw` and `extra_gb` stand for another model and for more memory


def settled_fit(planner: Planner) -> tuple[LoadOptions, Placement]:
    """The options to load with, now that the unset ones are decided, and `require_fit` for them."""
    settled = settle(planner)
    return settled.planner.options, require_fit(settled.planner, settled.notes)


def require_fit(planner: Planner, given_up: Sequence[str] = ()) -> Placement:
    """The placement to load. Raises a KodkodError that says what would fit, if the model does not. The notes on
    defaults that were `given_up` go into that, or else into the log."""
    choice = choose(planner)
    for warning in (*(given_up if choice.placement.fits else ()), *choice.warnings):
        logger.warning(warning)
    if not choice.placement.fits:
        raise KodkodError(_refusal(planner, choice.placement, given_up))
    if changes := advise_longer(planner, choice.placement.context):
        length = choice.placement.context.max_seq_len
        logger.warning(f"{too_short(length, planner.architecture.positions)} {_numbered(changes)}")
    return choice.placement


def advise_longer(planner: Planner, context: Context) -> list[Change]:
    """If `context` was cut so far that it is of little use, the changes that would each make a useful one fit."""
    useful = wanted_context(planner.options, planner.architecture.positions).capped(USEFUL_CONTEXT)
    if is_asked(planner.options) or context.max_seq_len >= useful.max_seq_len:
        return []
    return [change for change in advise(planner, useful) if "max_seq_len" not in change.settings]


def too_short(length: int, own_length: int) -> str:
    return (
        f"Only {length} tokens of context fit, which is too few for most uses. "
        f"Any one of these would make room for {min(own_length, USEFUL_CONTEXT)}:"
    )


def advise(planner: Planner, wanted: Context) -> list[Change]:
    """The changes that would make `wanted` fit. Settings come first, then another model, then more memory."""
    if not planner.experts_fit(wanted):
        return list(filter(None, (_offloading_experts(planner, wanted), _more_ram_for_experts(planner, wanted))))
    changes = [finder(planner, wanted) for finder in (_coarser_cache, _shorter_context, _smaller_steps)]
    if not any(changes) or (changes[0] is None and _coarser_modes(planner.options)):
        changes.append(_everything(planner, wanted))
    if planner.sharded and not planner.options.tensor_parallel_remote_ranks:
        changes = [_fewer_ranks(planner, wanted), *changes, _splitting_by_layer(planner, wanted)]
    changes += [finder(planner, wanted) for finder in (_offloading_experts, _offloading, _fewer_bits, _more_memory)]
    return [change for change in changes if change is not None]


def _refusal(planner: Planner, miss: Placement, given_up: Sequence[str]) -> str:
    options, usages = planner.options, miss.usages
    total, weights, cache = (sum(getattr(used, kind) for used in usages) for kind in ("total", "weights", "cache"))
    budgets = ", ".join(f"{size_text(load.budget)} on {load.name}" for load in miss.loads)
    cause = (
        f"the model needs {size_text(total)} ({size_text(weights)} of weights, {size_text(cache)} "
        f"for {miss.context.cache_size} tokens of {options.cache_mode} cache and {size_text(total - weights - cache)} "
        f"of working space), and may use {budgets}"
    )
    if not miss.experts_fit:
        cause = "system memory has no room for the offloaded experts"
    sentences = [
        f"Not enough memory: {cause}. Any one of these would make it fit:",
        _numbered(advise(planner, miss.context)),
        *given_up,
        *remarks(planner),
        "'kodkod plan' shows where the memory goes.",
    ]
    return " ".join(sentences)


def _numbered(changes: list[Change]) -> str:
    return " ".join(f"({number}) {change.text}" for number, change in enumerate(changes, 1))


def remarks(planner: Planner) -> list[str]:
    """Why there is less room than the user may expect."""
    options, found = planner.options, []
    if planner.offloaded_moe_layers and planner.ram is not None:
        found.append(experts_note(planner, Context(SHORTEST_USEFUL, SHORTEST_USEFUL)))
    if not all(device.costs.packed for device in planner.devices):
        found.append("On a CPU, the reference kernels hold weights unpacked, at 4 bytes each.")
    if options.gpu_split and any(0 < device.claim <= device.budget for device in planner.devices):
        found.append("The limits follow gpu_split, which is in GB; raise it or remove it to use what is free.")
    elif not (options.gpu_split or options.devices or options.gpu_split_auto or options.tensor_parallel):
        found.append("With gpu_split_auto on, other GPUs would be used too.")
    return found


def experts_note(planner: Planner, context: Context) -> str:
    assert planner.ram is not None
    return (
        f"The experts of {planner.offloaded_moe_layers} layers stay on the CPU, and take "
        f"{size_text(planner.expert_bytes(context))} of the {size_text(planner.ram.budget)} of free system memory."
    )


def visits_note(placement: Placement) -> str | None:
    """What a plan keeps for offloaded weights that visit a GPU, if any may."""
    needs = {}
    for load, span in zip(placement.loads, placement.spans, strict=True):
        visits = [part.visit for part in load.parts[span.start : span.stop] if part.staging]
        if span and (need := max([load.lent, *visits])):
            needs[load.name] = need
    if not needs:
        return None
    cards = " and ".join(f"{size_text(need)} on {name}" for name, need in needs.items())
    return (
        f"Offloaded weights visit a GPU for long prompts, through {size_text(STAGING_BYTES)} of staging there and as "
        f"much of pinned system memory. Their products take up to {cards}. The plan counts all of that."
    )


def _first(planner: Planner, wanted: Context, candidates: Iterable[LoadOptions]) -> LoadOptions | None:
    return _first_fitting(list(candidates), lambda options: planner.varied(options).fits(wanted))


def _first_fitting(candidates: list[_Candidate], fits: Callable[[_Candidate], bool]) -> _Candidate | None:
    """The first candidate that fits. Each needs less than the one before, so the last says whether any can."""
    if not candidates or not fits(candidates[-1]):
        return None
    return candidates[bisect_left(candidates, True, hi=len(candidates) - 1, key=fits)]


def _steps(options: LoadOptions) -> list[LoadOptions]:
    ladder = [options]
    for chunk, batch in zip((*_CHUNKS, _CHUNKS[-1]), _BATCHES, strict=True):
        ladder.append(replace(ladder[-1], chunk_size=min(chunk, options.chunk_size)))
        if batch < options.batch_size:
            ladder.append(replace(ladder[-1], max_batch_size=batch))
    return list(dict.fromkeys(ladder))[1:]


def _changed(before: LoadOptions, after: LoadOptions) -> ChangedSettings:
    keys = ("cache_mode", "chunk_size", "max_batch_size")
    changed = {key: getattr(after, key) for key in keys if getattr(after, key) != getattr(before, key)}
    return {key: value if isinstance(value, int) else str(value) for key, value in changed.items()}


def _setting(settings: ChangedSettings, price: str = "") -> Change:
    *others, last = [f"{key} to {value}" for key, value in settings.items()]
    return Change(f"Set {', '.join(others)}{' and ' if others else ''}{last}{price}.", settings)


def _smaller_steps(planner: Planner, wanted: Context) -> Change | None:
    options = planner.options
    if (found := _first(planner, wanted, _steps(options))) is None:
        return None
    for restored in ({"chunk_size": options.chunk_size}, {"max_batch_size": options.max_batch_size}):
        found = _first(planner, wanted, [replace(found, **restored)]) or found
    return _setting(_changed(options, found), ", for smaller steps")


def _coarser_modes(options: LoadOptions) -> list[LoadOptions]:
    bits = options.cache_mode.key_bits + options.cache_mode.value_bits
    return [replace(options, cache_mode=mode) for mode in CACHE_MODES if mode.key_bits + mode.value_bits < bits]


def _coarser_cache(planner: Planner, wanted: Context) -> Change | None:
    found = _first(planner, wanted, _coarser_modes(planner.options))
    return None if found is None else _setting(_changed(planner.options, found))


def _shortening(planner: Planner, wanted: Context) -> ChangedSettings:
    if (largest := planner.largest(wanted.max_seq_len, wanted.cache_size)) is None:
        return {}
    sizes: ChangedSettings = {"max_seq_len": largest.max_seq_len} if largest.max_seq_len < wanted.max_seq_len else {}
    if isinstance(planner.options.cache_size, int) and largest.cache_size < wanted.cache_size:
        sizes["cache_size"] = largest.cache_size
    return sizes


def _shorter_context(planner: Planner, wanted: Context) -> Change | None:
    if not (sizes := _shortening(planner, wanted)):
        return None
    return Change(f"Lower {' and '.join(sizes)} to {max(sizes.values())} or less.", sizes)


def _everything(planner: Planner, wanted: Context) -> Change | None:
    """Advice that combines the coarsest cache with the longest context. Steps shrink only to reach a useful one."""
    coarsest = [planner.options, *_coarser_modes(planner.options)][-1]
    useful = wanted.capped(8 * SHORTEST_USEFUL)
    ladder = [coarsest, *_steps(coarsest)]
    found = _first(planner, useful, ladder) or ladder[-1]
    lean = planner.varied(found)
    if lean.largest(wanted.max_seq_len, wanted.cache_size) is None:
        return None
    return _setting(_changed(planner.options, found) | _shortening(lean, wanted))


def _fewer_ranks(planner: Planner, wanted: Context) -> Change | None:
    while planner.sharded:
        if (planner := planner.without_smallest()).fits(wanted):
            settings: ChangedSettings = {"devices": ",".join(device.name for device in planner.devices)}
            if planner.options.gpu_split:
                settings["gpu_split"] = ",".join(f"{device.claim / GB:.4g}" for device in planner.devices)
            return _setting(settings, ", since a device with too little memory holds the others back")
    return None


def _splitting_by_layer(planner: Planner, wanted: Context) -> Change | None:
    fits = planner.varied(replace(planner.options, tensor_parallel=False)).fits(wanted)
    return Change("Set tensor_parallel to false, which is slower.", {"tensor_parallel": False}) if fits else None


def _offloading(planner: Planner, wanted: Context) -> Change | None:
    other = planner.varied(replace(planner.options, gpu_layers="auto", tensor_parallel=False))
    layers, blocks = other.gpu_layers(wanted), planner.whole.layers
    if planner.options.tensor_parallel_remote_ranks or not other.fits(wanted):
        return None
    if layers == blocks:
        return _setting({"gpu_layers": "auto"}, ", since all the layers fit on the GPUs") if planner.offloads else None
    settings: ChangedSettings = {"tensor_parallel": False} if planner.options.tensor_parallel else {}
    price = f" (or auto), which leaves {blocks - layers} of the {blocks} layers to the CPU and is slower"
    alone = "tensor_parallel to false and " if settings else ""
    return Change(f"Set {alone}gpu_layers to {layers}{price}.", settings | {"gpu_layers": layers})


def _offloading_experts(planner: Planner, wanted: Context) -> Change | None:
    if planner.ram is None or planner.sharded:
        return None
    roomy, counts = planner.varied(planner.options), range(len(planner.whole.moe_layers) + 1)
    roomy.ram = replace(planner.ram, budget=2**62)
    found = _first(roomy, wanted, (replace(planner.options, cpu_moe_offload_layers=count) for count in counts))
    if found is None or not planner.varied(found).fits(wanted):
        return None
    price = ", which runs the experts of so many layers on the CPU" if found.cpu_moe_offload_layers else ""
    return _setting({"cpu_moe_offload_layers": found.cpu_moe_offload_layers}, price)


def _more_ram_for_experts(planner: Planner, wanted: Context) -> Change:
    assert planner.ram is not None
    used = planner.beside_cards(wanted) + (planner.place(wanted).usages[0].total if planner.offloads else 0)
    return _more_ram(planner, planner.ram, wanted, used - planner.ram.budget)


def _fewer_bits(planner: Planner, wanted: Context) -> Change | None:
    if not all(device.costs.packed for device in planner.devices):
        return None

    def fits(bits: float) -> bool:
        checkpoint = outline_at(str(planner.options.folder), planner.checkpoint.config, bits)
        return Planner(checkpoint, planner.options, planner.devices, planner.ram).fits(wanted)

    rates = [bits for bits in _BITRATES if bits < planner.whole.bits_per_weight - 0.05]
    if (bits := _first_fitting(rates, fits)) is None:
        return None
    return Change(f"Use a version of the model with {bits:g} bits per weight or fewer.", {"bpw": bits})


def _more_memory(planner: Planner, wanted: Context) -> Change:
    miss, devices = planner.place(wanted), planner.devices
    if planner.ram is not None and planner.offloads and (short := miss.usages[0].total - planner.ram.budget) > 0:
        return _more_ram(planner, planner.ram, wanted, short)
    over = [used.total - device.budget for device, used in zip(devices, miss.usages[-len(devices) :], strict=True)]
    # Where there is room enough in all, only the ranks that overflow need more.
    all_grow = not planner.sharded or sum(over) > 0
    needy = [device for device, nbytes in zip(devices, over, strict=True) if all_grow or nbytes > 0]
    tenths = max(math.ceil(10 * sum(over) / len(devices) / GB), 1)
    while True:
        more = [replace(d, budget=d.budget + tenths * GB // 10) if any(d is n for n in needy) else d for d in devices]
        if planner.varied(planner.options, more).fits(wanted):
            break
        tenths += max(tenths // 16, 1)
        if tenths * GB > 10 * sum(used.total for used in miss.usages):
            needy = list(devices)
    names = " and ".join(device.name for device in needy)
    where = f"each of the {len(needy)} devices" if len(needy) == len(devices) > 1 else names
    card = ", or add a card" if devices[0].costs.on_gpu and sum(over) > 0 else ""
    return Change(f"Allow {tenths / 10:g} GB more on {where}{card}.", {"extra_gb": tenths / 10})


def _more_ram(planner: Planner, ram: Device, wanted: Context, short: int) -> Change:
    """Advice to free system memory, and to allow more on the GPUs if they are short as well."""
    tenths, roomy = math.ceil(10 * short / GB), planner.varied(planner.options)
    roomy.ram = replace(ram, budget=2**62)
    text = f"Free {tenths / 10:g} GB more of system memory."
    if roomy.fits(wanted):
        return Change(text, {"extra_gb": tenths / 10})
    gpus = _more_memory(roomy, wanted)
    return Change(f"{text[:-1]}, and {gpus.text[0].lower()}{gpus.text[1:]}", gpus.settings)
