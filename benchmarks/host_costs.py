"""Times the host's share of a decode step, and fails if it grows too fast with the context or the batch.

python -m benchmarks.host_costs [--json] [--turns N]

The steps are those of the real `Engine`, with overlap on as on a GPU: scheduling, staging, sampling, and text with its
stop strings. Only the model is replaced, by one that hands out logits made in advance. Its `Batch` is built eagerly,
where a GPU would launch a graph.

The vocabulary is small, because the sampler's arithmetic is device work on a GPU, where the host pays only to launch
it. What remains of that arithmetic is counted here, against the larger batch. The tokenizer is a byte-level BPE whose
words often begin a stop string, so text is held back as it is in a chat.

The last row compares the default settings with drafts disabled, where no draft pays: the price of looking for one.

In a turn, each load in order gets fresh requests, reads their prompts untimed, and decodes one page of tokens, timed in
CPU seconds of one thread. A ratio is the median over the turns of the ratio within a turn.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import tokenizers
import torch
from torch import Tensor

from benchmarks.turns import parse_with_turns
from kodkod.engine.batch import Batch
from kodkod.engine.core import Engine
from kodkod.engine.layers.model import Transformer
from kodkod.protocol.types import PAGE_SIZE, Drafting, LoadOptions, ModelInfo, Output, Request, Sampling
from kodkod.settings.schema import Settings
from kodkod.text.tokenizer import Tokenizer

_MAX_SEQ_LEN = 32_768
_BATCH_SLOTS = 32
_BYTES = 256  # the first ids, one for each byte
_TEXT = (
    "The kodkod is the smallest cat in the Americas. It lives in the forests of Chile, where it hunts birds and "
    "rodents, climbs well, and rests by day in thick cover.\n\nUsers of the café call it güiña."
)


@dataclass(frozen=True)
class Style:
    sampling: Sampling
    stop_strings: tuple[str, ...] = ()


STYLES = {
    "greedy": Style(Sampling(temperature=0.0)),
    "chat": Style(
        Sampling(0.8, 40, 0.95, 0.05, repetition_penalty=1.1, presence_penalty=0.1, frequency_penalty=0.1, seed=1),
        ("\nUser:", "\n###", "</s>", " the end."),
    ),
}
_UNFORESEEABLE = Style(Sampling(temperature=1.5))
_LOOKING_LIMIT = 1.03


@dataclass(frozen=True)
class Load:
    sequences: int
    context: int

    def __str__(self) -> str:
        return f"{self.sequences} x {self.context}"


LOADS = (Load(1, 3_200), Load(1, 32_000), Load(_BATCH_SLOTS, 3_200), Load(_BATCH_SLOTS, 32_000))
LIMITS = (  # a load, the one that it is compared with, and the highest ratio allowed
    (Load(1, 32_000), Load(1, 3_200), 1.3),
    (Load(_BATCH_SLOTS, 32_000), Load(_BATCH_SLOTS, 3_200), 1.3),
    (Load(_BATCH_SLOTS, 3_200), Load(1, 3_200), 6.0),
)


@dataclass(frozen=True)
class Ratio:
    style: str
    load: str
    against: str
    microseconds: float
    against_microseconds: float
    ratio: float
    limit: float


class _InstantSegment:
    """A model that takes no time. Its logits favour words over single bytes, and change from step to step."""

    device = torch.device("cpu")
    capturable = on_cpu_backend = False
    mtp = None
    blocks, head = (), None

    def __init__(self, vocab_size: int) -> None:
        logits = 2 * torch.randn(61, 2 * _BATCH_SLOTS, vocab_size, generator=torch.Generator().manual_seed(0))
        logits[..., :_BYTES] -= 4
        self._logits = itertools.cycle(logits.unbind())

    def __call__(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        return next(self._logits)  # the runner takes the rows that it needs


def _train_tokenizer(folder: Path) -> Tokenizer:
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([_TEXT], vocab_size=_BYTES + 64, min_frequency=1, show_progress=False)
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


def instant_engine(draft: Drafting | None = None) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = _train_tokenizer(Path(folder))
    info = ModelInfo(_MAX_SEQ_LEN, 2 * _MAX_SEQ_LEN, tokenizer.size, "instant")
    model = Transformer(info, (_InstantSegment(tokenizer.size),))  # type: ignore[arg-type]
    return Engine(model, tokenizer, LoadOptions(Path(folder), max_batch_size=_BATCH_SLOTS, draft=draft), overlap=True)


def step_seconds(engine: Engine, style: Style, load: Load, steps: int = PAGE_SIZE) -> float:
    """The mean cost of a decode step. The sequences share their prompt's pages, but each has its own page table."""
    prompt = tuple(itertools.islice(itertools.cycle(range(ord(" "), ord("~"))), load.context))
    for key in range(load.sequences):
        engine.submit(Request(key, prompt, None, style.sampling, style.stop_strings))
    silent = set(range(load.sequences))
    while silent:
        for event in engine.step():
            assert isinstance(event, Output), event
            silent.discard(event.id)
    for _ in range(8):  # the long prompts have emptied the processor's caches
        engine.step()
    started = time.thread_time()
    for _ in range(steps):
        engine.step()
    seconds = time.thread_time() - started
    assert engine.stats().running == load.sequences, "a sequence ended early"
    for key in range(load.sequences):
        engine.cancel(key)
    return seconds / steps


def measure(turns: int) -> list[Ratio]:
    engine, ratios = instant_engine(), []
    for name, style in STYLES.items():
        timings = [{load: step_seconds(engine, style, load) for load in LOADS} for _ in range(turns)]
        micros = {load: round(1e6 * statistics.median(turn[load] for turn in timings), 1) for load in LOADS}
        for load, base, limit in LIMITS:
            ratio = round(statistics.median(turn[load] / turn[base] for turn in timings), 3)
            ratios.append(Ratio(name, str(load), str(base), micros[load], micros[base], ratio, limit))
    return [*ratios, _looking(engine, turns)]


def _looking(disabled: Engine, turns: int) -> Ratio:
    engines, load = (instant_engine(Settings().drafting), disabled), LOADS[-1]
    pairs = [[step_seconds(each, _UNFORESEEABLE, load, 4 * PAGE_SIZE) for each in engines] for _ in range(turns)]
    own, plain = (round(1e6 * statistics.median(side), 1) for side in zip(*pairs, strict=True))
    ratio = round(statistics.median(first / second for first, second in pairs), 3)
    return Ratio("drafts", str(load), "disabled", own, plain, ratio, _LOOKING_LIMIT)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    arguments = parse_with_turns(parser, default=31)
    torch.set_num_threads(1)
    ratios = measure(arguments.turns)
    passed = all(row.ratio <= row.limit for row in ratios)
    if arguments.json:
        print(json.dumps({"ratios": [asdict(row) for row in ratios], "passed": passed}, indent=2))
    else:
        print(f"{'Sampling':10}{'Sequences x context':>20}{'us':>8}{'Against':>12}{'us':>8}{'Ratio':>8}{'Limit':>7}")
        for row in ratios:
            print(
                f"{row.style:10}{row.load:>20}{row.microseconds:8.0f}{row.against:>12}{row.against_microseconds:8.0f}"
                f"{row.ratio:8.2f}{row.limit:7.2f}{'  missed' * (row.ratio > row.limit)}"
            )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
