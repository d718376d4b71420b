"""The model that a local run measures: where it comes from, and what its tensors weigh."""

import copy
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from kodkod.checkpoint.folder import check_folder
from kodkod.checkpoint.reader import Checkpoint
from kodkod.commands.bench.report import ModelFacts
from kodkod.engine.devices.budgets import check_room, find_budgets
from kodkod.engine.formats.views import architecture_of
from kodkod.engine.layers.model import Transformer
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.engine.synthetic.checkpoint import synthetic_checkpoint
from kodkod.engine.synthetic.tokenizer import synthetic_tokenizer
from kodkod.errors import KodkodError
from kodkod.hub.locate import fetched, locate
from kodkod.kernels.cpu.jit.isa import ISAS
from kodkod.kernels.ops.tuning import Tuning
from kodkod.models.config import Config
from kodkod.models.families.nemotron_h import block_patterns
from kodkod.models.specs import Architecture
from kodkod.protocol.types import LoadOptions
from kodkod.settings.schema import Settings
from kodkod.text.tokenizer import Tokenizer

_BY_LAYER = "layer_types", "layers_block_type", "block_configs"
_BACKENDS = ("tuned", "portable", *(isa.name for isa in ISAS), "reference")


@dataclass(frozen=True)
class BenchModel:
    name: str
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    options: LoadOptions  # without sizes, which each load chooses
    device: torch.device  # the first that it may use
    shape: str | None = None  # of a synthetic model

    @property
    def architecture(self) -> Architecture:
        return architecture_of(self.checkpoint)

    @property
    def stored(self) -> StoredModel:
        return StoredModel(self.checkpoint, self.architecture)

    def fewest_layers(self, wanted: int) -> int:
        """How many of the first layers make a model, at least `wanted` if it has them. Recurrent ones alone do not."""
        kinds = [block.attention for block in self.architecture.blocks]
        if self.architecture.per_layer_inputs or self.architecture.lenders:  # which count on all the layers
            return len(kinds)
        return min(max(1 + kinds.index(self.architecture.attentions[0]), wanted), len(kinds))

    def shortened(self, layers: int) -> "BenchModel":
        return replace(self, checkpoint=first_layers(self.checkpoint, layers))

    def facts(self, backends: list[str], tuning: Tuning) -> ModelFacts:
        stored, cache_mode = self.stored, str(self.options.cache_mode)
        formats, bits = " + ".join(stored.formats), round(stored.bits_per_weight, 2)
        return ModelFacts(self.name, None, formats, bits, cache_mode, backends, asdict(tuning))


def named_source(name: str, options: LoadOptions) -> BenchModel:
    """Open the model in a folder, under models/, or at a Hugging Face id."""
    device = _first_device(options)
    found = locate(name, model_dir=Settings.model_dir)
    folder = fetched(found, lambda weight_bytes: check_room(options, weight_bytes))
    if isinstance(found, Path):
        name = Path(os.path.abspath(found)).name
    check_folder(folder)
    return BenchModel(name, Checkpoint(folder), Tokenizer(folder), replace(options, folder=folder), device)


def synthetic_source(shape: str, format: str, bits: float, options: LoadOptions) -> BenchModel:
    device = _first_device(options)
    if shape != "tiny" and options.kernels != "auto" and (device.type == "cpu" or "cpu" in options.devices):
        raise KodkodError(
            f"With the {options.kernels} kernels, {shape} needs a GPU. "
            "Leave out --kernels or use --synthetic tiny here, or run 'kodkod doctor' if this machine has a GPU."
        )
    checkpoint = synthetic_checkpoint(shape, format, bits)
    options = replace(options, folder=checkpoint.folder)
    return BenchModel(str(checkpoint.folder), checkpoint, synthetic_tokenizer(checkpoint), options, device, shape)


def first_layers(checkpoint: Checkpoint, count: int) -> Checkpoint:
    shortened = copy.copy(checkpoint)
    key = "llm_config" if checkpoint.config.get("llm_config") else "text_config"
    text = checkpoint.config.get(key) or checkpoint.config
    cut, layers = {**text, "num_hidden_layers": count}, count
    if architecture_of(checkpoint).family == "Nemotron-H":  # a block may be two layers
        pattern = "".join(block_patterns(Config(text, str(checkpoint.folder)))[:count])
        cut["hybrid_override_pattern"], layers = pattern, len(pattern)
    cut |= {name: text[name][:layers] for name in _BY_LAYER if text.get(name)}
    if text.get("ple_layer_ids"):
        cut["ple_layer_ids"] = [number for number in text["ple_layer_ids"] if number <= count]
    shortened.config = cut if text is checkpoint.config else {**checkpoint.config, key: cut}
    return shortened


def backends_of(model: Transformer) -> list[str]:
    return [backend for backend in _BACKENDS if backend in model.info.summary]


def _first_device(options: LoadOptions) -> torch.device:
    budgets = find_budgets(options)
    return torch.device(next((name for name, budget in budgets if budget), budgets[0][0]))
