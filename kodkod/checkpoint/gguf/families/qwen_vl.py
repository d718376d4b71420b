"""Qwen3-VL, whose text is a Qwen3. The files of Qwen2-VL and 2.5-VL read as Qwen2's do."""

from kodkod.checkpoint.gguf.families.qwen import qwen3, qwen3_moe
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout


def qwen3_vl(keys: ModelKeys) -> Layout:
    keys.ignore("n_deepstack_layers")  # these add only to a picture's tokens
    return qwen3(keys)


def qwen3_vl_moe(keys: ModelKeys) -> Layout:
    keys.ignore("n_deepstack_layers")
    return qwen3_moe(keys)
