"""Builds the tokenizer that a GGUF describes, so that it gives llama.cpp's tokens."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from kodkod.checkpoint.gguf.header import damaged
from kodkod.checkpoint.gguf.keys import Keys
from kodkod.checkpoint.gguf.tokens import ADDED, BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, Tokens, read_tokens
from kodkod.text.gguf.opening import adds_bos
from kodkod.text.gguf.patterns import Splitting, splitting_of

_SPACE = "▁"
_LONGEST_PIECE = 256  # that is merged from others. Finding its parts takes the square of its length
_NAMED = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file has room for few end tokens, so the others are known by their text.
_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>"),
    *("<|flush|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|endoftext|>", "<|end_of_text|>"),
    "<\uff5cend▁of▁sentence\uff5c>",
)
_ENDS_IF_CONTROL = ("<eos>", "</s>", "<EOT>", "[EOT]", "[EOS]")  # which other vocabularies have as words or as HTML
_PHI_3 = re.compile(r"phi[- ]?3", re.IGNORECASE)


@dataclass(frozen=True)
class GgufTokenizer:
    backend: Tokenizer
    special_tokens: Mapping[str, str]  # under transformers' names, such as bos_token
    ends: frozenset[int]
    adds_bos: bool


def read_tokenizer(file: Keys) -> GgufTokenizer:
    """The tokenizer in a file's keys, which have no prefix."""
    keys, rule = file.under("tokenizer.ggml."), splitting_of(file)
    kind = keys.text("model")
    tokens = read_tokens(file)
    vocabulary = _vocabulary(keys, tokens)
    if rule is not None:
        backend = _byte_level(keys, vocabulary, rule)
    elif kind == "llama":
        merges = _merges_by_score(keys, tokens, vocabulary)
        backend = _with_byte_fallback(vocabulary, merges, leading_space=keys.flag("add_space_prefix", True))
    else:
        keys.only("metaspace.prepend_scheme", "never")
        backend = _with_byte_fallback(vocabulary, list(_listed_merges(keys, vocabulary)), leading_space=False)
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("\n+"), "isolated")
    ids = _named_ids(keys, tokens, _SENTENCEPIECE_IDS if kind == "llama" else {})
    ends = {ids[name] for name in ("eos", "eot", "eom") if name in ids} | _ends_by_text(tokens, vocabulary)
    controls = ends | {token for token, each in enumerate(tokens.kinds) if each in (CONTROL, UNKNOWN)}
    controls |= {ids["bos"]} if "bos" in ids else set()
    strips = kind == "llama" and bool(_PHI_3.search(file.text("general.name", "")))
    backend.add_tokens(list(_added(tokens, controls, strips)))
    named = {name: tokens.texts[ids[key]] for name, key in _NAMED.items() if ids.get(key) in controls}
    return GgufTokenizer(backend, named, frozenset(ends), adds_bos(file))


def _vocabulary(keys: Keys, tokens: Tokens) -> dict[str, int]:
    """The id of each text, without the fillers for an embedding's spare rows."""
    used = [(text, token) for token, text in enumerate(tokens.texts) if text and tokens.kinds[token] != UNUSED]
    vocabulary = dict(used)
    if len(vocabulary) < len(used):
        twice = next(text for text, token in used if vocabulary[text] != token)
        raise damaged(keys.path, f"it has the token {twice!r:.80} twice")
    if not vocabulary:
        raise damaged(keys.path, "its vocabulary is empty")
    return vocabulary


def _byte_level(keys: Keys, vocabulary: dict[str, int], rule: Splitting) -> Tokenizer:
    backend = Tokenizer(models.BPE(vocabulary, list(_listed_merges(keys, vocabulary)), ignore_merges=rule.whole_words))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*cuts, to_bytes]), decoders.ByteLevel()
    return backend


def _with_byte_fallback(vocabulary: dict[str, int], merges: list[tuple[str, str]], *, leading_space: bool) -> Tokenizer:
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    lead, strip = ([normalizers.Prepend(_SPACE)], [decoders.Strip(" ", 1, 0)]) if leading_space else ([], [])
    backend.normalizer = normalizers.Sequence([*lead, normalizers.Replace(" ", _SPACE)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return backend


def _listed_merges(keys: Keys, vocabulary: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    for merge in keys.texts("merges"):
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if cut > 0 and left in vocabulary and right in vocabulary and left + right in vocabulary:
            yield left, right


def _merges_by_score(keys: Keys, tokens: Tokens, vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair whose result scores highest. Of equals, as in a run of spaces, it takes the
    leftmost, and that is the one whose left part has grown longest."""
    scores = keys.numbers("scores", len(tokens.texts))
    if len(scores) != len(tokens.texts):
        raise keys.wrong("scores", f"a score for each of the {len(tokens.texts)} tokens")
    if len({score for score, kind in zip(scores, tokens.kinds, strict=True) if kind == NORMAL}) == 1:
        # A conversion from tokenizer.json has no real scores. They fall with the id, and are lowest for runs of spaces.
        scores = [-token if text.strip(_SPACE) else -len(scores) for token, text in enumerate(tokens.texts)]
    ranked = [
        (-scores[token], -cut, text)
        for text, token in vocabulary.items()
        if tokens.kinds[token] not in (CONTROL, UNKNOWN, BYTE) and len(text) <= _LONGEST_PIECE
        for cut in range(1, len(text))
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    return [(text[:-cut], text[-cut:]) for _, cut, text in sorted(ranked)]


def _named_ids(keys: Keys, tokens: Tokens, usual: Mapping[str, int]) -> dict[str, int]:
    """The ids that have a key of their own. Converters write -1, or its unsigned form, for one that is missing."""
    names = ("bos", "eos", "eot", "eom", "padding", "unknown")
    ids = {name: keys.count(f"{name}_token_id", usual.get(name, -1), minimum=-1, most=2**32) for name in names}
    return {name: n for name, n in ids.items() if 0 <= n < len(tokens.texts) and tokens.kinds[n] != UNUSED}


def _ends_by_text(tokens: Tokens, vocabulary: Mapping[str, int]) -> set[int]:
    ends = {text for text in _ENDS if text in vocabulary}
    ends |= {text for text in _ENDS_IF_CONTROL if text in vocabulary and tokens.kinds[vocabulary[text]] == CONTROL}
    if ends & {"<|call|>", "<|calls|>"}:  # a reply has several messages there
        ends.discard("<|end|>")
    if "<eos>" in ends:
        ends.discard("</s>")
    return {vocabulary[text] for text in ends}


def _added(tokens: Tokens, controls: set[int], strips: bool) -> Iterator[AddedToken]:
    """The tokens that are found in a text before it is cut. With `strips`, they take the spaces after them."""
    for token, (text, kind) in enumerate(zip(tokens.texts, tokens.kinds, strict=True)):
        if text and (kind == ADDED or token in controls):
            rstrip = strips and text not in ("<unk>", "<s>", "<|endoftext|>")
            yield AddedToken(text, rstrip=rstrip, normalized=False, special=token in controls)
