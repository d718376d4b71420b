"""A tokenizer in the manner of Llama 2 and Mistral: SentencePiece spaces, byte fallback and a BOS."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, processors

from tests import tiny

BOS, EOS = 1, 2
_MERGES = [("▁", "▁"), ("▁▁", "▁▁"), ("▁", "b"), ("▁b", "l"), ("u", "e"), ("▁bl", "ue"), ("i", "s"), ("▁", "is")]


def sentencepiece(folder, *, decoder=None, prepends_bos=True, **settings):
    """Write the tokenizer to `folder`. `settings` go into tokenizer_config.json."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    pieces += [*"abcdefghijklmnopqrstuvwxyzT():", *(left + right for left, right in _MERGES)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, _MERGES, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoder or decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    if prepends_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "unk_token": "<unk>", "pad_token": None}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))
    return folder


def tagged(folder):
    """The tiny byte-level tokenizer, with single tokens for tags as Qwen (ordinary) and Mistral (special) have them."""
    tokenizer = Tokenizer.from_file(str(tiny.TOKENIZER / "tokenizer.json"))
    tokenizer.add_special_tokens(["[TOOL_CALLS]"])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", '>{"', ">no"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    return folder


def renamed(folder, texts, special=False):
    """Put the tiny tokenizer in `folder`, with added tokens for `texts` in place of its last merges."""
    spec = json.loads((tiny.TOKENIZER / "tokenizer.json").read_text("utf-8"))
    model, first = spec["model"], tiny.VOCAB_SIZE - len(texts)
    model["vocab"] = {piece: token for piece, token in model["vocab"].items() if token < first}
    del model["merges"][-len(texts) :]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": special}
    spec["added_tokens"] += [{"id": token, "content": text, **flags} for token, text in enumerate(texts, first)]
    for name, content in (("tokenizer.json", spec), ("tokenizer_config.json", None)):
        (folder / name).unlink(missing_ok=True)  # it may be a link to the test data
        (folder / name).write_text(json.dumps(content) if content else (tiny.TOKENIZER / name).read_text("utf-8"))
    return folder


QWEN_INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
