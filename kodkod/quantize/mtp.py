"""Quantizes a model's MTP head. It only drafts, so it is rounded without calibration, and is no part of the bitrate."""

import torch

from kodkod.models.specs import MtpSpec
from kodkod.quantize.scheme import Scheme, Tensors, linear_tensors, norm_tensors, unquantized_tensors
from kodkod.quantize.targets import MTP_BITS
from kodkod.system.progress import Progress


def mtp_tensors(scheme: Scheme, mtp: MtpSpec, device: torch.device, progress: Progress) -> Tensors:
    tensors = unquantized_tensors(scheme, mtp.block)
    for norm in (mtp.embedding_norm, mtp.state_norm, mtp.norm):
        tensors |= norm_tensors(scheme, norm)
    done, total = 0, sum(map(scheme.effort, mtp.matrices))

    def advance(effort: int) -> None:
        nonlocal done
        progress(done := done + effort, total)

    advance(0)
    for matrix in mtp.matrices:
        packed = scheme.round(scheme.source.weight(matrix).to(device), MTP_BITS, advance)
        tensors |= linear_tensors(scheme, matrix, packed)
    return tensors
