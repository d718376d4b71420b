"""The rules that cut a text into words before byte-level BPE. A GGUF has only a name for its rule, in `pre`."""

from dataclasses import dataclass

from kodkod.checkpoint.gguf.keys import Keys
from kodkod.errors import KodkodError

_ENDINGS = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD, _DIGIT, _DIGITS = r"[^\r\n\p{L}\p{N}]?", r"\p{N}", r"\p{N}{1,3}"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)"
_QWEN35 = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_DEEPSEEK = (
    _DIGITS,
    r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",  # Chinese characters and kana
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
# Capitals and small letters as llama.cpp tells them apart: only ASCII's, or for Cohere's rule not at all.
_NO_CASES = r"[\p{L}\p{M}]", r"[\p{L}\p{M}]"
_ASCII_CASES = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is a token is taken without merging
    adds_bos: bool = False  # unless the file says


def _by_letters(digits: str, signs: str = rf"{_SIGNS}[\r\n]*") -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{digits}|{signs}|{_SPACES}"


def _by_case(cases: tuple[str, str], digits: str, ending: str = f"{_ENDINGS}?") -> str:
    upper, lower = cases
    return rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}|{digits}|{_SIGNS}[\r\n/]*|{_SPACES}"


_RULES = {
    "gpt-2 phi-2 olmo exaone4 granite-docling mellum trillion a.x-4.0 gigachat": Splitting((_GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b": Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0": Splitting((_by_letters(_DIGITS),), whole_words=True, adds_bos=True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_by_letters(_DIGITS),)),
    "deepseek-v3 hunyuan-dense": Splitting(_DEEPSEEK),
    "glm4": Splitting((_by_letters(_DIGITS),), whole_words=True),
    "qwen2 deepseek-r1-qwen solar-open megrez kormo": Splitting((_by_letters(_DIGIT),)),
    "qwen35": Splitting((_QWEN35,)),
    "seed-coder": Splitting((_by_letters(_DIGIT, _SIGNS),)),
    "tekken pixtral": Splitting((_by_case(_ASCII_CASES, _DIGIT, ""),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2": Splitting((_by_case(_ASCII_CASES, _DIGITS),)),
    "tiny_aya cohere2moe": Splitting((r"\d{1,3}(?=(?:\d{3})*\b)", _by_case(_NO_CASES, _DIGITS))),
}
SPLITTINGS = {name: rule for names, rule in _RULES.items() for name in names.split()}


def splitting_of(file: Keys) -> Splitting | None:
    """The rule of a byte-level tokenizer, or None for SentencePiece and its kin. Any other tokenizer is refused."""
    keys = file.under("tokenizer.ggml.")
    kind, name = keys.text("model"), keys.text("pre", "default")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise KodkodError(
            f"{keys.path} has a tokenizer of the kind '{kind:.80}', and only gpt2, llama and gemma4 are read. "
            "Use another format of the model."
        )
    for key in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"):
        keys.only(key, False)
    if kind != "gpt2" or name == "gemma4":
        return None
    if name not in SPLITTINGS:
        fault = (
            "does not name its tokenizer pattern" if name == "default" else f"has the tokenizer pattern '{name:.80}'"
        )
        raise KodkodError(
            f"{keys.path} {fault} in tokenizer.ggml.pre, and a guess would give wrong tokens. Use another conversion "
            f"or format of the model. The known patterns are: {', '.join(sorted(SPLITTINGS))}."
        )
    return SPLITTINGS[name]
