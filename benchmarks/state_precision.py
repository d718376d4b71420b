"""Estimates what it costs to round a delta-net's state to FP16 after every token, with no trained delta-net at hand.

python -m benchmarks.state_precision TEXT_FILE [--tokens 16384] [--trained HuggingFaceTB/SmolLM2-135M-Instruct]

A random Qwen3.5 reads the text's bytes in transformers, once as it is and once with rounded states. Its heads have the
real size, and each has its own pair of memory and strength. A random model's logits say little about a trained one's,
so the heads' errors are then also put on the attention heads of a trained model, in three layers of four.
"""

import argparse
import itertools
import math
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig
from transformers.models.qwen3_5 import modeling_qwen3_5

from kodkod.kernels.reference.recurrent import dithered

_MEMORIES = 1e1, 1e3, 1e4, 1e6  # tokens in which a state fades to 1/e
_STRENGTHS = 0.5, 0.05, 0.005  # about how much of a key's value a token replaces
_HEADS = list(itertools.product(_MEMORIES, _STRENGTHS))
_JUDGED = 1024  # tokens at the end
_EXACT = modeling_qwen3_5.torch_chunk_gated_delta_rule


def _random_model() -> torch.nn.Module:
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 256, "head_dim": 32}
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": len(_HEADS)}
    config = Qwen3_5TextConfig.from_dict(sizes | heads | {"num_attention_heads": 2, "num_key_value_heads": 2})
    model = modeling_qwen3_5.Qwen3_5ForCausalLM(config)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=1 if "embed" in name else weight.shape[-1] ** -0.5 * (3 if "lm_head" in name else 1))
        elif name.endswith("A_log"):
            weight.copy_(-torch.tensor([memory for memory, _ in _HEADS]).log())
        elif name.endswith("dt_bias"):
            weight.fill_(0.5)  # whose softplus is about 1
    return model


def _nearest(state: Tensor, position: int, faded: Tensor) -> None:
    state.copy_(state.half())


def _dithered(state: Tensor, position: int, faded: Tensor) -> None:
    """What the kernels do."""
    state.copy_(dithered(state, position))


def _scaled(state: Tensor, position: int, faded: Tensor) -> None:
    """The decay is kept apart, as a float32 factor, so that only the updates are rounded."""
    state.copy_(state.div_(faded).half()).mul_(faded)


_ROUNDINGS = {"nearest": _nearest, "dithered": _dithered, "scaled": _scaled}


def _rule(
    rounding: str | None, errors: list[Tensor], q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: object
) -> tuple[Tensor, None]:
    """Transformers' rule with the heads' strengths. With a rounding, `errors` takes each head's."""
    beta = beta * 2 * torch.tensor([strength for _, strength in _HEADS])
    exact = _EXACT(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0]
    if rounding is None:
        return exact, None
    q, k = (F.normalize(x, dim=-1).repeat_interleave(len(_HEADS) // x.shape[2], 2) for x in (q, k))
    state, results = torch.zeros(len(_HEADS), k.shape[-1], v.shape[-1]), torch.empty_like(exact)
    faded = (g[0].double().cumsum(0) % math.log(2)).exp().float()[..., None, None]  # but for powers of two
    for at, (query, key, value) in enumerate(zip(*(x[0, :, :, None] for x in (q, k, v)), strict=True)):
        state *= g[0, at, :, None, None].exp()
        state.addcmul_(key.mT, (value - key @ state) * beta[0, at, :, None, None])
        _ROUNDINGS[rounding](state, at, faded[at])
        results[0, at] = (query @ state)[:, 0] * k.shape[-1] ** -0.5
    got, expected = (F.normalize(x[0, -_JUDGED:], dim=-1) for x in (results, exact))  # as the head's norm sees them
    errors.append((got - expected).square().sum(2).mean(0).sqrt())
    return results, None


def _divergence(expected: Tensor, got: Tensor) -> float:
    return float(F.kl_div(got.log_softmax(-1), expected.log_softmax(-1), reduction="batchmean", log_target=True))


def _on_trained(name: str, text: str, mixes: dict[str, Tensor]) -> None:
    """Each attention head's result is bent by a fixed random matrix, by as much as an error drawn from a mix."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(name)(text[:4000], return_tensors="pt").input_ids[:, :256]
    heads, width, exact = model.config.num_attention_heads, model.config.head_dim, model(tokens).logits[0]

    def bend(matrices: Tensor, _: object, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0] + torch.einsum("bthi,hio->btho", torch.unflatten(inputs[0], 2, (heads, -1)), matrices).flatten(
            2
        )

    for label, errors in mixes.items():
        hooks = []
        for layer in (layer for index, layer in enumerate(model.model.layers) if index % 4 < 3):
            sizes = errors[torch.randint(len(errors), (heads, 1, 1))]
            matrices = torch.randn(heads, width, width) * width**-0.5 * sizes
            hooks.append(layer.self_attn.o_proj.register_forward_pre_hook(partial(bend, matrices)))
        print(f"KL of {name} with the errors of '{label}': {_divergence(exact, model(tokens).logits[0]):.6f}")
        for hook in hooks:
            hook.remove()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--trained", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--roundings", nargs="+", choices=_ROUNDINGS, default=list(_ROUNDINGS))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model, tokens = _random_model(), torch.tensor([list(arguments.text.read_bytes()[: arguments.tokens])])
    length, mixes = tokens.shape[1], {}

    def run(rounding: str | None, errors: list[Tensor]) -> Tensor:
        with mock.patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", partial(_rule, rounding, errors)):
            logits: Tensor = model(tokens, use_cache=False).logits[0]
        return logits

    exact = run(None, [])
    for rounding in arguments.roundings:
        got = run(rounding, by_layer := list[Tensor]())
        mixes[rounding] = errors = torch.stack(by_layer).mean(0)
        print(f"{rounding}: a head's error after {length} tokens, at strengths of {_STRENGTHS}")
        for memory, row in zip(_MEMORIES, errors.view(len(_MEMORIES), -1), strict=True):
            print(f"  memory {memory:9.0f}: {'  '.join(f'{error:7.2%}' for error in row)}")
        for end in sorted({min(end, length) for end in (_JUDGED, 4 * _JUDGED, 16 * _JUDGED, length)}):
            judged = slice(end - _JUDGED, end)
            print(f"  KL of the random model before token {end}: {_divergence(exact[judged], got[judged]):.6f}")
    _on_trained(arguments.trained, arguments.text.read_text(), mixes)


if __name__ == "__main__":
    main()
