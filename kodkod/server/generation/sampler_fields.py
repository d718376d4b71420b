"""The sampler fields of a request or a preset, under all the names that clients use for them."""

import json
import math
import re
from collections.abc import Sized
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from kodkod.protocol import limits
from kodkod.protocol.types import SAMPLING_RANGES, Sampling

LARGEST_BIAS = 1e4  # certain or impossible already, and still finite in half precision

_ID = re.compile(r"\s*-?[0-9]{1,18}\s*")


def named(*names: str, **constraints: Any) -> Any:
    """A field with several names. If more than one is sent, the first of these wins."""
    return Field(validation_alias=AliasChoices(*names), **constraints)


def _sampler(name: str, *aliases: str, **differences: float) -> Any:
    """A field with the default and range of `Sampling`'s field `name`, but for the API's `differences`."""
    allowed = SAMPLING_RANGES[name]
    bounds = {key: bound for key, bound in (("ge", allowed.low), ("le", allowed.high)) if math.isfinite(bound)}
    options: dict[str, Any] = {"default": getattr(Sampling, name), **bounds, **differences}
    return named(name, *aliases, **options) if aliases else Field(**options)


def at_most(limit: int) -> BeforeValidator:
    """Bounds a list or an object before its items are looked at. It goes last in `Annotated`."""

    def check(value: object) -> object:
        return _counted(value, limit) if isinstance(value, list | dict) else value

    return BeforeValidator(check)


def _counted(items: Sized, limit: int) -> Sized:
    if len(items) > limit:
        raise ValueError(f"There are {len(items)} items. Send at most {limit}")
    return items


# Unions are checked by hand: pydantic would report one failure for every member, and none of them helpful.


def is_token(value: object) -> bool:
    return type(value) is int and value >= 0


def _stops(value: object) -> list[str | int]:
    stops: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(stop, str) or is_token(stop) for stop in stops):
        raise ValueError("Send a string, or a list of strings and token ids")
    return stops


def _strings(value: object) -> list[str]:
    strings: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(string, str) for string in strings):
        raise ValueError("Send a string or a list of strings")
    return [string for string in strings if string]


def _ids(value: object) -> list[int]:
    items: list[Any] = value.split(",") if isinstance(value, str) else value if isinstance(value, list) else [value]
    _counted(items, limits.TOKEN_IDS)
    items = [item for item in items if not isinstance(item, str) or item.strip()]
    if not all(type(item) is int or (type(item) is str and _ID.fullmatch(item)) for item in items):
        raise ValueError('Send a list of token ids, or a string such as "11,12". Text to ban goes in banned_strings')
    return [int(item) for item in items]


def _biases(value: object) -> object:
    """Normalize `logit_bias`. llama.cpp takes a list of pairs too, and false to ban a token."""
    if isinstance(value, list):
        if not all(isinstance(pair, list) and len(pair) == 2 and type(pair[0]) in (int, str) for pair in value):
            raise ValueError('Send token ids with their biases, as {"12": -100} or [[12, -100]]')
        value = dict(value)
    if not isinstance(value, dict):
        return value
    return {token: -LARGEST_BIAS if bias is False else bias for token, bias in value.items()}


def _mirostat(mode: int) -> int:
    if mode not in (0, 2):
        raise ValueError("Only Mirostat 2 is supported. Send 2, or 0 for none")
    return mode


def _breakers(value: object) -> list[str]:
    r"""DRY's breakers. SillyTavern sends a JSON array, with or without brackets, or typed text such as \n,:,*."""
    if not isinstance(value, str):
        return _strings(value)
    for text in (value, f"[{value}]"):
        with suppress(ValueError, RecursionError):
            return _strings(json.loads(text))
    return _strings([item.strip().replace(r"\n", "\n").replace(r"\t", "\t") for item in value.split(",")])


TokenId = Annotated[int, Field(ge=0)]
Strings = Annotated[list[str], PlainValidator(_strings, str | list[str]), at_most(limits.STRINGS)]
Ids = Annotated[list[int], PlainValidator(_ids, str | list[int])]
_Stops = Annotated[list[str | int], PlainValidator(_stops, str | list[str | TokenId]), at_most(limits.STOPS)]
_Bias = float | Literal[False]
_Biases = Annotated[
    dict[int, float], BeforeValidator(_biases, json_schema_input_type=dict[int, _Bias] | list[tuple[int, _Bias]])
]


