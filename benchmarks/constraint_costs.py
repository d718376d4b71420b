"""Times what constraints and banned strings cost the host, with the tokenizer of a model folder.

python -m benchmarks.constraint_costs FOLDER [--turns N]

A token's cost is that of `Reply.take`, which computes the next mask, in CPU seconds of one thread. The reply is a fixed
JSON text. Each turn starts a fresh reply under each setting, and the table gives the medians over the turns.

The stall is the longest that a loop of such tokens, standing for the other streams, waits while a thread compiles.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.turns import parse_with_turns
from kodkod.engine.output.reply import Reply
from kodkod.protocol.types import Constraint, Request
from kodkod.text.grammar import Grammars
from kodkod.text.tokenizer import Tokenizer

_CAT = {"name": "Kodkod", "kilograms": 2.5, "notes": "The smallest cat in the Americas. It hunts birds."}
_TEXT = json.dumps({"cats": [_CAT] * 8})


def _object(**properties: object) -> dict[str, object]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _schema(schema: object) -> Constraint:
    return Constraint("json_schema", json.dumps(schema))


_CAT_SCHEMA = _object(name={"type": "string", "maxLength": 40}, kilograms={"type": "number"}, notes={"type": "string"})
_SCHEMA = _schema(_object(cats={"type": "array", "items": _CAT_SCHEMA}))
_LARGE = _schema({"anyOf": [_object(**{f"field{n}": _CAT_SCHEMA}) for n in range(1000)]})
SETTINGS = {
    "Nothing": Request(0, (0,)),
    "1,000 banned strings": Request(0, (0,), banned_strings=tuple(f"the word {n}" for n in range(1000))),
    "Any JSON object": Request(0, (0,), constraints=(_schema({"type": "object"}),)),
    "JSON schema": Request(0, (0,), constraints=(_SCHEMA,)),
}


def token_seconds(grammars: Grammars, request: Request, tokens: list[int]) -> list[float]:
    matcher = grammars.matcher(request.constraints) if request.constraints else None
    reply, seconds = Reply(request, 2**20, grammars.vocabulary, matcher), []
    for token in tokens:
        reply.sequence.tokens.append(token)
        started = time.thread_time()
        reply.take(token, None)
        seconds.append(time.thread_time() - started)
    assert reply.sequence.generated == len(tokens), "a token was refused"
    return seconds


def compile_seconds(grammars: Grammars, constraint: Constraint, token: int) -> tuple[float, float]:
    """How long compiling takes, and the longest stall that it causes."""
    reply, stall = Reply(Request(0, (0,)), 2**40, grammars.vocabulary, None), 0.0
    with ThreadPoolExecutor(1) as thread:
        started = last = time.perf_counter()
        compiled = thread.submit(grammars.matcher, [constraint])
        while True:
            done = compiled.done()
            reply.take(token, None)
            time.sleep(0)  # a step releases the GIL too
            now = time.perf_counter()
            stall, last = max(stall, now - last), now
            if done:
                compiled.result()
                return now - started, stall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    arguments = parse_with_turns(parser, default=15)
    tokenizer = Tokenizer(arguments.folder)
    grammars = Grammars(tokenizer)
    tokens = grammars.vocabulary.spell(_TEXT.encode())
    print(f"{tokenizer.size} ids, {len(tokens)} tokens\n{'Compiling':24}{'ms':>8}{'Stall, ms':>12}")
    first = Constraint("regex", "a|b")
    for name, constraint in (("First use", first), ("JSON schema", _SCHEMA), ("1,000 such schemas", _LARGE)):
        seconds, stall = compile_seconds(grammars, constraint, tokens[0])
        print(f"{name:24}{1e3 * seconds:8.0f}{1e3 * stall:12.0f}")
    turns = [
        {name: token_seconds(grammars, request, tokens) for name, request in SETTINGS.items()}
        for _ in range(arguments.turns)
    ]
    print(f"{'A token':24}{'Mean, us':>10}{'Worst, us':>10}")
    for name in SETTINGS:
        mean, worst = (statistics.median(of(turn[name]) for turn in turns) for of in (statistics.mean, max))
        print(f"{name:24}{1e6 * mean:10.1f}{1e6 * worst:10.0f}")


if __name__ == "__main__":
    main()
