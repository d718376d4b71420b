"""Loads an engine, for the worker or the library, and replaces its adapters while the weights stay loaded."""

import gc
import logging
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.core import Engine
from kodkod.engine.draft.loading import DraftLoader, with_draft
from kodkod.engine.layers.model import Transformer
from kodkod.engine.loading.loader import LoadedModel
from kodkod.engine.loading.progress import tallying
from kodkod.engine.parallel.leader import load_any
from kodkod.engine.process.messages import Adapted
from kodkod.engine.sharding.ranks import RankGroup
from kodkod.errors import KodkodError
from kodkod.kernels.choice.contests import Contests
from kodkod.protocol.types import Adapter, LoadOptions
from kodkod.system.progress import Progress
from kodkod.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class AdapterSwapper:
    """Holds the current `engine`. Keep no reference to that across `set_adapters`, which needs its memory."""

    def __init__(self, loaded: LoadedModel, tokenizer: Tokenizer, draft: Transformer | None = None) -> None:
        self._tokenizer, self._draft = tokenizer, draft
        start_engine = partial(Engine, tokenizer=tokenizer, options=loaded.options, draft=draft)
        with loaded.explaining_memory("the model was"):
            # Graphs for prefills take what the cache leaves, so they must not count against the context.
            untiered = replace(loaded.options, sysmem_kv_cache=0, sysmem_recurrent_cache=0)  # or it might warn twice
            self._loaded = loaded = loaded.sized(partial(start_engine, options=untiered, prefill_graphs=False))
            self._model = loaded.ready()
            self.engine = start_engine(self._model)
        info = replace(loaded.model.info, mtp=loaded.model.segments[-1].mtp is not None)  # it may have proved damaged
        self.info = with_draft(info, loaded.options, draft)
        if (sizes := self.engine.tier.sizes).total:
            self.info = replace(self.info, summary=f"{self.info.summary}; {sizes}")
        self.on_cpu = loaded.options.cpu_moe_offload_layers > 0 or any(
            segment.device.type == "cpu" for segment in loaded.model.segments
        )

    def set_adapters(self, adapters: tuple[Adapter, ...]) -> Adapted:
        """Start a new engine with these adapters, since graphs and cached prefixes belong to the ones that made them.
        Raises only if the previous adapters cannot be restored."""
        try:
            model = self._loaded.adapted(adapters)
        except Exception as error:
            return Adapted(_explain(error), restarted=False)
        self.engine.tier.close()
        self._synchronize()  # a step may still be running in the graphs that are about to be freed
        del self.engine
        gc.collect()
        try:
            self._loaded.warm_up(model)
            with self._loaded.explaining_memory():
                self.engine = Engine(model, self._tokenizer, self._loaded.options, draft=self._draft)
        except Exception as error:
            if model.rank_group.shared:  # the other ranks have dropped the previous adapters
                raise
            refusal = _explain(error)
        else:
            self._model = model
            return Adapted(None, restarted=True)
        del model
        gc.collect()
        self._synchronize()
        self.engine = Engine(self._model, self._tokenizer, self._loaded.options, draft=self._draft)
        return Adapted(refusal, restarted=True)

    def _synchronize(self) -> None:
        for segment in self._model.segments:
            if segment.device.type == "cuda":
                torch.cuda.synchronize(segment.device)


def load_engine(
    options: LoadOptions,
    tokenizer: Tokenizer,
    on_start: Callable[[RankGroup], None],
    on_failure: Callable[[KodkodError], None] | None = None,
    progress: Progress | None = None,
) -> AdapterSwapper:
    """Load the model and any draft model, from folders that have been checked. The callbacks are `load_any`'s."""
    draft = DraftLoader(progress)
    with Contests(int8=options.int8_prefill).held() as contests, tallying(progress) as tally:
        loaded = load_any(Checkpoint(options.folder), options, tally.of("model"), on_start, on_failure, draft.fit)
        with contests.watched(tally.of("the engine's contests")):
            return AdapterSwapper(loaded, tokenizer, draft.model)


def _explain(error: Exception) -> str:
    if isinstance(error, KodkodError):
        return str(error)
    # As text, since a log record that held the error would keep the failed attempt's tensors alive.
    logger.error("The adapters could not be applied\n%s", "".join(traceback.format_exception(error)))
    return f"The adapters could not be applied: {type(error).__name__}: {error}"
