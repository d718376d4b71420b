"""Reading YAML that people edit by hand.

Files are composed into nodes and never constructed. Values thus keep their line and their exact text (YAML would
read the branch name 6_5 as the number 65), and no tag can build an object.
"""

import codecs
from pathlib import Path

import yaml

from kodkod.errors import KodkodError

_BACKSLASH_HINT = r"Put paths with backslashes in single quotes, as in 'D:\models\new'."


def read_entries(path: Path) -> list[tuple[str, yaml.Node]]:
    """The file's top-level names and values, in order, without the blank ones."""
    try:
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
        loader = yaml.SafeLoader(text.replace("\N{NO-BREAK SPACE}", " "))  # these come with text from web pages
        loader.name = str(path)
        root = loader.get_single_node()
    except OSError as error:
        raise KodkodError(f"{path} cannot be read: {error.strerror}. Check its path and permissions.") from error
    except (UnicodeError, yaml.reader.ReaderError) as error:
        raise KodkodError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        raise KodkodError(_explain(path, error)) from error
    return [] if root is None or _is_blank(root) else entries(root)


def entries(node: yaml.Node) -> list[tuple[str, yaml.Node]]:
    """The names and values of a mapping, without the blank ones."""
    if not isinstance(node, yaml.MappingNode):
        raise KodkodError(f"{place(node)}: expected lines of the form 'name: value', with a space after the colon.")
    return [(_scalar(name), value) for name, value in node.value if not _is_blank(value)]


def texts(node: yaml.Node) -> list[str]:
    """The items of a list, or a single value as a list of one."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return [_scalar(item) for item in items if not _is_blank(item)]


def place(node: yaml.Node) -> str:
    return f"{node.start_mark.name}, line {node.start_mark.line + 1}"


def _scalar(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise KodkodError(f"{place(node)}: expected a plain value here. Check the indentation.")
    text: str = node.value
    if node.style == '"' and not text.isprintable():
        raise KodkodError(f"{place(node)}: in double quotes, a backslash starts an escape. {_BACKSLASH_HINT}")
    return text.strip()


def _is_blank(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and (node.tag == "tag:yaml.org,2002:null" or not node.value.strip())


def _explain(path: Path, error: yaml.MarkedYAMLError) -> str:
    problem, context = error.problem or "", error.context or ""
    # An unclosed quote or bracket, or a missing colon, is noticed only later; the context has where it began.
    mark = error.problem_mark if "block" in context else error.context_mark or error.problem_mark
    if "escape" in problem:
        hint = _BACKSLASH_HINT
    elif r"'\t'" in problem:
        hint = "Use spaces, not tabs."
    elif "quoted" in context or "flow" in context:
        hint = "Close the quote or bracket that opens there."
    else:
        hint = "Check that lines of one level are indented alike, and that each name has a colon and a space after it."
    return f"{path}, line {mark.line + 1 if mark else 1}: this is not valid YAML ({problem}). {hint}"
