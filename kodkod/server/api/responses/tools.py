"""From Responses' functions, namespaces and custom tools to a chat's functions, and from a call back to its tool."""

from dataclasses import dataclass
from typing import Any

from kodkod.protocol import limits
from kodkod.server.api.translation import function_tool, malformed
from kodkod.server.generation.notices import Notices
from kodkod.server.http.body import Json

CUSTOM_INPUT = "input"  # the one argument of the function that stands for a custom tool

_GRAMMAR_FIELDS = {"lark": "grammar_string", "regex": "regex_pattern"}
_LONGEST_NAMESPACE = 256


@dataclass(frozen=True)
class Offered:
    """A tool, as its client knows it."""

    name: str
    namespace: str | None
    function: Json  # as the chat gets it
    custom: bool = False
    constraint: Json | None = None  # a chat's field for a custom tool's grammar


def joined(namespace: object, name: str) -> str:
    """The name under which the model knows a tool. MCP's namespaces may end in the separator already."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace and isinstance(namespace, str) else name


class Toolbox:
    """A request's tools, by the names that the model knows. Those that OpenAI itself would run are skipped."""

    def __init__(self, notices: Notices) -> None:
        self.offered: dict[str, Offered] = {}
        self.accepted: list[Json] = []  # as they were sent
        self._notices = notices

    def add(self, tools: object, param: str) -> None:
        for where, tool in _entries(tools, param):
            if tool.get("type") == "namespace":
                self._add_namespace(tool, where)
            elif not self._add_one(tool, where, None, ""):
                continue
            self.accepted.append(tool)

    def choice(self, sent: Any) -> Any:
        """A `tool_choice` as the chat takes it."""
        match sent:
            case "auto" | "none" | "required":
                return sent
            case {"type": "function" | "custom", "name": str()}:
                return {"name": self._named(sent)}
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": tools}:
                names = [name for _, tool in _entries(tools, "tool_choice.tools") for name in self._allowed(tool)]
                return {"allowed_tools": {"mode": mode, "tools": [{"name": name} for name in dict.fromkeys(names)]}}
        raise malformed("tool_choice", 'Send auto, none, required, or {"type": "function" or "custom", "name": "..."}')

    def forced_grammar(self, choice: Any) -> Offered | None:
        """The custom tool with a grammar, if a chat's `tool_choice` leaves the model nothing but to call it."""
        match choice:
            case {"name": name} | {"allowed_tools": {"mode": "required", "tools": [{"name": name}]}}:
                tool = self.offered.get(name)
            case "required" if len(self.offered) == 1:
                (tool,) = self.offered.values()
            case _:
                return None
        return tool if tool and tool.constraint else None

    def _named(self, choice: Json) -> str:
        name = joined(choice.get("namespace"), choice["name"])
        if name in self.offered:
            return name
        inside = [known for known, tool in self.offered.items() if tool.name == name]
        return inside[0] if len(inside) == 1 else name

    def _allowed(self, tool: Json) -> list[str]:
        match tool:
            case {"type": "namespace", "name": namespace}:
                return [name for name, each in self.offered.items() if each.namespace == namespace]
            case {"type": "function" | "custom", "name": str()}:
                return [self._named(tool)]
        return []

    def _add_namespace(self, space: Json, param: str) -> None:
        name, about = space.get("name"), space.get("description")
        if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAMESPACE:
            raise malformed(f"{param}.name", f"A namespace needs a name of up to {_LONGEST_NAMESPACE} characters")
        lead = f"About the functions of {name}: {about}\n\n" if about else ""  # said once, with the first of them
        for where, tool in _entries(space.get("tools"), f"{param}.tools"):
            if self._add_one(tool, where, name, lead):
                lead = ""

    def _add_one(self, tool: Json, where: str, namespace: str | None, lead: str) -> bool:
        kind, name = tool.get("type"), tool.get("name")
        if not isinstance(kind, str):
            raise malformed(where, 'A tool needs a type, such as "function"')
        if kind not in ("function", "custom"):
            self._notices.warn(f"A tool of type {kind!r:.60} was skipped. Only functions and custom tools are offered.")
            return False
        if not isinstance(name, str) or not name:
            raise malformed(f"{where}.name", "A tool needs a name, beside its type and not inside `function`")
        known = joined(namespace, name)
        if (other := self.offered.get(known)) and (other.namespace, other.name) != (namespace, name):
            raise malformed(where, f"Two tools would have the name {known!r:.80}. Rename one")
        description = f"{lead}{tool.get('description') or ''}" if lead else tool.get("description")
        if kind == "function":
            function = function_tool(known, description, tool.get("parameters"), tool.get("strict"))
            self.offered[known] = Offered(name, namespace, function)
        else:
            text, constraint = _custom_format(tool.get("format"), f"{where}.format")
            parameters = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
            function = function_tool(known, description, parameters)
            self.offered[known] = Offered(name, namespace, function, custom=True, constraint=constraint)
        if len(self.offered) > limits.TOOLS:
            raise malformed("tools", f"Send at most {limits.TOOLS}, counting those in namespaces")
        return True


def _entries(tools: object, param: str) -> list[tuple[str, Json]]:
    if not isinstance(tools, list) or len(tools) > limits.TOOLS or not all(isinstance(tool, dict) for tool in tools):
        raise malformed(param, f"Send a list of up to {limits.TOOLS} tools")
    return [(f"{param}.{place}", tool) for place, tool in enumerate(tools)]


def _custom_format(form: object, param: str) -> tuple[Json, Json | None]:
    """The schema of a custom tool's input, and the constraint on that input when it is the whole answer."""
    match form:
        case None | {"type": "text"}:
            return {"type": "string", "description": "The tool's input, as plain text."}, None
        case {"type": "grammar", "syntax": "lark" | "regex" as syntax, "definition": str(source)} if source.strip():
            about = f"The tool's input, as plain text that matches this {syntax} grammar:\n{source}"
            pattern = {"pattern": f"^(?:{source})$"} if syntax == "regex" else {}
            return {"type": "string", "description": about, **pattern}, {_GRAMMAR_FIELDS[syntax]: source}
    raise malformed(param, 'Send {"type": "text"}, or a grammar with a definition and the syntax lark or regex')
