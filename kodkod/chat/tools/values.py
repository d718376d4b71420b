"""From the text of a value between tags to its JSON. The tool's schema tells `12345` from `"12345"`."""

import ast
import json
import re
from contextlib import suppress

from kodkod.chat.tools.json_calls import call_json, mended
from kodkod.chat.tools.schema import kind_of

LONGEST_PYTHON = 2**16
PYTHON_FAULTS = (ValueError, TypeError, SyntaxError, MemoryError, OverflowError, RecursionError)

# A string that is not closed matches too, or each quote in it would start another scan to the end.
_PYTHON_STRING = re.compile(r"""'(?:\\.|[^'\\])*'?|"(?:\\.|[^"\\])*"?""", re.DOTALL)


def typed(text: str, kinds: set[str]) -> str:
    """The JSON for a value that may have these types, or any if none is given. Other text stays a string."""
    word = text.strip()
    if kinds == {"string"} or ("string" in kinds and word != text):
        return call_json(text)
    with suppress(*PYTHON_FAULTS):
        value = parsed(word, python="string" not in kinds and bool(kinds & {"array", "object"}))
        kind = kind_of(value)
        allowed = kind in kinds or (kind == "integer" and "number" in kinds)
        if "string" not in kinds or (allowed and kind != "string"):
            return call_json(value)
    return call_json(text)


def parsed(word: str, *, python: bool) -> object:
    """A value in JSON or, if `python`, in Python's notation. Raises one of `PYTHON_FAULTS` if it is neither."""
    with suppress(ValueError):
        return json.loads(word)
    with suppress(ValueError):
        return json.loads(mended(word))
    if not python or len(word) > LONGEST_PYTHON:
        raise ValueError
    # Qwen3-Coder's first template writes lists and objects as Python prints them, and so does the model.
    return ast.literal_eval(_PYTHON_STRING.sub(lambda string: string[0].replace("\n", r"\n"), word))
