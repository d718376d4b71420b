"""Telling a model about its tools, where its template does not."""

from collections.abc import Sequence

from kodkod.chat.tools.format import ToolFormat
from kodkod.chat.tools.json_calls import for_prompt
from kodkod.chat.tools.schema import Tool


def demand(form: ToolFormat, tools: Sequence[Tool]) -> str:
    """Instructions to call one of the tools now."""
    lines = "\n".join(map(_schema, tools))
    return f"You have these functions:\n{lines}\n\nReply by calling one of them, in this form:\n{_sample(form)}"


def offer(form: ToolFormat, tools: Sequence[Tool]) -> str:
    """Instructions that leave the choice to the model."""
    lines = "\n".join(map(_schema, tools))
    return (
        f"You have these functions:\n{lines}\n\nIf you need one, call it in this form and wait for its result:\n"
        f"{_sample(form)}\nOtherwise, answer as usual."
    )


def _sample(form: ToolFormat) -> str:
    return form.write("function_name", {"argument_name": "value"})


def _schema(tool: Tool) -> str:
    return for_prompt(tool.function)
