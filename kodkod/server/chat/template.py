"""Finding a model's chat template and rendering it. Templates arrive with downloads, so they run in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kodkod.errors import KodkodError
from kodkod.files import is_present, read_text

USER_TEMPLATES = Path("templates")


@dataclass(frozen=True)
class ChatTemplate:
    """Jinja source, compiled on first use so that a model with a broken template can still complete plain text."""

    source: str
    special_tokens: Mapping[str, str]
    tool_source: str | None = None  # used instead when tools are offered

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for messages in OpenAI's shape. It holds whatever BOS the template writes: add none."""
        plain = [_plain_message(message) for message in messages]
        for message in plain:
            # OpenAI's newer name for the system role. Templates that predate it refuse the message, or drop it.
            if message.get("role") == "developer" and "developer" not in self.source:
                message["role"] = "system"
        context = {
            "documents": None,
            **self.special_tokens,
            **(variables or {}),
            "messages": plain,
            "tools": list(tools) if tools else None,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return (self._for_tools if tools else self._for_chat).render(context)
        except KodkodError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way that Python can
            raise KodkodError(f"The chat template could not render these messages: {error}") from error

    def syntax_fault(self) -> str | None:
        """Why no conversation can be rendered, if that is so."""
        try:
            _ = self._for_chat
        except KodkodError as error:
            return str(error)
        return None

    @cached_property
    def _for_chat(self) -> jinja2.Template:
        return _compile(self.source)

    @cached_property
    def _for_tools(self) -> jinja2.Template:
        return _compile(self.tool_source) if self.tool_source else self._for_chat


def load_template(folder: Path, special_tokens: Mapping[str, str], name: str | None = None) -> ChatTemplate | None:
    """The model's default template, or None if it has none. A name picks `templates/NAME.jinja` or a named template."""
    sources = _model_templates(folder)
    if name is None:
        if "default" not in sources:
            return None
        return ChatTemplate(sources["default"], special_tokens, sources.get("tool_use"))
    sources |= _templates_in(USER_TEMPLATES)
    source = sources.get(name.removesuffix(".jinja"))
    if source is None:
        choices = f"Choose from {', '.join(sorted(sources))}, or save" if sources else "Save"
        raise KodkodError(f"There is no chat template named '{name}'. {choices} it as {USER_TEMPLATES}/NAME.jinja.")
    return ChatTemplate(source, special_tokens)


def _model_templates(folder: Path) -> dict[str, str]:
    """Sources by name. Each place overrides those before it."""
    sources = _templates_in_json(folder / "tokenizer_config.json") | _templates_in_json(folder / "chat_template.json")
    sources |= _templates_in(folder / "additional_chat_templates")
    for path in (folder / "chat_template.jinja", folder / "tabby_template.jinja"):
        if is_present(path):
            sources["default"] = read_text(path)
    return sources


def _templates_in(directory: Path) -> dict[str, str]:
    return {path.stem: read_text(path) for path in directory.glob("*.jinja")}


def _templates_in_json(path: Path) -> dict[str, str]:
    if not is_present(path):
        return {}
    try:
        entry = json.loads(read_text(path)).get("chat_template") or []
        if isinstance(entry, str):
            return {"default": entry}
        return dict(entry) if isinstance(entry, dict) else {item["name"]: item["template"] for item in entry}
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise KodkodError(f"{path} is damaged ({error}). Download it again.") from error


class _Arguments(dict[str, Any]):
    """A tool call's arguments: a mapping to templates that loop over them, JSON text to those that print or join."""

    def __str__(self) -> str:
        return _to_json(self)

    def __add__(self, other: str) -> str:
        return str(self) + other

    def __radd__(self, other: str) -> str:
        return other + str(self)


def _plain_message(message: Mapping[str, Any]) -> dict[str, Any]:
    """What templates expect: content as one string, and no empty fields, since they test for a field's presence."""
    plain = {key: value for key, value in message.items() if value is not None}
    plain["content"] = _text(plain.get("content", ""))
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = [_plain_call(call) for call in calls]
    return plain


def _text(content: str | Sequence[Mapping[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if not isinstance(part.get("text"), str):
            raise KodkodError(f"A message has a part of type '{part.get('type')}', but only text is supported.")
    return "".join(part["text"] for part in content)


def _plain_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = call.get("function")
    if not isinstance(function, Mapping):
        return call
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return call  # models do write broken JSON, and clients send it back
    if not isinstance(arguments, Mapping):
        return call
    return {**call, "function": {**function, "arguments": _Arguments(arguments)}}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and only has to render its body here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json  # Jinja's own sorts keys and escapes for HTML
    functions = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    try:
        return environment.from_string(source, functions)
    except jinja2.TemplateSyntaxError as error:
        raise KodkodError(
            f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). "
            "Put a working one in chat_template.jinja in the model's folder."
        ) from error


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(reason: str) -> NoReturn:
    raise KodkodError(f"The model's chat template refused these messages: {reason}")
