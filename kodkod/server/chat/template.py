"""Finding a model's chat template and rendering it. Templates arrive with downloads, so they run in a sandbox."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from kodkod.server.chat.messages import plain_messages, shorten_ids

USER_TEMPLATES = Path("templates")

# Many fine-tunes were trained on it but ship no template, or their base model's.
_CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class UnknownTemplate(KodkodError):
    pass


@dataclass(frozen=True)
class ChatTemplate:
    """Jinja source, compiled on first use so that a model with a broken template can still complete plain text."""

    source: str
    special_tokens: Mapping[str, str]
    tool_source: str | None = None  # used instead when tools are offered
    name: str = "default"  # as it was chosen, or else the stem of the file that it came from

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for messages in OpenAI's shape. It holds whatever BOS the template writes: add none."""
        plain = plain_messages(messages)
        if "[TOOL_CALLS]" in self.source:
            shorten_ids(plain)
        for message in plain:
            # OpenAI's newer name for the system role. Templates that predate it refuse the message, or drop it.
            if message.get("role") == "developer" and "developer" not in self.source:
                message["role"] = "system"
        context = {
            "documents": None,
            "functions": [tool.get("function", tool) for tool in tools] if tools else None,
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
    def reads_tools(self) -> bool:
        """Whether the template tells the model about the tools on offer."""
        names = _parse(self.tool_source or self.source).find_all(nodes.Name)
        return any(name.name in ("tools", "functions") and name.ctx == "load" for name in names)

    @cached_property
    def stop_strings(self) -> tuple[str, ...]:
        """Templates that were written for TabbyAPI may list some."""
        for assignment in _parse(self.source).find_all(nodes.Assign) if "stop_strings" in self.source else ():
            match assignment:
                case nodes.Assign(target=nodes.Name(name="stop_strings"), node=nodes.List(items=items)):
                    values = [item.value for item in items if isinstance(item, nodes.Const)]
                    return tuple(value for value in values if value and isinstance(value, str))
        return ()

    @cached_property
    def _for_chat(self) -> jinja2.Template:
        return _compile(self.source)

    @cached_property
    def _for_tools(self) -> jinja2.Template:
        return _compile(self.tool_source) if self.tool_source else self._for_chat


def load_template(folder: Path, special_tokens: Mapping[str, str], name: str | None = None) -> ChatTemplate | None:
    """The model's default template, or None if it has none. A name picks `templates/NAME.jinja` or a named template."""
    sources, origin = _model_templates(folder)
    if name is None:
        if "default" not in sources:
            return None
        return ChatTemplate(sources["default"], special_tokens, sources.get("tool_use"), origin)
    sources = {"chatml": _CHATML} | sources | _templates_in(USER_TEMPLATES)
    source = sources.get(name.removesuffix(".jinja"))
    if source is None:
        choices = f"Choose from {', '.join(sorted(sources))}, or save it as {USER_TEMPLATES}/NAME.jinja"
        raise UnknownTemplate(f"There is no chat template named '{name}'. {choices}.")
    return ChatTemplate(source, special_tokens, name=name.removesuffix(".jinja"))


def user_template_names() -> list[str]:
    return sorted(path.stem for path in USER_TEMPLATES.glob("*.jinja"))


def _model_templates(folder: Path) -> tuple[dict[str, str], str]:
    """Sources by name, and the stem of the file that the default came from. Each place overrides those before it."""
    places = {file: _templates_in_json(folder / file) for file in ("tokenizer_config.json", "chat_template.json")}
    places["default.jinja"] = _templates_in(folder / "additional_chat_templates")
    for file in ("chat_template.jinja", "tabby_template.jinja"):
        if is_present(folder / file):
            places[file] = {"default": read_text(folder / file)}
    origins = [Path(file).stem for file, found in places.items() if "default" in found]
    return {name: source for found in places.values() for name, source in found.items()}, origins[-1] if origins else ""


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


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and only has to render its body here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json  # Jinja's own sorts keys and escapes for HTML
    return environment


@contextmanager
def _syntax_reported() -> Iterator[None]:
    try:
        yield
    except jinja2.TemplateSyntaxError as error:
        raise KodkodError(
            f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). "
            "Put a working one in chat_template.jinja in the model's folder."
        ) from error


def _parse(source: str) -> nodes.Template:
    with _syntax_reported():
        return _environment().parse(source)


def _compile(source: str) -> jinja2.Template:
    functions = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    with _syntax_reported():
        return _environment().from_string(source, functions)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(reason: str) -> NoReturn:
    raise KodkodError(f"The model's chat template refused these messages: {reason}")
