"""Whether a GGUF's prompts open with BOS, and its chat templates, which may leave that to the runtime."""

from kodkod.checkpoint.gguf.keys import Keys
from kodkod.checkpoint.gguf.model import GgufModel
from kodkod.text.gguf.patterns import splitting_of

_TEMPLATE = "tokenizer.chat_template"
_BOS = "{{ bos_token }}{# as the file's keys ask #}\n"  # a line of its own, so that the next is trimmed as before


def adds_bos(file: Keys) -> bool:
    keys, rule = file.under("tokenizer.ggml."), splitting_of(file)
    if rule is None and keys.text("model") != "llama":
        return True  # Gemma 4's early files say otherwise, and the model writes nonsense without it
    return keys.flag("add_bos_token", rule is None or rule.adds_bos)


def chat_templates(model: GgufModel) -> dict[str, str]:
    """The templates by name. The usual one is `default`. llama.cpp adds BOS to a chat too, so exporters drop it."""
    names = {key.removeprefix(f"{_TEMPLATE}."): key for key in model.values if key.startswith(f"{_TEMPLATE}.")}
    keys = model.keys
    sources = {name: source for name, key in ({"default": _TEMPLATE} | names).items() if (source := keys.text(key, ""))}
    return {name: _BOS * ("bos_token" not in source and adds_bos(keys)) + source for name, source in sources.items()}
