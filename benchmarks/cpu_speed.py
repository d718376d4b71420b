"""Times kodkod on the CPU, over HTTP, beside llama.cpp with Q4_0, and fails if a ratio misses its target.

python -m benchmarks.cpu_speed [MODEL] [--exl2 FOLDER] [--exl3 FOLDER] [--turns N] [--json]

MODEL is an unquantized Llama, as a folder or a Hugging Face id. Without --exl2 it is converted with --fast, and without
--exl3 random weights of its shapes stand in, which take the same time. Both have 4.2 bits a weight and a 6-bit head.
llama.cpp comes from `pip install ".[peer]"`, which compiles it for this processor. It runs in this process, with
as many threads as kodkod, and each of its figures is the better of flash attention on and off.

A turn takes every measurement once, in an order that reverses from turn to turn. A ratio is the median over the turns
of the ratio within a turn. Nothing else should run.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.serving import model_folder, serving
from benchmarks.turns import Rates, in_turns, parse_with_turns
from kodkod.checkpoint.reader import Checkpoint
from kodkod.commands.bench.device import device_name
from kodkod.commands.bench.http.endpoint import Endpoint
from kodkod.commands.bench.http.remote import Server
from kodkod.engine.synthetic.checkpoint import outline_at
from kodkod.errors import KodkodError
from kodkod.quantize.exl2.fast import convert_fast
from kodkod.text.tokenizer import Tokenizer

_BITS, _CONTEXT, _PREFILL, _PROMPT, _REPLY = 4.2, 2048, 512, 32, 128
TARGETS = {
    ("decode", "llama.cpp decode"): 0.8,
    ("prefill", "llama.cpp prefill"): 0.8,
    ("decode of 8", "decode"): 1.6,
    ("EXL3 decode", "decode"): 0.35,
}


def _random_exl3(source: Path, folder: Path) -> Path:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    outline = outline_at("", Checkpoint(source).config, _BITS)
    save_file({name: outline.read(name) for name in outline}, folder / "model.safetensors")
    return folder


def _ours(stack: ExitStack, folder: Path, label: str = "") -> Rates:
    port, key = stack.enter_context(serving(folder, _CONTEXT, "--devices", "cpu"))
    server = Server(Endpoint(f"127.0.0.1:{port}", key), None, _REPLY)

    def prefill() -> float:
        tokens, seconds = server.first_token(_PREFILL)
        return tokens / seconds

    return {
        f"{label}decode": lambda: server.decode_rate(_PROMPT, 1),
        f"{label}prefill": prefill,
        f"{label}decode of 8": lambda: server.decode_rate(_PROMPT, 8),
    }


def _peer(source: Path, scratch: Path) -> tuple[Rates, str]:
    try:
        from benchmarks import llama_peer
    except ImportError as error:
        raise KodkodError(f'The peer is missing ({error}). Run: pip install ".[peer]"') from error
    llama_peer.write_q4_0(source, path := scratch / "peer.gguf")
    peers = [llama_peer.Peer(path, _CONTEXT, torch.get_num_threads(), flash=flash) for flash in (False, True)]
    *prompt, answer = Tokenizer(source).encode("Monday, Tuesday, Wednesday, Thursday", add_bos=False)
    if any(peer.next_token(prompt, fresh=True) != answer for peer in peers):
        raise KodkodError("llama.cpp does not know the days of the week, so its copy of the model is wrong.")
    return {
        "llama.cpp decode": lambda: max(peer.decode_rate(_PROMPT, _REPLY) for peer in peers),
        "llama.cpp prefill": lambda: max(peer.prefill_rate(_PREFILL) for peer in peers),
    }, llama_peer.describe()


def measure(source: Path, exl2: Path | None, exl3: Path | None, turns: int) -> tuple[dict[str, list[float]], str]:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sides, peer = _peer(source, scratch)
        if exl2 is None:
            convert_fast(source, exl2 := scratch / "exl2", _BITS)
        sides |= _ours(stack, exl2) | _ours(stack, exl3 or _random_exl3(source, scratch / "exl3"), "EXL3 ")
        return in_turns(sides, turns), peer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--exl2", type=Path)
    parser.add_argument("--exl3", type=Path)
    parser.add_argument("--json", action="store_true")
    arguments = parse_with_turns(parser, 7)
    try:
        rates, peer = measure(model_folder(arguments.model), arguments.exl2, arguments.exl3, arguments.turns)
    except KodkodError as error:
        parser.exit(2, f"{error}\n")
    medians, ratios = {name: round(statistics.median(each), 1) for name, each in rates.items()}, {}
    for (ours, other), target in TARGETS.items():
        each = [round(a / b, 2) for a, b in zip(rates[ours], rates[other], strict=True)]
        ratios[f"{ours} / {other}"] = {
            "median": statistics.median(each),
            "range": (min(each), max(each)),
            "target": target,
        }
    machine = device_name(torch.device("cpu"))
    if arguments.json:
        print(json.dumps({"machine": machine, "peer": peer, "tokens_per_second": medians, "ratios": ratios}, indent=2))
    else:
        print(f"{arguments.model} on {machine}\n{peer}")
        for name, rate in medians.items():
            print(f"{name:30} {rate:7.1f} tokens/s")
        for name, ratio in ratios.items():
            print("{:30} {median:7.2f} (from {range[0]} to {range[1]}; target {target})".format(name, **ratio))
    return 0 if all(ratio["median"] >= ratio["target"] for ratio in ratios.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
