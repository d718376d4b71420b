"""A synthetic model's prefill beside that of the same shapes in FP16, whose products are cuBLAS's."""

import logging
from dataclasses import replace

import torch

from kodkod.commands.bench.cells import Skipped, median_sample
from kodkod.commands.bench.device import device_clock
from kodkod.commands.bench.plan import BenchPlan
from kodkod.commands.bench.report import Baseline
from kodkod.commands.bench.source import BenchModel
from kodkod.commands.bench.stepping import SteppedEngine, cache_needed, timed_engine
from kodkod.engine.devices.oom import release_memory
from kodkod.engine.loading.loader import load_checkpoint
from kodkod.engine.synthetic.checkpoint import synthetic_checkpoint
from kodkod.errors import KodkodError
from kodkod.kernels.choice.contests import Contests

logger = logging.getLogger(__name__)

_FEW_LAYERS = 8


def measure_baseline(source: BenchModel, plan: BenchPlan, own_rate: float | None) -> Baseline | None:
    """`own_rate` is the whole model's. If that does not fit the card in FP16, the first layers of both are timed."""
    if source.shape is None or not source.stored.quantized or (source.device.type != "cuda" and source.shape != "tiny"):
        return None
    plain = replace(source, checkpoint=synthetic_checkpoint(source.shape, "fp16", 16))
    whole, few = len(source.architecture.blocks), source.fewest_layers(1 if plan.quick else _FEW_LAYERS)
    logger.info("Timing a prompt of %d tokens in FP16", plan.prefill)
    for layers in [few] if plan.quick else dict.fromkeys((whole, few)):
        try:
            with Contests(mode="standard").apart():
                fp16 = _prefill_rate(plain.shortened(layers), plan)
            ours = own_rate if own_rate and layers == whole else _prefill_rate(source.shortened(layers), plan)
        except (Skipped, KodkodError, torch.OutOfMemoryError) as error:
            cause = f"{str(error).split('. ')[0]}."  # the loader's advice names settings of the server
        else:
            return Baseline(plan.prefill, layers, ours, fp16, ours / fp16)
    return Baseline(plan.prefill, few, skipped=cause)


def _prefill_rate(source: BenchModel, plan: BenchPlan) -> float:
    release_memory()
    size, devices = cache_needed(plan, plan.prefill, 1), (str(source.device),)
    options = replace(source.options, max_seq_len=size, cache_size=size, max_batch_size=1, devices=devices)
    engine = timed_engine(load_checkpoint(source.checkpoint, options), source.tokenizer, options)
    subject = SteppedEngine(engine, plan, device_clock([source.device]))
    runs = 1 if plan.quick else 1 + plan.samples
    return plan.prefill / median_sample([subject.first_token(plan.prefill)[1] for _ in range(runs)])
