"""Tiny random checkpoints, each written in a few milliseconds, with a tokenizer and a ChatML template.

Every builder takes the folder to create and returns it. Keyword arguments override config.json, and `ABSENT` removes a
key. The tokenizer has 384 entries, no BOS, and EOS 2. Unless the head is tied, greedy output is printable ASCII and
never reaches EOS.
"""

import json
import shutil
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

VECTORS = Path(__file__).parent / "data" / "vectors"
TOKENIZER = VECTORS / "exl2" / "tiny-llama"
VOCAB_SIZE = 384
EOS = 2
ABSENT = object()

PROMPT = "The quick brown fox"
"""With their defaults, `exl2` and `exl3` continue this for 8 greedy tokens by clear margins, with a Q4 cache too."""

_ARCHITECTURES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_LOGIT_SPREAD = 3.0
_QUANTIZED_SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}


def dense(folder, family="llama", *, seed=0, dtype=torch.float32, **overrides):
    """Two layers, hidden size 64, four heads and two key-value heads, which transformers loads too."""

    def linear(inputs, outputs, gains, generator):
        return {"weight": (torch.randn(outputs, inputs, generator=generator) * gains[:, None]).to(dtype)}

    return _build(folder, _config(family, overrides), linear, dtype, seed)


def exl2(folder, family="llama", *, seed=85, **overrides):
    """One layer, hidden size 128, two heads of 64; groups of 8, 5 and 4 bits behind a permutation."""
    defaults = _QUANTIZED_SIZES | {"num_hidden_layers": 1, "quantization_config": {"quant_method": "exl2"}}
    return _build(folder, _config(family, defaults | overrides), _exl2_linear, torch.float16, seed)


def exl3(folder, family="llama", *, seed=1, **overrides):
    """One layer, hidden size 128, two heads of 64; 4 bits in the mul1 codebook."""
    defaults = _QUANTIZED_SIZES | {"num_hidden_layers": 1, "quantization_config": {"quant_method": "exl3"}}
    return _build(folder, _config(family, defaults | overrides), _exl3_linear, torch.float16, seed)


def edit_config(folder, **changes):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(_present(json.loads(path.read_text()) | changes)))


def edit_tensors(folder, changes):
    """Replace or add tensors by name, or remove them with `ABSENT`."""
    path = Path(folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(_present(tensors | changes), path, metadata={"format": "pt"})


def _present(values):
    return {key: value for key, value in values.items() if value is not ABSENT}


def _config(family, overrides):
    config = {
        "architectures": [f"{_ARCHITECTURES[family]}ForCausalLM"],
        "model_type": family,
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": EOS,
    }
    extras = {"mistral": {"sliding_window": None}, "qwen3": {"head_dim": 32}}
    return _present(config | extras.get(family, {}) | overrides)


def _build(folder, config, linear, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    hidden, vocab = config["hidden_size"], config["vocab_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]

    def noise(*shape, mean=0.0, spread=1.0):
        return (mean + spread * torch.randn(shape, generator=generator)).to(dtype)

    def add_linear(name, inputs, outputs, gains, bias):
        parts = linear(inputs, outputs, gains * inputs**-0.5, generator)
        if bias:
            parts["bias"] = noise(parts["svh"].numel() if "svh" in parts else outputs, spread=0.5)
        tensors.update({f"{name}.{suffix}": tensor for suffix, tensor in parts.items()})

    tied = config.get("tie_word_embeddings")
    tensors = {"model.embed_tokens.weight": noise(vocab, hidden, spread=0.3 if tied else 1.0)}
    norms = {"model.norm": hidden}
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        for name, inputs, outputs, bias in _matrices(config, head_dim):
            add_linear(f"{prefix}.{name}", inputs, outputs, torch.ones(outputs), bias)
        norms |= {f"{prefix}.input_layernorm": hidden, f"{prefix}.post_attention_layernorm": hidden}
        if config["model_type"] == "qwen3":
            norms |= {f"{prefix}.self_attn.q_norm": head_dim, f"{prefix}.self_attn.k_norm": head_dim}
    tensors |= {f"{name}.weight": noise(width, mean=1.0, spread=0.2) for name, width in norms.items()}
    if not tied:
        gains = torch.tensor([1.0 if token in _printable() or token >= VOCAB_SIZE else 0.1 for token in range(vocab)])
        add_linear("lm_head", hidden, vocab, _LOGIT_SPREAD * gains, False)

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(TOKENIZER / name, folder / name)
    return folder


def _matrices(config, head_dim):
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    queries, keys = heads * head_dim, config.get("num_key_value_heads", heads) * head_dim
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = attention_bias or config["model_type"] == "qwen2"
    return [
        ("self_attn.q_proj", hidden, queries, qkv_bias),
        ("self_attn.k_proj", hidden, keys, qkv_bias),
        ("self_attn.v_proj", hidden, keys, qkv_bias),
        ("self_attn.o_proj", queries, hidden, attention_bias),
        ("mlp.gate_proj", hidden, inner, mlp_bias),
        ("mlp.up_proj", hidden, inner, mlp_bias),
        ("mlp.down_proj", inner, hidden, mlp_bias),
    ]


@cache
def _printable():
    tokenizer = Tokenizer.from_file(str(TOKENIZER / "tokenizer.json"))
    texts = [tokenizer.decode([token]) for token in range(VOCAB_SIZE)]
    return {token for token, text in enumerate(texts) if text and text.isascii() and text.isprintable()}


def _random_words(generator, *shape):
    return torch.randint(-(2**31), 2**31, shape, generator=generator, dtype=torch.int32)


def _exl2_linear(inputs, outputs, gains, generator):
    """Random codes, whose spread is that of a uniform distribution, under scales that give the wanted gains."""
    widths = ([8, 5] + [4] * inputs)[: inputs // 32]
    starts = [sum(widths[:group]) for group in range(len(widths))]
    gains = torch.nn.functional.pad(gains, (0, -outputs % 32))
    jitter = torch.randint(0, 3, (len(widths), len(gains)), generator=generator)
    codes = ((16 * (gains / gains.max()).sqrt()).round().long() - 1 - jitter).clamp(0, 15)
    return {
        "q_weight": _random_words(generator, sum(widths), len(gains)),
        "q_groups": torch.tensor(list(zip(widths, starts, strict=True)), dtype=torch.int16).flatten(),
        "q_scale": (codes.unflatten(1, (-1, 8)) << (4 * torch.arange(8))).sum(-1).to(torch.int32),
        "q_scale_max": (gains.max() * 12**0.5 / 2.0 ** torch.tensor(widths)).half(),
        "q_invperm": torch.randperm(inputs, generator=generator, dtype=torch.int32),
    }


def _exl3_linear(inputs, outputs, gains, generator):
    """Any bits are a valid trellis, and the codebook's values have unit spread."""
    rows, columns = inputs + -inputs % 128, outputs + -outputs % 128

    def signs(count):
        return 2.0 * torch.randint(0, 2, (count,), generator=generator) - 1

    return {
        "trellis": _random_words(generator, rows // 16, columns // 16, 32).view(torch.int16),
        "suh": signs(rows).half(),
        "svh": (signs(columns) * torch.nn.functional.pad(gains, (0, columns - outputs))).half(),
        "mul1": torch.tensor(-2082680531, dtype=torch.int32),
    }
