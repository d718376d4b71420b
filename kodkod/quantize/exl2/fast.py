"""Converts a plain model to EXL2 by rounding, with no calibration text.

Groups are widened by a fixed harm for each kind of matrix, measured on SmolLM2-135M. The inputs keep their order, and
each group takes the scale with the least squared error.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

from kodkod.quantize.exl2.allocate import Layouts, allocate, bits_per_weight, head_layout, usual_harms
from kodkod.quantize.exl2.pack import quantize
from kodkod.quantize.exl2.scheme import Exl2Scheme
from kodkod.quantize.mtp import mtp_tensors
from kodkod.quantize.output import staged
from kodkod.quantize.scheme import Tensors, first_tensors, linear_tensors, norm_tensors, unquantized_tensors
from kodkod.quantize.source import SourceModel
from kodkod.quantize.targets import check_target
from kodkod.system.progress import Progress, no_progress


def convert_fast(
    source: Path, output: Path, bits: float, head_bits: int = 6, progress: Progress = no_progress
) -> float:
    """Write `source` to the new folder `output`, calling `progress(done, total)` on the way.

    `bits` and the result are the target and the achieved bits per weight of the blocks' matrices, with their scales
    and permutations. The embedding and the head do not count.
    """
    check_target("exl2", bits, head_bits)
    scheme = Exl2Scheme(SourceModel(source), bits, head_bits)
    model, copies = scheme.source.architecture, scheme.source.copies
    led = allocate(usual_harms(model.blocks), copies, bits)
    layouts = {matrix: led[leader] for matrix, leader in scheme.source.leaders.items()}
    with staged(output) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        scheme.source.announce()
        scheme.source.inspect(no_progress)
        parts: list[Path] = []
        for tensors in _parts(scheme, layouts | {model.head: head_layout(model.head, head_bits)}, progress):
            parts.append(Path(scratch, str(len(parts))))
            save_file(tensors, parts[-1])
        scheme.write_with(folder, parts, {"converter": "kodkod --fast"})
    return bits_per_weight(led, copies)


def _parts(scheme: Exl2Scheme, layouts: Layouts, progress: Progress) -> Iterator[Tensors]:
    model = scheme.source.architecture
    mtp = scheme.source.mtp
    done, total = 0, sum(matrix.size for matrix in (*layouts, *(mtp.matrices if mtp else ())))
    progress(done, total)
    yield first_tensors(scheme)
    for block in (*model.blocks, None):
        tensors = norm_tensors(scheme, model.norm) if block is None else unquantized_tensors(scheme, block)
        for matrix in [model.head] if block is None else block.matrices:
            tensors |= linear_tensors(scheme, matrix, quantize(scheme.source.weight(matrix), layouts[matrix]))
            progress(done := done + matrix.size, total)
        yield tensors
    if mtp is not None:
        yield mtp_tensors(scheme, mtp, torch.device("cpu"), lambda own, _: progress(done + own, total))
