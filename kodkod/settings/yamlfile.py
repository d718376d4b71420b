"""Reading YAML that people edit by hand.

Files are composed into nodes and never constructed. Values thus keep their line and their exact text (YAML would
read the branch name 6_5 as the number 65), and no tag can build an object.
"""

import math
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from kodkod.errors import KodkodError

_BACKSLASH_HINT = r"Put paths with backslashes in single quotes, as in 'D:\models\new'."
_STANDARD = "tag:yaml.org,2002:"
_PLAIN_TAGS = {
    _STANDARD + name for name in ["null", "bool", "int", "float", "str", "seq", "map", "timestamp", "value", "merge"]
}
_MOST_VALUES, _MOST_TEXT, _MOST_DEPTH = 300_000, 20_000_000, 32


class _Loader(yaml.SafeLoader):
    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        """Join the surrogate pairs in which JSON escapes some characters, since PyYAML leaves them apart."""
        node = super().compose_scalar_node(anchor)
        try:
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise KodkodError(f"{place(node)}: an escape here is no character. {_BACKSLASH_HINT}") from None
        return node


def read_entries(path: Path) -> list[tuple[str, yaml.Node]]:
    """The file's top-level names and values, in order, without the blank ones."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise KodkodError(f"{path} cannot be read: {error.strerror}. Check its path and permissions.") from error
    return parse_entries(data, str(path))


def parse_entries(data: bytes, source: str) -> list[tuple[str, yaml.Node]]:
    """The top-level names and values in the bytes of the file that `source` names."""
    root = compose(data, source)
    return [] if root is None or _is_blank(root) else entries(root)


def compose(text: str | bytes, source: str) -> yaml.Node | None:
    """The root node of a text, or of a file's bytes. `source` names them in messages."""
    try:
        loader = _Loader(text)
        loader.name = source
        if isinstance(text, bytes):  # settings that were copied from a web page are indented with these
            loader.buffer = loader.buffer.replace("\N{NO-BREAK SPACE}", " ")
        return loader.get_single_node()
    except (ValueError, OverflowError) as error:  # an escape or a version number that is out of range
        raise KodkodError(f"{source}, line {loader.line + 1}: this is not valid YAML. {_BACKSLASH_HINT}") from error
    except yaml.reader.ReaderError as error:
        raise KodkodError(_explain_unreadable(source, error)) from error
    except yaml.MarkedYAMLError as error:
        raise KodkodError(_explain(source, error)) from error
    except RecursionError as error:
        raise KodkodError(f"{source} is nested too deeply. Check its brackets.") from error


def entries(node: yaml.Node) -> list[tuple[str, yaml.Node]]:
    """The names and values of a mapping, without the blank ones."""
    if not isinstance(node, yaml.MappingNode):
        raise KodkodError(f"{place(node)}: expected lines of the form 'name: value', with a space after the colon.")
    return [(scalar(name), value) for name, value in _pairs(node) if not _is_blank(value)]


def plain(node: yaml.Node) -> Any:
    """The node as JSON-like data, typed by YAML 1.2: `no` and `6_5` are text, and `1e-3` is a number."""
    return _unfold(node, _typed)


def spelled(node: yaml.Node) -> Any:
    """The node as lists and mappings of its values' exact text."""
    return _unfold(node, lambda leaf: None if _is_blank(leaf) else scalar(leaf))


def items(node: yaml.Node) -> list[yaml.Node]:
    """The items of a list, or a single value as a list of one, without the blank ones."""
    return [item for item in (node.value if isinstance(node, yaml.SequenceNode) else [node]) if not _is_blank(item)]


def has_own_tag(node: yaml.Node) -> bool:
    """Whether the node is marked for some other program to fill in, as `!env NAME` is."""
    return node.tag not in _PLAIN_TAGS


def place(node: yaml.Node) -> str:
    return f"{node.start_mark.name}, line {node.start_mark.line + 1}"


