"""Qwen3.8-Flash-Next, and its MTP head, which is stored as one more block."""

import numpy as np

from kodkod.checkpoint.gguf.decoder import HEAD_NORMS, Json, attention_names
from kodkod.checkpoint.gguf.families.qwen3_5 import delta_net_names, hybrid_config, moe_config, moe_names
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, Matrix, Names, Plain, fused, norms, within
from kodkod.errors import KodkodError

_RATIOS = "attention.compress_ratios"
_INDEX_NORMS = {f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"}
_MTP_NORMS = {"nextn.enorm": "mtp.pre_fc_norm_embedding", "nextn.hnorm": "mtp.pre_fc_norm_hidden"}


def qwen4_exp(keys: ModelKeys) -> Layout:
    config = hybrid_config(keys, "Qwen4ExpForCausalLM") | moe_config(keys)
    config |= _index_config(keys) | _ngram_config(keys)
    config |= {
        "hc_count": keys.count("hyper_connection.count"),
        "hc_lowrank": keys.count("hyper_connection.low_rank"),
        "output_gate_type": "sigmoid",  # which no key states
    }
    kinds, hidden, ngram_layers = config["layer_types"], config["hidden_size"], config["ple_layer_ids"]
    shared = {
        **moe_names(config),
        **_mixer_names(config, "hc_attn", "attn_hyper_connection"),
        **_mixer_names(config, "hc_ffn", "mlp_hyper_connection"),
    }
    index = Plain(
        "self_attn.indexer.index_qk_proj.weight",
        lambda *parts: np.concatenate(parts),
        (-1, hidden),
        ("indexer.k_proj.weight",),
    )
    linear, ngrams = {**shared, **delta_net_names(config)}, _ngram_names(config)
    full: Names = {
        **shared,
        **attention_names(config, gated=True),
        **norms(HEAD_NORMS | _INDEX_NORMS, one_added=True),
        "indexer.q_proj.weight": index,
        "indexer.k_proj.weight": (),
    }

    def block(layer: int) -> Names:
        if layer >= len(kinds):
            return {**within(f"mtp.layers.{layer - len(kinds)}", full), **_mtp_names(config)}
        own = full if kinds[layer] == "full_attention" else linear
        return within(f"model.layers.{layer}", {**own, **ngrams} if layer + 1 in ngram_layers else own)

    tables = [Matrix(f"model.layers.{n - 1}.ple.ple_embedding.ngram_embedding", biased=False) for n in ngram_layers]
    top: Names = {
        "token_embd": Matrix("model.embed_tokens", biased=False),
        "output": Matrix("lm_head"),
        **_mixer_names(config, "output_hc", "model.hyper_connection_mixer"),
        **({"per_layer_token_embd": tables} if tables else {}),
    }
    return Layout(config, top, block)


def _index_config(keys: ModelKeys) -> Json:
    """Under a transformers that renames the layers' types, the converter writes ratios of 0 for all but an MTP head."""
    ratios = set(keys.counts(_RATIOS, keys.count("block_count"))) - {0}
    if len(ratios) > 1:
        raise keys.unsupported(_RATIOS, "which differs by layer")
    if not ratios:
        raise KodkodError(
            f"{keys.path} does not say how many tokens its indexer takes together: '{keys.architecture}.{_RATIOS}' "
            "is all zeros, as llama.cpp's converter may leave it in a file without the MTP head. Put the model's "
            "mtp-*.gguf beside it, which has the number, or use a conversion that includes the head."
        )
    return {
        "indexer_n_heads": keys.count("attention.indexer.head_count"),
        "indexer_head_dim": keys.count("attention.indexer.key_length"),
        "indexer_budget": keys.count("attention.indexer.top_k"),
        "indexer_compress_ratio": ratios.pop(),
    }


def _ngram_config(keys: ModelKeys) -> Json:
    keys.ignore("ple.image_token_id", "embedding_length_per_layer_input")
    if not (layers := keys.numbers("ple.layers")):
        return {"ple_layer_ids": []}
    if len(layers) > 1:
        raise keys.unsupported("ple.layers", "though the file has one table")
    sizes = keys.numbers("ple.head_vocab_sizes")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": len(sizes) * keys.tensor("per_layer_token_embd.weight").shape[-1],
        "ple_conv_kernel_size": keys.count("ple.conv_kernel"),
        "ngram_size": keys.count("ple.ngram_size"),
        "heads_per_ngram": keys.count("ple.heads_per_ngram"),
        "ngram_end_token": keys.count("ple.eos_token_id", minimum=0),
        "ngram_multipliers": keys.numbers("ple.layer_multipliers"),
        "ngram_head_sizes": sizes,
        "ngram_head_offsets": keys.numbers("ple.head_offsets"),
    }


def _mixer_names(config: Json, stored: str, name: str) -> Names:
    down, up, inject = (
        Matrix(f"{name}.{x}", biased=False)
        for x in ("input_mix_weight_down", "input_mix_weight_up", "block_inject_weight")
    )
    return {
        f"{stored}_norm.weight": Plain(f"{name}.hc_norm.weight", lambda weight: weight - 1, (-1,)),
        f"{stored}_down": down,
        f"{stored}_up": up,
        f"{stored}_inject": inject,
        f"{stored}_down_inject": fused((down, config["hc_lowrank"]), (inject, config["hc_count"])),
    }


def _ngram_names(config: Json) -> Names:
    return {
        **{f"ple_{part}": Matrix(f"ple.{part}_proj", biased=False) for part in ("key", "value")},
        **norms({f"ple_norm_{part}": f"ple.norm_{part}" for part in ("key", "query", "conv")}, one_added=True),
        "ple_conv1d.weight": Plain("ple.conv1d.weight", shape=(config["hc_count"] * config["hidden_size"], 1, -1)),
    }


def _mtp_names(config: Json) -> Names:
    hidden = config["hidden_size"]
    return {
        "nextn.eh_proj.weight": [
            Plain("mtp.fc_embedding.weight", lambda both: both[:, :hidden], (hidden, hidden)),
            Plain("mtp.fc_hidden.weight", lambda both: both[:, hidden:], (hidden, hidden)),
        ],
        "nextn.embed_tokens": (),  # copies of the model's
        "nextn.shared_head_head": (),
        **norms(_MTP_NORMS, one_added=True),
        **_mixer_names(config, "nextn.hc_head", "mtp.hyper_connection_mixer"),
    }
