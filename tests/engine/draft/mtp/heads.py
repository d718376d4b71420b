"""Tiny Qwen3.5 models with MTP heads: random ones with an oracle made of transformers' modules, and one that is right.

The tensors' names and the order of `fc`'s inputs are those that vLLM and ExLlamaV3 read.
"""

import copy
import random

import torch
from safetensors.torch import load_file

from kodkod.engine.formats.registry import find_linear
from kodkod.kernels.reference.dequantize import dequantize
from tests import families, tiny
from tests.vectors import as_checkpoint

_LAYER, _MODEL = "mtp.layers.0.", "model.language_model."
_NORMS = "mtp.pre_fc_norm_embedding.weight", "mtp.pre_fc_norm_hidden.weight", "mtp.norm.weight"
_HIDDEN = 128


def _text_model(folder):
    """Transformers' decoder with one layer of full attention, which is what a head has after `fc`."""
    own = families._loaded(folder).model.language_model
    config = copy.deepcopy(own.config)
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    return type(own)(config).eval()


def random_head(folder):
    """The tensors of a head for the plain model in `folder`, with any experts stacked as transformers holds them."""
    generator = torch.Generator().manual_seed(1)
    shapes = {f"{_LAYER}{key}": x.shape for key, x in _text_model(folder).layers[0].state_dict().items()}
    shapes |= {"mtp.fc.weight": (_HIDDEN, 2 * _HIDDEN)} | dict.fromkeys(_NORMS, (_HIDDEN,))
    spreads = {key: 0.4 if len(shape) == 1 else shape[-1] ** -0.5 for key, shape in shapes.items()}
    return {
        key: (torch.randn(shape, generator=generator) * spreads[key]).half().float() for key, shape in shapes.items()
    }


def packed(head, format, scratch):
    """Random packed matrices under the converters' names. The matrices of `head` are given their values."""
    make, generator = {"exl2": tiny._exl2_linear, "exl3": tiny._exl3_linear}[format], torch.Generator().manual_seed(2)
    tensors, matrices = {}, {}
    for key, part in (pair for entry in head.items() for pair in families._split(*entry, {})):
        if key.endswith(("_proj.weight", "fc.weight")):
            matrices[module := key.removesuffix(".weight")] = part
            parts = make(*part.shape[::-1], torch.full((len(part),), part.shape[1] ** -0.5), generator)
            tensors |= {f"{module}.{suffix}": x for suffix, x in parts.items()}
        else:
            tensors[key] = part.half()
    families._share_permutations(tensors)
    checkpoint = as_checkpoint(scratch, tensors)
    for module, part in matrices.items():
        part.copy_(dequantize(find_linear(checkpoint, module, *part.shape[::-1]).read(torch.device("cpu"))))
    return tensors


@torch.no_grad()
def expected_logits(folder, head, tokens, guesses):
    """The logits [guesses, vocab] of each guess after `tokens`, if the earlier ones were `guesses`."""
    model, layer = families._loaded(folder), _text_model(folder)
    text = model.model.language_model
    layer.layers[0].load_state_dict({key.removeprefix(_LAYER): x for key, x in head.items() if _LAYER in key})
    embedding_norm, state_norm = copy.deepcopy(layer.norm), copy.deepcopy(layer.norm)
    for norm, name in zip((embedding_norm, state_norm, layer.norm), _NORMS, strict=True):
        norm.weight.copy_(head[name])
    states = text(torch.tensor([tokens[:-1]])).last_hidden_state
    states = torch.cat([torch.zeros_like(states[:, :1]), states], 1)
    for count in range(len(guesses)):
        embedded = embedding_norm(text.embed_tokens(torch.tensor([[*tokens, *guesses[:count]]])))
        fused = torch.cat([embedded, state_norm(states)], -1) @ head["mtp.fc.weight"].T
        states = torch.cat([states, layer(inputs_embeds=fused).last_hidden_state[:, -1:]], 1)
    return model.lm_head(states[0, -len(guesses) :])


LAG = 70
"""In the model whose head is right, a token is the digits (far, own, near), in base 6, 8 and 8. The next token has
`far` + 1 from so many tokens before this one, this one's `own` + 1, and `near` + 2 from the one before it."""

_FAR, _OWN, _NEAR, _ONE, _NEXT_FAR, _NEXT_NEAR, _LAST_FAR = 0, 8, 16, 24, 32, 48, 64  # places in the residual
_THETA, _PAIRS, _HEAD_DIM = 100.0, 8, 64


def lawful_prompt(length, seed=0):
    """Tokens whose far digits are random, so that no lookup can tell what follows. None is special, and the first
    48 are all that the law will give, so that the draft vocabulary misses none."""
    chance = random.Random(seed)
    fars = [far for row in zip(*(chance.sample(range(6), 6) for _ in range(8)), strict=True) for far in row]
    fars += chance.choices(range(6), k=length)
    return tuple(64 * fars[at] + 8 * (at % 8) + (at + 3) % 8 for at in range(length))


