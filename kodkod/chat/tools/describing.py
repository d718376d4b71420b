"""Telling a model about its tools, where its template does not."""

import re
from collections.abc import Iterator, Sequence

from kodkod.chat.tools.format import ToolFormat
from kodkod.chat.tools.json_calls import for_prompt
from kodkod.chat.tools.schema import Tool

_FIRST_SENTENCE = re.compile(r"\s*(.{0,160}?[.!?](?=\s|$)|.{0,160})")


def demand(form: ToolFormat, tools: Sequence[Tool]) -> str:
    """Instructions to call one of the tools now."""
    lines = "\n".join(map(_schema, tools))
    return f"You have these functions:\n{lines}\n\nReply by calling one of them, in this form:\n{_sample(form)}"


def offers(form: ToolFormat, tools: Sequence[Tool]) -> Iterator[str]:
    """Instructions that leave the choice to the model: with whole schemas, then summaries, then signatures."""
    for line in (_schema, _summary, _signature):
        lines = "\n".join(map(line, tools))
        yield (
            f"You have these functions:\n{lines}\n\nIf you need one, call it in this form and wait for its result:\n"
            f"{_sample(form)}\nOtherwise, answer as usual."
        )


def _sample(form: ToolFormat) -> str:
    return form.write("function_name", {"argument_name": "value"})


def _schema(tool: Tool) -> str:
    return for_prompt(tool.function)


def _summary(tool: Tool) -> str:
    """Such as `weather(city: string, days?: integer) The forecast.`"""
    required = tool.parameters.get("required")
    needed = set(map(str, required)) if isinstance(required, list) else set()
    arguments = (
        f"{key}{'' if key in needed else '?'}: {'|'.join(sorted(tool.kinds_of(key))) or 'any'}"
        for key in dict.fromkeys(tool.argument_names)
    )
    sentence = _FIRST_SENTENCE.match(str(tool.function["description"]))
    return f"{tool.name}({', '.join(arguments)}) {sentence[1] if sentence else ''}".rstrip()


def _signature(tool: Tool) -> str:
    return f"{tool.name}({', '.join(dict.fromkeys(tool.argument_names))})"
