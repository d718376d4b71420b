"""The vocabulary that the server and the engine share. Everything here is frozen, picklable and free of torch."""

import math
import re
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from kodkod.errors import KodkodError
from kodkod.system.units import ceil_div

PAGE_SIZE = 64
"""Tokens in a cache page: the unit of allocation and of prefix reuse."""

MAX_SCORED_ROWS = 256
"""Prompt tokens that may ask for logits in one step, which bounds the memory that scoring a prompt takes."""

ANSWER_GAP = 4
"""Newlines after a reasoning block that are layout. A constrained answer is exactly what follows them."""

LONGEST_DRAFT = 63

_BATCH_SIZE = 32

_SHARED_DRAFT_ROWS = 16
"""What several sequences may verify together, unless one alone may have more. Each row has logits and graphs."""

KernelChoice = Literal["auto", "tuned", "portable", "reference"]
FinishReason = Literal["stop", "length"]
EndCause = Literal["stop_token", "stop_string", "max_new_tokens", "loop_detected"]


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
class Adapter:
    """A PEFT LoRA folder, and what its own scale is multiplied by."""

    folder: Path
    scaling: float = 1.0


@dataclass(frozen=True)
class RopeScaling:
    """How the settings stretch a model's rotary positions, beyond what its config.json says. 1 is neutral."""

    scale: float = 1.0  # divides positions
    alpha: float | Literal["auto"] = 1.0  # raises the base. auto is what `length` needs
    yarn: float = 1.0  # YaRN's factor
    length: int | None = None  # the context that is wanted

    def __post_init__(self) -> None:
        alpha = 1 if self.alpha == "auto" else self.alpha
        for name, value, least in (("scale", self.scale, 0.01), ("alpha", alpha, 0.01), ("yarn", self.yarn, 1)):
            if not least <= value <= 1e4:
                raise KodkodError(f"rope_{name} is {value}, but it must be from {least} to 10000. 1 is neutral.")


@dataclass(frozen=True)
class Drafting:
    """How tokens are guessed ahead: by the model in `folder`, or else by lookup and perhaps the model's MTP head.

    A `head` of auto is the users' default. It takes the head if there is one, and is never a reason to refuse a load.
    """

    folder: Path | None = None
    tokens: int | None = None  # the longest draft
    dynamic: bool = True  # each draft is as long as pays, and not always the longest
    match_min: int = 2  # tokens that a lookup must match
    cache_mode: CacheMode = CacheMode()
    gpu_split: tuple[float, ...] = ()
    rope_scale: float = 1.0  # these three are the draft model's `RopeScaling`
    rope_alpha: float | Literal["auto"] = 1.0
    rope_yarn: float = 1.0
    head: Literal["auto", "required", "off"] = "off"

    @property
    def longest(self) -> int:
        """The longest draft. With the token before them, the dynamic defaults fill a graph."""
        return self.tokens or (4 if not self.dynamic else 15 if self.folder is None else 7)


@dataclass(frozen=True)
class LoadOptions:
    """Which model to load, and how. `None` and empty values mean that the loader decides."""

    folder: Path
    max_seq_len: int | None = None
    cache_size: int | Literal["auto"] | None = None  # auto takes the memory that is left
    cache_mode: CacheMode = CacheMode()
    chunk_size: int = 2048
    max_batch_size: int | None = None
    devices: tuple[str, ...] = ()
    gpu_split: tuple[float, ...] = ()  # GB per device
    gpu_split_auto: bool = True
    autosplit_reserve: tuple[float, ...] = (96.0,)  # MB per device
    kernels: KernelChoice = "auto"
    adapters: tuple[Adapter, ...] = ()
    tensor_parallel: bool = False
    tensor_parallel_timeout: float = 30  # seconds without a sign of life or progress, after which a rank has stalled
    tensor_parallel_address: str | None = None  # HOST:PORT, where ranks on other machines join
    tensor_parallel_remote_ranks: int = 0
    tensor_parallel_secret_file: Path = Path("tensor_parallel.secret")  # what a rank must know to join
    gpu_layers: int | Literal["auto"] | None = None  # the others stay on the CPU
    cpu_moe_offload_layers: int = 0  # the first so many layers with experts keep those on the CPU
    draft: Drafting | None = None
    stall_timeout: int | None = None  # seconds without progress, after which a worker gives up
    rope_scale: float = 1.0
    rope_alpha: float | Literal["auto"] = 1.0
    rope_yarn: float = 1.0
    int8_prefill: bool = True  # whether a card may choose the int8 product, which is lossy
    sysmem_kv_cache: float | None = 0  # MB of system memory for what the cache evicts
    sysmem_recurrent_cache: float | None = None  # MB for snapshots of recurrent state, apart from those
    # Those of cache_mode, chunk_size and cache_size that a user left to the plan. The first two may step down from
    # their values here, as a `max_batch_size` of None may, and the cache may grow into spare memory.
    unset: frozenset[str] = frozenset()

    @property
    def rope(self) -> RopeScaling:
        length = self.max_seq_len
        if length and isinstance(self.cache_size, int):
            length = min(length, pages_for(self.cache_size) * PAGE_SIZE)
        return RopeScaling(self.rope_scale, self.rope_alpha, self.rope_yarn, length)

    @property
    def batch_size(self) -> int:
        """The most running sequences."""
        return self.max_batch_size or _BATCH_SIZE

    def as_loaded(self, info: "ModelInfo") -> "LoadOptions":
        """The options with the sizes of steps that they left open as a load decided them."""
        chunk_size = info.chunk_size if "chunk_size" in self.unset else self.chunk_size
        return replace(self, chunk_size=chunk_size, max_batch_size=self.max_batch_size or info.max_batch_size)

    @property
    def draft_rows(self) -> int:
        """The drafted tokens that a step may verify, beside a token of each sequence."""
        if self.draft is None:
            return 0
        return min(self.draft.longest * self.batch_size, max(self.draft.longest, _SHARED_DRAFT_ROWS))


