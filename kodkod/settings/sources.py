"""One source of settings (a file, the variables, the flags or a request), with the review of its keys."""

import difflib
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from kodkod.errors import KodkodError
from kodkod.settings import values, yamlfile
from kodkod.settings.ignored import IGNORED, RENAMED
from kodkod.settings.schema import KEYS, flag_for

logger = logging.getLogger(__name__)

HOMES = {name: key.section for name, key in KEYS.items()} | {name: key.section for name, key in IGNORED.items()}
SECTIONS = {section: section for section in HOMES.values() if section} | {"draft": "draft_model"}
# Under these sections `model_name` or `cache_mode` is a slip for the section's own key, not the main model's.
_PREFIXES = {"draft_model": ("draft_",), "embeddings": ("embedding_", "embeddings_"), "lora": ("lora_",)}
# Passing over a misspelling of these would answer with another model, prompt or sampler than was asked for.
DECISIVE = (
    *("model_name", "revision", "loras", "override_preset", "rope_scale", "rope_alpha", "rope_yarn"),
    *("prompt_template", "template_vars_default", "template_vars_force"),
)
# A value written straight after a section's name is meant for this key.
_MAIN_KEYS = {"draft_model": "draft_model_name", "lora": "loras", "sampling": "override_preset"}


@dataclass(frozen=True)
class Given:
    """A value as it was written: a YAML node, text, or JSON data."""

    value: object
    where: str


SettingSource = dict[str, Given]
"""What one source sets, by each key's present name. Ignored keys are included."""


def from_file(path: Path) -> SettingSource:
    source: SettingSource = {}
    strays: list[tuple[str, Given]] = []
    for section, label, written, node in _walk(yamlfile.read_entries(path)):
        name, given = present_name(written), Given(node, f"{yamlfile.place(node)}: {label}")
        if name not in HOMES or _sections_own(section, name):
            _review_unknown(given, name, *_suggest(section, name, isinstance(node, yaml.MappingNode)))
        elif isinstance(node, yaml.ScalarNode) and values.is_unset(node.value):
            continue
        elif name in KEYS and section != HOMES[name]:
            strays.append((name, given))
        else:
            if name in source and name in KEYS:
                logger.warning("%s is set twice. This later value is used.", given.where)
            source[name] = given
    for name, given in strays:
        _adopt(source, name, given, f"belongs indented under '{HOMES[name]}:'")
    return source


def from_environment(environment: Mapping[str, str]) -> SettingSource:
    source: SettingSource = {}
    strays: list[tuple[str, Given]] = []
    for variable, text in environment.items():
        if not variable.startswith("TABBY_") or values.is_unset(text):
            continue
        rest = variable.removeprefix("TABBY_").lower()
        if rest in ("log_level", "log_console_width"):
            rest = f"logging_{rest}"
        section = next((section for section in SECTIONS if rest.startswith(f"{section}_")), "")
        name = present_name(rest.removeprefix(f"{section}_")) if section else ""
        if name not in HOMES or _sections_own(SECTIONS[section], name):
            match = _sections_own(section, name) or _meant(rest) or closest(rest.partition("_")[2]) or closest(name)
            _review_unknown(Given(text, variable), rest, match, match and _variable(match))
        elif name in KEYS and section != HOMES[name]:
            strays.append((name, Given(text, variable)))
        else:
            source[name] = Given(text, variable)
    for name, given in strays:
        _adopt(source, name, given, f"should be named {_variable(name)}")
    return source


def from_flags(flags: Mapping[str, str]) -> SettingSource:
    return {
        present_name(name): Given(text, flag_for(name)) for name, text in flags.items() if not values.is_unset(text)
    }


def from_json(body: Mapping[str, Any]) -> SettingSource:
    """The settings in the body of a load request."""
    source = {}
    for written, value in flattened(body).items():
        if values.is_unset(value):
            continue
        if (name := present_name(written)) in HOMES:
            source[name] = Given(value, name)
        else:
            given, match = Given(value, f"The load request's {written[:80]!r}"), _meant(name)
            _review_unknown(given, name, match, match and f"'{match}'")
    return source


def flattened(body: Mapping[str, Any]) -> dict[str, Any]:
    """A load request's keys without sections. The draft model has one, and others may be pasted from config.yml."""
    flat: dict[str, Any] = {}
    for written, value in body.items():
        if SECTIONS.get(written) == "draft_model" and isinstance(value, Mapping):
            flat |= {_in_draft(name): inner for name, inner in value.items()}
        elif written in SECTIONS and isinstance(value, Mapping):
            flat |= value
        else:
            flat[written] = value
    return flat


def _in_draft(name: str) -> str:
    if name == "name":
        return "draft_model_name"
    return name if "draft" in name or HOMES.get(name) == "draft_model" else f"draft_{name}"


