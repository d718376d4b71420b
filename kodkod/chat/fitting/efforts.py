"""How to ask a template for more thought, less or none, since each has its own switch and its own few efforts."""

from collections.abc import Callable, Mapping
from typing import Any

from kodkod.chat.renderers import TemplateRefused
from kodkod.chat.template import ChatTemplate

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # OpenAI's
_UNKNOWN = "unknown"


def thinking_variables(template: ChatTemplate, given: Mapping[str, Any], warn: Callable[[str], None]) -> dict[str, Any]:
    """The variables, with `enable_thinking` and `reasoning_effort` also in the terms that the template reads."""
    variables, enabled, asked = dict(given), given.get("enable_thinking"), given.get("reasoning_effort")
    if enabled is None and asked is None:
        return variables
    reads, taught = template.variables, template.framing.efforts if template.framing else ()
    if "enable_thinking" in reads:
        if "reasoning_effort" not in reads and asked in _EFFORTS[1:]:
            variables.setdefault("enable_thinking", True)
    elif isinstance(enabled, bool):
        if "reasoning" in reads and template.framing:  # Cohere's
            variables.setdefault("reasoning", enabled)
        elif {"force_reasoning", "skip_reasoning"} <= reads:  # HyperCLOVA X's
            variables.setdefault("force_reasoning" if enabled else "skip_reasoning", True)
        elif "thinking_budget" in reads and not enabled:  # Seed's
            variables.setdefault("thinking_budget", 0)
        elif taught and not enabled:
            variables.setdefault("reasoning_effort", taught[0])
        elif asked is None and "reasoning_effort" in reads and "none" in template.words:  # Mistral's
            is_off = _sample(template, given) == _sample(template, {**given, "reasoning_effort": "none"})
            if enabled == is_off:
                effort = {**given, "reasoning_effort": "high" if enabled else "none"}
                variables["reasoning_effort"] = _nearest_effort(template, effort) or effort["reasoning_effort"]
    if taken := _nearest_effort(template, given):
        warn(f"The chat template has no reasoning effort '{str(asked).lower()}', so it got the nearest, '{taken}'.")
        variables["reasoning_effort"] = taken
    if "reasoning_strength" in reads and "reasoning_effort" in variables:  # Muse's
        variables.setdefault("reasoning_strength", variables["reasoning_effort"])
    return variables


def _sample(template: ChatTemplate, variables: Mapping[str, Any]) -> str | None:
    try:
        return template.render([{"role": "user", "content": "Hi"}], variables=variables)
    except TemplateRefused:
        return None


def _nearest_effort(template: ChatTemplate, variables: Mapping[str, Any]) -> str | None:
    """The effort to use in place of one that the template refuses, or takes for its default. A tie goes upwards."""
    asked = variables.get("reasoning_effort")
    if not isinstance(asked, str) or asked.lower() not in _EFFORTS:
        return None
    place = _EFFORTS.index(asked.lower())
    nearest = [effort for _, effort in sorted(enumerate(_EFFORTS), key=lambda each: (abs(each[0] - place), -each[0]))]
    if template.framing and (taught := template.framing.efforts):
        return None if asked in taught else next(effort for effort in nearest if effort in taught)
    if "reasoning_effort" not in template.source:
        return None

    def sample(effort: str) -> str | None:
        return _sample(template, {**variables, "reasoning_effort": effort})

    as_asked = sample(asked)
    if as_asked is not None and asked in template.words:
        return None
    unknown = sample(_UNKNOWN)
    for effort in nearest:
        text = as_asked if effort == asked else sample(effort)
        if text is not None and (text != unknown or effort in template.words):
            return None if text == as_asked else effort
    return None
