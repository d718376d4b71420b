"""EXL2 and EXL3 decoders, written from the formats' descriptions. They share no code with kodkod."""

import numpy as np
import torch
from safetensors.torch import load_file

EXL2_SUFFIXES = ("q_weight", "q_groups", "q_scale", "q_scale_max", "q_invperm")
EXL3_SUFFIXES = ("trellis", "suh", "svh", "mul1")


def read_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def decode(tensors, prefix):
    """The padded weight [outputs, inputs], as a tensor."""
    decoder, suffixes = (_exl3, EXL3_SUFFIXES) if prefix + "trellis" in tensors else (_exl2, EXL2_SUFFIXES)
    return torch.from_numpy(decoder(*(np.asarray(tensors[prefix + suffix]) for suffix in suffixes))).float()


def _exl2(words, groups, scale_words, scale_max, invperm):
    columns = words.shape[1]
    stream = np.unpackbits(np.ascontiguousarray(words.T).view(np.uint8), axis=1, bitorder="little")
    starts = [32 * int(start) for start in groups[1::2]] + [stream.shape[1]]
    stored = []
    for group, bits in enumerate(groups[0::2].tolist()):
        codes = stream[:, starts[group] : starts[group + 1]].reshape(columns, -1, bits) @ (1 << np.arange(bits))
        assert codes.shape[1] % 32 == 0
        steps = 1 + (scale_words[group].view(np.uint32)[:, None] >> 4 * np.arange(8) & 15).reshape(-1)
        scale = (steps**2 * float(np.float16(float(scale_max[group]) / 256))).astype(np.float16)
        stored.append(((codes - 2 ** (bits - 1)) * scale[:, None].astype(np.float64)).astype(np.float16))
    return np.concatenate(stored, axis=1)[:, invperm]


def _exl3(trellis, suh, svh, marker):
    ring = np.unpackbits(np.ascontiguousarray(trellis).view("<u4").astype(">u4").view(np.uint8), axis=2)
    inner = np.empty((len(suh), len(svh)))
    for i in range(256):
        end = (i + 1) * ring.shape[2] // 256
        states = ring[:, :, np.arange(end - 16, end)] @ (1 << np.arange(16))[::-1]
        hashed = states * (int(marker) % 2**32)
        total = sum(hashed >> shift & 255 for shift in (0, 8, 16, 24))
        i0, i1, i2, i3, i4, i5, i6, i7 = (i >> bit & 1 for bit in range(8))
        values = ((1024 + total) * 887 / 131072 - 10.3828125).astype(np.float16)
        inner[8 * i1 + 4 * i4 + 2 * i3 + i0 :: 16, 8 * i2 + 4 * i7 + 2 * i6 + i5 :: 16] = values
    return (suh[:, None] * (_hadamard(len(suh)) @ inner @ _hadamard(len(svh))) * svh).T


def _hadamard(size):
    block = np.ones((1, 1))
    while len(block) < 128:
        block = np.block([[block, block], [block, -block]])
    return np.kron(np.eye(size // 128), block / 128**0.5)
