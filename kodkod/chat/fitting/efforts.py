"""Which reasoning effort to ask of a template, since each knows its own few."""

from collections.abc import Mapping
from typing import Any

from kodkod.chat.renderers import TemplateRefused
from kodkod.chat.template import ChatTemplate

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # OpenAI's
_UNKNOWN = "unknown"


def nearest_effort(template: ChatTemplate, variables: Mapping[str, Any]) -> str | None:
    """The effort to use in place of one that the template refuses, or takes for its default. A tie goes upwards."""
    asked = variables.get("reasoning_effort")
    if not isinstance(asked, str) or asked.lower() not in _EFFORTS or "reasoning_effort" not in template.source:
        return None

    def sample(effort: str) -> str | None:
        try:
            return template.render(
                [{"role": "user", "content": "Hi"}], variables={**variables, "reasoning_effort": effort}
            )
        except TemplateRefused:
            return None

    as_asked = sample(asked)
    if as_asked is not None and asked in template.words:
        return None
    unknown, place = sample(_UNKNOWN), _EFFORTS.index(asked.lower())
    for _, effort in sorted(enumerate(_EFFORTS), key=lambda other: (abs(other[0] - place), -other[0])):
        text = as_asked if effort == asked else sample(effort)
        if text is not None and (text != unknown or effort in template.words):
            return None if text == as_asked else effort
    return None
