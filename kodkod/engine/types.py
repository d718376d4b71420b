"""The vocabulary that the server and the engine share. Everything here is frozen, picklable and free of torch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kodkod.errors import KodkodError

PAGE_SIZE = 64
"""Tokens in a cache page: the unit of allocation and of prefix reuse."""

MAX_SCORED_ROWS = 256
"""Prompt tokens that may ask for logits in one step, which bounds the memory that scoring a prompt takes."""

KernelChoice = Literal["auto", "tuned", "portable", "reference"]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class CacheMode:
    """Bits per cached key and value: 2 to 8, or 16 for plain FP16."""

    key_bits: int = 16
    value_bits: int = 16

    @classmethod
    def parse(cls, text: str) -> "CacheMode":
        name = text.strip().upper()
        named = {"FP16": 16, "Q8": 8, "Q6": 6, "Q4": 4}
        if name in named:
            return cls(named[name], named[name])
        if pair := re.fullmatch(r"([2-8])\s*,\s*([2-8])", name):
            return cls(int(pair[1]), int(pair[2]))
        raise KodkodError(
            f"'{text}' is not a cache mode. Use FP16, Q8, Q6, Q4, or key and value bits from 2 to 8, such as 8,4."
        )

    def __str__(self) -> str:
        if self.key_bits == self.value_bits and self.key_bits in (4, 6, 8, 16):
            return "FP16" if self.key_bits == 16 else f"Q{self.key_bits}"
        return f"{self.key_bits},{self.value_bits}"


@dataclass(frozen=True)
class LoadOptions:
    """Which model to load, and how. `None` and empty values mean that the loader decides."""

    folder: Path
    max_seq_len: int | None = None
    cache_size: int | None = None
    cache_mode: CacheMode = CacheMode()
    chunk_size: int = 2048
    max_batch_size: int = 32
    devices: tuple[str, ...] = ()
    gpu_split: tuple[float, ...] = ()  # GB per device
    gpu_split_auto: bool = True
    autosplit_reserve: tuple[float, ...] = (96.0,)  # MB per device
    kernels: KernelChoice = "auto"


@dataclass(frozen=True)
class ModelInfo:
    """What loading decided."""

    max_seq_len: int
    cache_size: int  # tokens, a multiple of PAGE_SIZE and at least max_seq_len
    vocab_size: int  # columns of the logits; the tokenizer may know fewer
    summary: str  # one line for the log: formats, devices, kernels, cache


@dataclass(frozen=True)
class Sampling:
    """How to choose each token. The defaults are neutral."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int | None = None


@dataclass(frozen=True)
class Request:
    """One sequence to generate."""

    id: int
    prompt: tuple[int, ...]
    max_tokens: int | None = None  # None fills the context; 0 only reads the prompt
    sampling: Sampling = Sampling()
    stop_strings: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()  # besides the model's own end tokens
    ignore_eos: bool = False
    logprobs: int | None = None  # alternatives to report for each token; None reports no logprobs at all
    score_prompt: bool = False  # report logprobs for the prompt's tokens too


@dataclass(frozen=True)
class TokenLogprob:
    """A token under the model's raw distribution, with the likeliest (id, logprob) pairs at its position."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class PromptScored:
    """Logprobs of prompt[1:], sent once, before any `Output`."""

    id: int
    logprobs: tuple[TokenLogprob, ...]


@dataclass(frozen=True)
class Output:
    """Text that can no longer be taken back, and the tokens that it completes."""

    id: int
    text: str
    tokens: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]  # one per token, if the request asked


@dataclass(frozen=True)
class Finished:
    """The last event of a request that succeeded."""

    id: int
    reason: FinishReason
    completion_tokens: int
    cached_tokens: int  # prompt tokens that the prefix cache supplied


@dataclass(frozen=True)
class Failed:
    """The last event of a request that did not succeed."""

    id: int
    message: str


Event = PromptScored | Output | Finished | Failed


@dataclass(frozen=True)
class EngineStats:
    """The engine's load at one moment. Pages that only the prefix cache keeps count as free."""

    running: int
    waiting: int
    free_pages: int
    total_pages: int
