"""From the settings to the context that is loaded."""

from dataclasses import dataclass, replace

from kodkod.engine.devices.placement import Context, Placement, whole_pages
from kodkod.engine.planning.planner import LARGEST_CACHE, Planner
from kodkod.protocol.types import PAGE_SIZE, LoadOptions

SHORTEST_USEFUL = 256
"""A context is not shortened below this without being asked."""

USEFUL_CONTEXT = 4096
"""A shorter context gets advice, unless it was asked for. Up to this one, the context comes before the margin for a
desktop, and before layers that `gpu_layers: auto` could keep on a GPU."""


@dataclass(frozen=True)
class ContextChoice:
    placement: Placement  # which may not fit
    warnings: tuple[str, ...]


def choose(planner: Planner) -> ContextChoice:
    options, own_length = planner.options, planner.architecture.positions
    context = wanted_context(options, own_length)
    warnings = _size_warnings(options, context, own_length)
    if options.cpu_moe_offload_layers and not planner.whole.moe_layers:
        warnings.append("cpu_moe_offload_layers is ignored, since this model has no experts.")
    asked = is_asked(options)
    shortest = context.capped(SHORTEST_USEFUL)
    if planner.offloads and options.gpu_layers == "auto":
        least = context if asked else planner.largest(context.max_seq_len, min(context.cache_size, USEFUL_CONTEXT))
        if (layers := planner.gpu_layers(least or shortest)) < planner.whole.layers:
            layers = planner.within_margins().gpu_layers(least or shortest) or layers
        planner = planner.varied(replace(options, gpu_layers=layers))
    roomy = planner.within_margins()
    if not (asked or roomy.fits(context)):
        largest = roomy.largest(context.max_seq_len, context.cache_size)
        if roomy is not planner and (largest is None or largest.cache_size < USEFUL_CONTEXT):
            largest = planner.largest(context.max_seq_len, min(context.cache_size, USEFUL_CONTEXT))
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
    on_gpus = all(device.costs.on_gpu for device in planner.devices)
    on_gpus &= planner.gpu_layers(context) == planner.whole.layers
    full_batch = min(options.batch_size * context.cache_size, LARGEST_CACHE)
    if options.cache_size == "auto":
        # System memory is not the model's alone, so without a limit it gets no more than a full batch can use.
        unlimited_ram = not options.gpu_split and not all(device.costs.on_gpu for device in planner.devices)
        unlimited_ram |= planner.gpu_layers(context) < planner.whole.layers
        placement = roomy.grown(placement, max(full_batch if unlimited_ram else LARGEST_CACHE, context.cache_size))
    elif grows_unasked(options) and on_gpus:
        grown = planner.leaving_spare(placement).grown(placement, full_batch)
        placement = grown if grown.context.cache_size > context.cache_size else placement
    return ContextChoice(_with_budgets(placement, planner), tuple(warnings))


def is_asked(options: LoadOptions) -> bool:
    """Whether the settings fix the context, which is then never cut."""
    return bool(options.max_seq_len) or isinstance(options.cache_size, int)


def grows_unasked(options: LoadOptions) -> bool:
    return options.cache_size is None and "cache_size" in options.unset


def wanted_context(options: LoadOptions, own_length: int) -> Context:
    length = options.max_seq_len or own_length
    cache_size = whole_pages(options.cache_size if isinstance(options.cache_size, int) else length)
    return Context(min(length, cache_size), cache_size)


def allowed_contexts(options: LoadOptions, largest: Context) -> list[Context]:
    """The contexts up to `largest` that the settings allow, in rising order."""
    least = min(SHORTEST_USEFUL, largest.cache_size)
    if isinstance(options.cache_size, int):
        least = largest.cache_size
    elif options.max_seq_len:
        least = whole_pages(largest.max_seq_len)
    return [largest.capped(size) for size in range(least, largest.cache_size + 1, PAGE_SIZE)]


def _with_budgets(placement: Placement, planner: Planner) -> Placement:
    """Gives the devices back what was kept free on them, where adapters that are loaded later may use it."""
    first = len(placement.loads) - len(planner.devices)
    own = zip(placement.loads[first:], planner.devices, strict=True)
    return replace(placement, loads=(*placement.loads[:first], *(replace(load, budget=d.budget) for load, d in own)))


def _size_warnings(options: LoadOptions, wanted: Context, own_length: int) -> list[str]:
    warnings = []
    if options.max_seq_len and options.max_seq_len > wanted.cache_size:
        length, cache_size = options.max_seq_len, wanted.cache_size
        warnings.append(f"max_seq_len is cut from {length} to the cache's {cache_size} tokens. Raise cache_size.")
    if wanted.max_seq_len > own_length:
        warnings.append(
            f"max_seq_len is {wanted.max_seq_len}, but the model was made for {own_length} tokens. Expect poor text "
            "beyond that, unless rope_yarn or rope_alpha stretches it."
        )
    return warnings
