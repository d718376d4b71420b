"""Times each launch setting's values on a few layers of a model, and keeps those that win by more than noise. Then
holds every contest among the kernels' candidates afresh, without a load's limit on time.

Noise is the spread of three loads of the defaults, and at least 2%. A value wins if its geometric mean gains more than
that in two loads.
"""

import logging
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from kodkod.commands.bench.cells import Skipped, median_sample
from kodkod.commands.bench.choices import choices_of
from kodkod.commands.bench.device import describe_machine, device_clock, device_name
from kodkod.commands.bench.plan import BenchPlan, PlanOverrides
from kodkod.commands.bench.report import BenchReport, Sweep, SweepTrial
from kodkod.commands.bench.source import BenchModel, backends_of
from kodkod.commands.bench.stepping import SteppedEngine, cache_needed, timed_engine
from kodkod.engine.devices.oom import release_memory
from kodkod.engine.loading.loader import load_checkpoint
from kodkod.errors import KodkodError
from kodkod.kernels.choice.contests import Contests
from kodkod.kernels.ops.tuning import TUNABLE, Tuning, save_tuning
from kodkod.system.units import counted
from kodkod.version import __version__

logger = logging.getLogger(__name__)

LAYERS = 8  # with fewer, a fast GPU would wait for the host, which hides the differences
_LEAST_NOISE = 0.02
_PROMPT_SETTING = "direct_rows"  # judged on short prompts; every other setting is judged on decoding
_PROMPTS = tuple((low + high) // 2 for low, high in pairwise(TUNABLE[_PROMPT_SETTING]))  # one between each two values


@dataclass(frozen=True)
class Timing:
    """The times of one load. They are geometric means, over the batches and over the prompts."""

    decode: float
    prompts: float
    backends: list[str]

    def seconds(self, setting: str) -> float:
        return self.prompts if setting == _PROMPT_SETTING else self.decode


def measure_sweep(source: BenchModel, overrides: PlanOverrides) -> BenchReport:
    if not source.stored.quantized:
        raise KodkodError(f"Launch settings are for quantized matrices, and {source.name} has none. Use one that has.")
    plan = overrides.plan(on_cpu=source.device.type == "cpu")
    layers = source.fewest_layers(1 if plan.quick else LAYERS)
    time = partial(_time, source.shortened(layers), plan)
    with Contests(mode="standard").held():  # so that the loads differ in nothing but the setting
        try:
            defaults = [time(Tuning()) for _ in range(1 if plan.quick else 3)]
        except Skipped as cause:
            raise KodkodError(str(cause)) from cause
        trials, noise, best = choose_tuning(time, defaults)
    obstacle = _why_not_save(source, plan, defaults[0].backends)
    saved_to = None if obstacle else str(save_tuning(device_name(source.device), best))
    notes = [f"The settings and choices were not saved, since {obstacle}."] if obstacle else []
    with Contests(int8=source.options.int8_prefill, mode="retime" if obstacle else "sweep").held() as contests:
        if source.device.type == "cuda":
            notes += filter(None, [_hold_contests(source, layers, plan, best)])
    return BenchReport(
        kodkod=__version__,
        quick=plan.quick,
        model=source.facts(defaults[0].backends, Tuning()),
        machine=describe_machine([source.device]),
        sweep=Sweep(layers, trials, noise, asdict(best), saved_to),
        notes=tuple(notes),
        choices=choices_of(contests),
    )


def _hold_contests(source: BenchModel, layers: int, plan: BenchPlan, tuning: Tuning) -> str | None:
    """Loads the model as a server would, for the same contests. Returns a note if only its first `layers` fit."""
    logger.info("Timing every contest")
    options = source.options
    if plan.quick:
        options = replace(options, max_seq_len=cache_needed(plan, plan.prefill, 1), max_batch_size=2)

    def load(model: BenchModel) -> None:
        release_memory()
        timed_engine(load_checkpoint(model.checkpoint, options, tuning=tuning), source.tokenizer, options)

    try:
        load(source)
    except (KodkodError, torch.OutOfMemoryError) as error:
        if "memory" not in str(error):
            raise
    else:
        return None
    load(source.shortened(layers))
    return f"The model does not fit, so only the contests of its first {counted(layers, 'layer')} were timed."


def choose_tuning(
    time: Callable[[Tuning], Timing], defaults: list[Timing]
) -> tuple[list[SweepTrial], dict[str, float], Tuning]:
    """Try each setting in turn, with the winners before it. `defaults` are separate loads of the defaults."""
    best, incumbents, trials, noise = Tuning(), defaults, [], {}
    for setting, values in TUNABLE.items():
        spread = [timing.seconds(setting) for timing in defaults]
        noise[setting] = max(_LEAST_NOISE, max(spread) / min(spread) - 1)
        base = statistics.median(timing.seconds(setting) for timing in incumbents)
        start, bar = best, base * (1 - noise[setting])
        for value in values:
            if value == getattr(start, setting):
                trials.append(SweepTrial(setting, value, 1.0))
                continue
            change: dict[str, Any] = {setting: value}
            candidate = replace(start, **change)
            try:
                timings = [time(candidate)]
                if timings[0].backends != defaults[0].backends:
                    raise Skipped(f"It ran on other kernels than the default: {' and '.join(timings[0].backends)}.")
                if timings[0].seconds(setting) < bar:  # it must win again on a fresh load
                    timings.append(time(candidate))
            except (Skipped, KodkodError) as cause:
                trials.append(SweepTrial(setting, value, skipped=str(cause)))
                continue
            seconds = max(timing.seconds(setting) for timing in timings)
            trials.append(SweepTrial(setting, value, seconds / base))
            if seconds < bar:
                best, incumbents, bar = candidate, timings, seconds
    return trials, noise, best


def _time(source: BenchModel, plan: BenchPlan, tuning: Tuning) -> Timing:
    release_memory()
    logger.info("Timing %s", ", ".join(f"{name}={value}" for name, value in asdict(tuning).items()))
    context = plan.contexts[0]
    lengths = _PROMPTS[:1] if plan.quick else _PROMPTS
    longest = cache_needed(plan, max(context, *lengths), 1)
    options = replace(
        source.options,
        max_seq_len=longest,
        cache_size=max(longest, cache_needed(plan, context, plan.batches[-1])),
        max_batch_size=plan.batches[-1],
        devices=(str(source.device),),
    )
    model = load_checkpoint(source.checkpoint, options, tuning=tuning)
    subject = SteppedEngine(timed_engine(model, source.tokenizer, options), plan, device_clock([source.device]))
    runs = 1 if plan.quick else 1 + 3 * plan.samples
    prompts = [median_sample([subject.first_token(length)[1] for _ in range(runs)]) for length in lengths]
    steps = [batch / subject.decode_rate(context, batch) for batch in plan.batches]
    return Timing(statistics.geometric_mean(steps), statistics.geometric_mean(prompts), backends_of(model))


def _why_not_save(source: BenchModel, plan: BenchPlan, backends: list[str]) -> str | None:
    if source.device.type != "cuda":
        return "they were not timed on a GPU"
    if plan.quick:
        return "--quick times too little to choose them"
    return None if "tuned" in backends else "the tuned kernels did not run"
