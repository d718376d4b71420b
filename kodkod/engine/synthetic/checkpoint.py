"""A checkpoint without files: each tensor is made when the loader reads it, on the device that it is read to."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint, Index, TensorInfo
from kodkod.engine.synthetic import mixes, tensors
from kodkod.engine.synthetic.tensors import Recipe
from kodkod.errors import KodkodError
from kodkod.models.registry import read_architecture
from kodkod.models.shapes import BITS, SHAPES
from kodkod.models.specs import Architecture, MatrixSpec, MoeSpec, MtpSpec, SelfAttentionSpec


class SyntheticCheckpoint(Checkpoint):
    def __init__(self, name: str, config: dict[str, Any], recipes: dict[str, Recipe], bits: float) -> None:
        self.folder = Path(name)  # only for messages
        self.config = config
        self.bits = bits  # per weight of the blocks, as the format's converter counts them
        self._recipes = recipes

    def __contains__(self, name: object) -> bool:
        return name in self._recipes

    def __iter__(self) -> Iterator[str]:
        return iter(self._recipes)

    def info(self, name: str) -> TensorInfo:
        return self._recipes[name].info

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        return self._recipes[name].make(name, device)

    def _pick(self, name: str, indices: tuple[Index, ...], device: torch.device | str) -> Tensor:
        return self.read(name, device)[indices].clone(memory_format=torch.contiguous_format)


def synthetic_checkpoint(
    shape: str, format: str, bits: float, layers: int | None = None, vocab_size: int | None = None
) -> SyntheticCheckpoint:
    """A model of one of `SHAPES` in a format of `BITS`, as near to `bits` as it can be. fp16 ignores `bits`."""
    if shape not in SHAPES:
        raise KodkodError(f"There is no synthetic model '{shape}'. Use one of: {', '.join(SHAPES)}.")
    config = {"architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-5, **SHAPES[shape]}
    overrides = {"num_hidden_layers": layers, "vocab_size": vocab_size}
    config |= {key: value for key, value in overrides.items() if value is not None}
    return _converted(f"synthetic {shape}", config, format, bits)


def outline_at(name: str, config: dict[str, Any], bits: float) -> Checkpoint:
    """For planning, the headers of `config`'s model at 1 to 8 bits per weight with a 6-bit head, or at 16.

    EXL3 stands for EXL2 too, whose bitrate counts its scales.
    """
    outline = _converted(name, config, "fp16" if bits == 16 else "exl3", bits)
    outline.readable = False
    return outline


def _converted(name: str, config: dict[str, Any], format: str, bits: float) -> SyntheticCheckpoint:
    if format not in BITS:
        raise KodkodError(f"A synthetic model cannot be in the format '{format}'. Use one of: {', '.join(BITS)}.")
    least, most = BITS[format]
    if least < most and not least <= bits <= most:
        raise KodkodError(f"{format.upper()} cannot average {bits:g} bits per weight. Ask for {least:g} to {most:g}.")
    architecture = read_architecture(config, name)
    linears, reached = _linears(architecture, format, bits)
    blocks, norms = list(architecture.blocks), [architecture.norm]
    if (mtp := architecture.mtp) is not None and mtp.promised:
        linears |= _mtp_linears(architecture, mtp, format)
        blocks.append(mtp.block)
        norms += mtp.norms
    recipes = {f"{m.name}.{suffix}": recipe for m, parts in linears.items() for suffix, recipe in parts.items()}
    recipes[f"{architecture.embedding}.weight"] = tensors.normal(1.0, architecture.vocab_size, architecture.hidden_size)
    # Random EXL2 codes average -0.5. Without signs in the norms, each layer would amplify the offset that this leaves.
    for norm in (*norms, *(norm for block in blocks for norm in block.norms)):
        recipes[f"{norm.name}.weight"] = tensors.signs(1.0, norm.width)
    for plain in (architecture.plain, *(block.plain for block in blocks), *(norm.plain for norm in norms)):
        for tensor, shape in plain.items():
            recipes[tensor] = tensors.normal(shape[-1] ** -0.5 if len(shape) > 1 else 1.0, *shape)
    for attention in (block.attention for block in blocks):
        for matrix in attention.qkv if isinstance(attention, SelfAttentionSpec) and attention.needs_bias else ():
            recipes[f"{matrix.name}.bias"] = tensors.normal(0.1, matrix.out_features)
    for moe in (block.mlp for block in blocks if isinstance(block.mlp, MoeSpec) and block.mlp.biased):
        for matrix in (matrix for expert in moe.experts for matrix in expert.matrices):
            recipes[f"{matrix.name}.bias"] = tensors.normal(0.1, matrix.out_features)
    return SyntheticCheckpoint(name, config, recipes, reached)


def _mtp_linears(architecture: Architecture, mtp: MtpSpec, format: str) -> dict[MatrixSpec, dict[str, Recipe]]:
    linears = _linears(replace(architecture, blocks=(mtp.block,)), format, mixes.MTP_BITS)[0]
    for fusion in mtp.matrices[: -len(mtp.block.matrices)]:
        if format == "exl2":
            linears[fusion] = tensors.exl2(fusion, mixes.exl2_groups(fusion, mixes.EXL2_FUSION), fusion.name)
        else:
            linears[fusion] = tensors.exl3(fusion, mixes.MTP_BITS) if format == "exl3" else tensors.dense(fusion)
    return linears


def _linears(architecture: Architecture, format: str, bits: float) -> tuple[dict[MatrixSpec, dict[str, Recipe]], float]:
    blocks, head = architecture.blocks, architecture.head
    if format == "exl2":
        chosen, reached = mixes.exl2_mixes(blocks, bits)
        entries = [entry for b in blocks for entry in (b.attention.matrices[:-1], mixes.mlp_units(b)[0])]
        leaders = {matrix: entry[0] for entry in entries for matrix in entry}
        return {
            matrix: tensors.exl2(matrix, mixes.exl2_groups(matrix, mix), leaders.get(matrix, matrix).name)
            for matrix, mix in (chosen | {head: mixes.EXL2_HEAD}).items()
        }, reached
    if format == "exl3":
        rates, reached = mixes.exl3_rates(blocks, bits)
        rates[head] = mixes.EXL3_HEAD
        shaped = cache(lambda inputs, outputs, rate: tensors.exl3(MatrixSpec("", inputs, outputs), rate))  # for experts
        recipes = {matrix: shaped(matrix.in_features, matrix.out_features, rate) for matrix, rate in rates.items()}
        return recipes, reached
    plain = [matrix for block in blocks for matrix in block.matrices] + ([] if architecture.tied else [head])
    return {matrix: tensors.dense(matrix) for matrix in plain}, 16.0
