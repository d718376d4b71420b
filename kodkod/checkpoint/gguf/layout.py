"""What a family says of its GGUF files: a config, and what each stored tensor is under transformers' names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kodkod.checkpoint.gguf.data import Floats

Order = NDArray[np.int64]
"""For each of transformers' rows or columns, the place where the file has it."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix or a table, which stays as it is stored: `NAME.gguf_<type>`, or `NAME.weight` if it holds floats.

    With `{expert}` in its name, the stored tensor is a stack with one for each expert.
    """

    name: str
    rows: Order | range | None = None  # None is all of them, in order. A bias is taken alike
    inputs: Order | None = None
    biased: bool = True  # whether the layer would add a bias. If not, one is refused


@dataclass(frozen=True, eq=False)
class Plain:
    """A tensor that layers need as plain numbers. It is decoded if need be, changed, and then given its shape."""

    name: str  # with its suffix
    change: Callable[..., Floats] | None = None  # takes the values in their stored shape, then those of `others`
    shape: tuple[int, ...] | None = None  # one size may be -1
    others: tuple[str, ...] = ()  # further stored tensors that it is made of, which are listed with no target


Target = Matrix | Plain
Names = Mapping[str, Target | Sequence[Target]]
"""Targets by stored name. A `Matrix` is listed without `.weight`, and a `Plain` under the tensor's whole name.

A fused tensor has several targets, which are equal in size if they are plain. One that is not needed has none.
A tensor that is not listed is refused.
"""


@dataclass(frozen=True)
class Layout:
    config: dict[str, Any]  # as in config.json
    top: Names  # the tensors outside the blocks
    block: Callable[[int], Names]  # those of one block, without `blk.N.`
    numbers: Mapping[str, float] = field(default_factory=dict)  # tensors of one value, which the file has as keys


def targets_of(entry: Target | Sequence[Target]) -> Sequence[Target]:
    return [entry] if isinstance(entry, Matrix | Plain) else entry


def within(prefix: str, names: Names) -> Names:
    """The names, with `prefix` before each target's."""
    return {key: [replace(t, name=f"{prefix}.{t.name}") for t in targets_of(entry)] for key, entry in names.items()}


def in_layers(names: Names, prefix: str = "model.layers") -> Callable[[int], Names]:
    """`Layout.block` for a model whose blocks all have these names."""
    return lambda layer: within(f"{prefix}.{layer}", names)


def fused(*parts: tuple[Matrix, int]) -> list[Matrix]:
    """Matrices, each with its number of rows, that are stored one after the other in one tensor."""
    first, placed = 0, []
    for matrix, count in parts:
        rows = range(first, first + count) if matrix.rows is None else np.asarray(matrix.rows) + first
        placed.append(replace(matrix, rows=rows))
        first += count
    return placed


def norms(names: Mapping[str, str], *, one_added: bool = False) -> Names:
    """Norms' weights by their modules' names. For norms of 1 + weight, the converter has mostly added the 1."""
    change = (lambda weight: weight - 1) if one_added else None
    return {f"{stored}.weight": Plain(f"{name}.weight", change) for stored, name in names.items()}


def paired_rows(heads: int, head_dim: int) -> Order:
    """Llama's queries and keys: in each head, rows i and i + head_dim / 2 are stored as rows 2i and 2i + 1."""
    return np.arange(heads * head_dim).reshape(heads, head_dim // 2, 2).transpose(0, 2, 1).flatten()