def parse(source: SettingSource) -> dict[str, Any]:
    """The values of the keys that have an effect."""
    return {name: _parse(name, given) for name, given in source.items() if name in KEYS}


def review_ignored(sources: Iterable[SettingSource]) -> None:
    """Warn of each key that has no effect, by its value in the strongest source, or refuse one that would change
    replies. Values are not shown, since some are secrets."""
    strongest = {name: given for source in sources for name, given in source.items() if name in IGNORED}
    for name, given in strongest.items():
        if not (key := IGNORED[name]).asks_for_something(_spelled(given)):
            continue
        if key.changes_replies:
            raise KodkodError(
                f"{given.where} would change replies, but kodkod cannot apply it: {key.reason}. Remove it."
            )
        logger.warning("%s has no effect in kodkod: %s.", given.where, key.reason)


def _spelled(given: Given) -> object:
    try:
        return yamlfile.spelled(given.value) if isinstance(given.value, yaml.Node) else given.value
    except KodkodError:
        return "unreadable"


def _review_unknown(given: Given, name: str, match: str | None, suggestion: str | None) -> None:
    """Warn of a name that is no key. Refuse it if it asks for something, and `match` is a key that decides replies."""
    value = _spelled(given)
    idle = values.is_unset(value) or value in ([], {}) or values.TRUTH.get(str(value).lower()) is False
    if not idle and (match in DECISIVE or SECTIONS.get(name) in _MAIN_KEYS):
        raise KodkodError(f"{given.where} is not a setting. Did you mean {suggestion}? Correct or remove it.")
    logger.warning("%s has no effect in kodkod.%s", given.where, f" Did you mean {suggestion}?" if suggestion else "")


def _meant(name: str) -> str | None:
    return _MAIN_KEYS.get(SECTIONS.get(name, "")) or closest(name)


def present_name(written: str) -> str:
    name = values.key_name(written)
    return RENAMED.get(name, name)


def closest(name: str, known: Iterable[str] = HOMES) -> str | None:
    return next(iter(difflib.get_close_matches(name[:80], list(known), n=1, cutoff=0.75)), None)


def _walk(entries: list[tuple[str, yaml.Node]]) -> Iterator[tuple[str, str, str, yaml.Node]]:
    """The section, dotted label, name and value of each key. `draft:` and `lora:` may be inside `model:`."""
    waiting = [("", "", entry) for entry in entries]
    opened = set()  # aliases could otherwise repeat a section without end
    while waiting:
        section, prefix, (name, node) = waiting.pop(0)
        inner = SECTIONS.get(values.key_name(name))
        if inner is None or (section and not isinstance(node, yaml.MappingNode)):
            yield section, prefix + name, name, node
        elif node.value and (inner, id(node)) not in opened:
            opened.add((inner, id(node)))
            waiting[:0] = [(inner, f"{prefix}{name}.", entry) for entry in yamlfile.entries(node)]


def _sections_own(section: str, name: str) -> str | None:
    return next((prefix + name for prefix in _PREFIXES.get(section, ()) if prefix + name in HOMES), None)


def _suggest(section: str, name: str, has_keys: bool) -> tuple[str | None, str | None]:
    """The key that was probably meant, and the words for it."""
    if has_keys and (match := closest(name, SECTIONS)):
        return _MAIN_KEYS.get(SECTIONS[match]), f"the section '{SECTIONS[match]}:'"
    neighbours = [key for key, home in HOMES.items() if home == section]
    match = _sections_own(section, name) or (name not in SECTIONS and closest(name, neighbours)) or _meant(name)
    if match is None and section in ("lora", "sampling"):  # all that they hold is about replies
        match = _MAIN_KEYS[section]
    if match is None or not HOMES[match]:
        return None, None
    return match, f"'{match}'" if HOMES[match] == section else f"'{match}', indented under '{HOMES[match]}:'"


def _adopt(source: SettingSource, name: str, given: Given, advice: str) -> None:
    """Apply a key that stands outside its section, unless its section has it too."""
    if name in source:
        logger.warning("%s is ignored in favour of %s.", given.where, source[name].where)
    else:
        logger.warning("%s is used, but %s.", given.where, advice)
        source[name] = given


def _variable(name: str) -> str | None:
    return f"TABBY_{HOMES[name]}_{name}".upper() if HOMES[name] else None


def _parse(name: str, given: Given) -> Any:
    key, value = KEYS[name], given.value
    text = value.value if isinstance(value, yaml.ScalarNode) else value
    if isinstance(text, str) and key.shape in ("variables", "adapters") and text.lstrip().startswith(("{", "[")):
        value = yamlfile.compose(text, given.where)
    if isinstance(text, str) and key.shape == "text":
        value = text
    elif isinstance(value, yaml.Node):
        value = yamlfile.plain(value) if key.shape == "variables" else yamlfile.spelled(value)
    try:
        return key.parse(value)
    except KodkodError as error:
        raise KodkodError(f"{given.where}: {error}") from error
