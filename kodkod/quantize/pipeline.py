"""A calibrated conversion, in either format. It holds one block at a time, and saves each as it is finished."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kodkod.checkpoint.headers import read_header
from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.oom import is_out_of_memory
from kodkod.engine.formats.registry import find_linear
from kodkod.errors import KodkodError, OutOfMemory
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.models.specs import BlockSpec, MatrixSpec
from kodkod.quantize.calibration import Calibration
from kodkod.quantize.forward.block import PlainBlock, PlainHead, Stream
from kodkod.quantize.forward.weights import LinearActivations
from kodkod.quantize.hessian import Moments
from kodkod.quantize.moments import block_moments, gather_moments
from kodkod.quantize.mtp import mtp_tensors
from kodkod.quantize.resume import ConversionJob, WorkFolder, open_work
from kodkod.quantize.scheme import Scheme, Tensors, first_tensors, linear_tensors, norm_tensors, unquantized_tensors
from kodkod.quantize.sensitivity import measure_sensitivity
from kodkod.system.progress import Bars, no_bars


def convert_calibrated(
    scheme: Scheme, calibration: Calibration, output: Path, device: torch.device, bars: Bars = no_bars
) -> None:
    """Writes the model to `output`, or goes on with the same conversion there."""
    scheme.source.announce()
    with bars("1/5 Checking the weights") as progress:
        digest = scheme.source.inspect(progress)
    job = ConversionJob(scheme.name, float(scheme.bits), scheme.head_bits, digest, calibration.identity)
    with _explained(scheme.source.folder, device), torch.no_grad(), open_work(output, job) as work:
        if not work.is_joined:
            if not work.has("calibration"):
                with bars("2/5 Writing calibration text") as progress, work.scratch() as scratch:
                    tokens = calibration.rows(device, scratch, progress)
                work.save("calibration", {"tokens": tokens})
            _Conversion(scheme, work, work.load("calibration")["tokens"], device, bars).run(calibration.name)
        work.publish()


@dataclass(frozen=True)
class _Conversion:
    scheme: Scheme
    work: WorkFolder
    tokens: Tensor
    device: torch.device
    bars: Bars

    def run(self, calibration: str) -> None:
        model = self.scheme.source.architecture
        if not self.work.has("plan"):
            self.work.save("plan", self._plan())
        parts = [f"part-{number}" for number in range(len(model.blocks) + 2)]
        if not self.work.has(parts[0]):
            self.work.save(parts[0], first_tensors(self.scheme))
        if not all(map(self.work.has, parts)):
            self._quantize(dict(zip(parts[1:-1], model.blocks, strict=True)), parts[-1])
        if (mtp := self.scheme.source.mtp) is not None:
            parts.append(f"mtp-{self.scheme.source.mtp_digest[:16]}")
            if not self.work.has(parts[-1]):
                with self.bars("Quantizing the MTP head") as progress:
                    self.work.save(parts[-1], mtp_tensors(self.scheme, mtp, self.device, progress))
        rows, length = self.tokens.shape
        paths = [self.work.path(part) for part in parts]
        self.work.join(lambda folder: self.scheme.write(folder, paths, calibration, (rows, length)))

    def _plan(self) -> Tensors:
        source = self.scheme.source
        with self.bars("3/5 Measuring sensitivity") as progress, self.work.scratch() as scratch:
            sensitivity = measure_sensitivity(source, self.tokens, self.device, scratch, progress)
        stream, done = Stream(source, self.tokens, self.device), 0
        harms: dict[MatrixSpec, Tensor] = {}
        with self.bars("4/5 Choosing widths") as progress:
            progress(done, len(source.matrices))
            for spec in source.architecture.blocks:
                block = PlainBlock.read(source, spec, self.device)
                for matrix, moments in block_moments(block, stream, advance=True):
                    harm = self.scheme.harm(block.weights.matrix(matrix), moments, sensitivity[matrix].to(self.device))
                    if not harm.isfinite().all():
                        raise FloatingPointError(f"the gradients of {matrix.name} are not finite")
                    leader = source.leaders[matrix]
                    harms[leader] = harms.get(leader, 0) + harm.cpu() / source.copies[leader]
                    progress(done := done + 1, len(source.matrices))
        layouts = self.scheme.allocate(harms)
        plan = {f"{matrix.name}.layout": layouts[source.leaders.get(matrix, matrix)].clone() for matrix in sensitivity}
        return plan | {f"{matrix.name}.sensitivity": each for matrix, each in sensitivity.items()}

    def _quantize(self, blocks: dict[str, BlockSpec], last: str) -> None:
        source, head = self.scheme.source, self.scheme.source.architecture.head
        stream, plan = Stream(source, self.tokens, self.device), self.work.load("plan")
        first = next((index for index, part in enumerate(blocks) if not self.work.has(part)), len(blocks))
        with self.bars("Resuming") as progress:
            for index, part in enumerate(list(blocks)[:first]):
                progress(index, first)
                stream.advance(self._quantized(blocks[part], part))
                progress(index + 1, first)
        done = sum(self.scheme.effort(matrix) for spec in list(blocks.values())[:first] for matrix in spec.matrices)
        total = sum(map(self.scheme.effort, [*source.matrices, head]))
        with self.bars("5/5 Quantizing") as progress:

            def advance(effort: int) -> None:
                nonlocal done
                progress(done := done + effort, total)

            advance(0)
            for part, spec in list(blocks.items())[first:]:
                moments = block_moments(PlainBlock.read(source, spec, self.device), stream)
                self.work.save(part, unquantized_tensors(self.scheme, spec) | self._matrices(moments, plan, advance))
                stream.advance(self._quantized(spec, part))
            moments = gather_moments(_head_products(PlainHead(source, self.device), head, stream))
            tensors = self._matrices(moments, plan, advance)
            self.work.save(last, norm_tensors(self.scheme, source.architecture.norm) | tensors)

    def _matrices(
        self, gathered: Iterator[tuple[MatrixSpec, Moments]], plan: Mapping[str, Tensor], advance: Callable[[int], None]
    ) -> Tensors:
        tensors: Tensors = {}
        for matrix, moments in gathered:
            weight, sensitivity = self.scheme.source.weight(matrix), plan[f"{matrix.name}.sensitivity"]
            packed = self.scheme.quantize(
                weight.to(self.device), moments, sensitivity.to(self.device), plan[f"{matrix.name}.layout"], advance
            )
            tensors |= linear_tensors(self.scheme, matrix, packed)
        return tensors

    def _quantized(self, spec: BlockSpec, part: str) -> PlainBlock:
        """A finished block as the engine reads it, so a resumed conversion sees just what an unbroken one did."""
        path = self.work.path(part)
        stored = Checkpoint.of_headers(path, {}, [read_header(path)])

        def read(matrix: MatrixSpec) -> Tensor:
            linear = find_linear(stored, matrix.name, matrix.in_features, matrix.out_features)
            weight, divisor = dequantize(linear.read(self.device)), self.scheme.source.divisors.get(matrix)
            return weight.mul_(divisor) if divisor and linear.layer.has("svh") else weight

        return PlainBlock.read(self.scheme.source, spec, self.device, read)


def _head_products(head: PlainHead, matrix: MatrixSpec, stream: Stream) -> Iterator[LinearActivations]:
    for batch in stream.batches:
        yield LinearActivations(head.inputs(batch.to(stream.device)), {matrix: torch.empty(0)})


@contextmanager
def _explained(source: Path, device: torch.device) -> Iterator[None]:
    try:
        yield
    except FloatingPointError as error:
        raise KodkodError(f"{source} cannot be calibrated: {error}. Check that the model itself works.") from error
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        other = "" if device.type == "cpu" else ", or add --device cpu"
        raise OutOfMemory(
            f"The conversion ran out of memory on {device}. Free some{other}: the same command goes on from here."
        ) from error
