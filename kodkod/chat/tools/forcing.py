"""Making a model call a tool, even one that was never taught to, and holding its calls to their schemas."""

import copy
from collections.abc import Callable, Sequence

from kodkod.chat.tools.format import ToolFormat
from kodkod.chat.tools.lark import ANY_TEXT, literal
from kodkod.chat.tools.schema import Tool
from kodkod.errors import KodkodError
from kodkod.protocol.types import Constraint
from kodkod.text.constraints.schemas import loosen


def call_grammar(form: ToolFormat, tools: Sequence[Tool], several: bool) -> Constraint:
    """The grammar of a reply that is nothing but calls."""
    start = r'start: "\n"{0,2} calls'  # as templates write after a block of thought
    return Constraint("lark", "\n".join([start, *form.rules(tools, several)]), own=True)


def strict_grammar(form: ToolFormat, tools: Sequence[Tool], other_tags: Sequence[str] = ()) -> Constraint:
    """The grammar of any reply in which each call of these tools fits its schema, from the tool's name on."""
    tags = "".join([*form.markup, *other_tags])  # a special token comes only if it is named
    return Constraint(
        "lark", "\n".join([f"start: held* {ANY_TEXT}", f"// {literal(tags)}", *form.held(tools)]), own=True
    )


def enforceable(tool: Tool, warn: Callable[[str], None]) -> Tool:
    """The tool with only what a grammar can hold it to. One that is strict must have nothing else."""
    parameters = copy.deepcopy(tool.parameters)
    try:
        dropped = " or ".join(sorted(loosen(parameters, exact=tool.strict)))
    except ValueError as error:
        raise KodkodError(f"The parameters of '{tool.name}' cannot be used: {error}.") from error
    if dropped and tool.strict:
        raise KodkodError(f"'{tool.name}' is strict, but no grammar can enforce its {dropped}. Remove that, or strict.")
    if dropped:
        warn(f"No grammar can enforce a tool's {dropped}, so its calls are held only to the rest of its schema.")
    return Tool(tool.name, {**tool.function, "parameters": parameters})


def unchecked(tool: Tool) -> Tool:
    """The tool with only the names of its arguments."""
    names = {"properties": {key: {} for key in tool.argument_names}, "additionalProperties": not tool.argument_names}
    return Tool(tool.name, {**tool.function, "parameters": names})
