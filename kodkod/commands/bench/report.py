"""The results of a run. Field names are the keys of the JSON, so they never change. None is an unknown figure."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelFacts:
    name: str
    url: str | None = None
    format: str | None = None
    bits: float | None = None
    cache_mode: str | None = None
    kernels: list[str] | None = None
    tuning: dict[str, int] | None = None


@dataclass(frozen=True)
class Machine:
    devices: list[str]
    python: str
    torch: str
    triton: str | None
    cuda: str | None
    copy_bytes_per_second: float | None
    flops: float | None = None


@dataclass(frozen=True)
class Decode:
    context: int
    batch: int
    tokens_per_second: float | None = None
    bytes_per_step: int | None = None
    bandwidth_share: float | None = None
    skipped: str | None = None


@dataclass(frozen=True)
class PrefillTiming:
    context: int
    tokens_per_second: float | None = None
    first_token_seconds: float | None = None
    skipped: str | None = None


@dataclass(frozen=True)
class Memory:
    peak_bytes: int
    weight_bytes: int
    cache_bytes: int


@dataclass(frozen=True)
class ProductTiming:
    matrix: str
    in_features: int
    out_features: int
    rows: int
    kernel: str
    seconds: float | None = None
    skipped: str | None = None
    bandwidth_share: float | None = None
    tensor_share: float | None = None


@dataclass(frozen=True)
class Baseline:
    context: int
    layers: int
    tokens_per_second: float | None = None
    fp16_tokens_per_second: float | None = None
    ratio: float | None = None
    skipped: str | None = None


@dataclass(frozen=True)
class CandidateTiming:
    name: str
    seconds: float | None = None
    skipped: str | None = None


@dataclass(frozen=True)
class ContestResult:
    device: str
    operation: str
    shape: str
    winner: str
    candidates: list[CandidateTiming]


@dataclass(frozen=True)
class SweepTrial:
    setting: str
    value: int
    relative_time: float | None = None
    skipped: str | None = None


@dataclass(frozen=True)
class Sweep:
    layers: int
    trials: list[SweepTrial]
    noise: dict[str, float]
    best: dict[str, int]
    saved_to: str | None


@dataclass(frozen=True)
class BenchReport:
    kodkod: str
    quick: bool
    model: ModelFacts
    machine: Machine | None = None
    decode: list[Decode] | None = None
    prefill: list[PrefillTiming] | None = None
    memory: Memory | None = None
    products: list[ProductTiming] | None = None
    sweep: Sweep | None = None
    notes: tuple[str, ...] = ()
    baseline: Baseline | None = None
    choices: list[ContestResult] | None = None
