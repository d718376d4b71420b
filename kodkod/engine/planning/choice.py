"""From the settings to the context that is loaded."""

from dataclasses import dataclass, replace

from kodkod.engine.placement import Context, Placement, whole_pages
from kodkod.engine.planning.planner import LARGEST_CACHE, Planner
from kodkod.engine.types import LoadOptions

SHORTEST_USEFUL = 256
"""A context is not shortened below this without being asked."""

WORTH_LAYERS = 4096
"""Unless a length is asked for, `gpu_layers: auto` moves layers to the CPU for no more context than this."""


@dataclass(frozen=True)
class Choice:
    placement: Placement  # which may not fit
    warnings: tuple[str, ...]


def choose(planner: Planner) -> Choice:
    options, own_length = planner.options, planner.architecture.positions
    context, warnings = _wanted(options, own_length)
    if options.cpu_moe_offload_layers and not planner.whole.mixtures:
        warnings.append("cpu_moe_offload_layers is ignored, since this model has no experts.")
    asked = options.max_seq_len or isinstance(options.cache_size, int)
    shortest = Context(min(context.max_seq_len, SHORTEST_USEFUL), min(context.cache_size, SHORTEST_USEFUL))
    if planner.offloads and options.gpu_layers == "auto":
        least = context if asked else planner.largest(context.max_seq_len, min(context.cache_size, WORTH_LAYERS))
        planner = planner.varied(replace(options, gpu_layers=planner.gpu_layers(least or shortest)))
    if not (asked or planner.fits(context)):
        largest = planner.largest(context.max_seq_len, context.cache_size)
        if largest is None or largest.cache_size < SHORTEST_USEFUL:
            context = shortest
        else:
            mode, context = options.cache_mode, largest
            hint = ", or set cache_mode to Q4 to fit more" if mode.key_bits + mode.value_bits > 8 else ""
            if planner.shared and planner.without_smallest().fits(replace(context, cache_size=2 * context.cache_size)):
                hint = f", or leave {min(planner.devices, key=lambda d: d.budget).name} out of devices to fit more"
            warnings.append(
                f"The model's own context of {own_length} tokens does not fit in memory, so it is cut to "
                f"{context.max_seq_len}. Set max_seq_len to choose a length{hint}."
            )
    placement = planner.place(context)
    if options.cache_size == "auto" and placement.fits:
        # System memory is not the model's alone, so without a limit it gets no more than a full batch can use.
        unlimited_ram = not options.gpu_split and not all(device.costs.on_gpu for device in planner.devices)
        unlimited_ram |= planner.gpu_layers(context) < planner.whole.parts - 2
        seats = options.batch_size(planner.architecture.recurrent)
        most = min(seats * context.cache_size if unlimited_ram else LARGEST_CACHE, LARGEST_CACHE)
        placement = planner.grown(placement, max(most, context.cache_size))
    return Choice(placement, tuple(warnings))


def _wanted(options: LoadOptions, own_length: int) -> tuple[Context, list[str]]:
    length, warnings = options.max_seq_len or own_length, []
    cache_size = whole_pages(options.cache_size if isinstance(options.cache_size, int) else length)
    if options.max_seq_len and length > cache_size:
        warnings.append(f"max_seq_len is cut from {length} to the cache's {cache_size} tokens. Raise cache_size.")
    length = min(length, cache_size)
    if length > own_length:
        warnings.append(
            f"max_seq_len is {length}, but the model was made for {own_length} tokens. Expect poor text beyond that, "
            "unless rope_yarn or rope_alpha stretches it."
        )
    return Context(length, cache_size), warnings
