"""The known formats of tool calls, and detecting a template's."""

from kodkod.chat.tools.format import ToolFormat
from kodkod.chat.tools.formats.cohere import COHERE, COMMAND_R
from kodkod.chat.tools.formats.gemma4 import GEMMA4
from kodkod.chat.tools.formats.glm import GLM
from kodkod.chat.tools.formats.glm4 import GLM4
from kodkod.chat.tools.formats.harmony import HARMONY
from kodkod.chat.tools.formats.hermes import HERMES
from kodkod.chat.tools.formats.lists import APERTUS, HYPERCLOVAX, NEMOTRON, PHI4
from kodkod.chat.tools.formats.llama3 import LLAMA3
from kodkod.chat.tools.formats.mistral import MISTRAL, MISTRAL_OLD
from kodkod.chat.tools.formats.muse import MUSE
from kodkod.chat.tools.formats.olmo3 import OLMO3
from kodkod.chat.tools.formats.qwen3_coder import QWEN3_CODER, SEED

# In the order of detection: a format comes before those whose signs are among its own.
TOOL_FORMATS = {
    form.name: form
    for form in (
        *(QWEN3_CODER, GLM, HERMES, MISTRAL, MISTRAL_OLD, NEMOTRON, LLAMA3, PHI4, GLM4),
        *(APERTUS, COHERE, COMMAND_R, GEMMA4, HARMONY, HYPERCLOVAX, MUSE, OLMO3, SEED),
    )
}
ALIASES = {
    **dict.fromkeys(("qwen3_5", "step3_5", "step3_7"), QWEN3_CODER),
    **dict.fromkeys(("glm4_6", "glm4_7", "laguna", "poolside_v1"), GLM),
    "glimmer": MUSE,
}


def format_named(name: str) -> ToolFormat | None:
    return TOOL_FORMATS.get(name) or ALIASES.get(name)


def detect_format(source: str) -> ToolFormat | None:
    source = source.replace('\\"', '"')
    return next((form for form in TOOL_FORMATS.values() if all(sign in source for sign in form.signs)), None)
