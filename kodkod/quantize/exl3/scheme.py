"""EXL3 as ExLlamaV3's converter lays it out."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kodkod.checkpoint.headers import read_header
from kodkod.checkpoint.reader import Checkpoint
from kodkod.kernels.ops.weights import HADAMARD_BLOCK, MULTIPLIERS
from kodkod.kernels.viterbi import tile_search
from kodkod.models.specs import BlockSpec, DeltaNetSpec, MatrixSpec
from kodkod.quantize.exl3 import trellis
from kodkod.quantize.exl3.rates import check_reachable, choose_rates, padded_size
from kodkod.quantize.exl3.trellis import CODEBOOK
from kodkod.quantize.hessian import Moments
from kodkod.quantize.output import join_parts, write_json, write_metadata
from kodkod.quantize.scheme import Tensors
from kodkod.quantize.source import SourceModel

_FORMAT_VERSION = "1.6.5"  # the release of ExLlamaV3 whose files these match


class Exl3Scheme:
    """The EXL3 quantizer. A layout is the matrix's rate, as float32 []."""

    name, alignment = "exl3", HADAMARD_BLOCK

    def __init__(self, source: SourceModel, bits: float, head_bits: int) -> None:
        self.source, self.bits, self.head_bits = source, bits, head_bits
        self._search = cache(partial(tile_search, CODEBOOK))
        check_reachable(source.copies, bits)

    def harm(self, weight: Tensor, moments: Moments, sensitivity: Tensor) -> Tensor:
        return trellis.matrix_harm(weight, moments.hessian, sensitivity)

    def allocate(self, harms: Mapping[MatrixSpec, Tensor]) -> dict[MatrixSpec, Tensor]:
        rates = choose_rates({matrix: float(harm) for matrix, harm in harms.items()}, self.source.copies, self.bits)
        rates[self.source.architecture.head] = float(self.head_bits)
        return {matrix: torch.tensor(rate) for matrix, rate in rates.items()}

    def effort(self, matrix: MatrixSpec) -> int:
        return padded_size(matrix)

    def quantize(
        self, weight: Tensor, moments: Moments, sensitivity: Tensor, layout: Tensor, advance: Callable[[int], None]
    ) -> Tensors:
        rate = float(layout)
        search = self._search(rate, weight.device)
        return trellis.quantize(weight, moments.hessian, sensitivity, rate, search, advance)

    def round(self, weight: Tensor, bits: int, advance: Callable[[int], None]) -> Tensors:
        outputs, inputs = weight.shape
        hessian, sensitivity = torch.eye(inputs, device=weight.device), torch.ones(outputs, device=weight.device)
        search = self._search(float(bits), weight.device)
        return trellis.quantize(weight, hessian, sensitivity, float(bits), search, advance)

    def plain(self, module: str) -> Tensors:
        weight = self.source.plain(module)
        return {f"{module}.weight": weight if weight.dtype == torch.bfloat16 else weight.half()}

    def norms(self, block: BlockSpec) -> Tensors:
        tensors = {name: weight for norm in block.norms for name, weight in self.plain(norm.name).items()}
        if isinstance(block.attention, DeltaNetSpec):  # ExLlamaV3 leaves this one in FP32, if it comes so
            tensors[f"{block.attention.norm.name}.weight"] = self.source.plain(block.attention.norm.name)
        return tensors

    def write(self, folder: Path, parts: Sequence[Path], calibration: str, shape: tuple[int, int]) -> None:
        shards = join_parts(folder, parts, self.source.carried, "model")
        stored = Checkpoint.of_headers(folder, {}, [read_header(part) for part in parts])
        if len(set(shards.values())) > 1:
            size = sum(stored.info(name).nbytes for name in stored)
            size += sum(entry.nbytes for entry in self.source.carried.values())
            index = {"metadata": {"total_size": size}, "weight_map": shards}
            write_json(folder / "model.safetensors.index.json", index)
        settings = {
            "quant_method": "exl3",
            "version": _FORMAT_VERSION,
            "bits": float(self.bits),
            "head_bits": self.head_bits,
            **self.source.mtp_settings,
            "calibration": {"rows": shape[0], "cols": shape[1]},
            "out_scales": "always",
            "codebook": CODEBOOK,
            "converter": "kodkod",
        }
        config = _untied(self.source.checkpoint.config) | {"quantization_config": settings}
        write_metadata(folder, self.source.folder, config)
        write_json(folder / "quantization_config.json", settings | {"tensor_storage": _storage(stored)})


def _untied(config: Mapping[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {"tie_word_embeddings": False} if "tie_word_embeddings" in config else {}
    if isinstance(text := config.get("text_config"), dict):
        changes["text_config"] = _untied(text)
    return {**config, **changes}


def _storage(stored: Checkpoint) -> dict[str, dict[str, Any]]:
    modules: dict[str, dict[str, Any]] = {}
    for name in sorted(stored):
        info, (module, _, suffix) = stored.info(name), name.rpartition(".")
        entry = modules.setdefault(module, {"stored_tensors": {}})
        entry["stored_tensors"][name] = {"shape": info.shape, "n_bytes": info.nbytes, "dtype": str(info.dtype)}
        if suffix == "trellis":
            rate = info.shape[2] / 16
            entry["quant_format"], entry["bits_per_weight"] = "exl3", rate if rate % 1 else math.floor(rate)
            entry[f"{CODEBOOK}_multiplier"] = MULTIPLIERS[CODEBOOK]
    return modules
