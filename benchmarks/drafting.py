"""Times replies under the default settings and with drafts disabled, and fails on a missed target or a changed reply.

python -m benchmarks.drafting [MODEL] [--draft-model DRAFT] [--turns N] [--json]

MODEL and DRAFT are folders or Hugging Face ids. MODEL is SmolLM2-360M-Instruct by default. One that is not quantized is
converted to EXL2 at 4.2 bits with --fast. The sides share one copy of the model, in this process.

In a turn the sides write every reply, greedily, in an order that reverses from turn to turn. A reply is timed from its
first token to its last, which includes the draft model's reading of the prompt. No side keeps a prompt cached from one
turn to the next. A ratio is the median over the turns of the ratio within a turn. Nothing else should run.

A draft model has no target, and takes part in two turns: once as it is served, and once held to drafts of 3 tokens.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.serving import model_folder
from benchmarks.turns import parse_with_turns
from kodkod.chat.template import load_template
from kodkod.checkpoint.folder import check_draft, read_config
from kodkod.commands.bench.device import device_name
from kodkod.engine.core import Engine
from kodkod.engine.loading.loader import load_model
from kodkod.errors import KodkodError
from kodkod.protocol.types import Drafting, Failed, Finished, LoadOptions, Output, Request, Sampling
from kodkod.quantize.exl2.fast import convert_fast
from kodkod.settings.schema import Settings
from kodkod.text.tokenizer import Tokenizer

_BITS, _CONTEXT, _REPLY = 4.2, 512, 128
_PLAIN, _DEFAULT = "disabled", "default"
_DRAFT_MODEL_TURNS = 2

_PASSAGE = (
    "The harbour at Port Ellen freezes only in the hardest winters. When it does, the ferry waits beyond the "
    "breakwater, and the mail is carried across the ice on a sledge that the schoolchildren painted red. Old Mrs. "
    "Galbraith, who has kept the post office for forty years, remembers three such winters. In the last of them a seal "
    "followed the sledge all the way to her door, and would not leave until she had given it a herring. She has kept "
    "a few in the icebox ever since, in case it should come back."
)
_CODE = """def summarize(orders, tax_rate):
    total = 0
    largest = None
    for order in orders:
        if order.cancelled:
            continue
        price = order.quantity * order.unit_price
        if order.coupon is not None:
            price -= order.coupon.discount(price)
        total += price
        if largest is None or price > largest:
            largest = price
    return {"net": total, "gross": total * (1 + tax_rate), "largest": largest}"""
TASKS = {
    "copy": f"Repeat this text exactly, word for word.\n\n{_PASSAGE}",
    "edit": f"Rename the variable total to revenue in this function. Reply with the code.\n\n```python\n{_CODE}\n```",
    "prose": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
}
TARGETS = {(_DEFAULT, "copy"): (3, 1.3), (_DEFAULT, "edit"): (3, 1.3), (_DEFAULT, "prose"): (1, 0.97)}
"""The least tokens a step, and the least speed against plain decoding."""


@dataclass(frozen=True)
class Run:
    tokens: list[int]
    steps: int  # these two after the first token
    seconds: float
    drafts: tuple[int, int]


def write(engine: Engine, prompt: list[int]) -> Run:
    engine.submit(Request(0, tuple(prompt), _REPLY, Sampling(temperature=0)))
    tokens, steps, started, drafts = list[int](), 0, 0.0, (0, 0)
    while engine.busy:
        steps, started = (steps + 1, started) if tokens else (0, 0.0)
        for event in engine.step():
            if isinstance(event, Failed):
                raise KodkodError(event.message)
            if isinstance(event, Output):
                tokens += event.tokens
            elif isinstance(event, Finished):
                drafts = event.drafts or drafts
        started = started or time.perf_counter()
    if not steps:
        raise KodkodError("A reply ended at its first token. Choose a chat model.")
    return Run(tokens, steps, time.perf_counter() - started, drafts)


def _quantized(name: str, scratch: Path) -> Path:
    if "quantization_config" in read_config(folder := model_folder(name)):
        return folder
    convert_fast(folder, scratch, _BITS)
    return scratch


def measure(folder: Path, draft: Path | None, turns: int) -> tuple[dict[tuple[str, str], list[Run]], str]:
    """The runs by side and task, and the device's name."""
    options = LoadOptions(folder, _CONTEXT, _CONTEXT, draft=Settings().drafting)
    tokenizer, model = Tokenizer(folder), load_model(options)
    if (template := load_template(folder, tokenizer.special_tokens)) is None:
        raise KodkodError(f"{folder} has no chat template. Choose a chat model.")
    engines = {
        _PLAIN: Engine(model, tokenizer, replace(options, draft=None)),
        _DEFAULT: Engine(model, tokenizer, options),
    }
    if draft is not None:
        check_draft(with_model := replace(options, draft=Drafting(draft)))
        small = load_model(replace(options, folder=draft, draft=Drafting()))
        fixed = replace(options, draft=Drafting(draft, 3, dynamic=False))
        engines["draft model"] = Engine(model, tokenizer, with_model, draft=small)
        engines["fixed at 3"] = Engine(model, tokenizer, fixed, draft=small)
    runs: dict[tuple[str, str], list[Run]] = defaultdict(list)
    for turn in range(-1, turns):  # the first warms up
        for task, text in TASKS.items():
            # The engines share the cache's tensors, so none may find its own earlier prompt there.
            messages = [{"role": "system", "content": f"Session {turn + 2}."}, {"role": "user", "content": text}]
            prompt = tokenizer.encode(template.render(messages), add_bos=False)
            sides = list(engines)[: None if turn < _DRAFT_MODEL_TURNS else 2]
            for side in reversed(sides) if turn % 2 else sides:
                runs[side, task] += [write(engines[side], prompt)] * (turn >= 0)
    return runs, device_name(model.segments[-1].device)


