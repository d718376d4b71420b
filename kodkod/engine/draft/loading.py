"""Loads the draft model in the middle of the model's load: after both are planned, and before the model's weights."""

from dataclasses import replace

import torch

from kodkod.engine.devices.budgets import choose_budgets, free_bytes, gpu_count
from kodkod.engine.devices.placement import Placement
from kodkod.engine.draft.planning import plan_draft
from kodkod.engine.layers.model import Transformer
from kodkod.engine.loading.loader import load_checkpoint
from kodkod.engine.planning.advice import require_fit, settled_fit
from kodkod.engine.planning.planner import Device, Planner
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.protocol.types import LoadOptions, ModelInfo
from kodkod.system.progress import Progress


class DraftLoader:
    """Loads any draft model into `model`, when the main model's loader calls `fit`."""

    def __init__(self, progress: Progress | None = None) -> None:
        self.model: Transformer | None = None
        self._progress = progress

    def fit(self, planner: Planner) -> tuple[LoadOptions, Placement]:
        if planner.options.draft is None or planner.options.draft.folder is None:
            return settled_fit(planner)
        plan = plan_draft(planner, _find_devices, free_bytes)
        try:
            placement = require_fit(plan.rest, plan.given_up)
        except KodkodError as error:
            raise KodkodError(f"{error} {plan.note} {plan.advice}") from error
        self.model = load_checkpoint(plan.checkpoint, plan.options, self._progress)
        return plan.rest.options, placement


def with_draft(info: ModelInfo, options: LoadOptions, model: Transformer | None) -> ModelInfo:
    if (draft := options.draft) is None:
        return info
    source = f"{'the MTP head and ' if info.mtp else ''}n-gram matches of {draft.match_min} or more"
    if model is not None and draft.folder is not None:
        source = f"{draft.folder.name} ({model.info.summary})"
    length = f"up to {draft.longest}" if draft.dynamic else draft.longest
    summary = f"{info.summary}; drafts of {length} tokens from {source}"
    return replace(info, summary=summary, draft=None if model is None else model.info)


def _find_devices(options: LoadOptions) -> list[Device]:
    budgets = choose_budgets(options, gpu_count(), free_bytes)
    return [Device(name, budget, Kernels(torch.device(name), options.kernels).costs) for name, budget in budgets]
