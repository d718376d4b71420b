"""The kernels of one device: which backend runs each operation.

On a GPU, an operation gets the best backend that passes a self-check against the reference. A layer's parts are checked
as they are built. Fused operations, which run between two projections, are checked on their first inputs, which the
loader provides. A CPU has one backend besides the reference.
"""

import copy
import logging
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from kodkod.errors import KodkodError, root_cause
from kodkod.kernels.checks.comparison import IF_FINITE, ROUNDING, Tolerance, check_results
from kodkod.kernels.checks.dense import check_attention, check_projection
from kodkod.kernels.checks.experts import checked_experts
from kodkod.kernels.checks.latent import check_latent
from kodkod.kernels.checks.recurrent import check_recurrence
from kodkod.kernels.checks.sparse import check_sparse
from kodkod.kernels.choice.chooser import Chooser
from kodkod.kernels.choice.lossless import lossless
from kodkod.kernels.choice.overlap import Overlap
from kodkod.kernels.cpu.matmul.streamed import Movable, MovableExperts, Plain, Streamed, Visit, rebuilding
from kodkod.kernels.cpu.offloaded_experts import OffloadedExperts
from kodkod.kernels.gpu.runtime.toolchain import folder_advice, triton_obstacle
from kodkod.kernels.ops.activations import Activation
from kodkod.kernels.ops.alike import ALIKE_ROWS, alike_rows_of
from kodkod.kernels.ops.attention import AttentionSpec, Cache, HeadNorms, PagedStep, Rotary
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.experts import AddShared, Expert, Experts, Routing
from kodkod.kernels.ops.latent import LatentCache, LatentSpec, LatentWeights
from kodkod.kernels.ops.projection import OnlyMatrix, Product, Projection, Ready, Residual, RmsNorm, Separate
from kodkod.kernels.ops.recurrent import Ends, Recurrence, RecurrentWeights
from kodkod.kernels.ops.sparse import IndexWeights, SparseCache
from kodkod.kernels.ops.streams import Injected, MixedResidual, NgramWeights, StreamMixer
from kodkod.kernels.ops.tuning import Tuning, tuning_of
from kodkod.kernels.ops.weights import Linear, Weights
from kodkod.kernels.reference.backend import reference_backend

if TYPE_CHECKING:
    from kodkod.kernels.offload.candidates import OffloadCandidates

log = logging.getLogger(__name__)

_Part = TypeVar("_Part")
_Check = Callable[[Backend], object]
"""Raises if the backend gets an operation wrong."""

# In a quantized cache, a key on the edge between two codes can change a row altogether.
_THROUGH_CACHE = Tolerance(worst=None, median=ROUNDING, if_finite=True)


