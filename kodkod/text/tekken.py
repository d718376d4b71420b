"""Mends Mistral's Tekken tokenizers that were published with another model's rule for splitting text into words."""

import json
from pathlib import Path

import tokenizers

from kodkod.system.files import is_present, read_json

_CONTRACTIONS = "(?i:'s|'t|'re|"  # how Llama 3's pattern begins, which transformers' converter gave them by default
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_PATTERN = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def restore_pattern(backend: tokenizers.Tokenizer, folder: Path) -> None:
    """Give a Tekken tokenizer its own splitting rule. Any other tokenizer is left as it is."""
    match json.loads(backend.pre_tokenizer.__getstate__()) if backend.pre_tokenizer else None:
        case {"pretokenizers": [{"type": "Split", "pattern": {"Regex": str(pattern)}}, {"type": "ByteLevel"}]}:
            if pattern.startswith(_CONTRACTIONS) and (right := _own_pattern(backend, folder)):
                backend.pre_tokenizer[0] = tokenizers.pre_tokenizers.Split(tokenizers.Regex(right), "isolated")


def _own_pattern(backend: tokenizers.Tokenizer, folder: Path) -> str | None:
    """The rule of a Tekken tokenizer. Any one sign will do: copies lack tekken.json, and fine-tunes rename tokens."""
    if is_present(path := folder / "tekken.json"):
        match read_json(path):
            case {"config": {"pattern": str(pattern)}}:
                return pattern
    bytes_follow_specials = [backend.token_to_id(byte) for byte in "\u0100\u00ff"] == [1000, 1255]
    has_mistrals_tokens = all(backend.token_to_id(text) is not None for text in ("<s>", "[INST]", "[/INST]"))
    return _PATTERN if bytes_follow_specials or has_mistrals_tokens else None
