"""Reads the specs of `models.streams` from a config."""

from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.specs import FeedForwardSpec, MatrixSpec, MixerSpec, SelfAttentionSpec
from kodkod.models.streams import NgramHash, NgramSpec, SparseAttentionSpec, StreamBlockSpec, StreamMixerSpec
from kodkod.protocol.types import PAGE_SIZE

HASH_KEYS = "ngram_multipliers", "ngram_head_sizes", "ngram_head_offsets"
"""Where the config of a GGUF has the fields of `NgramHash`. It has an `ngram_end_token` too."""


def read_mixer(parts: Decoder, name: str, *, injects: bool = True) -> StreamMixerSpec:
    streams, rank = _count(parts.config, "hc_count", 2, 32), parts.config.count("hc_lowrank")
    norm = parts.norm(f"{name}.hc_norm", width := streams * parts.hidden)
    return StreamMixerSpec(
        **vars(replace(norm, factor=1 / streams)),
        streams=streams,
        down=MatrixSpec(f"{name}.input_mix_weight_down", width, rank),
        up=MatrixSpec(f"{name}.input_mix_weight_up", rank, width),
        inject=MatrixSpec(f"{name}.block_inject_weight", width, streams) if injects else None,
    )


def read_stream_block(parts: Decoder, layer: int, attention: MixerSpec, mlp: FeedForwardSpec) -> StreamBlockSpec:
    before, between = (read_mixer(parts, parts.name(layer, f"{half}_hyper_connection")) for half in ("attn", "mlp"))
    return StreamBlockSpec(before, attention, between, mlp)


def read_indexed(parts: Decoder, layer: int, dense: SelfAttentionSpec) -> SparseAttentionSpec:
    config, name, turning = parts.config, parts.name(layer, "self_attn.indexer"), 2 * len(dense.rope.frequencies)
    heads, dim = _count(config, "indexer_n_heads", 1, 64), _count(config, "indexer_head_dim", turning, 256)
    block, budget = config.count("indexer_compress_ratio"), config.count("indexer_budget")
    if config.count("indexer_kv_heads", 1) != 1:
        raise config.wrong("indexer_kv_heads", "1")
    if PAGE_SIZE % block:
        raise config.wrong("indexer_compress_ratio", f"a divisor of {PAGE_SIZE}, the tokens in a page of the cache")
    if budget % block:
        raise config.wrong("indexer_budget", f"a multiple of indexer_compress_ratio ({block})")
    query_norm, key_norm = (parts.norm(f"{name}.{part}_layernorm", dim) for part in "qk")
    index = MatrixSpec(f"{name}.index_qk_proj", parts.hidden, (heads + 1) * dim)
    return SparseAttentionSpec(dense, index, (query_norm, key_norm), block, budget // block)


def read_ngrams(parts: Decoder) -> dict[int, NgramSpec]:
    """By layer, counted from 0."""
    config = parts.config.with_defaults(ngram_size=3, heads_per_ngram=8, ple_conv_kernel_size=4)
    numbers = config.numbers("ple_layer_ids")
    if any(number not in range(1, config.count("num_hidden_layers") + 1) for number in numbers):
        raise config.wrong("ple_layer_ids", "a list of layers, counted from 1")
    return {int(number) - 1: _ngrams(parts, config, parts.name(int(number) - 1, "ple")) for number in numbers}


def _ngrams(parts: Decoder, config: Config, name: str) -> NgramSpec:
    longest, width = _count(config, "ngram_size", 2, 16), config.count("hc_count") * parts.hidden
    heads, embedded = (longest - 1) * config.count("heads_per_ngram"), config.count("ple_embed_dim", parts.hidden)
    if embedded % heads:
        raise config.wrong("ple_embed_dim", f"a multiple of the {heads} heads of n-grams")
    if isinstance(ends := config.values.get("eos_token_id"), list):
        config = config.varied(eos_token_id=ends[0] if ends else None)
    given = (tuple(map(int, config.numbers(key))) for key in HASH_KEYS)
    return NgramSpec(
        name=name,
        longest=longest,
        heads=heads,
        end_token=config.count("ngram_end_token" if config.has("ngram_end_token") else "eos_token_id", minimum=0),
        key=MatrixSpec(f"{name}.key_proj", embedded, width),
        value=MatrixSpec(f"{name}.value_proj", embedded, parts.hidden),
        norms=tuple(parts.norm(f"{name}.norm_{part}", width) for part in ("key", "query", "conv")),
        taps=_count(config, "ple_conv_kernel_size", 1, 16),
        hash=NgramHash(*given) if config.has(HASH_KEYS[0]) else None,
    )


def _count(config: Config, key: str, least: int, most: int) -> int:
    if (count := config.count(key, minimum=least)) > most:
        raise config.wrong(key, f"at most {most}")
    return count