@dataclass(frozen=True)
class Pools:
    """What a model's cache has besides its pages."""

    window: int = 0  # the widest sliding window, if its layers have a pool of their own
    window_pages: int = 0
    states: int = 0  # slots of recurrent state
    records: int = 0  # of what drafted tokens do to such a state


@dataclass(frozen=True)
class ModelInfo:
    """What loading decided."""

    max_seq_len: int
    cache_size: int  # tokens, a multiple of PAGE_SIZE and at least max_seq_len
    vocab_size: int  # columns of the logits; the tokenizer may know fewer
    summary: str  # one line for the log: formats, devices, kernels, cache
    pools: Pools = Pools()
    draft: "ModelInfo | None" = None
    total_bytes: int = 0  # planned for the layers and their cache, on any device
    gpu_bytes: int = 0
    short_length: int = 0  # under LongRoPE, a sequence of up to so many tokens has other frequencies than a longer one
    cache_mode: CacheMode = LoadOptions.cache_mode
    chunk_size: int = LoadOptions.chunk_size
    max_batch_size: int = _BATCH_SIZE
    mtp: bool = False  # the model's MTP head is loaded


@dataclass(frozen=True)
class Range:
    """The finite numbers from `low` to `high`, and how a message says that."""

    wording: str
    low: float = -math.inf
    high: float = math.inf

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high and abs(value) < math.inf  # NaN fails


_FINITE = Range("a finite number")
_NOT_NEGATIVE = Range("0 or more", 0)
_FRACTION = Range("from 0 to 1", 0, 1)
_LATEST_TOKENS = Range("0 (the whole context) or more", 0)


def _within(allowed: Range, default: float | None) -> Any:
    return field(default=default, metadata={"range": allowed})


@dataclass(frozen=True)
class Sampling:
    """How to choose each token. The defaults are neutral."""

    temperature: float = _within(_NOT_NEGATIVE, 1.0)
    top_k: int = _within(Range("0 (off) or more", 0), 0)
    top_p: float = _within(_FRACTION, 1.0)
    min_p: float = _within(_FRACTION, 0.0)
    repetition_penalty: float = _within(Range("above 0 (1 is off)", math.nextafter(0, 1)), 1.0)
    presence_penalty: float = _within(_FINITE, 0.0)
    frequency_penalty: float = _within(_FINITE, 0.0)
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int | None = None
    penalty_range: int = _within(_LATEST_TOKENS, 0)  # that the three penalties see
    penalty_decay: int = _within(_NOT_NEGATIVE, 0)  # tokens before the range, over which the penalties fade to nothing
    banned_tokens: tuple[int, ...] = ()
    allowed_tokens: tuple[int, ...] = ()  # empty allows all
    temperature_last: bool = False
    typical: float = _within(_FRACTION, 1.0)
    tfs: float = _within(_FRACTION, 1.0)
    top_a: float = _within(_NOT_NEGATIVE, 0.0)
    top_n_sigma: float = _within(_NOT_NEGATIVE, 0.0)
    min_temp: float = _within(_NOT_NEGATIVE, 1.0)
    max_temp: float = _within(_NOT_NEGATIVE, 1.0)  # above min_temp, dynamic temperature replaces `temperature`
    temp_exponent: float = _within(_NOT_NEGATIVE, 1.0)
    smoothing_factor: float = _within(_NOT_NEGATIVE, 0.0)
    smoothing_curve: float = _within(_FINITE, 1.0)
    skew: float = _within(_FINITE, 0.0)
    xtc_probability: float = _within(_FRACTION, 0.0)
    xtc_threshold: float = _within(_FRACTION, 0.1)
    dry_multiplier: float = _within(_NOT_NEGATIVE, 0.0)
    dry_base: float = _within(_NOT_NEGATIVE, 1.75)
    dry_allowed_length: int = _within(_NOT_NEGATIVE, 2)
    dry_range: int = _within(_LATEST_TOKENS, 0)
    dry_sequence_breakers: tuple[str, ...] = ()
    mirostat: bool = False  # version 2
    mirostat_tau: float = _within(_NOT_NEGATIVE, 1.5)
    mirostat_eta: float = _within(_NOT_NEGATIVE, 0.3)
    adaptive_target: float | None = _within(_FRACTION, None)  # a probability
    adaptive_decay: float = _within(_FRACTION, 0.9)


