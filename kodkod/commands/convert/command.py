"""The flags of `kodkod convert`, and its entry point. Importing this does not import torch."""

import argparse
from collections.abc import Callable
from pathlib import Path

from kodkod.checkpoint.folder import UNFINISHED
from kodkod.errors import KodkodError
from kodkod.hub.locate import fetched, locate
from kodkod.protocol.types import LoadOptions
from kodkod.quantize.destination import check_free
from kodkod.quantize.targets import MTP_BITS, check_target
from kodkod.system.files import read_opening
from kodkod.system.progress import progress_bar
from kodkod.terminal import show, tell

_TEXT_BYTES = 2**26


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A conversion that was stopped goes on when the command is run again."
    add = parser.add_argument
    add("-i", "--input", required=True, metavar="SRC", help="unquantized, FP8 or MXFP4: a folder or org/name[@branch]")
    add("-o", "--output", required=True, type=Path, metavar="OUT", help="the folder to create")
    add("-b", "--bits", required=True, type=float, help="average bits per weight, such as 4.2")
    add("-hb", "--head-bits", type=int, default=6, metavar="BITS", help="bits for the output layer (default: 6)")
    add("--format", type=str.lower, choices=["exl3", "exl2"], default="exl3", help="(default: exl3)")
    add("-c", "--calibration", type=Path, metavar="FILE", help="UTF-8 text (default: the model writes its own)")
    add("--device", help="cpu, cuda:0, cuda:1 and so on (default: the first GPU, or else the CPU)")
    add("--fast", action="store_true", help="EXL2 by plain rounding, on the CPU: takes seconds, but loses more")


def run(options: argparse.Namespace, before_writing: Callable[[], None]) -> None:
    if options.fast and options.format != "exl2":
        raise KodkodError("--fast writes only EXL2: add --format exl2, or leave out --fast to get calibrated EXL3.")
    for flag, value in (("-c", options.calibration), ("--device", options.device)):
        if options.fast and value is not None:
            raise KodkodError(f"--fast rounds on the CPU without calibration, so {flag} has no effect. Remove one.")
    check_target(options.format, options.bits, options.head_bits)
    check_free(options.output, resumable=not options.fast)
    if options.fast:
        from kodkod.quantize.exl2.fast import convert_fast

        source = fetched(locate(options.input))
        before_writing()
        with progress_bar("Converting") as progress:
            convert_fast(source, options.output, options.bits, options.head_bits, progress)
    else:
        try:
            _calibrated(options, before_writing)
        except KeyboardInterrupt:
            if (options.output / UNFINISHED).exists():
                tell("Stopped. Run the same command to go on from here.")
            raise
    show(_summary(options.output))


def _calibrated(options: argparse.Namespace, before_writing: Callable[[], None]) -> None:
    text = None if options.calibration is None else read_opening(options.calibration, _TEXT_BYTES, "-c")

    import torch

    from kodkod.commands.convert.openings import encode_openings
    from kodkod.engine.devices.budgets import device_names
    from kodkod.quantize.calibration import SampledText, UserText
    from kodkod.quantize.exl2.scheme import Exl2Scheme
    from kodkod.quantize.exl3.scheme import Exl3Scheme
    from kodkod.quantize.pipeline import convert_calibrated
    from kodkod.quantize.source import SourceModel
    from kodkod.text.tokenizer import Tokenizer

    device = device_names(LoadOptions(Path(), devices=() if options.device is None else (options.device,)))[0]
    source = SourceModel(fetched(locate(options.input)))
    scheme = (Exl2Scheme if options.format == "exl2" else Exl3Scheme)(source, options.bits, options.head_bits)
    tokenizer = Tokenizer(source.folder)
    calibration = (
        SampledText(source, tokenizer, encode_openings(source, tokenizer))
        if text is None
        else UserText(source, tokenizer, options.calibration.name, text)
    )
    tell(f"Converting {options.input} to {options.format.upper()} on {device}.")
    before_writing()
    convert_calibrated(scheme, calibration, options.output, torch.device(device), progress_bar)


def _summary(output: Path) -> str:
    from kodkod.checkpoint.reader import Checkpoint
    from kodkod.engine.formats.views import architecture_of
    from kodkod.engine.layers.stored_model import StoredModel
    from kodkod.quantize.exl3.rates import padded_size

    checkpoint = Checkpoint(output)
    model = StoredModel(checkpoint, architecture_of(checkpoint))
    matrices = [matrix for block in model.architecture.blocks for matrix in block.matrices]
    padding = sum(map(padded_size, matrices)) / sum(matrix.size for matrix in matrices) - 1
    line = f"Wrote {output} at {model.bits_per_weight:.2f} bits per weight."
    if "EXL3" in model.formats and padding >= 0.005:
        line += (
            f" EXL3 counts its padding, which adds {padding:.0%} to this model's matrices: "
            f"that is {model.bits_per_weight * (1 + padding):.2f} bits for each of the original weights."
        )
    if (mtp := model.architecture.mtp) is not None and mtp.is_among(checkpoint):
        line += f" Its MTP head has {MTP_BITS} bits."
    return line
