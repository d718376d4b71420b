"""The table of n-grams, which stays in its files, and the hash that finds their rows.

It is one tensor or numbered shards of rows: floats, FP8 under one scale, a GGUF's blocks, or EXL3's rings. A ring is
an FP16 scale and then a symbol of 1 to 8 bits for each value. A value's state is its symbol below those before it,
cyclically, and it is that state's entry in the mul1 codebook, times the scale, plus its head's bias.
"""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.checkpoint.rows import RowReader
from kodkod.engine.formats.gguf.blocks import TYPES, decode
from kodkod.engine.formats.stored import FLOATS, LayerTensors
from kodkod.errors import KodkodError
from kodkod.kernels.reference.dequantize import codebook_values
from kodkod.models.streams import NgramHash, NgramSpec
from kodkod.system.units import ceil_div

_GGUF = {f"gguf_{name.lower()}": name for name in TYPES}
_DECODED_ROWS = 1024  # at a time, which stay in the processor's cache
_SCALES = "weight_scale", "gguf_scale"


class NgramTable:
    def __init__(
        self, spec: NgramSpec, hash: NgramHash, read: RowReader, values: Callable[[Tensor], Tensor], biases: Tensor
    ) -> None:
        self._spec, self._read, self._values, self._biases = spec, read, values, biases
        self._multipliers, self._sizes, self._offsets = (np.array(x, np.int64) for x in vars(hash).values())

    def __call__(self, recent: NDArray[np.int64]) -> Tensor:
        """Embeddings [T, heads * row_width] in float32, on the CPU. `recent` [T, longest] has each token and then
        those before it, with -1 for none."""
        spec, tokens = self._spec, recent.copy()
        ended = np.logical_or.accumulate((tokens[:, 1:] < 0) | (tokens[:, 1:] == spec.end_token), 1)
        tokens[:, 1:][ended] = spec.end_token
        hashes = np.bitwise_xor.accumulate(tokens * self._multipliers, 1)[:, 1:]
        rows = hashes.repeat(spec.heads // (spec.longest - 1), 1) % self._sizes + self._offsets
        distinct, places = np.unique(rows.flatten(), return_inverse=True)
        stored = torch.from_numpy(self._read(distinct).take(places, 0))
        values = torch.cat([self._values(part) for part in torch.split(stored, _DECODED_ROWS)])
        return values.view(len(tokens), -1).add_(self._biases)


class StoredNgramTable:
    def __init__(self, checkpoint: Checkpoint, spec: NgramSpec) -> None:
        self._spec = spec
        self._layer = layer = LayerTensors(checkpoint, f"{spec.table}.ngram_embedding", spec.row_width, 0)
        kinds = (kind for kind in ("weight", "trellis", *_GGUF) if layer.has(kind) or layer.has(f"shard_0.{kind}"))
        self._kind = kind = next(kinds, "")
        if not kind:
            if not checkpoint.readable:  # a plan from a config alone. The table takes no memory
                return
            raise KodkodError(
                f"{checkpoint.folder} lacks the table of n-grams, {layer.name}. EXL3 models keep it in "
                "ngram_embedding.safetensors, which their index does not list: download that file too."
            )
        numbered = (f"shard_{index}.{kind}" for index in itertools.count())
        self._shards = [kind] if layer.has(kind) else list(itertools.takewhile(layer.has, numbered))
        self._check_rows()
        self._hash_names = [
            f"{spec.table}.{x}" for x in ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
        ]
        if layer.has("layer_multipliers"):
            self._hash_names = [f"{layer.name}.{x}" for x in ("layer_multipliers", "head_vocab_sizes", "head_offsets")]
        for name in self._hash_names if spec.hash is None else ():
            if (info := checkpoint.info(name)).dtype != torch.int64 or len(info.shape) != 1:
                raise layer.damaged(f"{name} is no list of 64-bit integers")

    def open(self) -> NgramTable:
        layer, spec, checkpoint = self._layer, self._spec, self._layer.checkpoint
        hash = spec.hash or NgramHash(*(tuple(checkpoint.read(name).tolist()) for name in self._hash_names))
        if [len(each) for each in vars(hash).values()] != [spec.longest, spec.heads, spec.heads]:
            raise layer.damaged(f"its hash is not one of up to {spec.longest} tokens for {spec.heads} heads")
        rows = sum(layer.shape(shard)[0] for shard in self._shards)
        if not all(0 <= first < first + size <= rows for first, size in zip(hash.offsets, hash.sizes, strict=True)):
            raise layer.damaged(f"its hash reaches beyond its {rows:,} rows, so a shard may be missing")
        read = RowReader([checkpoint.entry(f"{layer.name}.{shard}") for shard in self._shards])
        biases = layer.read("head_bias").float().flatten() if layer.has("head_bias") else torch.zeros(1)
        scale = next((float(layer.read(each)) for each in _SCALES if layer.has(each)), 1.0)
        values = partial(
            _values, kind=self._kind, dtype=layer.dtype(self._shards[0]), width=spec.row_width, scale=scale
        )
        return NgramTable(spec, hash, read, values, biases)

    def _check_rows(self) -> None:
        layer, width, first = self._layer, self._spec.row_width, self._shards[0]
        if self._kind == "trellis":
            layer.require(first, (torch.int16,), None, None)
            if 16 * (layer.shape(first)[1] - 1) not in range(width, 9 * width, width):
                raise layer.damaged(f"its rows are not EXL3 rings of {width} values")
        elif self._kind == "weight":
            layer.require(first, (*FLOATS, torch.float8_e4m3fn), None, width)
            if layer.dtype(first) not in FLOATS and not layer.has(_SCALES[0]):
                raise layer.refused("is in FP8 without one scale for the whole table")
        else:
            blocks = TYPES[_GGUF[self._kind]]
            if width % blocks.weights:
                raise layer.damaged(f"its rows of {width} values are not whole blocks of {blocks.weights}")
            layer.require(first, (torch.uint8,), None, width // blocks.weights * blocks.nbytes)
        for shard in self._shards:
            layer.require(shard, (layer.dtype(first),), None, layer.shape(first)[1])
        if not layer.shape(first)[0]:
            raise layer.damaged("it has no rows")
        if any(layer.has(each) and layer.shape(each) not in ((), (1,), (1, 1)) for each in _SCALES):
            raise layer.refused("has more than one scale")
        if layer.has("head_bias"):
            layer.require("head_bias", FLOATS, self._spec.heads, width)


def _values(rows: Tensor, kind: str, dtype: torch.dtype, width: int, scale: float) -> Tensor:
    """Float32 [rows, width] from their bytes."""
    if kind == "trellis":
        return torch.from_numpy(_rings(rows.numpy(), width))
    return (rows.view(dtype).float() if kind == "weight" else decode(_GGUF[kind], rows)) * scale


def _rings(rows: NDArray[np.uint8], width: int) -> NDArray[np.float32]:
    rate, stream = 8 * (rows.shape[1] - 2) // width, rows[:, 2:].astype(np.uint16)
    bytes_in, bits_in = np.divmod(np.arange(width) * rate, 8)
    pairs = stream.take(bytes_in, 1) | stream.take(bytes_in + 1, 1, mode="wrap") << 8
    symbols = pairs >> bits_in.astype(np.uint16) & (1 << rate) - 1
    states = sum((np.roll(symbols, age, 1) << age * rate for age in range(1, ceil_div(16, rate))), symbols)
    scales = rows[:, :2].copy().view(np.float16).astype(np.float32)
    values: NDArray[np.float32] = codebook_values("mul1", torch.device("cpu")).numpy().take(states) * scales
    return values
