"""Running out of memory in spite of the plan: recognising it, and what to tell the user."""

import contextlib
import gc
from collections.abc import Iterator

import torch

from kodkod.errors import OutOfMemory

# A smaller cache alone may free nothing, since the plan fills a card with whatever else there is.
ADVICE = (
    "Close other programs that use it, or keep more of it free: raise autosplit_reserve, or lower gpu_split if that is "
    "set. If the model then no longer fits, lower cache_size and max_seq_len."
)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()  # does nothing unless CUDA has started


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator, the CUDA driver and its libraries raise a plain RuntimeError.
    phrases = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in phrases)


@contextlib.contextmanager
def explaining_memory(device: str, subject: str = "the model was") -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(f"{device} ran out of memory while {subject} loading. {ADVICE}") from error
