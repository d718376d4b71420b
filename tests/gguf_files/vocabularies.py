"""Small vocabularies of each kind, and llama.cpp's tokens for varied text in them.

They are trained on that text without cutting it into words, so a wrong cut shows as a token that spans it. To write
them again, with llama-cpp-python and sentencepiece installed:

    python -m tests.gguf_files.vocabularies
"""

# ruff: noqa: RUF001

import io
import json
import lzma
import tempfile
from pathlib import Path

from kodkod.text.gguf.patterns import SPLITTINGS
from tests.gguf_files.editing import rewrite
from tests.gguf_files.samples import DATA, unpacked
from tests.tiny import ABSENT

RECORD = DATA / "vocabularies.json.xz"
TEXTS = [
    "The quick brown fox. It's what they'RE for, isn't it? I'll say we'd've won: DON'T!",
    " leading and  double   spaces,\ttabs\t\tand trailing ones   ",
    "lines\nand\n\nmore\r\n\r\n  \n \n\n\n\n\n\n\nend.\n/usr/bin/\n//\n",
    "def parseHTTPResponse(x_1, *args):\n        return {'a': [1, 22, 333]}  # camelCaseWord\n" + " " * 37 + "x",
    "3.14159 and 1234567890 or 1,000,000; v2.0b17 ½ ² Ⅷ ٣٤٥٦٧ 12abc 7777 77777",
    "Größe, naïve café, ÉCOLE Élève, İstanbul'da, tiếng Việt, e\u0301te\u0301",
    "Привет, мир! ЭтоВерблюд МОСКВА. Γειά σου Κόσμε.",
    "你好，世界。明天见！日本語のテキストとカタカナ。한국어 문장입니다.",
    "مرحبًا بالعالم. שָׁלוֹם עולם. नमस्ते दुनिया, हिन्दी। สวัสดีชาวโลก ที่นี่ தமிழ்",
    "🙂👩‍👩‍👧 🇫🇷!!! ... --> a\u00a0b\u3000c\u2028d\u200be $+<=>^~|` @#&",
    "x<s>first<|im_end|>\n second <tool_call>{}</tool_call><|im_end|> </s>x",
    "\n",
    " ",
]
UNSEEN = ["Zażółć gęślą jaźń 🦊 ꙮ 𝔘𝔫𝔦 the lines and spaces of Москва"]  # mostly spelled in bytes
_ADDED = {"<s>": 3, "</s>": 3, "<|im_end|>": 3, "<tool_call>": 4, "</tool_call>": 4}
_OWN = ("pre", "merges", "bos_token_id", "padding_token_id", "add_bos_token", "add_eos_token")

CASES = {f"gpt2 {name}": ("gpt2", {"pre": name}) for name in SPLITTINGS} | {
    "llama": ("llama", {}),
    "llama, no leading space": ("llama", {"add_space_prefix": False, "add_bos_token": False}),
    "llama, as Phi-3": ("llama", {"general.name": "Phi-3-mini"}),
    "gemma4": ("gemma4", {"add_bos_token": False}),
}


def with_vocabulary(source, target, vocabulary):
    """A copy of a sample with other keys under tokenizer.ggml."""
    keys = dict.fromkeys(_OWN, ABSENT) | vocabulary
    return rewrite(source, target, {key if "." in key else f"tokenizer.ggml.{key}": x for key, x in keys.items()})


def recorded():
    return json.loads(lzma.decompress(RECORD.read_bytes()))


def _finished(kind, tokens, kinds, **keys):
    added = {text: each for text, each in _ADDED.items() if text not in tokens}
    tokens, kinds = [*tokens, *added, "[PAD9]"], [*kinds, *added.values(), 5]
    ids = {"bos_token_id": tokens.index("<s>"), "eos_token_id": tokens.index("</s>")}
    if "scores" in keys:
        keys["scores"] += [-1000.0] * (len(added) + 1)
    return {"model": kind, "tokens": tokens, "token_type": kinds, **ids, **keys}


def _trained(tokenizer, texts, **options):
    from tokenizers import trainers

    trainer = trainers.BpeTrainer(vocab_size=2000, max_token_length=7, show_progress=False, **options)
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(pair) for pair in model["merges"]]


def _train():
    import sentencepiece
    from tokenizers import Tokenizer, models, pre_tokenizers

    texts = [text for text in TEXTS if "<s>" not in text]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = _trained(tokenizer, texts, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokens.append("Ġtrailing")  # no merge leads to it, so only a rule that takes whole words finds it
    yield _finished("gpt2", tokens, [1] * len(tokens), merges=merges)

    lines = [line.replace(" ", "▁") for text in texts for line in text.split("\n")] + ["\n" * 7]
    tokens, merges = _trained(Tokenizer(models.BPE()), lines)
    raw = [f"<0x{byte:02X}>" for byte in range(256)]
    yield _finished("gemma4", raw + tokens, [6] * 256 + [1] * len(tokens), merges=merges)

    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
    options |= {"model_type": "bpe", "vocab_size": 900, "byte_fallback": True, "character_coverage": 1.0}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=(file := io.BytesIO()), **options
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    ids, runs = range(model.vocab_size()), ["▁" * count for count in range(2, 17)]  # tied, as in Llama 2
    kinds = [2 if model.is_unknown(n) else 3 if model.is_control(n) else 6 if model.is_byte(n) else 1 for n in ids]
    tokens, scores = [*map(model.id_to_piece, ids), *runs], [*map(model.get_score, ids), *[-1e9] * len(runs)]
    tokens, kinds, scores = [*tokens, "<|endoftext|>"], [*kinds, *[1] * len(runs), 3], [*scores, 0.0]
    yield _finished("llama", tokens, kinds, scores=scores)


def main():
    import llama_cpp

    vocabularies, tokens = {each["model"]: each for each in _train()}, {}
    with tempfile.TemporaryDirectory() as scratch:
        source = unpacked("qwen3", Path(scratch))
        for name, (kind, keys) in CASES.items():
            path = with_vocabulary(source, Path(scratch, "copy.gguf"), vocabularies[kind] | keys)
            settings = llama_cpp.llama_model_default_params()
            settings.vocab_only = True
            model = llama_cpp._internals.LlamaModel(path_model=str(path), params=settings, verbose=False)
            tokens[name] = [model.tokenize(text.encode(), add_bos=True, special=True) for text in TEXTS + UNSEEN]
    RECORD.write_bytes(lzma.compress(json.dumps({"vocabularies": vocabularies, "tokens": tokens}).encode()))


if __name__ == "__main__":
    main()