def _pairs(node: yaml.MappingNode) -> list[tuple[yaml.Node, yaml.Node]]:
    """A mapping's own pairs, and those that it takes from others with `<<`."""
    pairs: list[tuple[yaml.Node, yaml.Node]] = []
    waiting, seen = [node], set()
    taken: set[str] = set()
    while waiting:
        if id(source := waiting.pop(0)) in seen:
            continue
        seen.add(id(source))
        for name, value in source.value:
            if name.tag == _STANDARD + "merge":
                merged = value.value if isinstance(value, yaml.SequenceNode) else [value]
                if not all(isinstance(other, yaml.MappingNode) for other in merged):
                    raise KodkodError(f"{place(name)}: '<<' needs the alias of a mapping, as in '<<: *defaults'.")
                waiting[:0] = merged
            elif not isinstance(name, yaml.ScalarNode):
                raise KodkodError(f"{place(name)}: expected a plain name here. Check the brackets.")
            elif name.value not in taken:
                pairs.append((name, value))
        taken.update(name.value for name, _ in source.value if name.tag != _STANDARD + "merge")
    return pairs


def _unfold(root: yaml.Node, leaf: Callable[[yaml.Node], Any]) -> Any:
    """Expand a node into plain data, within limits: through aliases a short file can stand for endless data."""
    count = characters = 0
    pairs_of = cache(_pairs)

    def visit(node: yaml.Node, depth: int) -> Any:
        nonlocal count, characters
        count, characters = count + 1, characters + len(node.value)
        if count > _MOST_VALUES or characters > _MOST_TEXT or depth > _MOST_DEPTH:
            raise KodkodError(f"{place(root)}: this value is too large or too deep. Check its aliases (*name).")
        if has_own_tag(node):
            raise KodkodError(f"{place(node)}: tags are not read. Remove this one, or put the value in quotes.")
        if isinstance(node, yaml.MappingNode):
            pairs = pairs_of(node)
            characters += sum(len(name.value) for name, _ in pairs)
            return {name.value: visit(value, depth + 1) for name, value in pairs}
        if isinstance(node, yaml.SequenceNode):
            return [visit(item, depth + 1) for item in node.value]
        return leaf(node)

    return visit(root, 0)


def _typed(node: yaml.Node) -> Any:
    text: str = node.value
    if getattr(node, "style", None) is not None:  # in quotes, or a block of text
        return text
    if node.tag == _STANDARD + "null" or text == "None":
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?[0-9]{1,30}", text):
        return int(text)
    if re.fullmatch(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?", text) and math.isfinite(float(text)):
        return float(text)
    return text


def scalar(node: yaml.Node) -> str:
    """The exact text of a single value."""
    if not isinstance(node, yaml.ScalarNode):
        raise KodkodError(f"{place(node)}: expected a plain value here. Check the indentation.")
    text: str = node.value
    if node.style == '"' and not text.isprintable():
        raise KodkodError(f"{place(node)}: in double quotes, a backslash starts an escape. {_BACKSLASH_HINT}")
    return text.strip()


def _is_blank(node: yaml.Node) -> bool:
    if not isinstance(node, yaml.ScalarNode):
        return False
    return node.tag == _STANDARD + "null" or not node.value.strip() or (node.value, node.style) == ("None", None)


def _explain_unreadable(source: str, error: yaml.reader.ReaderError) -> str:
    """PyYAML reads UTF-8, and UTF-16 with a byte order mark. It calls the encoding "unicode" once it has decoded."""
    if error.encoding == "unicode" and error.character:
        return f"{source} holds the control character U+{error.character:04X}, which YAML forbids. Remove it."
    zeros = "it holds zero bytes, as UTF-16 without a byte order mark does"
    cause = f"byte {error.position} is invalid" if error.character else zeros
    return f"{source} is not UTF-8 text: {cause}. Save it again with the encoding UTF-8."


def _explain(source: str, error: yaml.MarkedYAMLError) -> str:
    problem, context = error.problem or "", error.context or ""
    # An unclosed quote or bracket, or a missing colon, is noticed only later; the context has where it began.
    mark = error.problem_mark if "block" in context else error.context_mark or error.problem_mark
    if "alias" in problem or "tag handle" in problem:  # the rest of the problem is the value, which may be a secret
        problem, hint = "a value starts with * or !", "Put it in single quotes."
    elif "escape" in problem:
        hint = _BACKSLASH_HINT
    elif r"'\t'" in problem:
        hint = "Use spaces, not tabs."
    elif "quoted" in context or "flow" in context:
        hint = "Close the quote or bracket that opens there."
    else:
        hint = "Check that lines of one level are indented alike, and that each name has a colon and a space after it."
    return f"{source}, line {mark.line + 1 if mark else 1}: this is not valid YAML ({problem}). {hint}"