SAMPLING_RANGES: dict[str, Range] = {each.name: each.metadata["range"] for each in fields(Sampling) if each.metadata}


@dataclass(frozen=True)
class Constraint:
    """A language that the reply must belong to. A JSON schema is given as JSON text."""

    kind: Literal["json_schema", "regex", "gbnf", "lark"]
    source: str
    instead: bool = False  # a reply that meets this one need not meet the request's others
    own: bool = False  # written by kodkod, so that each of its lexemes can be left
    origin: str = field(default="", compare=False)  # the field of the request that it came from
    translation: str = field(default="", compare=False, repr=False)  # for llguidance, if a trial has made it already


@dataclass(frozen=True)
class Reasoning:
    """The block in which a model thinks. Constraints apply after it."""

    start: str  # empty if no block can begin
    end: str
    open: bool  # the prompt ends inside the block; otherwise the reply may begin with `start`
    budget: int | None = None  # tokens of thought, after which `budget_message` and `end` are forced
    budget_message: str = ""
    answer_header: str = ""  # may come before the answer. Neither constraints nor stop strings see it
    call_start: str = ""  # also ends the block, and is the first text that the constraints hold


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
    min_tokens: int = 0
    banned_strings: tuple[str, ...] = ()
    token_healing: bool = False
    loop_window: int = 0  # the reply ends when this many of its last tokens only repeat; 0 is off
    constraints: tuple[Constraint, ...] = ()  # all of them hold, or else those that are marked `instead`
    reasoning: Reasoning | None = None
    cache_salt: bytes = field(default=b"", repr=False)  # cached prefixes are shared only by requests with the same
    turn_stops: tuple[str, ...] = ()  # stop strings that count in thoughts too; the others count only in the answer
    kept_stops: tuple[str, ...] = ()  # stop strings that stay in the text
    keep_stop_token: bool = False  # one of `stop_tokens` stays in the text, unless it is special
    skip_special_tokens: bool = False  # they give no text, though stop strings still see them
    markup: tuple[str, ...] = ()  # the special tokens in these are never skipped, nor those of `reasoning`
    guidance_scale: float = 1.0  # of classifier-free guidance; 1 is off
    negative_prompt: tuple[int, ...] = ()  # empty stands for the prompt's last token

    @property
    def guided(self) -> bool:
        return self.guidance_scale != 1 and self.max_tokens != 0

    @property
    def negative(self) -> tuple[int, ...]:
        """The prompt that guidance steers away from."""
        return self.negative_prompt or self.prompt[-1:]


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
    cached_tokens: int = field(default=0, compare=False)  # in a reply's first: as in `Finished`, which may never come


@dataclass(frozen=True)
class Finished:
    """The last event of a request that succeeded."""

    id: int
    reason: FinishReason
    completion_tokens: int
    cached_tokens: int  # prompt tokens that the prefix cache supplied
    cause: EndCause | None = None
    stop_text: str | None = None  # the stop string, or the end token's text
    drafts: tuple[int, int] | None = None  # with drafting, the guessed tokens that were accepted and rejected
    # `time.monotonic` at its first and last token, if it has any
    times: tuple[float, float] | None = field(default=None, compare=False)
    restored_tokens: int = 0  # of `cached_tokens`, those that only the second tier made possible
    admitted: float | None = field(default=None, compare=False)  # `time.monotonic` when it left the queue


@dataclass(frozen=True)
class Failed:
    """The last event of a request that did not succeed."""

    id: int
    message: str
    own_fault: bool = False  # the request's, so sending it again will not help


Event = PromptScored | Output | Finished | Failed


@dataclass(frozen=True)
class TierStats:
    """What the second tier of the cache holds in system memory, over all ranks."""

    capacity: int = 0  # bytes
    held: int = 0
    pages: int = 0
    window_pages: int = 0
    snapshots: int = 0


@dataclass(frozen=True)
class EngineStats:
    """The engine's load at one moment. Pages that only the prefix cache keeps count as free."""

    running: int
    waiting: int
    free_pages: int
    total_pages: int
    preemptions: int = 0  # since the engine started
    idle_pages: int = 0  # free pages that the prefix cache keeps
    tier: TierStats = TierStats()


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_SIZE)