class Kernels:
    def __init__(
        self,
        device: torch.device,
        choice: str,
        *,
        self_check: bool | None = None,
        tuning: Tuning | None = None,
        helper: "Kernels | None" = None,
        chooser: Chooser | None = None,
    ) -> None:
        """`self_check` defaults to whether the device is a GPU, and `tuning` to what is saved for the card. A CPU's
        `helper` is a GPU that multiplies its long prefills."""
        self.device, self.choice, self._helper = device, choice, helper
        self.tuning = tuning or tuning_of(device)
        self.self_check = device.type == "cuda" if self_check is None else self_check
        self.chooser = chooser or Chooser.of(device)
        self.overlap = Overlap()
        self._backends = _triton_backends(device, choice, self.tuning, self.chooser, self.overlap)
        self.dtype = torch.float16 if self._backends or device.type == "cuda" else torch.float32
        if self.dtype == torch.float32 and choice == "auto":
            self._backends = _cpu_backends(helper)
        self.on_cpu_backend = self.dtype == torch.float32 and bool(self._backends)
        self._reference = reference_backend(self.dtype)
        if choice == "auto" or not self._backends:
            self._backends.append(self._reference)
        self._chosen: dict[Hashable, Backend] = {}
        self._fused_ops: dict[Hashable, Backend] = {}
        self._warned: set[tuple[str, str]] = set()
        self._parts_alike = ALIKE_ROWS

    @property
    def keeps_packed(self) -> bool:
        return self.dtype == torch.float16 or self.on_cpu_backend

    @property
    def costs(self) -> Costs:
        return Costs(
            on_gpu=self.device.type == "cuda",
            packed=self.keeps_packed,
            fused=self._backends[0] is not self._reference,
            direct_rows=self.tuning.direct_rows,
            on_cpu_backend=self.on_cpu_backend,
        )

    @property
    def capturable(self) -> bool:
        """Whether a decode step can be captured at load. A CUDA graph cannot hold the reference, which reads lengths on
        the host, and its imitation for the CPU sees only the reference."""
        if self.device.type != "cuda":
            return not self.keeps_packed
        return self._reference not in self._in_use(self._chosen)

    @property
    def alike_rows(self) -> int:
        """The longest run that all the parts built so far keep alike: see `ops.alike`."""
        if any(backend is not self._backends[0] for backend in self._fused_ops.values()):
            return 1  # a fused operation steps down for some sizes of step alone
        return min(self._parts_alike, *(backend.alike_rows for backend in self._in_use(self._chosen)))

    def unfused(self) -> "Kernels":
        """A copy that runs the reference's fused operations between the same projections."""
        other = copy.copy(self)
        other.self_check, other._backends = False, [self._reference]
        return other

    def describe(self) -> str:
        return " and ".join(backend.name for backend in self._in_use(self._chosen | self._fused_ops))

    def dense(self, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Projection:
        """A projection of unquantized weights, each [out_features, in_features]."""
        return self.note(self._backends[0].dense(weights, biases))

    def plain_dtype(self, stored: torch.dtype) -> torch.dtype:
        """The dtype in which an unquantized weight is held."""
        return stored if self.on_cpu_backend else self.dtype

    def projection(self, weights: Sequence[Weights]) -> Projection:
        if len({matrix.family for matrix in weights}) > 1:
            return Separate([self.linear(matrix) for matrix in weights])
        kinds = " and ".join(dict.fromkeys(matrix.kind for matrix in weights))
        key = tuple(matrix.signature for matrix in weights)
        check = partial(check_projection, weights=weights, device=self.device)
        return self.note(self._choose(key, f"{kinds} matrix product", check).projection(weights))

    def linear(self, weights: Weights) -> Linear:
        return OnlyMatrix(self.projection([weights]))

    def attention(self, spec: AttentionSpec, pages: int, rotary: Rotary, norms: HeadNorms | None) -> Cache:
        """Allocates one layer's cache."""
        gains = rotary.query_gains is not None
        check = partial(check_attention, spec=spec, normed=norms is not None, device=self.device, gains=gains)
        backend = self._choose((spec, norms is None, gains), "attention", check)
        return self.note(backend.attention(spec, pages, rotary, norms))

    def attention_over(self, source: Cache, spec: AttentionSpec, rotary: Rotary, norms: HeadNorms | None) -> Cache:
        """Attention of a layer that projects only queries, over the cache that `attention` made for an earlier one.
        Backends differ in how they store a cache, so it gets the backend of that one."""
        assert source.spec.lends
        backend = self._chosen[source.spec, source.norms is None, rotary.query_gains is not None]
        cache = backend.attention(spec, 0, rotary, norms)
        cache.read_from(source)
        return self.note(cache)

    def latent_attention(self, spec: LatentSpec, pages: int, rotary: Rotary, weights: LatentWeights) -> LatentCache:
        gains = rotary.query_gains is not None
        check = partial(check_latent, spec=spec, device=self.device, gains=gains)
        return self._choose((spec, gains), "latent attention", check).latent_attention(spec, pages, rotary, weights)

    def sparse_attention(
        self, spec: AttentionSpec, pages: int, rotary: Rotary, norms: HeadNorms | None, weights: IndexWeights
    ) -> SparseCache:
        check = partial(check_sparse, spec=spec, shape=weights.shape, normed=norms is not None, device=self.device)
        backend = self._choose((spec, norms is None, weights.shape), "sparse attention", check)
        return backend.sparse_attention(spec, pages, rotary, norms, weights)

    def experts(self, routing: Routing, experts: Sequence[Expert]) -> Experts:
        """Builds one layer's experts, reusing what the self-check built. `experts` may read each one on demand."""
        passed: list[Experts] = []

        def check(backend: Backend) -> None:
            passed.append(checked_experts(backend, routing, experts, self.device))

        backend = self._choose(object(), "mixture of experts", check)
        built = self.note(passed.pop() if passed else backend.experts(routing, experts))
        if self._helper is None:
            return built
        return self._helper._with_visits(routing, experts, built, built, on_card=False)

    def offloaded_experts(self, routing: Routing, experts: Sequence[Expert], home: "Kernels") -> Experts:
        """Builds one layer's experts on the CPU of `home`, for activations that are on this device."""
        built = home.experts(routing, experts)
        self.note(home)
        own = OffloadedExperts(built, on_cpu_backend=home.on_cpu_backend)
        return self._with_visits(routing, experts, built, own, on_card=True)

    def shared_adder(self) -> AddShared:
        return self._backends[0].shared_adder()

    def recurrent_entry(self, main: Projection, strength: Tensor, decay: Tensor) -> Projection:
        """Adds the plain matrices, each [value_heads, hidden], to the projection of qkv and the gate."""
        return self.note(self._backends[0].recurrent_entry(main, strength, decay))

    def recurrence(self, weights: RecurrentWeights, slots: int, ends: Ends, kinds: Hashable) -> Recurrence:
        """Allocates one layer's states. `kinds` is equal for layers whose ends make the kernels run the same code."""
        check = partial(check_recurrence, weights=weights, ends=ends)
        return self.note(self._choose((weights.shape, kinds), "recurrent state", check).recurrence(weights, slots))

    def add_norm(
        self, residual: Residual, delta: Product | None, norm: RmsNorm, then: Projection
    ) -> tuple[Residual, Product]:
        """Adds `delta` to the residual. Returns the sum, and the projection of its RMSNorm."""

        def results(backend: Backend) -> tuple[Tensor, ...]:
            after, product = backend.add_norm(residual, delta, norm, then)
            return after.total, *product.values()

        return self._fused_op("RMSNorm", then, len(residual.total), results).add_norm(residual, delta, norm, then)

    def mix_streams(
        self, total: Tensor, delta: Injected | None, norm: RmsNorm, mixer: StreamMixer, then: Projection
    ) -> tuple[MixedResidual, Product]:
        def results(backend: Backend) -> tuple[Tensor, ...]:
            after, product = backend.mix_streams(total, delta, norm, mixer, then)
            return after.total, *product.values(), *([] if after.gains is None else [after.gains])

        return self._fused_op("mix of streams", then, len(total), results).mix_streams(total, delta, norm, mixer, then)

    def add_ngrams(
        self, total: Tensor, entry: Projection, embedded: Tensor, weights: NgramWeights, inputs: Tensor, taps: Tensor
    ) -> Tensor:
        operands = total, Ready(entry.start(embedded).values()), weights, inputs, taps
        backend = self._fused_op("n-gram layer", entry, len(total), lambda each: [each.add_ngrams(*operands)])
        return backend.add_ngrams(*operands)

    def swiglu(self, gate_up: Product, then: Projection, activation: Activation = "silu") -> Product:
        backend = self._fused_op("SwiGLU", then, gate_up.rows, lambda b: b.swiglu(gate_up, then, activation).values())
        return backend.swiglu(gate_up, then, activation)

    def attend(self, cache: Cache, qkv: Product, step: PagedStep, then: Projection) -> Product:
        def results(backend: Backend) -> tuple[Tensor, ...]:
            return backend.attend(cache, qkv, step, then).values()

        backend = self._fused_op("step into and out of attention", then, qkv.rows, results, _THROUGH_CACHE)
        return backend.attend(cache, qkv, step, then)

    def attend_latents(
        self, cache: LatentCache, entry: Product, query_up: Projection | None, step: PagedStep, then: Projection
    ) -> Product:
        def run(backend: Backend) -> Product:
            return (cache.unfused if backend is self._reference else cache.between)(entry, query_up, step, then)

        name = "step into and out of latent attention"
        return run(self._fused_op(name, then, entry.rows, lambda backend: run(backend).values(), _THROUGH_CACHE))

    def note(self, part: _Part) -> _Part:
        """Counts a part in `alike_rows`, or all the parts of other kernels."""
        self._parts_alike = min(self._parts_alike, alike_rows_of(part))
        return part

    def _borrower(self) -> Callable[[Movable], Projection]:
        """Lets this GPU multiply a CPU's matrices. The standard way is on the portable backend, which need not repack
        them. It builds them in every request, so it has no candidates of its own."""
        choice = "portable" if self.costs.fused else "reference"
        kernels = Kernels(self.device, choice, tuning=self.tuning, chooser=Chooser.standard())
        kernels.self_check = self.self_check
        kernels._backends.append(kernels._reference)

        def projection(matrix: Weights | Plain) -> Projection:
            if isinstance(matrix, tuple):
                return kernels.dense([matrix[0]], [matrix[1]])
            return kernels.projection([matrix])

        def standard(own: Movable) -> Visit:
            for matrix in own.on(self.device) if self.self_check else ():
                projection(matrix)  # compiles and checks its kernels now, and not in a request
            return rebuilding(own, self.device, projection)

        def borrow(own: Movable) -> Projection:
            if self._candidates is None:
                return Streamed(own, self.device, standard(own))
            return Streamed(own, self.device, self._candidates.projection(own, partial(standard, own)))

        return borrow

    def _with_visits(
        self, routing: Routing, stored: Sequence[Expert], built: Experts, own: Experts, *, on_card: bool
    ) -> Experts:
        """Lets this GPU run the long prefills of experts that a CPU has `built`. `own` runs them at home."""
        if not isinstance(built, MovableExperts) or self._candidates is None:
            return own
        return self._candidates.experts(routing, stored, built.layouts, own, on_card=on_card)

    @cached_property
    def _candidates(self) -> "OffloadCandidates | None":
        if not (self.costs.on_gpu and self.costs.fused):
            return None
        from kodkod.kernels.offload.candidates import OffloadCandidates  # only now, as it imports Triton

        return OffloadCandidates(self.device, self.chooser)

    def _choose(self, key: Hashable, operation: str, check: _Check) -> Backend:
        """The best backend that passes `check`, which runs once for each `key`."""
        if key not in self._chosen:
            self._chosen[key] = self._first_to_pass(operation, check)
        return self._chosen[key]

    def _fused_op(
        self,
        operation: str,
        then: Projection,
        rows: int,
        results: Callable[[Backend], Sequence[Tensor]],
        tolerance: Tolerance = IF_FINITE,
    ) -> Backend:
        if not self.self_check:
            return self._backends[0]
        key = operation, then, bisect_left((4, 8, 16, self.tuning.direct_rows), rows)
        if key not in self._fused_ops:

            def check(backend: Backend) -> None:
                check_results(partial(results, backend), results(self._reference), tolerance)

            self._fused_ops[key] = self._first_to_pass(operation, check)
        return self._fused_ops[key]

    def _in_use(self, choices: dict[Hashable, Backend]) -> list[Backend]:
        return [backend for backend in self._backends if backend in choices.values()] or self._backends[:1]

    def _first_to_pass(self, operation: str, check: _Check) -> Backend:
        return next(backend for backend in self._backends if self._passes(backend, operation, check))

    def _passes(self, backend: Backend, operation: str, check: _Check) -> bool:
        if backend is self._reference or not self.self_check:
            return True
        try:
            with lossless():
                check(backend)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton, its assembler and the driver each have their own kinds
            log.debug("Self-check of the %s %s", backend.name, operation, exc_info=True)
            self._step_down(backend, operation, error)
            return False
        return True

    def _step_down(self, backend: Backend, operation: str, error: Exception) -> None:
        fault = f"The {backend.name} {operation} failed its check on {self.device}: {root_cause(error)}."
        if not _device_survived(self.device):
            restart = f"Start again with --kernels {backend.fallback}."
            raise KodkodError(f"{fault} The GPU cannot go on after that. {restart}") from error
        advice = folder_advice() if isinstance(error, OSError) else None
        if backend is self._backends[-1]:
            advice = advice or "Use --kernels auto, which falls back to kernels that pass."
            raise KodkodError(f"{fault} {advice}") from error
        if (backend.name, operation) not in self._warned:
            self._warned.add((backend.name, operation))
            lower = self._backends[self._backends.index(backend) + 1].name
            advice = advice or "Please report this with your card."
            log.warning(f"{fault} Using the {lower} one instead, which is slower. {advice}")


def _triton_backends(
    device: torch.device, choice: str, tuning: Tuning, chooser: Chooser, overlap: Overlap
) -> list[Backend]:
    if choice == "reference" or (choice == "auto" and device.type != "cuda"):
        return []
    if obstacle := triton_obstacle(device):
        if choice != "auto":
            raise KodkodError(f"The {choice} kernels cannot run on {device}. {obstacle}")
        log.warning(f"Using the reference kernels on {device}, which are many times slower. {obstacle}")
        return []
    from kodkod.kernels.gpu.backend import triton_backend
    from kodkod.kernels.gpu.runtime.launch import Target

    names = ("tuned", "portable") if choice == "auto" else (choice,)
    return [
        triton_backend(name, replace(Target.of(device, tuning), chooser=chooser, overlap=overlap)) for name in names
    ]


def _cpu_backends(helper: Kernels | None) -> list[Backend]:
    try:
        from kodkod.kernels.cpu.backend import cpu_backend

        return [cpu_backend() if helper is None else cpu_backend(lend=helper._borrower())]
    except ImportError as error:
        log.warning(
            f"Using the reference kernels on the CPU, which are many times slower and unpack the weights: numba cannot "
            f"be imported ({root_cause(error)}). Run: pip install --upgrade numba"
        )
        return []


def _device_survived(device: torch.device) -> bool:
    """Whether the device still works. An illegal access leaves a CUDA context unusable until its process ends."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True