def continued(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append((tokens[-1 - LAG] // 64 + 1) % 6 * 64 + (tokens[-1] // 8 + 1) % 8 * 8 + (tokens[-2] + 2) % 8)
    return tokens[len(prompt) :]


def right_head(folder, name="qwen3.5"):
    """A model that follows the law at `LAG`, and a head with the same odds.

    The head gets `own` from fc's first half and `near` from its second, and finds `far` only in the state that went
    into an old entry of its cache. Every norm flips its own dimensions, so none can be left out or taken for another.
    """
    rope = {"rope_type": "default", "rope_theta": _THETA, "partial_rotary_factor": 0.25}
    families.build(folder, name, rope_parameters=rope)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(3)
    layer = f"{_MODEL}layers.1."
    tensors |= {key.replace(layer, _LAYER): x.clone() for key, x in tensors.items() if key.startswith(layer)}
    tensors |= {key: x * 0 for key, x in tensors.items() if "down_proj" in key or "out_proj" in key}
    final, embedding, state, own = 2.0 * torch.randint(2, (4, _HIDDEN), generator=generator) - 1
    tensors |= dict(
        zip((f"{_MODEL}norm.weight", *_NORMS), torch.stack([final, embedding, state, own]) - 1, strict=True)
    )
    basis, ids = own * final, torch.arange(tiny.VOCAB_SIZE)  # of the head's residual, which shares the logits' matrix
    far, digit, near = ids // 64, ids // 8 % 8, ids % 8

    def ones(*places):
        return torch.zeros(len(ids), _HIDDEN).scatter_(1, torch.stack(places, 1), 1.0)

    from_embedding = _copying((_FAR, _FAR, 6, 0), (_OWN, _OWN, 8, 0), (_NEAR, _NEAR, 8, 0), (_ONE, _ONE, 1, 0))
    from_state = _copying((_FAR, _LAST_FAR, 6, 0), (_NEAR, _NEXT_NEAR, 8, 2))
    fusion = torch.cat([from_embedding * embedding / _gain(4), from_state * state * final / _gain(7)], 1)
    tensors |= {
        f"{_MODEL}embed_tokens.weight": ones(_FAR + far, _OWN + digit, _NEAR + near, _ONE + 0 * ids),
        "lm_head.weight": ones(_NEXT_FAR + far, _OWN + (digit - 1) % 8, _NEXT_NEAR + near) * final,
        "mtp.fc.weight": basis[:, None] * fusion,
    }
    in_model = [(LAG, [(0, _NEXT_FAR, 6, 1)]), (1, [(0, _LAST_FAR, 6, 0), (8, _NEXT_NEAR, 8, 2)])]
    tensors |= _looking_back(layer, in_model, _FAR, torch.ones(_HIDDEN), _gain(4))
    tensors |= _looking_back(_LAYER, [(LAG - 1, [(0, _NEXT_FAR, 6, 1)])], _LAST_FAR, basis, _gain(6))
    tiny.edit_tensors(folder, {key: x.clone() for key, x in tensors.items()})
    return folder


def _gain(ones):
    """What an RMSNorm makes of each 1, in a residual that has so many."""
    return (_HIDDEN / ones) ** 0.5


def _copying(*fields, outputs=_HIDDEN, inputs=_HIDDEN):
    """A matrix that copies one-hot digits. A field is the source, the target, the base and what is added."""
    matrix = torch.zeros(outputs, inputs)
    for source, target, base, added in fields:
        matrix[target + (torch.arange(base) + added) % base, source + torch.arange(base)] = 1
    return matrix


def _looking_back(layer, heads, far, basis, gain):
    """Attention whose heads each see one token, a fixed distance back, and copy fields of its values."""
    frequencies = _THETA ** (-torch.arange(_PAIRS) / _PAIRS)
    query, key = torch.zeros(4, 2 * _HEAD_DIM, _HIDDEN), torch.zeros(2 * _HEAD_DIM, _HIDDEN)
    output = torch.zeros(_HIDDEN, 4, _HEAD_DIM)
    key[:_PAIRS, _ONE] = 1
    for head, (distance, fields) in enumerate(heads):
        query[head, : 2 * _PAIRS, _ONE] = torch.cat([(distance * frequencies).cos(), -(distance * frequencies).sin()])
        output[:, head] = 2 * _copying(*fields, inputs=_HEAD_DIM)  # each gate is a half
    weights = {
        "input_layernorm": basis - 1,
        "self_attn.q_proj": query.flatten(0, 1),
        "self_attn.k_proj": key,
        "self_attn.v_proj": _copying((far, 0, 6, 0), (_NEAR, 8, 8, 0), outputs=2 * _HEAD_DIM) / gain,
        "self_attn.o_proj": basis[:, None] * output.flatten(1),
        "self_attn.q_norm": torch.full((_HEAD_DIM,), 3.5),
        "self_attn.k_norm": torch.full((_HEAD_DIM,), 3.5),
    }
    return {f"{layer}{name}.weight": x for name, x in weights.items()}
