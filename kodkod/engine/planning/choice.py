"""From the settings to the context that is loaded."""

from dataclasses import dataclass, replace

from kodkod.engine.devices.placement import Context, Placement, whole_pages
from kodkod.engine.planning.planner import LARGEST_CACHE, Planner
from kodkod.protocol.types import PAGE_SIZE, LoadOptions

SHORTEST_USEFUL = 256
"""A context is not shortened below this without being asked."""

WORTH_LAYERS = 4096
"""Unless a length is asked for, `gpu_layers: auto` moves layers to the CPU for no more context than this. Up to it,
the context also comes before the margin for a desktop."""


@dataclass(frozen=True)
class ContextChoice:
    placement: Placement  # which may not fit
    warnings: tuple[str, ...]


def choose(planner: Planner) -> ContextChoice:
    options, own_length = planner.options, planner.architecture.positions
    context, warnings = _wanted(options, own_length)
    if options.cpu_moe_offload_layers and not planner.whole.moe_layers:
        warnings.append("cpu_moe_offload_layers is ignored, since this model has no experts.")
    asked = options.max_seq_len or isinstance(options.cache_size, int)
    shortest = context.capped(SHORTEST_USEFUL)
    if planner.offloads and options.gpu_layers == "auto":
        least = context if asked else planner.largest(context.max_seq_len, min(context.cache_size, WORTH_LAYERS))
        if (layers := planner.gpu_layers(least or shortest)) < planner.whole.layers:
            layers = planner.within_margins().gpu_layers(least or shortest) or layers
        planner = planner.varied(replace(options, gpu_layers=layers))
    roomy = planner.within_margins()
    if not (asked or roomy.fits(context)):
        largest = roomy.largest(context.max_seq_len, context.cache_size)
        if roomy is not planner and (largest is None or largest.cache_size < WORTH_LAYERS):
            largest = planner.largest(context.max_seq_len, min(context.cache_size, WORTH_LAYERS))
        if largest is None or largest.cache_size < SHORTEST_USEFUL:
            context = shortest
        elif largest != context:
            mode, context = options.cache_mode, largest
            hint = ", or set cache_mode to Q4 to fit more" if mode.key_bits + mode.value_bits > 8 else ""
            if planner.sharded and planner.without_smallest().fits(replace(context, cache_size=2 * context.cache_size)):
                hint = f", or leave {min(planner.devices, key=lambda d: d.budget).name} out of devices to fit more"
            warnings.append(
                f"The model's own context of {own_length} tokens does not fit in memory, so it is cut to "
                f"{context.max_seq_len}. Set max_seq_len to choose a length{hint}."
            )
    if not (placement := roomy.place(context)).fits:
        return ContextChoice(planner.place(context), tuple(warnings))
    if options.cache_size == "auto":
        # System memory is not the model's alone, so without a limit it gets no more than a full batch can use.
        unlimited_ram = not options.gpu_split and not all(device.costs.on_gpu for device in planner.devices)
        unlimited_ram |= planner.gpu_layers(context) < planner.whole.layers
        batch_slots = options.batch_size(planner.architecture.recurrent)
        most = min(batch_slots * context.cache_size if unlimited_ram else LARGEST_CACHE, LARGEST_CACHE)
        placement = roomy.grown(placement, max(most, context.cache_size))
    return ContextChoice(_with_margins(placement, planner), tuple(warnings))


def allowed_contexts(options: LoadOptions, largest: Context) -> list[Context]:
    """The contexts up to `largest` that the settings allow, in rising order."""
    least = min(SHORTEST_USEFUL, largest.cache_size)
    if isinstance(options.cache_size, int):
        least = largest.cache_size
    elif options.max_seq_len:
        least = whole_pages(largest.max_seq_len)
    return [largest.capped(size) for size in range(least, largest.cache_size + 1, PAGE_SIZE)]


def _with_margins(placement: Placement, planner: Planner) -> Placement:
    """Adds the desktop margins back to the budgets, where adapters that are loaded later may use them."""
    margins = [0] * (len(placement.loads) - len(planner.devices)) + [device.margin for device in planner.devices]
    loads = (replace(load, budget=load.budget + margin) for load, margin in zip(placement.loads, margins, strict=True))
    return replace(placement, loads=tuple(loads))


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
