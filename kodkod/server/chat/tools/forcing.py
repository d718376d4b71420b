"""Making a model call a tool, even one that was never taught to."""

from collections.abc import Sequence

from kodkod.engine.types import Constraint
from kodkod.server.chat.tools.format import Format
from kodkod.server.chat.tools.json_calls import for_prompt
from kodkod.server.chat.tools.schema import Tool


def call_grammar(form: Format, tools: Sequence[Tool], several: bool, answer: str | None = None) -> Constraint:
    """A reply of nothing but calls; or, given the JSON schema of an `answer`, either that or such an answer."""
    calls = r'"\n"{0,2} calls'  # as templates write after a block of thought
    start = [f"start: {calls}"] if answer is None else [f"start: {calls} | answer", f"answer: %json {answer}"]
    return Constraint("lark", "\n".join([*start, *form.rules(tools, several)]))


def description(form: Format, tools: Sequence[Tool]) -> str:
    """For a prompt whose template does not tell the model how to write a call in this format."""
    listing = "\n".join(for_prompt(tool.function) for tool in tools)
    sample = form.write("function_name", {"argument_name": "value"})
    return f"You have these functions:\n{listing}\n\nReply by calling one of them, in this form:\n{sample}"
