"""What quantizing a latent costs, on a stand-in: a trained Llama whose keys and values are mixed into one latent.

python -m benchmarks.latent_precision MODEL TEXT_FILE [TOKENS]

The fastest quarter of each key's rotary pairs stays exact, as GLM-4.7-Flash's rotary key does. The rest of the keys,
scaled to the values' size, and the values are mixed by a random rotation. That latent goes through the cache's codes.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from kodkod.kernels.ops.attention import GROUP
from kodkod.kernels.reference.attention import decode, encode
from kodkod.kernels.reference.hadamard import hadamard


def through_latent(keys: Tensor, values: Tensor, head_dim: int, bits: int) -> tuple[Tensor, Tensor]:
    """Both [1, tokens, width], before any rotation."""
    plain = torch.arange(keys.shape[-1]) % (head_dim // 2) >= head_dim // 8
    balance = values.norm() / keys[..., plain].norm()
    joined = torch.cat([keys[..., plain] * balance, values], -1)
    width, generator = joined.shape[-1], torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
    stored = decode(encode(F.pad(joined @ rotation, (0, -width % GROUP)), bits), bits, torch.float32)
    joined, keys = hadamard(stored, GROUP)[..., :width] @ rotation.T, keys.clone()
    keys[..., plain] = joined[..., : -values.shape[-1]] / balance
    return keys, joined[..., -values.shape[-1] :]


def log_probabilities(model: nn.Module, tokens: Tensor, bits: int) -> Tensor:
    hooks = []
    for own in (layer.self_attn for layer in model.model.layers) if bits < 16 else ():
        for side, matrix in enumerate((own.k_proj, own.v_proj)):

            def rounded(
                _: nn.Module, inputs: tuple[Tensor], __: Tensor, own: nn.Module = own, side: int = side
            ) -> Tensor:
                return through_latent(own.k_proj.forward(*inputs), own.v_proj.forward(*inputs), own.head_dim, bits)[
                    side
                ]

            hooks.append(matrix.register_forward_hook(rounded))
    result = model(tokens).logits[0].log_softmax(-1)
    for hook in hooks:
        hook.remove()
    return result


@torch.inference_mode()
def main(name: str, text: str, count: str = "1024") -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(name)(
        Path(text).read_text()[: 8 * int(count)], return_tensors="pt"
    ).input_ids
    exact = log_probabilities(model, tokens := tokens[:, : int(count)], 16)
    for bits in (8, 6, 5, 4):
        got = log_probabilities(model, tokens, bits)
        print(f"{bits} bits: KL divergence {float(F.kl_div(got, exact, reduction='batchmean', log_target=True)):.5f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
