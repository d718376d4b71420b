"""Times kodkod on the CPU, over HTTP, beside llama.cpp, and fails if a ratio misses its target.

python -m benchmarks.cpu_speed [MODEL...] [--exl2 FOLDER] [--exl3 FOLDER] [--turns N] [--json]

If MODEL is a GGUF file, both run that file. They decode 48 greedy tokens after 32, and prefill 256.

Otherwise it is an unquantized Llama, as a folder or a Hugging Face id, which llama.cpp runs in Q4_0 and kodkod in EXL2
and EXL3. They decode 128 and prefill 512. Without --exl2 it is converted with --fast, and without --exl3 random weights
of its shapes stand in, which take the same time. Both have 4.2 bits a weight and a 6-bit head.

llama.cpp comes from `pip install ".[peer]"`, which compiles it for this processor. It runs in this process, with as
many threads as kodkod, and each of its figures is the better of flash attention on and off. Both have an FP16 cache.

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
from typing import NamedTuple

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


class Method(NamedTuple):
    prefill: int
    reply: int
    targets: dict[tuple[str, str], float]  # the least ratio of one rate to another


_BITS, _CONTEXT, _PROMPT = 4.2, 2048, 32
_DECODE, _PREFILL = ("decode", "llama.cpp decode"), ("prefill", "llama.cpp prefill")
_BATCH = "decode of 8", "decode"
SAME_FILE = Method(256, 48, {_DECODE: 1.1, _PREFILL: 1.1, _BATCH: 1.6})
CONVERTED = Method(512, 128, {_DECODE: 0.8, _PREFILL: 0.8, _BATCH: 1.6, ("EXL3 decode", "decode"): 0.35})


def _is_gguf(model: str) -> bool:
    return model.lower().endswith(".gguf")


def _random_exl3(source: Path, folder: Path) -> Path:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    outline = outline_at("", Checkpoint(source).config, _BITS)
    save_file({name: outline.read(name) for name in outline}, folder / "model.safetensors")
    return folder


def _ours(stack: ExitStack, path: Path, method: Method, label: str = "") -> Rates:
    port, key = stack.enter_context(serving(path, _CONTEXT, "--devices", "cpu"))
    server = Server(Endpoint(f"127.0.0.1:{port}", key), None, method.reply)

    def prefill() -> float:
        tokens, seconds = server.first_token(method.prefill)
        return tokens / seconds

    return {
        f"{label}decode": lambda: server.decode_rate(_PROMPT, 1),
        f"{label}prefill": prefill,
        f"{label}decode of 8": lambda: server.decode_rate(_PROMPT, 8),
    }


def _peer(path: Path, method: Method, source: Path | None = None) -> tuple[Rates, str]:
    """With a `source`, the file is first written from that."""
    try:
        from benchmarks import llama_peer
    except ImportError as error:
        raise KodkodError(f'The peer is missing ({error}). Run: pip install ".[peer]"') from error
    if source:
        llama_peer.write_q4_0(source, path)
    try:
        peers = [llama_peer.Peer(path, _CONTEXT, torch.get_num_threads(), flash=flash) for flash in (False, True)]
    except ValueError as error:
        raise KodkodError(f"llama.cpp cannot load {path}: {error}") from error
    if source:
        *prompt, answer = Tokenizer(source).encode("Monday, Tuesday, Wednesday, Thursday", add_bos=False)
        if any(peer.next_token(prompt, fresh=True) != answer for peer in peers):
            raise KodkodError("llama.cpp does not know the days of the week, so its copy of the model is wrong.")
    return {
        "llama.cpp decode": lambda: max(peer.decode_rate(_PROMPT, method.reply) for peer in peers),
        "llama.cpp prefill": lambda: max(peer.prefill_rate(method.prefill) for peer in peers),
    }, llama_peer.describe()


def measure(model: str, exl2: Path | None, exl3: Path | None, turns: int) -> tuple[dict[str, list[float]], str]:
    with ExitStack() as stack:
        if _is_gguf(model):
            sides, peer = _peer(Path(model), SAME_FILE)
            return in_turns(sides | _ours(stack, Path(model), SAME_FILE), turns), peer
        source, scratch = model_folder(model), Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sides, peer = _peer(scratch / "peer.gguf", CONVERTED, source)
        if exl2 is None:
            convert_fast(source, exl2 := scratch / "exl2", _BITS)
        sides |= _ours(stack, exl2, CONVERTED)
        sides |= _ours(stack, exl3 or _random_exl3(source, scratch / "exl3"), CONVERTED, "EXL3 ")
        return in_turns(sides, turns), peer


def report(model: str, rates: dict[str, list[float]], peer: str, *, as_json: bool) -> bool:
    """Prints a model's figures, and returns whether they meet the targets."""
    method, machine = SAME_FILE if _is_gguf(model) else CONVERTED, device_name(torch.device("cpu"))
    medians, ratios = {name: round(statistics.median(each), 1) for name, each in rates.items()}, {}
    for (ours, other), target in method.targets.items():
        each = [round(a / b, 2) for a, b in zip(rates[ours], rates[other], strict=True)]
        ratios[f"{ours} / {other}"] = {
            "median": statistics.median(each),
            "range": (min(each), max(each)),
            "target": target,
        }
    if as_json:
        found = {"model": model, "machine": machine, "peer": peer, "tokens_per_second": medians, "ratios": ratios}
        print(json.dumps(found), flush=True)
    else:
        print(f"{model} on {machine}\n{peer}")
        for name, rate in medians.items():
            print(f"{name:30} {rate:7.1f} tokens/s")
        for name, ratio in ratios.items():
            print("{:30} {median:7.2f} (from {range[0]} to {range[1]}; target {target})".format(name, **ratio))
    return all(ratio["median"] >= ratio["target"] for ratio in ratios.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"], metavar="MODEL")
    parser.add_argument("--exl2", type=Path, metavar="FOLDER")
    parser.add_argument("--exl3", type=Path, metavar="FOLDER")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each model")
    arguments = parse_with_turns(parser, 7)
    models, given = arguments.models, (arguments.exl2, arguments.exl3)
    if any(given) and (len(models) > 1 or _is_gguf(models[0])):
        parser.error("--exl2 and --exl3 are conversions of one unquantized MODEL: give only that")
    try:
        met = [report(model, *measure(model, *given, arguments.turns), as_json=arguments.json) for model in models]
    except KodkodError as error:
        parser.exit(2, f"{error}\n")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
