"""The kernels of one device: which tier runs each operation.

On a GPU, an operation gets the best tier that passes a trial at its own shape. Trials are remembered, so a model
takes a few dozen of them.
"""

import logging
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from kodkod.errors import KodkodError
from kodkod.kernels import selfcheck
from kodkod.kernels.backends import Backend, reference_backend
from kodkod.kernels.packed_linear import DIRECT_ROWS, TILE_WEIGHTS
from kodkod.kernels.paged import Attend, AttentionSpec, HeadNorms, Rotary
from kodkod.kernels.reference.linear import dense_linear
from kodkod.kernels.toolchain import triton_obstacle
from kodkod.kernels.tuning import Tuning, tuning_of
from kodkod.kernels.weights import BLOCK_WEIGHTS, Linear, Weights

log = logging.getLogger(__name__)

_UNPACKING_BYTES = 48 * BLOCK_WEIGHTS  # the temporaries of decoding or repacking one block of columns


class Kernels:
    def __init__(
        self, device: torch.device, choice: str, *, trials: bool | None = None, tuning: Tuning | None = None
    ) -> None:
        """`trials` defaults to whether the device is a GPU; in the interpreter they would take minutes. `tuning`
        defaults to what is saved for the card."""
        self.device = device
        self.tuning = tuning or tuning_of(device)
        self._trials = device.type == "cuda" if trials is None else trials
        self._backends = _triton_backends(device, choice, wanted=choice != "auto" or self._trials)
        self.dtype = torch.float16 if self._backends or device.type == "cuda" else torch.float32
        if choice == "auto" or not self._backends:
            self._backends.append(reference_backend(self.dtype))
        self._chosen: dict[Hashable, Backend] = {}
        self._warned: set[tuple[str, str]] = set()

    @property
    def keeps_packed(self) -> bool:
        return self.dtype == torch.float16

    @property
    def capturable(self) -> bool:
        """Whether a decode step can be recorded. A CUDA graph cannot hold the reference, which reads lengths on the
        host; the CPU's recorder cannot see into Triton's interpreter."""
        if self.device.type != "cuda":
            return not self.keeps_packed
        return all(backend.name != "reference" for backend in self._in_use())

    def describe(self) -> str:
        return " and ".join(backend.name for backend in self._in_use())

    def scratch_bytes(self, in_features: int, out_features: int, rows: int) -> int:
        """An upper estimate of the temporary memory that one matrix needs, to load or to multiply."""
        weights = in_features * out_features
        if not self.keeps_packed:
            return 4 * weights + min(_UNPACKING_BYTES, 48 * weights)
        loading = weights + min(_UNPACKING_BYTES, 48 * weights)  # the file's layout beside ours, at up to 8 bits
        prefill = 2 * min(weights, TILE_WEIGHTS) + 2 * rows * (in_features + out_features)
        split_sums = 4 * min(rows, DIRECT_ROWS) * out_features * min(16, -(-in_features // 256))
        return max(loading, prefill, split_sums)

    def dense(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """weight: [out_features, in_features]."""
        return dense_linear(weight.to(self.dtype), None if bias is None else bias.to(self.dtype))

    def linear(self, weights: Weights) -> Linear:
        def trial(backend: Backend) -> None:
            selfcheck.check_linear(backend, weights, self.device)

        return self._choose(weights.signature, f"{weights.kind} matrix product", trial).linear(weights)

    def attention(self, spec: AttentionSpec, pages: int, rotary: Rotary, norms: HeadNorms | None) -> Attend:
        """Allocates one layer's cache."""

        def trial(backend: Backend) -> None:
            selfcheck.check_attention(backend, spec, norms is not None, self.device)

        return self._choose((spec, norms is None), "attention", trial).attention(spec, pages, rotary, norms)

    def add_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Adds `delta` to the float32 `residual` [rows, hidden]. Returns the sum, and its RMSNorm as an activation."""
        width = len(weight)
        backend = self._choose(("norm", width), "RMSNorm", lambda b: selfcheck.check_add_norm(b, width, self.device))
        return backend.add_norm(residual, delta, weight, eps)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        width = gate.shape[1]
        backend = self._choose(("swiglu", width), "SwiGLU", lambda b: selfcheck.check_swiglu(b, width, self.device))
        return backend.swiglu(gate, up)

    def _in_use(self) -> list[Backend]:
        return [backend for backend in self._backends if backend in self._chosen.values()] or self._backends[:1]

    def _choose(self, key: Hashable, operation: str, trial: Callable[[Backend], None]) -> Backend:
        if key not in self._chosen:
            self._chosen[key] = next(backend for backend in self._backends if self._passes(backend, operation, trial))
        return self._chosen[key]

    def _passes(self, backend: Backend, operation: str, trial: Callable[[Backend], None]) -> bool:
        if backend.name == "reference" or not self._trials:
            return True
        try:
            trial(backend)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton, its assembler and the driver each have their own kinds
            log.debug("Trial of the %s %s", backend.name, operation, exc_info=True)
            self._step_down(backend, operation, error)
            return False
        return True

    def _step_down(self, backend: Backend, operation: str, error: Exception) -> None:
        fault = f"The {backend.name} {operation} failed its check on {self.device}: {_root_cause(error)}."
        if not _device_survived(self.device):
            lower = "portable" if backend.name == "tuned" else "reference"
            raise KodkodError(
                f"{fault} The GPU cannot go on after that. Start again with --kernels {lower}."
            ) from error
        if backend is self._backends[-1]:
            raise KodkodError(f"{fault} Use --kernels auto, which falls back to kernels that pass.") from error
        if (backend.name, operation) not in self._warned:
            self._warned.add((backend.name, operation))
            lower = self._backends[self._backends.index(backend) + 1].name
            log.warning(f"{fault} Using the {lower} one instead, which is slower. Please report this with your card.")


def _triton_backends(device: torch.device, choice: str, *, wanted: bool) -> list[Backend]:
    if choice == "reference" or not wanted:
        return []
    if obstacle := triton_obstacle(device):
        if choice != "auto":
            raise KodkodError(f"The {choice} kernels cannot run on {device}. {obstacle}")
        log.warning(f"Using the reference kernels on {device}, which are many times slower. {obstacle}")
        return []
    from kodkod.kernels.launch import Target
    from kodkod.kernels.triton_backends import triton_backend

    names = ("tuned", "portable") if choice == "auto" else (choice,)
    return [triton_backend(name, Target.of(device)) for name in names]


def _root_cause(error: BaseException) -> str:
    """The root cause in a line. Triton wraps errors in listings of the kernel's source."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return (lines[0] if isinstance(error, RuntimeError) else lines[-1]).rstrip(".")[:300]


def _device_survived(device: torch.device) -> bool:
    """An illegal access leaves a CUDA context unusable until its process ends."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True
