"""From Anthropic's turns, blocks and tools to those of a chat."""

from kodkod.chat.tools.json_calls import for_prompt
from kodkod.server.api.translation import function_tool, malformed, objects, text_part, tool_call
from kodkod.server.generation.notices import Notices
from kodkod.server.http.body import Json

_BILLING = "x-anthropic-billing-header:"  # Claude Code's. It comes first and varies, so it would defeat the cache
_FAILED = "[The call ended in an error.]"
_NEEDS = {
    "text": "text",
    "thinking": "thinking",
    "tool_use": "id, name and an object as input, in the assistant's turn",
    "tool_result": "tool_use_id, in the user's turn",
    "tool_reference": "tool_name",
}


class Conversation:
    """Collects a chat's messages and tools. A deferred tool is left out until a block refers to it.

    Its definition is then written at that block, since a change to the list of tools would cost the cached prompt.
    """

    def __init__(self, tools: list[Json], forced: str, notices: Notices) -> None:
        self.messages: list[Json] = []
        self._notices = notices
        self._listed: dict[str, Json] = {}
        self._deferred: dict[str, Json] = {}
        self._loaded: dict[str, Json] = {}  # deferred ones that may be called
        self._defined: set[str] = set()
        # Anthropic's own search for tools does not run here, so nothing could find those that wait for it.
        searchable = not any(str(tool.get("type")).startswith("tool_search_tool") for tool in tools)
        for place, tool in enumerate(tools):
            if offer := self._offer(tool, f"tools.{place}"):
                waits = tool.get("defer_loading") and searchable and tool["name"] != forced
                (self._deferred if waits else self._listed)[tool["name"]] = offer

    @property
    def tools(self) -> list[Json]:
        return [*self._listed.values(), *self._loaded.values()]

    @property
    def unlisted(self) -> frozenset[str]:
        return frozenset(self._loaded)

    def add(self, role: str, content: object, param: str) -> None:
        if content is None and role != "system":
            raise malformed(param, "Send a string, or a list of blocks")
        if role == "system" and isinstance(content, str) and content.startswith(_BILLING):
            content = content.partition("\n")[2]
        blocks = [(block, f"{param}.{place}") for place, block in enumerate(objects(content, param))]
        if role == "assistant":
            self._add_answer(blocks)
            return
        parts: list[Json] = []
        earlier = len(self.messages)
        for block, where in blocks:
            match block:
                case {"type": "tool_result", "tool_use_id": str(call_id)} if role == "user":
                    self.messages.append(
                        {"role": "tool", "tool_call_id": call_id, "content": self._result(block, where)}
                    )
                case {"type": "text", "text": str(text)} if role == "system" and (
                    not text or text.startswith(_BILLING)
                ):
                    pass
                case _:
                    parts += self._parts(block, where)
        if parts or (role == "user" and len(self.messages) == earlier):
            self.messages.append({"role": role, "content": parts})

    def _add_answer(self, blocks: list[tuple[Json, str]]) -> None:
        parts, thoughts, calls = [], [], []
        for block, where in blocks:
            match block:
                case {"type": "thinking", "thinking": str(thought)}:
                    thoughts.append(thought)
                case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                    calls.append(tool_call(call_id, name, arguments))
                    self._load(name)
                case {"type": "compaction", "content": str(summary)}:
                    parts.append(text_part(summary))
                case {"type": "redacted_thinking"}:
                    pass
                case {"type": str(kind)} if kind not in _NEEDS and kind not in ("image", "document"):
                    self._notices.warn(f"An earlier answer's block of type {kind!r:.60} was skipped.")
                case _:
                    parts += self._parts(block, where)
        thought = "\n".join(filter(None, thoughts))
        turn = {"role": "assistant", "content": parts, "reasoning_content": thought or None, "tool_calls": calls}
        self.messages.append(turn)

    def _result(self, block: Json, where: str) -> list[Json]:
        failed = block.get("is_error") or block.get("status") == "failed"
        return [text_part(_FAILED)] * bool(failed) + self._inner(block.get("content"), f"{where}.content")

    def _inner(self, content: object, param: str) -> list[Json]:
        blocks = enumerate(objects(content, param))
        return [part for place, block in blocks for part in self._parts(block, f"{param}.{place}")]

    def _parts(self, block: Json, where: str) -> list[Json]:
        """A block as parts of a message. An attachment keeps only its type, by which the chat refuses or notes it."""
        labels = [
            text_part(label) for key in ("title", "source", "context") if isinstance(label := block.get(key), str)
        ]
        match block:
            case {"type": "text", "text": str(text)}:
                return [text_part(text)]
            case {"type": "tool_reference", "tool_name": str(name)}:
                return [self._reference(name)]
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                return [self._reference(name)]
            case {"type": "tool_addition", "tool": {"definition": {"name": str(name)} as tool}}:
                if offer := self._offer(tool, f"{where}.tool.definition"):
                    self._deferred[name] = offer
                    self._defined.discard(name)
                return [self._reference(name)]
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                self._loaded.pop(name, None)
                return [text_part(f"The function {name} is no longer available.")]
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return [*labels, text_part(text)]
            case {"type": "document", "source": {"type": "content", "content": content}}:
                return labels + self._inner(content, f"{where}.source.content")
            case {"type": "search_result", "content": content}:
                return labels + self._inner(content, f"{where}.content")
            case {"type": "browser_state"}:
                return [text_part(for_prompt({key: block.get(key) for key in ("tabs", "state_changes")}))]
            case {"type": str(kind)} if kind in _NEEDS:
                raise malformed(where, f"A block of type {kind} needs {_NEEDS[kind]}")
            case {"type": str(kind)}:
                return [{"type": kind}]
        raise malformed(where, 'A block needs a type, as in {"type": "text", "text": "Hello"}')

    def _reference(self, name: str) -> Json:
        self._load(name)
        if name in self._deferred and name not in self._defined:
            self._defined.add(name)
            return text_part(f"This function can now be called: {for_prompt(self._deferred[name]['function'])}")
        known = name in self._listed or name in self._loaded
        return text_part(f"The function {name} {'can be called' if known else 'is not available'}.")

    def _load(self, name: str) -> None:
        if name in self._deferred:
            self._loaded[name] = self._deferred[name]

    def _offer(self, tool: Json, where: str) -> Json | None:
        match tool:
            case {"name": str(name), "input_schema": dict(schema)} if name:
                description = tool.get("description")
                if examples := tool.get("input_examples"):
                    description = f"{description or ''}\nExamples of arguments: {for_prompt(examples)}".lstrip()
                return function_tool(name, description, schema, tool.get("strict"))
        if tool.get("input_schema") is not None:
            raise malformed(where, "A tool needs a name, and an object as input_schema")
        self._notices.warn(
            f"The tool {tool.get('name') or tool.get('type')!r:.60} has no input_schema, and was skipped."
        )
        return None
