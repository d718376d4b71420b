"""Tiny models as llama.cpp's converter writes them, with the logits that transformers gives for their sources.

A test module lists its `SAMPLES`. To write their files into tests/data/gguf-models, with llama.cpp's source at hand:

    python -m tests.gguf_files.samples LLAMA_CPP_FOLDER tests.gguf_files.test_families [NAME ...]
"""

import importlib
import lzma
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests import families, tiny
from tests.engine.forward import load, logits

DATA = Path(__file__).parents[1] / "data" / "gguf-models"
TOKENS = [(7 + 151 * index + 13 * index**2) % tiny.VOCAB_SIZE for index in range(70)]
_POSITIONS = [1, 30, 45, 69]
SMALL = {"hidden_size": 64, "intermediate_size": 64}


@dataclass(frozen=True)
class Sample:
    family: str  # for `families.build`
    overrides: Mapping = field(default_factory=dict)
    flags: tuple[str, ...] = ()  # the converter's
    prepare: Callable[[Path], None] | None = None  # changes the folder for the converter, after transformers has run


def unpacked(name, folder):
    """The path of a sample's GGUF, written into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / f"{name}.gguf").write_bytes(lzma.decompress((DATA / f"{name}.gguf.xz").read_bytes()))
    return path


def check(name, path, tolerance=0.03, **options):
    """The model at `path` must give the logits of the sample's source. They have a spread of about 3."""
    got, expected = logits(load(path, **options), TOKENS)[_POSITIONS], np.load(DATA / f"{name}.npy")
    torch.testing.assert_close(got.cpu(), torch.from_numpy(expected).float(), atol=tolerance, rtol=0)


def coarse(tensor):
    """A matrix with few distinct values, which FP16 holds exactly and which compress well."""
    if tensor.ndim < 2 or not tensor.is_floating_point() or not tensor.std() > 0:
        return tensor
    step = 2 ** tensor.std().log2().ceil()
    return (tensor / step).round() * step + 0.0  # no negative zeros


def _write(name, sample):
    with tempfile.TemporaryDirectory() as scratch:
        folder = families.build(Path(scratch, "tiny"), sample.family, **SMALL | dict(sample.overrides))
        weights = folder / "model.safetensors"
        save_file({key: coarse(x) for key, x in load_file(weights).items()}, weights, metadata={"format": "pt"})
        if "--mtp" not in sample.flags:
            np.save(DATA / f"{name}.npy", families.expected_logits(folder, TOKENS)[_POSITIONS].half().numpy())
        if sample.prepare:
            sample.prepare(folder)
        _convert(folder, output := Path(scratch, "tiny.gguf"), sample.flags)
        (DATA / f"{name}.gguf.xz").write_bytes(lzma.compress(output.read_bytes(), preset=9))


def _convert(folder, output, flags):
    """Runs the converter. It knows tokenizers by a hash, so it is told which pattern the tiny one has."""
    import conversion
    import convert_hf_to_gguf
    from conversion.base import TextModel

    settings = conversion.ModelBase.load_hparams(folder, False)
    conversion.get_model_class(conversion.get_model_architecture(settings, conversion.ModelType.TEXT))
    kinds = [TextModel]
    for kind in kinds:
        kinds += kind.__subclasses__()
        kind.set_vocab, kind.get_vocab_base_pre = TextModel._set_vocab_gpt2, lambda *_: "qwen2"
    sys.argv = ["convert", str(folder), "--outfile", str(output), "--outtype", "f16", *flags]
    convert_hf_to_gguf.logging.disable(convert_hf_to_gguf.logging.INFO)
    convert_hf_to_gguf.main()


def main(llama_cpp, module, *names):
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    importlib.import_module("convert_hf_to_gguf")
    importlib.import_module("transformers.modeling_utils")
    importlib.import_module("transformers.models.auto.tokenization_auto")
    samples = importlib.import_module(module).SAMPLES
    for name in names or samples:  # the converter keeps its flags in its classes, so each run has a process
        process = multiprocessing.get_context("fork").Process(target=_write, args=(name, samples[name]))
        process.start()
        process.join()
        print(name, "failed" if process.exitcode else f"{(DATA / f'{name}.gguf.xz').stat().st_size:,} bytes")


if __name__ == "__main__":
    main(*sys.argv[1:])
