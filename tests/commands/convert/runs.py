"""Conversions of tiny models, and what transformers makes of their results."""

import hashlib
from contextlib import contextmanager

import torch
import transformers

from kodkod.quantize.calibration import UserText
from kodkod.quantize.exl2.scheme import Exl2Scheme
from kodkod.quantize.exl3.scheme import Exl3Scheme
from kodkod.quantize.pipeline import convert_calibrated
from kodkod.quantize.source import SourceModel
from kodkod.system.progress import no_bars
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.commands.convert.decoders import decode, read_tensors

CPU = torch.device("cpu")
SCHEMES = {"exl2": Exl2Scheme, "exl3": Exl3Scheme}
TEXT = " ".join(f"On day {day} the fox ran {day * 7 % 31} miles, and quickly jumped back." for day in range(90))
TOKENS = torch.randint(3, tiny.VOCAB_SIZE, (200,), generator=torch.Generator().manual_seed(0)).tolist()


def convert(folder, output, name, bits=4.2, head_bits=6, *, text=TEXT, bars=no_bars, device=CPU):
    source = SourceModel(folder)
    calibration = UserText(source, Tokenizer(folder), "notes.txt", text)
    convert_calibrated(SCHEMES[name](source, bits, head_bits), calibration, output, device, bars)
    return output


def watching(call):
    """Bars that pass (label, done, total) to `call`."""

    @contextmanager
    def bars(label):
        yield lambda done, total: call(label, done, total)

    return bars


def stop_at(stage, share):
    def call(label, done, total):
        if stage in label and done >= share * total:
            raise KeyboardInterrupt

    return watching(call)


def digests(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def original(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def decoded(source, output):
    """Transformers' model of `source`, with the matrices of `output`."""
    model, tensors = original(source), read_tensors(output)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            weight = decode(tensors, f"{name}.")[: module.out_features, : module.in_features]
            module.weight = torch.nn.Parameter(weight)
    return model


@torch.no_grad()
def scores(model, tokens=TOKENS):
    return model(torch.tensor([tokens])).logits[0]


def divergence(expected, got):
    expected, got = expected.log_softmax(-1), got.log_softmax(-1)
    return float((expected.exp() * (expected - got)).sum(-1).mean())