class SamplerFields(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    max_tokens: int | None = named(
        *("max_tokens", "max_completion_tokens", "max_length", "max_new_tokens", "n_predict", "num_predict"),
        "max_output_tokens",
        default=None,
        ge=-1,
    )
    min_tokens: int = named("min_tokens", "min_length", "min_new_tokens", default=0, ge=0)
    stop: _Stops = named("stop", "stop_sequence", "stopping_strings", "stop_sequences", default=[])
    stop_token_ids: Ids = []
    include_stop_str_in_output: bool = named("include_stop_str_in_output", "no_stop_trim", default=False)
    skip_special_tokens: bool = False
    loop_detect_window: int | None = Field(None, ge=0)
    add_bos_token: bool | None = named("add_bos_token", "add_special_tokens", default=None)
    token_healing: bool = False
    seed: int = named("seed", "sampler_seed", "sampling_seed", "random_seed", default=-1)
    do_sample: bool = True

    guidance_scale: float = named("guidance_scale", "cfg_scale", default=1, ge=0, le=100)
    negative_prompt: str = ""

    logit_bias: Annotated[_Biases, at_most(limits.BIASES)] = {}
    ban_eos_token: bool = named("ban_eos_token", "ignore_eos", "use_default_badwordsids", default=False)
    banned_tokens: Ids = named("banned_tokens", "custom_token_bans", default=[])
    allowed_tokens: Ids = named("allowed_tokens", "allowed_token_ids", default=[])
    banned_strings: Strings = []
    bad_words: Strings = []

    repetition_penalty: float = _sampler("repetition_penalty", "rep_pen", "repeat_penalty", ge=0.01, le=100)
    presence_penalty: float = _sampler("presence_penalty", ge=-100, le=100)
    frequency_penalty: float = _sampler("frequency_penalty", ge=-100, le=100)
    penalty_range: int = named(
        "penalty_range", "repetition_range", "repetition_penalty_range", "rep_pen_range", "repeat_last_n", default=0
    )
    repetition_decay: int = 0
    dry_multiplier: float = _sampler("dry_multiplier")
    dry_base: float = _sampler("dry_base", default=0)
    dry_allowed_length: int = _sampler("dry_allowed_length", default=0)
    dry_range: int = named("dry_range", "dry_penalty_last_n", default=0)
    dry_sequence_breakers: Annotated[list[str], PlainValidator(_breakers, str | list[str])] = []

    temperature: float = _sampler("temperature", le=10)
    temperature_last: bool = False
    dynamic_temperature: bool = True
    dynatemp_range: float = Field(0, ge=0, le=10)
    min_temp: float = _sampler("min_temp", "dynatemp_low", "dynatemp_min", le=10)
    max_temp: float = _sampler("max_temp", "dynatemp_high", "dynatemp_max", le=10)
    temp_exponent: float = _sampler("temp_exponent", "dynatemp_exponent")
    smoothing_factor: float = _sampler("smoothing_factor")
    smoothing_curve: float = _sampler("smoothing_curve", ge=0)

    top_k: int = _sampler("top_k", ge=-1)
    top_p: float = _sampler("top_p")
    min_p: float = _sampler("min_p")
    top_a: float = _sampler("top_a")
    top_n_sigma: float = named("top_n_sigma", "nsigma", default=0)  # below 0 is off
    typical: float = _sampler("typical", "typical_p")
    tfs: float = named("tfs", "tfs_z", default=1, ge=0)  # above 1 is off
    xtc_probability: float = _sampler("xtc_probability")
    xtc_threshold: float = _sampler("xtc_threshold")

    skew: float = _sampler("skew")
    mirostat_mode: Annotated[
        int, BeforeValidator(lambda mode: 2 if mode is True else mode), AfterValidator(_mirostat)
    ] = named("mirostat_mode", "mirostat", default=0)
    mirostat_tau: float = _sampler("mirostat_tau")
    mirostat_eta: float = _sampler("mirostat_eta")
    adaptive_target: float = 1  # below 0, and from 1 on, is off
    adaptive_decay: float = _sampler("adaptive_decay")

    def unread(self) -> dict[str, Any]:
        """The sent fields that the body does not declare under any name."""
        aliases = [field.validation_alias for field in type(self).model_fields.values()]
        known = {name for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices}
        return {name: value for name, value in (self.model_extra or {}).items() if name not in known}
