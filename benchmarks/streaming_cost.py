"""Compares the token rate streamed over HTTP with the rate in this process, and fails below 0.95 of it.

python -m benchmarks.streaming_cost [MODEL] [--json] [--turns N] [--tokens N]

MODEL is a folder or a Hugging Face id. It is loaded twice with the same settings: by `kodkod.load`, and by a real
`kodkod serve` on a loopback port. Both take their thread count from the environment, so on a CPU the server and this
client compete with the model for cores unless OMP_NUM_THREADS leaves one free. Nothing else should run:
torch's threads spin while they wait for each other, so one that loses its core slows both sides many times over.

In a turn, each side streams the same greedy completion of a short prompt, and the side that goes first alternates. The
clock runs from the call to the end of the stream, so the cost of the request itself counts too. The client parses every
event as it arrives. The ratio is the median over the turns of the ratio within a turn.
"""

import argparse
import http.client
import json
import statistics
import sys
import time
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

import kodkod
from benchmarks.serving import model_folder, serving
from kodkod.errors import KodkodError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 0.95
_PROMPT = "Once upon a time"
_CONTEXT = 1024
_PATIENCE = 600  # seconds


@dataclass(frozen=True)
class Result:
    threads: int
    tokens: int  # in each stream
    in_process_rate: float
    http_rate: float
    ratio: float
    ratio_quartiles: tuple[float, float]  # far apart on a busy machine


@dataclass(frozen=True)
class _Client:
    port: int
    key: str

    def stream(self, max_tokens: int) -> tuple[str, int]:
        """The completion's text, and its number of tokens."""
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        body = {"prompt": _PROMPT, "max_tokens": max_tokens, "temperature": 0}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        # The server would close a kept connection during a slow turn of the other side.
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=_PATIENCE)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body | streaming), headers)
            response = connection.getresponse()
            if response.status != 200:
                raise KodkodError(f"The server refused the request: {response.read().decode()}")
            *chunks, last = (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
        if "error" in last:
            raise KodkodError(f"The stream failed: {last['error']}")
        return "".join(chunk["choices"][0]["text"] for chunk in chunks), last["usage"]["completion_tokens"]


def measure(folder: Path, turns: int, max_tokens: int) -> Result:
    with (
        kodkod.load(folder, max_seq_len=_CONTEXT, cache_size=_CONTEXT, draft_mode="disabled") as model,
        serving(folder, _CONTEXT) as server,
    ):
        client = _Client(*server)
        sides = {
            "local": lambda: "".join(model.stream(_PROMPT, max_tokens=max_tokens, temperature=0)),
            "http": lambda: client.stream(max_tokens)[0],
        }
        text, tokens = client.stream(max_tokens)
        sides["local"]()  # both sides are now warm
        rates: dict[str, list[float]] = {name: [] for name in sides}
        for turn in range(turns):
            for name in sorted(sides, reverse=turn % 2 == 1):
                time.sleep(0.05)  # the other side's threads spin for a while after their last step
                started = time.perf_counter()
                streamed = sides[name]()
                rates[name].append(tokens / (time.perf_counter() - started))
                if streamed != text:
                    raise KodkodError(f"The streams differ, so their rates cannot be compared: {streamed!r}, {text!r}")
    ratios = [served / local for served, local in zip(rates["http"], rates["local"], strict=True)]
    low, middle, high = (round(ratio, 4) for ratio in statistics.quantiles(ratios, method="inclusive"))
    local, served = (round(statistics.median(rates[name]), 2) for name in ("local", "http"))
    return Result(torch.get_num_threads(), tokens, local, served, middle, (low, high))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--turns", type=int, default=21)
    parser.add_argument("--tokens", type=int, default=48, help="the most in one stream")
    arguments = parser.parse_args()
    if arguments.turns < 2 or arguments.tokens < 1:
        parser.error("--turns must be at least 2, and --tokens at least 1")
    try:
        result = measure(model_folder(arguments.model), arguments.turns, arguments.tokens)
    except KodkodError as error:
        parser.exit(2, f"{error}\n")
    passed = result.ratio >= TARGET
    if arguments.json:
        print(json.dumps({"model": arguments.model, **asdict(result), "target": TARGET, "passed": passed}, indent=2))
    else:
        low, high = result.ratio_quartiles
        print(f"{arguments.model}, threads: {result.threads}, {arguments.turns} turns of {result.tokens} tokens")
        print(f"In process  {result.in_process_rate:8.1f} tokens/s")
        print(f"Over HTTP   {result.http_rate:8.1f} tokens/s")
        print(f"Ratio       {result.ratio:8.3f} (quartiles {low:.3f} and {high:.3f})")
        print(f"Target      {TARGET:8.3f} {'met' if passed else 'missed'}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
