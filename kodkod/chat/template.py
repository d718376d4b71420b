"""Finding a model's chat template, and what it is given to render."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import nodes

from kodkod.chat import renderers
from kodkod.chat.fitting.quirks import in_own_fields, reopened
from kodkod.chat.framing import Framing, detect_framing
from kodkod.chat.messages import Message, plain_messages, shorten_ids
from kodkod.chat.sandbox import check_syntax, parse_template
from kodkod.checkpoint.folder import NAMED_TEMPLATES
from kodkod.checkpoint.gguf.files import gguf_at
from kodkod.errors import KodkodError
from kodkod.system.files import is_present, read_optional_json, read_text
from kodkod.text.gguf.opening import chat_templates

USER_TEMPLATES = Path("templates")

# Many fine-tunes were trained on it but ship no template, or their base model's.
_CHATML = (
    "{% set stop_strings = ['<|im_start|>', '<|im_end|>'] %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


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
        """The prompt for messages in OpenAI's shape. It holds whatever BOS the template writes: add none.

        Any control token in the messages stays one, so a client's messages go through `Writer` instead.
        """
        return self.fill(plain_messages(messages), tools or (), variables or {}, add_generation_prompt)

    def fill(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
    ) -> str:
        """Like `render`, for messages that are in the shape that the template expects."""
        plain, functions = self.with_known_roles(messages), [tool.get("function", tool) for tool in tools]
        if self.framing:
            plain = in_own_fields(plain, self.words, self.framing)
        if "[TOOL_CALLS]" in self.source:
            shorten_ids(plain)
        if tools and self._reads_tools_from_system_turn:
            system = plain.pop(0) if plain and plain[0].get("role") == "system" else {"role": "system", "content": ""}
            plain.insert(0, {**system, "tools": json.dumps(functions, ensure_ascii=False)})
        context = {
            "documents": None,
            "functions": functions or None,
            **self.special_tokens,
            **variables,
            "messages": plain,
            "tools": list(tools) if tools else None,
            "add_generation_prompt": add_generation_prompt,
        }
        prompt = renderers.render(self.source_for(tools), context)
        return reopened(prompt, self.framing) if add_generation_prompt else prompt

    def with_known_roles(self, messages: Sequence[Message]) -> list[Message]:
        """Copies of the messages. A template that predates OpenAI's newer name for the system role gets the older."""
        known = "developer" in self.source
        return [
            {**turn, "role": "system"} if turn.get("role") == "developer" and not known else dict(turn)
            for turn in messages
        ]

    @property
    def all_source(self) -> str:
        """The text in which to look for what either of the two sources writes."""
        return self.source + (self.tool_source or "")

    def source_for(self, tools: Sequence[object]) -> str:
        return self.tool_source if tools and self.tool_source else self.source

    def syntax_fault(self) -> str | None:
        """The template's syntax error, if it has one."""
        try:
            check_syntax(self.source)
        except KodkodError as error:
            return str(error)
        return None

    @cached_property
    def framing(self) -> Framing | None:
        return detect_framing(self.all_source)

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names that the template reads."""
        trees = [parse_template(source) for source in (self.source, self.tool_source) if source]
        return frozenset(name.name for tree in trees for name in tree.find_all(nodes.Name) if name.ctx == "load")

    @cached_property
    def reads_tools(self) -> bool:
        """Whether the template tells the model about the tools on offer."""
        return self._reads_tool_variable or self._reads_tools_from_system_turn

    @cached_property
    def words(self) -> frozenset[str]:
        """The strings and attributes that the template spells out: all that it can look for in what it is given."""
        trees = [parse_template(source) for source in (self.source, self.tool_source) if source]
        strings = (node.value for tree in trees for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
        return frozenset([*strings, *(node.attr for tree in trees for node in tree.find_all(nodes.Getattr))])

    @cached_property
    def _reads_tool_variable(self) -> bool:
        names = parse_template(self.tool_source or self.source).find_all(nodes.Name)
        return any(name.name in ("tools", "functions") and name.ctx == "load" for name in names)

    @property
    def _reads_tools_from_system_turn(self) -> bool:
        """Whether the template wants the tools as JSON text in the system turn, as Phi-4-mini's does."""
        return "tools" in self.words and not self._reads_tool_variable

    @cached_property
    def stop_strings(self) -> tuple[str, ...]:
        """The stop strings that the template sets, as one that was written for TabbyAPI may."""
        for assignment in parse_template(self.source).find_all(nodes.Assign) if "stop_strings" in self.source else ():
            match assignment:
                case nodes.Assign(target=nodes.Name(name="stop_strings"), node=nodes.List(items=items)):
                    values = [item.value for item in items if isinstance(item, nodes.Const)]
                    return tuple(value for value in values if value and isinstance(value, str))
        return ()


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
        raise KodkodError(f"There is no chat template named '{name}'. {choices}.")
    return ChatTemplate(source, special_tokens, name=name.removesuffix(".jinja"))


def user_template_names() -> list[str]:
    return sorted(path.stem for path in USER_TEMPLATES.glob("*.jinja"))


def _model_templates(folder: Path) -> tuple[dict[str, str], str]:
    """Sources by name, and the stem of the file that the default came from. Each place overrides those before it."""
    places = {file: _templates_in_json(folder / file) for file in ("tokenizer_config.json", "chat_template.json")}
    if model := gguf_at(folder):
        places = {"gguf": chat_templates(model)}
    places["default.jinja"] = _templates_in(folder / NAMED_TEMPLATES)
    for file in ("chat_template.jinja", "tabby_template.jinja"):
        if is_present(folder / file):
            places[file] = {"default": read_text(folder / file)}
    origins = [Path(file).stem for file, found in places.items() if "default" in found]
    return {name: source for found in places.values() for name, source in found.items()}, origins[-1] if origins else ""


def _templates_in(directory: Path) -> dict[str, str]:
    return {path.stem: read_text(path) for path in directory.glob("*.jinja")}


def _templates_in_json(path: Path) -> dict[str, str]:
    entry = read_optional_json(path).get("chat_template") or {}
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        named = [(item.get("name"), item.get("template")) for item in entry]
    else:
        named = list(entry.items()) if isinstance(entry, dict) else [("default", entry)]
    if not all(isinstance(name, str) and isinstance(source, str) for name, source in named):
        raise KodkodError(f"{path} is damaged: its chat_template is neither text nor named texts. Download it again.")
    return dict(named)
