"""The requests of a run, which follow from its seed."""

import json
import random
import string
from dataclasses import dataclass, replace
from typing import Any, Literal

CONTEXT = 1024
"""Prompts are ASCII, so they fit with any tokenizer: none has more tokens than characters."""

Conduct = Literal["reads", "is silent", "leaves in the queue", "leaves in prefill", "leaves in the output"]

_CONDUCTS: dict[Conduct, int] = {
    "reads": 84,
    "is silent": 3,
    "leaves in the queue": 4,
    "leaves in prefill": 4,
    "leaves in the output": 5,
}
_STOPS = ("e", "th", " a", "in", "s ", "an unlikely ending")
_BAD_SHARE = 0.06
_CROWD_EVERY = 50


@dataclass(frozen=True)
class Case:
    """A valid request, and how its client behaves."""

    prompts: tuple[str, ...]
    max_tokens: int
    chat: bool = False  # the one prompt is then a user's message
    stream: bool = False
    n: int = 1
    temperature: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    regex: str = ""
    schema: str = ""
    logprobs: int = 0  # alternatives
    conduct: Conduct = "reads"

    @property
    def route(self) -> str:
        return "/v1/chat/completions" if self.chat else "/v1/completions"

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": self.prompts[0]}]

    @property
    def body(self) -> bytes:
        names = ("max_tokens", "stream", "n", "temperature", "seed", "repetition_penalty", "stop")
        fields: dict[str, Any] = {name: getattr(self, name) for name in names}
        fields |= {"top_k": 0, "top_p": 1, "min_p": 0}  # or the model's generation_config.json would fill them in
        fields |= {"messages": self.messages} if self.chat else {"prompt": self.prompts}
        if self.stream:
            fields["stream_options"] = {"include_usage": True}
        if self.logprobs:
            fields |= {"logprobs": True, "top_logprobs": self.logprobs} if self.chat else {"logprobs": self.logprobs}
        if self.regex:
            fields["regex_pattern"] = self.regex
        if self.schema:
            wrapped = {"name": "reply", "schema": json.loads(self.schema)}
            fields["response_format"] = {"type": "json_schema", "json_schema": wrapped}
        return json.dumps(fields).encode()


@dataclass(frozen=True)
class BadCase:
    """A request that must get a 400 whose message has `cause` in it."""

    route: str
    body: bytes
    cause: str
    conduct: Conduct = "reads"


def traffic(count: int, seed: int) -> list[Case | BadCase]:
    rng = random.Random(seed)
    stems = [_text(rng, length) for length in (150, 300, 300, 500)]
    cases = [_bad(rng) if rng.random() < _BAD_SHARE else _behaving(_case(rng, stems), rng) for _ in range(count)]
    for at in range(0, count, _CROWD_EVERY):  # copies that fit in the cache at first, and then outgrow it
        cases[at] = Case((_text(rng, 50),), 100, n=8, regex="[a-z ]{1000}")
    return cases


def _text(rng: random.Random, length: int) -> str:
    return "".join(rng.choices(string.ascii_letters + string.digits + " " * 10, k=length)).strip() or "a"


def _case(rng: random.Random, stems: list[str]) -> Case:
    stem = rng.choice(stems)
    prompts = [_text(rng, rng.randint(1, 70)), stem, stem + _text(rng, 30), _text(rng, rng.randint(400, 700))]
    case = Case(
        prompts=tuple(rng.choices(prompts, (10, 2, 6, 2))),
        max_tokens=rng.choices((1, 8, 24, 70, 150), (1, 5, 6, 4, 2))[0],
        chat=rng.random() < 0.5,
        stream=rng.random() < 0.5,
        n=rng.choices((1, 2, 4), (17, 2, 1))[0],
        temperature=rng.choice((0.0, 0.0, 0.8)),
        seed=rng.randrange(2**32),
        repetition_penalty=rng.choice((1.0, 1.0, 1.0, 1.2)),
        logprobs=rng.choice((0, 0, 0, 3)),
    )
    match rng.choices(("plain", "stop", "regex", "schema"), (12, 4, 2, 2))[0]:
        case "stop":
            return replace(case, stop=tuple(rng.sample(_STOPS, 2)))
        case "regex":  # many different ones, so that compiled grammars are evicted
            return replace(case, regex=f"[a-z ]{{{rng.randint(1, 40)}}}[0-9]{{1,{rng.randint(2, 9)}}}")
        case "schema":
            fields = {_text(rng, 3): {"type": "string", "maxLength": 8}, "sure": {"type": "boolean"}}
            schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
            return replace(case, schema=json.dumps(schema))
    return case


def _behaving(case: Case, rng: random.Random) -> Case:
    (conduct,) = rng.choices(list(_CONDUCTS), list(_CONDUCTS.values()))
    match conduct:
        case "is silent":  # a reply that is larger than the client's socket buffer
            case = replace(case, stream=True, logprobs=20, max_tokens=70)
        case "leaves in prefill":  # the first prompt's token shows that it is the second one's turn
            case = Case(("a", _text(rng, 700)), 24, stream=True)
        case "leaves in the output":
            case = Case(case.prompts, 150, case.chat, stream=True, n=case.n)
    return replace(case, conduct=conduct)


def _bad(rng: random.Random) -> BadCase:
    fields, cause = rng.choice(
        [
            (None, "JSON"),
            ({"prompt": [5] * (CONTEXT + 1)}, "context length"),
            ({"prompt": [10**7]}, "token"),
            ({"prompt": "a", "temperature": "warm"}, "temperature"),
            ({"prompt": "a", "n": 0}, "n"),
            ({"prompt": "a", "regex_pattern": f"([{_text(rng, 8)}"}, "regex"),
            ({"prompt": "a", "json_schema": {"type": "strng"}}, "schema"),
            ({"messages": "a"}, "messages"),
        ]
    )
    if fields is None:
        return BadCase("/v1/completions", b'{"prompt": "a', cause)
    route = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    return BadCase(route, json.dumps(fields | {"stream": rng.random() < 0.5}).encode(), cause)
