"""Times kodkod on the CPU, over HTTP, beside llama.cpp on the same GGUF files, and fails if a ratio misses its target.

python -m benchmarks.cpu_speed FILE... [--turns N] [--json]

llama.cpp comes from `pip install ".[peer]"`, which compiles it for this processor. It runs in this process, with as
many threads as kodkod. For decode and for prefill, it has flash attention on or off, whichever a first trial finds
faster. Both have an FP16 cache, decode 48 greedy tokens after 32, and prefill 256.

A turn takes every measurement once, in an order that reverses from turn to turn. A ratio is the median over the turns
of the ratio within a turn. Nothing else should run.
"""

import argparse
import json
import statistics
import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks.serving import serving
from benchmarks.turns import Rates, in_turns, parse_with_turns
from kodkod.commands.bench.device import device_name
from kodkod.commands.bench.http.endpoint import Endpoint
from kodkod.commands.bench.http.remote import Server
from kodkod.errors import KodkodError

_CONTEXT, _PREFILL, _PROMPT, _REPLY = 2048, 256, 32, 48
TARGETS = {
    ("decode", "llama.cpp decode"): 1.1,
    ("prefill", "llama.cpp prefill"): 1.1,
    ("decode of 8", "decode"): 1.6,
}


def _ours(server: Server) -> Rates:
    def prefill() -> float:
        tokens, seconds = server.first_token(_PREFILL)
        return tokens / seconds

    return {
        "decode": lambda: server.decode_rate(_PROMPT, 1),
        "prefill": prefill,
        "decode of 8": lambda: server.decode_rate(_PROMPT, 8),
    }


def _peer(path: Path) -> tuple[Rates, str]:
    try:
        from benchmarks import llama_peer
    except ImportError as error:
        raise KodkodError(f'The peer is missing ({error}). Run: pip install ".[peer]"') from error
    try:
        peers = [llama_peer.Peer(path, _CONTEXT, torch.get_num_threads(), flash=flash) for flash in (False, True)]
    except ValueError as error:
        raise KodkodError(f"llama.cpp cannot load {path}. Give a GGUF file. ({error})") from error
    for peer in peers:
        peer.prefill_rate(_PROMPT)  # reads the file in
    ways = {
        "llama.cpp decode": [partial(peer.decode_rate, _PROMPT, _REPLY) for peer in peers],
        "llama.cpp prefill": [partial(peer.prefill_rate, _PREFILL) for peer in peers],
    }
    return {name: max(both, key=lambda rate: rate()) for name, both in ways.items()}, llama_peer.describe()


def measure(path: Path, turns: int) -> tuple[dict[str, list[float]], str]:
    sides, peer = _peer(path)
    with serving(path, _CONTEXT, "--devices", "cpu") as (port, key):
        return in_turns(sides | _ours(Server(Endpoint(f"127.0.0.1:{port}", key), None, _REPLY)), turns), peer


def report(path: Path, turns: int, *, as_json: bool) -> bool:
    """Prints a file's figures, and returns whether they meet the targets."""
    (rates, peer), machine = measure(path, turns), device_name(torch.device("cpu"))
    medians, ratios = {name: round(statistics.median(each), 1) for name, each in rates.items()}, {}
    for (ours, other), target in TARGETS.items():
        each = [round(a / b, 2) for a, b in zip(rates[ours], rates[other], strict=True)]
        ratios[f"{ours} / {other}"] = {
            "median": statistics.median(each),
            "range": (min(each), max(each)),
            "target": target,
        }
    if as_json:
        found = {"file": path.name, "machine": machine, "peer": peer, "tokens_per_second": medians, "ratios": ratios}
        print(json.dumps(found), flush=True)
    else:
        print(f"{path.name} on {machine}\n{peer}")
        for name, rate in medians.items():
            print(f"{name:30} {rate:7.1f} tokens/s")
        for name, ratio in ratios.items():
            print("{:30} {median:7.2f} (from {range[0]} to {range[1]}; target {target})".format(name, **ratio))
    return all(ratio["median"] >= ratio["target"] for ratio in ratios.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each file")
    arguments = parse_with_turns(parser, 5)
    try:
        met = [report(path, arguments.turns, as_json=arguments.json) for path in arguments.files]
    except KodkodError as error:
        parser.exit(2, f"{error}\n")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