def summarize(runs: list[Run], plain: list[Run]) -> dict[str, float]:
    plain = plain[: len(runs)]
    ratios = [other.seconds / run.seconds for run, other in zip(runs, plain, strict=True)]
    accepted, rejected = map(sum, zip(*(run.drafts for run in runs), strict=True))
    figures = {
        "tokens_per_second": statistics.median((len(run.tokens) - 1) / run.seconds for run in runs),
        "tokens_per_step": sum(run.steps for run in plain) / sum(run.steps for run in runs),
        "accepted": accepted / max(accepted + rejected, 1),
        "ratio": statistics.median(ratios),
        "lowest": min(ratios),
        "highest": max(ratios),
        "differing": sum(run.tokens != other.tokens for run, other in zip(runs, plain, strict=True)),
    }
    return {name: round(value, 2) for name, value in figures.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", help="such as HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--json", action="store_true")
    arguments = parse_with_turns(parser, 7)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = _quantized(arguments.model, Path(scratch, "model"))
            draft = _quantized(arguments.draft_model, Path(scratch, "draft")) if arguments.draft_model else None
            runs, machine = measure(folder, draft, arguments.turns)
    except KodkodError as error:
        parser.exit(2, f"{error}\n")
    results = {(side, task): summarize(each, runs[_PLAIN, task]) for (side, task), each in sorted(runs.items())}
    if arguments.json:
        print(json.dumps({"machine": machine, **{" / ".join(key): row for key, row in results.items()}}, indent=2))
    else:
        print(f"{arguments.model} on {machine}")
        for key, row in results.items():
            line = (
                "{:12} {:6}{tokens_per_second:7.1f} tokens/s, {tokens_per_step:5.2f} a step, {accepted:4.0%} accepted, "
                "ratio {ratio:.2f} (from {lowest} to {highest}), {differing} replies differ"
            )
            target = "; targets {} a step and {}".format(*TARGETS[key]) if key in TARGETS else ""
            print(line.format(*key, **row) + target)
    met = all(
        results[key]["tokens_per_step"] >= per_step and results[key]["ratio"] >= ratio
        for key, (per_step, ratio) in TARGETS.items()
    )
    return 0 if met and not any(row["differing"] for row in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
